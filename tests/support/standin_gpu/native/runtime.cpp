// libcudart, libcuda and the little of cuBLAS that must answer. Each stream is a queue that one host thread serves.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "standin.hpp"

using namespace standin;

struct CUstream_st {
    int device;
    std::mutex lock;
    std::condition_variable filled;
    std::deque<std::function<void()>> queue;
    std::atomic<uint64_t> issued{0}, done{0};
};

struct CUevent_st {
    CUstream_st* stream = nullptr;
    uint64_t ticket = 0;
    int64_t at_ns = 0;
    bool is_past() const { return !stream || stream->done >= ticket; }
};

namespace {

constexpr size_t MEMORY = 16ul << 30, PAGE = 2 << 20, STAGED = 64 << 10;
constexpr int MOST_GPUS = 16, KHZ = 2'000'000;

struct Context {
    CUstream_st* default_stream = nullptr;
    std::vector<CUstream_st*> streams;
    std::atomic<Load*> load{nullptr};  // null: there is no context
};

// Never destroyed: streams and torch's destructors go on while the process exits.
struct State {
    std::recursive_mutex lock;
    std::vector<int> visible;
    Context contexts[MOST_GPUS];
    std::map<const char*, size_t> allocated, pinned;
    std::map<std::string, long> counts;
    size_t used = 0;
}& state = *new State;

char* device_memory;  // MEMORY bytes that fault when the host touches them, and then as many that hold their contents
std::atomic<bool> started, forked;
const void* sleep_kernel;
thread_local int current;
thread_local Load* served;

#define LOCK std::lock_guard guard(state.lock)
#define ENTER                                        \
    if (forked) return cudaErrorInitializationError; \
    start()
#define COUNTED \
    ENTER;      \
    count(__func__)
#define OK return cudaSuccess

void start() {
    if (started) return;
    LOCK;
    if (started) return;
    int gpus = setting("STANDIN_GPUS", 2);
    const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream list(chosen ? chosen : "");
    for (int gpu = 0; chosen ? list >> gpu && gpu >= 0 && gpu < gpus : gpu < gpus; list.ignore(), gpu++)
        state.visible.push_back(gpu);
    device_memory = (char*)mmap(nullptr, 2 * MEMORY, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    started = true;
}

// Once torch is there. Its first CUDA call comes before any operator on a GPU.
void load_kernels() {
    static std::atomic<bool> loaded;
    if (!dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD) || loaded.exchange(true)) return;
    void* library = dlopen("libstandin_kernels.so", RTLD_NOW);
    if (!library) fprintf(stderr, "standin: %s\n", dlerror()), abort();
    ((void (*)())dlsym(library, "standin_install"))();
}

CUstream_st* new_stream(int device) {
    LOCK;
    return state.contexts[device].streams.emplace_back(new CUstream_st{device});
}

Context& context() {
    Context& found = state.contexts[current];
    if (found.load) return found;
    LOCK;
    if (!found.load) {
        std::string gpu = std::to_string(state.visible.at(current));
        count("context on GPU " + gpu);
        if (setting("STANDIN_LOG", 0))
            fprintf(stderr, "standin: pid %d, thread %d: context on GPU %s\n", getpid(), gettid(), gpu.c_str());
        found.default_stream = new_stream(current);
        found.load = (Load*)map_file("gpu-" + gpu + "-" + std::to_string(getpid()), sizeof(Load));
    }
    return found;
}

CUstream_st* resolve(CUstream_st* stream) { return uintptr_t(stream) > 2 ? stream : context().default_stream; }

void serve(CUstream_st* stream) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pthread_setname_np(pthread_self(), "cuda-stream");
    served = state.contexts[stream->device].load;
    for (;; stream->done++) {
        std::unique_lock guard(stream->lock);
        stream->filled.wait(guard, [&] { return !stream->queue.empty(); });
        auto work = std::move(stream->queue.front());
        stream->queue.pop_front();
        guard.unlock();
        work();
        served->worked_at_ns = now_ns();
    }
}

CUevent_st end_of(CUstream_st* stream) { return {stream, stream->issued, now_ns()}; }
void await(CUevent_st event) {
    wait_until([&] { return event.is_past(); }, true);
}

void drain_device() {
    std::vector<CUevent_st> ends;
    {
        LOCK;
        for (auto* stream : context().streams)
            ends.push_back(end_of(stream));
    }
    for (auto& end : ends)
        await(end);
}

bool on_device(const void* pointer) { return device_memory && size_t((char*)pointer - device_memory) < MEMORY; }

bool is_pinned(const void* pointer) {
    LOCK;
    auto after = state.pinned.upper_bound((char*)pointer);
    return after != state.pinned.begin() && (--after, pointer < after->first + after->second);
}

// torch.cuda._sleep is the one kernel that runs: it keeps its stream busy. ATen's get their results in kernels.cpp.
cudaError_t launch_kernel(const void* kernel, void** arguments, CUstream_st* stream) {
    ENTER;
    if (kernel != sleep_kernel) return cudaError_t(launch());
    enqueue(stream, [us = *(int64_t*)arguments[0] / (KHZ / 1000)] {
        Spinning spinning;
        std::this_thread::sleep_for(std::chrono::microseconds(us));
    });
    OK;
}

int unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

namespace standin {

int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
int64_t now_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
std::string folder() { return getenv("STANDIN_DIR"); }
char* host(const void* pointer) { return (char*)pointer + (on_device(pointer) ? MEMORY : 0); }
Spinning::Spinning() { served->spinning++; }
Spinning::~Spinning() { served->spinning--; }

int& launches() {
    static thread_local int number;
    return number;
}

int launch() {
    context();
    count("kernel launch");
    launches()++;
    return 0;
}

void* map_file(const std::string& name, size_t size) {
    int file = open((folder() + "/" + name).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, size)) perror("standin"), abort();
    void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return mapped;
}

void count(const std::string& call) {
    static const bool wanted = setting("STANDIN_COUNT", 0);
    char thread[16];
    if (!wanted || (pthread_getname_np(pthread_self(), thread, sizeof thread), !strncmp(thread, "pt_nccl", 7))) return;
    LOCK;
    state.counts[call]++;
}

void wait_until(const std::function<bool()>& done, bool on_host) {
    static const bool hot = setting("STANDIN_SPIN", 0);
    for (long turn = 0; !done(); turn++)
        on_host&& hot ? sched_yield() : usleep(turn < 200 ? 20 : 500);
}

void enqueue(CUstream_st* stream, std::function<void()> work) {
    stream = resolve(stream);
    static const size_t room = setting("STANDIN_QUEUE", 1024);
    wait_until([&] { return stream->issued - stream->done < room; }, true);
    std::lock_guard guard(stream->lock);
    stream->queue.push_back(std::move(work));
    if (!stream->issued++) std::thread(serve, stream).detach();
    stream->filled.notify_one();
}

}  // namespace standin

extern "C" {

// The calls since it was last asked, as lines of "NUMBER NAME".
const char* standin_counts() {
    static std::string text;
    LOCK;
    text.clear();
    for (auto& [call, number] : state.counts)
        text += std::to_string(number) + " " + call + "\n";
    state.counts.clear();
    return text.c_str();
}

int standin_launch() { return launch(); }

// Devices.

cudaError_t cudaGetDeviceCount(int* count) {
    ENTER;
    load_kernels();
    return (*count = state.visible.size()) ? cudaSuccess : cudaErrorNoDevice;
}
cudaError_t cudaGetDevice(int* device) {
    ENTER;
    *device = current;
    OK;
}
cudaError_t cudaDriverGetVersion(int* version) {
    *version = CUDART_VERSION;
    OK;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
    *version = CUDART_VERSION;
    OK;
}
cudaError_t cudaGetLastError() { OK; }
cudaError_t cudaPeekAtLastError() { OK; }
const char* cudaGetErrorName(cudaError_t) { return "standinError"; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
    *can = 0;
    OK;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0, *greatest = -5;
    OK;
}
cudaError_t cudaDeviceSynchronize() {
    COUNTED;
    drain_device();
    OK;
}

const char* cudaGetErrorString(cudaError_t error) {
    if (error == cudaErrorInitializationError) return "initialization error";
    return error == cudaErrorMemoryAllocation ? "out of memory" : "not supported by the stand-in";
}

cudaError_t cudaSetDevice(int device) {
    ENTER;
    if (size_t(device) >= state.visible.size()) return cudaErrorInvalidDevice;
    current = device;
    context();  // as from CUDA 12
    OK;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
    ENTER;
    cudaDeviceProp& p = *out = {};
    strcpy(p.name, "Stand-in H100");
    p.uuid.bytes[15] = p.pciBusID = state.visible.at(device);
    p.major = 9, p.totalGlobalMem = MEMORY, p.warpSize = 32, p.multiProcessorCount = 132, p.l2CacheSize = 50 << 20;
    p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024, p.maxThreadsDim[2] = 64;
    p.maxGridSize[0] = INT32_MAX, p.maxGridSize[1] = p.maxGridSize[2] = 65535;
    p.maxThreadsPerMultiProcessor = 2048, p.maxBlocksPerMultiProcessor = 32,
    p.regsPerBlock = p.regsPerMultiprocessor = 65536;
    p.sharedMemPerBlock = 48 << 10, p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = 227 << 10;
    p.unifiedAddressing = 1;
    OK;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor:
            *value = 9;
            break;
        case cudaDevAttrMultiProcessorCount:
            *value = 132;
            break;
        case cudaDevAttrMaxGridDimX:
            *value = INT32_MAX;
            break;
        case cudaDevAttrMaxSharedMemoryPerBlock:
            *value = 48 << 10;
            break;
        case cudaDevAttrWarpSize:
            *value = 32;
            break;
        case cudaDevAttrClockRate:
            *value = KHZ;
            break;
        default:
            *value = 0;
    }
    OK;
}

cudaError_t cudaDeviceGetPCIBusId(char* out, int size, int device) {
    ENTER;
    snprintf(out, size, "0000:%02x:00.0", state.visible.at(device));
    OK;
}

// Memory.

cudaError_t cudaMalloc(void** pointer, size_t size) {
    COUNTED;
    context();
    LOCK;
    size = (size + PAGE - 1) / PAGE * PAGE;
    if (state.used + size > MEMORY) return cudaErrorMemoryAllocation;
    *pointer = device_memory + state.used;  // addresses are never used twice
    mprotect(host(*pointer), size, PROT_READ | PROT_WRITE);
    state.used += state.allocated[(char*)*pointer] = size;
    OK;
}

cudaError_t cudaFree(void* pointer) {
    COUNTED;
    context();
    if (!pointer) OK;
    drain_device();
    LOCK;
    madvise(host(pointer), state.allocated[(char*)pointer], MADV_DONTNEED);
    state.allocated.erase((char*)pointer);
    OK;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    ENTER;
    context();
    *free = (*total = MEMORY) - state.used;
    OK;
}
cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
    ENTER;
    context();
    LOCK;
    state.pinned[(char*)pointer] = size;
    OK;
}
cudaError_t cudaHostUnregister(void* pointer) {
    ENTER;
    LOCK;
    state.pinned.erase((char*)pointer);
    OK;
}
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
    COUNTED;
    return cudaHostRegister(*pointer = valloc(size), size, 0);
}
cudaError_t cudaFreeHost(void* pointer) {
    COUNTED;
    drain_device();
    cudaHostUnregister(pointer);
    free(pointer);
    OK;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
    ENTER;
    *out = {};
    out->device = current;
    out->type = on_device(pointer)   ? cudaMemoryTypeDevice
                : is_pinned(pointer) ? cudaMemoryTypeHost
                                     : cudaMemoryTypeUnregistered;
    if (out->type != cudaMemoryTypeUnregistered) out->devicePointer = (void*)pointer;
    OK;
}

// With pageable memory, only a small copy to the device returns before the stream has come to it.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
    ENTER;
    bool pageable = !(on_device(to) || is_pinned(to)) || !(on_device(from) || is_pinned(from));
    count(std::string("memcpy ") + (on_device(from) ? "D" : "H") + (on_device(to) ? "2D" : "2H") +
          (pageable ? " pageable" : ""));
    if (pageable && on_device(to) && size <= STAGED) {
        enqueue(stream, [to, staged = std::string((char*)from, size)] { staged.copy(host(to), staged.size()); });
        OK;
    }
    enqueue(stream, [=] { memmove(host(to), host(from), size); });
    if (pageable) await(end_of(resolve(stream)));
    OK;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
    cudaMemcpyAsync(to, from, size, kind, nullptr);
    return cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
    COUNTED;
    enqueue(stream, [=] { memset(host(to), value, size); });
    OK;
}
cudaError_t cudaMemset(void* to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

// Streams, which are all non-blocking as torch's are, and events. Nothing is ever captured.

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
    COUNTED;
    context();
    *stream = new_stream(current);
    OK;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
    return cudaStreamCreateWithPriority(stream, 0, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { OK; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
    *priority = 0;
    OK;
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
    COUNTED;
    return end_of(resolve(stream)).is_past() ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    COUNTED;
    await(end_of(resolve(stream)));
    OK;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    ENTER;
    resolve(stream);
    *status = cudaStreamCaptureStatusNone;
    OK;
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { OK; }
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t call, void* data) {
    COUNTED;
    enqueue(stream, [=] { call(data); });
    OK;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    COUNTED;
    context();
    *event = new CUevent_st;
    OK;
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
    COUNTED;
    delete event;
    OK;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    COUNTED;
    *event = end_of(resolve(stream));
    OK;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
    COUNTED;
    return event->is_past() ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    COUNTED;
    await(*event);
    OK;
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t from, cudaEvent_t to) {
    *ms = (to->at_ns - from->at_ns) / 1e6;
    OK;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    COUNTED;
    if (!event->is_past()) enqueue(stream, [then = *event] { wait_until([&] { return then.is_past(); }, false); });
    OK;
}

// Kernels. The calls with two underscores are those that nvcc's generated code makes.

struct Configuration {
    dim3 grid, block;
    size_t memory;
    void* stream;
};
static thread_local Configuration pushed;

void** __cudaRegisterFatBinary(void*) {
    static void* handle;
    return &handle;
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const char* kernel, char* name) {
    if (strstr(name, "11spin_kernelEl")) sleep_kernel = kernel;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t memory, void* stream) {
    pushed = {grid, block, memory, stream};
    return 0;
}
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
    *handle = kernel;
    OK;
}
cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
    return launch_kernel(kernel, arguments, stream);
}
cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
    return launch_kernel(kernel, arguments, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel, void** arguments) {
    return launch_kernel(kernel, arguments, how->stream);
}
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { OK; }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    *blocks = 2;
    OK;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* memory, void** stream) {
    *grid = pushed.grid, *block = pushed.block, *memory = pushed.memory, *stream = pushed.stream;
    OK;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
    *out = {};
    out->maxThreadsPerBlock = 1024, out->numRegs = 32, out->ptxVersion = out->binaryVersion = 90;
    OK;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** found, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
    if (!(*found = dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name))) *found = (void*)unsupported;
    if (result) *result = cudaDriverEntryPointSuccess;
    OK;
}

// The driver.

#define STARTED \
    if (!started || forked) return CUDA_ERROR_NOT_INITIALIZED
#define DONE return CUDA_SUCCESS

CUresult cuInit(unsigned) {
    start();
    DONE;
}
CUresult cuDriverGetVersion(int* version) {
    *version = CUDA_VERSION;
    DONE;
}
CUresult cuGetErrorString(CUresult error, const char** text) {
    *text = cudaGetErrorString(cudaError_t(error));
    DONE;
}
CUresult cuDeviceGetCount(int* count) {
    STARTED;
    *count = state.visible.size();
    DONE;
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    STARTED;
    *device = ordinal;
    DONE;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
    STARTED;
    *flags = 0, *active = !!state.contexts[device].load;
    DONE;
}
CUresult cuCtxGetCurrent(CUcontext* out) {
    STARTED;
    *out = state.contexts[current].load ? CUcontext(&state.contexts[current]) : nullptr;
    DONE;
}
CUresult cuCtxSetCurrent(CUcontext to) {
    STARTED;
    if (to) current = (Context*)to - state.contexts;
    DONE;
}
CUresult cuModuleLoadData(CUmodule* module, const void*) {
    *module = CUmodule(1);
    DONE;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
    *function = CUfunction(1);
    DONE;
}
CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream,
                        void**, void**) {
    return CUresult(launch());
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) {
    STARTED;
    int before = std::exchange(current, device);
    *out = CUcontext(&context());
    current = before;
    DONE;
}

#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
    STARTED;
    *uuid = {};
    uuid->bytes[15] = state.visible.at(device);
    DONE;
}

// cuBLAS. `build` makes the rest: each product is a launch, and all else succeeds.

int cublasCreate_v2(void** handle) {
    *handle = &context();
    return 0;
}
int cublasGetMathMode(void*, int* mode) { return *mode = 0; }
int cublasGetPointerMode_v2(void*, int* mode) { return *mode = 0; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
    *found = 1;
    return 0;
}

}  // extern "C"
