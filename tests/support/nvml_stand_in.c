/* A stand-in for libnvidia-ml.so.1, for the real pynvml to load. See nvml.py, which writes its scenario.
 *
 * Each call reads the file named by NVML_SCENARIO afresh. A line is "GPU.CALL VALUE", with GPU -1 for the driver.
 * The value "!N" makes the call return error N, and "block" holds it until the value changes.
 * "@PATH" stands for what that file holds.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, DRIVER = -1, LINE = 4096, TICK_MS = 10 };
typedef unsigned long long u64;
typedef long Device; /* the index plus one, since a null handle is no handle */
typedef struct { char legacy[16]; unsigned ids[5]; char bus_id[32]; } Pci;
typedef struct { unsigned pid; u64 memory; unsigned instances[2]; } Process;
typedef struct { unsigned id, scope; long long time, latency; unsigned type, status; u64 value; } Field;
typedef struct { Device device; u64 type, data; unsigned instances[2]; } Event;
typedef struct { Device device; int seen; } EventSet;

static int find(int gpu, const char *call, char *value) {
    char key[64], line[LINE];
    int length = snprintf(key, sizeof key, "%d.%s ", gpu, call), found = 0;
    FILE *file = fopen(getenv("NVML_SCENARIO"), "r");
    while (file && !found && fgets(line, sizeof line, file))
        if ((found = !strncmp(line, key, length))) {
            line[strcspn(line, "\n")] = 0;
            strcpy(value, line + length);
        }
    if (file) fclose(file);
    if (found && value[0] == '@' && (file = fopen(value + 1, "r"))) {
        found = fgets(value, LINE, file) != NULL;
        fclose(file);
    }
    return found;
}

/* "every" overrides all of a GPU's calls but its Xids, which a lost device still reports. */
static int text(int gpu, const char *call, char *value) {
    for (;; usleep(TICK_MS * 1000)) {
        if (!(strcmp(call, "xids") && find(gpu, "every", value)) && !find(gpu, call, value)) return NOT_SUPPORTED;
        if (strcmp(value, "block")) return value[0] == '!' ? atoi(value + 1) : SUCCESS;
    }
}

#define READ(gpu, call) char value[LINE]; int status = text(gpu, call, value); if (status) return status
#define SCAN(gpu, call, ...) READ(gpu, call); sscanf(value, __VA_ARGS__); return SUCCESS
#define COPY(gpu, call, out, size) READ(gpu, call); snprintf(out, size, "%s", value); return SUCCESS

static int numbers(char *value, u64 *out) {
    int count = 0;
    for (char *end; out[count] = strtoull(value, &end, 10), end != value; value = end) count++;
    return count;
}

const char *nvmlErrorString(int status) { return "Stand-in error"; }
int nvmlInitWithFlags(unsigned flags) { READ(DRIVER, "init"); return SUCCESS; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { COPY(DRIVER, "driver", out, size); }
int nvmlDeviceGetCount_v2(unsigned *out) { SCAN(DRIVER, "count", "%u", out); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) { READ(index, "handle"); *out = index + 1; return SUCCESS; }
int nvmlDeviceGetUUID(Device d, char *out, unsigned size) { COPY(d - 1, "uuid", out, size); }
int nvmlDeviceGetName(Device d, char *out, unsigned size) { COPY(d - 1, "name", out, size); }
int nvmlDeviceGetPciInfo_v3(Device d, Pci *out) { COPY(d - 1, "bus_id", out->bus_id, sizeof out->bus_id); }
int nvmlDeviceGetUtilizationRates(Device d, unsigned *out) { SCAN(d - 1, "rates", "%u %u", out, out + 1); }
int nvmlDeviceGetMemoryInfo(Device d, u64 *out) { SCAN(d - 1, "memory", "%llu %llu", out + 2, out); }
int nvmlDeviceGetPowerUsage(Device d, unsigned *out) { SCAN(d - 1, "power_mw", "%u", out); }
int nvmlDeviceGetEnforcedPowerLimit(Device d, unsigned *out) { SCAN(d - 1, "power_limit_mw", "%u", out); }
int nvmlDeviceGetTotalEccErrors(Device d, int type, int counter, u64 *out) { SCAN(d - 1, "ecc", "%llu", out); }

int nvmlDeviceGetFieldValues(Device d, int count, Field *out) {
    READ(d - 1, "recovery");
    for (int i = 0; i < count; i++) {
        out[i].status = out[i].id == 230 ? SUCCESS : NOT_SUPPORTED;
        out[i].value = atoi(value);
    }
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device d, unsigned *count, Process *out) {
    READ(d - 1, "pids");
    u64 pids[LINE];
    unsigned room = *count;
    if ((*count = numbers(value, pids)) > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) out[i].pid = pids[i];
    return SUCCESS;
}

static int xids(Device d, u64 *out) {
    char value[LINE];
    return text(d - 1, "xids", value) ? 0 : numbers(value, out);
}

int nvmlEventSetCreate(EventSet **out) { *out = calloc(1, sizeof **out); return SUCCESS; }

/* As with the real driver, what came before the registration is lost. */
int nvmlDeviceRegisterEvents(Device d, u64 types, EventSet *set) {
    READ(d - 1, "register");
    u64 codes[LINE];
    *set = (EventSet){d, xids(d, codes)};
    return SUCCESS;
}

int nvmlEventSetWait_v2(EventSet *set, Event *out, unsigned ms) {
    u64 codes[LINE];
    for (unsigned waited = 0; xids(set->device, codes) <= set->seen; waited += TICK_MS) {
        if (waited >= ms) return TIMEOUT;
        usleep(TICK_MS * 1000);
    }
    *out = (Event){set->device, 8, codes[set->seen++]};
    return SUCCESS;
}
