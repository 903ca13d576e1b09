// Implements libcuda: the calls by which torch and hangdog's probe learn of devices and contexts.
#include <sched.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "standin.hpp"

using namespace standin;

namespace {

enum { SUCCESS = 0, NOT_INITIALIZED = 3 };
constexpr int UUID_BYTES = 16;
constexpr int64_t LONGEST_SPIN_NS = 300'000'000'000;

}  // namespace

#define NEEDS_START \
    if (!is_ready()) return NOT_INITIALIZED

extern "C" {

int cuInit(unsigned) { return start() ? SUCCESS : NOT_INITIALIZED; }

int cuDeviceGetCount(int* count) {
    NEEDS_START;
    *count = visible().size();
    return SUCCESS;
}

int cuDeviceGet(int* device, int ordinal) {
    NEEDS_START;
    *device = ordinal;
    return SUCCESS;
}

int cuDeviceGetUuid(char* uuid, int device) {
    NEEDS_START;
    memset(uuid, 0, UUID_BYTES);
    uuid[UUID_BYTES - 1] = visible().at(device);
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
    NEEDS_START;
    *flags = 0;
    *active = contexts()[device].exists();
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(Context** out, int device) {
    NEEDS_START;
    int before = std::exchange(current_device(), device);
    *out = &context();
    current_device() = before;
    return SUCCESS;
}

int cuCtxGetCurrent(Context** out) {
    NEEDS_START;
    Context* current = &contexts()[current_device()];
    *out = current->exists() ? current : nullptr;
    return SUCCESS;
}

int cuCtxSetCurrent(Context* to) {
    NEEDS_START;
    if (to) current_device() = to - contexts();
    return SUCCESS;
}

// Some of torch's kernels are compiled when they are first used. Like the others, they do nothing.

int cuModuleLoadData(intptr_t* module, const void*) {
    *module = 1;
    return SUCCESS;
}

int cuModuleGetFunction(intptr_t* function, intptr_t, const char*) {
    *function = 1;
    return SUCCESS;
}

int cuLaunchKernel() { return launch(); }

// The rest is for jobs that have no CUDA build of torch.

// Makes a context on the GPU that has this index in NVML.
void standin_use(int gpu) {
    start();
    current_device() = std::find(visible().begin(), visible().end(), gpu) - visible().begin();
    context();
}

// Spins for minutes, as a thread does that waits for a stuck GPU.
void standin_spin() {
    for (int64_t end = now_ns() + LONGEST_SPIN_NS; now_ns() < end;) sched_yield();
}

}  // extern "C"
