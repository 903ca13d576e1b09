// Implements libcudart, and the few calls of libcuda and cuBLAS that need CUDA's headers or must give an answer.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <chrono>
#include <cstring>
#include <map>
#include <thread>

#include "standin.hpp"

using namespace standin;

struct CUgraphExec_st {
    std::vector<Work> work;
};

namespace {

constexpr size_t STAGED_BYTES = 64 << 10;
constexpr int KHZ = 2'000'000;

struct PinnedMemory {
    std::mutex lock;
    std::map<const char*, size_t> sizes;
};

struct LaunchConfiguration {
    dim3 grid, block;
    size_t memory;
    void* stream;
};

PinnedMemory& pinned = *new PinnedMemory;  // It must outlive torch's destructors.
const void* sleep_kernel;
thread_local LaunchConfiguration pushed;

// Gives torch's operators their results. Its first CUDA call comes before any operator on a GPU.
void load_kernels() {
    static std::atomic<bool> loaded;
    if (!dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD) || loaded.exchange(true)) return;
    void* library = dlopen("libstandin_kernels.so", RTLD_NOW);
    if (!library) {
        fprintf(stderr, "standin: %s\n", dlerror());
        abort();
    }
    ((void (*)())dlsym(library, "standin_install"))();
}

// As on a GPU, asking after captured work is an error, which also spoils the capture.
cudaError_t query(const CUevent_st& event) {
    if (!event.capture) return event.is_past() ? cudaSuccess : cudaErrorNotReady;
    event.capture->is_invalid = true;
    return cudaErrorStreamCaptureUnsupported;
}

cudaError_t await(CUevent_st event) {
    wait_on_host([&] { return query(event) != cudaErrorNotReady; });
    return query(event);
}

cudaError_t await_device() {
    std::vector<CUevent_st> ends;
    for (auto* stream : all_streams()) ends.push_back(end_of(stream));
    for (auto& end : ends)
        if (cudaError_t error = await(end)) return error;
    return cudaSuccess;
}

bool is_pinned(const void* pointer) {
    std::lock_guard guard(pinned.lock);
    auto after = pinned.sizes.upper_bound((char*)pointer);
    if (after == pinned.sizes.begin()) return false;
    auto [begin, size] = *std::prev(after);
    return pointer < begin + size;
}

cudaMemoryType type_of(const void* pointer) {
    if (on_device(pointer)) return cudaMemoryTypeDevice;
    return is_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
}

int attribute_of(cudaDeviceAttr attribute) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: return 9;
        case cudaDevAttrMultiProcessorCount: return 132;
        case cudaDevAttrMaxGridDimX: return INT32_MAX;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrClockRate: return KHZ;
        default: return 0;
    }
}

// Stores a call's result, and returns success.
template <class Result, class Value>
cudaError_t give(Result* out, Value value) {
    *out = value;
    return cudaSuccess;
}

// torch.cuda._sleep is the one kernel that runs: it keeps its stream busy. ATen's get their results in kernels.cpp.
cudaError_t launch_kernel(const void* kernel, void** arguments, CUstream_st* stream) {
    if (!start()) return cudaErrorInitializationError;
    if (kernel != sleep_kernel) return cudaError_t(launch());
    enqueue(stream, [microseconds = *(int64_t*)arguments[0] / (KHZ / 1000)] {
        Spinning spinning;
        std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
    });
    return cudaSuccess;
}

int unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

#define ENTER \
    if (!start()) return cudaErrorInitializationError

#define ENTER_COUNTED \
    ENTER;            \
    count(__func__)

extern "C" {

// Devices.

cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) { return give(value, attribute_of(name)); }
const char* cudaGetErrorName(cudaError_t) { return "standinError"; }

const char* cudaGetErrorString(cudaError_t error) {
    switch (error) {
        case cudaErrorInitializationError: return "initialization error";
        case cudaErrorInvalidDevice: return "invalid device ordinal";
        case cudaErrorMemoryAllocation: return "out of memory";
        case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
        case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
        default: return "not supported by the stand-in";
    }
}

cudaError_t cudaGetDeviceCount(int* count) {
    ENTER;
    load_kernels();
    *count = visible().size();
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
    ENTER;
    return give(device, current_device());
}

cudaError_t cudaSetDevice(int device) {
    ENTER;
    if (size_t(device) >= visible().size()) return cudaErrorInvalidDevice;
    current_device() = device;
    context();  // From CUDA 12, this call makes one.
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    ENTER_COUNTED;
    return await_device();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    return give(greatest, -5);
}

cudaError_t cudaDeviceGetPCIBusId(char* out, int size, int device) {
    ENTER;
    snprintf(out, size, "0000:%02x:00.0", visible().at(device) + 26);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
    ENTER;
    *out = {};
    strcpy(out->name, "Stand-in H100");
    out->uuid.bytes[15] = visible().at(device);
    out->pciBusID = visible().at(device) + 26;
    out->major = attribute_of(cudaDevAttrComputeCapabilityMajor);
    out->multiProcessorCount = attribute_of(cudaDevAttrMultiProcessorCount);
    out->warpSize = attribute_of(cudaDevAttrWarpSize);
    out->totalGlobalMem = MEMORY;
    out->l2CacheSize = 50 << 20;
    out->maxThreadsPerBlock = out->maxThreadsDim[0] = out->maxThreadsDim[1] = 1024;
    out->maxThreadsDim[2] = 64;
    out->maxGridSize[0] = attribute_of(cudaDevAttrMaxGridDimX);
    out->maxGridSize[1] = out->maxGridSize[2] = 65535;
    out->maxThreadsPerMultiProcessor = 2048;
    out->maxBlocksPerMultiProcessor = 32;
    out->regsPerBlock = out->regsPerMultiprocessor = 65536;
    out->sharedMemPerBlock = attribute_of(cudaDevAttrMaxSharedMemoryPerBlock);
    out->sharedMemPerBlockOptin = out->sharedMemPerMultiprocessor = 227 << 10;
    out->unifiedAddressing = 1;
    return cudaSuccess;
}

// Memory.

cudaError_t cudaMalloc(void** pointer, size_t size) {
    ENTER_COUNTED;
    context();
    *pointer = allocate(size);
    return *pointer ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void* pointer) {
    ENTER_COUNTED;
    context();
    if (!pointer) return cudaSuccess;
    if (cudaError_t error = await_device()) return error;
    release(pointer);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    ENTER;
    context();
    *total = MEMORY;
    return give(free, MEMORY - memory_used());
}

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
    ENTER;
    context();
    std::lock_guard guard(pinned.lock);
    pinned.sizes[(char*)pointer] = size;
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
    ENTER;
    std::lock_guard guard(pinned.lock);
    pinned.sizes.erase((char*)pointer);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
    ENTER_COUNTED;
    *pointer = valloc(size);
    return cudaHostRegister(*pointer, size, 0);
}

cudaError_t cudaFreeHost(void* pointer) {
    ENTER_COUNTED;
    if (cudaError_t error = await_device()) return error;
    cudaHostUnregister(pointer);
    free(pointer);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
    ENTER;
    *out = {};
    out->device = current_device();
    out->type = type_of(pointer);
    if (out->type != cudaMemoryTypeUnregistered) out->devicePointer = (void*)pointer;
    return cudaSuccess;
}

// With pageable memory, only a small copy to the device returns before the stream has come to it.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
    ENTER;
    bool is_pageable = type_of(to) == cudaMemoryTypeUnregistered || type_of(from) == cudaMemoryTypeUnregistered;
    std::string direction = std::string(on_device(from) ? "D" : "H") + (on_device(to) ? "2D" : "2H");
    count("memcpy " + direction + (is_pageable ? " pageable" : ""));
    if (is_pageable && on_device(to) && size <= STAGED_BYTES) {
        enqueue(stream, [to, staged = std::string((char*)from, size)] { staged.copy(host(to), staged.size()); });
        return cudaSuccess;
    }
    enqueue(stream, [=] { memmove(host(to), host(from), size); });
    return is_pageable ? await(end_of(stream)) : cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
    if (cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr)) return error;
    return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
    ENTER_COUNTED;
    enqueue(stream, [=] { memset(host(to), value, size); });
    return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

// Streams, which are all non-blocking as torch's are.

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
    ENTER_COUNTED;
    return give(stream, new_stream());
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned) { return cudaStreamCreateWithPriority(out, 0, 0); }
cudaError_t cudaStreamCreate(cudaStream_t* out) { return cudaStreamCreateWithPriority(out, 0, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return give(priority, 0); }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    ENTER_COUNTED;
    return query(end_of(stream));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    ENTER_COUNTED;
    return await(end_of(stream));
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t call, void* data) {
    ENTER_COUNTED;
    enqueue(stream, [=] { call(data); });
    return cudaSuccess;
}

// Events.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    ENTER_COUNTED;
    context();
    return give(event, new CUevent_st);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    ENTER_COUNTED;
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    ENTER_COUNTED;
    return give(event, end_of(stream));
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    ENTER_COUNTED;
    return query(*event);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    ENTER_COUNTED;
    return await(*event);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t on, unsigned) {
    return cudaEventRecord(event, on);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
    return give(milliseconds, (to->at_ns - from->at_ns) / 1e6);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    ENTER_COUNTED;
    if (event->capture && event->capture == event->stream->capture) {
        resolve(stream)->capture = event->capture;
    } else if (!event->is_past()) {
        enqueue(stream, [then = *event] { wait_napping([&] { return then.is_past(); }); });
    }
    return cudaSuccess;
}

// Graphs. One is the work of all its streams in the order of the calls, and is replayed on a single stream.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    ENTER_COUNTED;
    static std::atomic<uint64_t> captures;
    resolve(stream)->capture = new CUgraph_st{++captures};
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    ENTER_COUNTED;
    *graph = resolve(stream)->capture;
    if (!*graph) return cudaErrorIllegalState;
    for (auto* each : all_streams())
        if (each->capture == *graph) each->capture = nullptr;
    return (*graph)->is_invalid ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
    ENTER;
    CUgraph_st* capture = resolve(stream)->capture;
    if (capture && id) *id = capture->id;
    if (capture && graph) *graph = capture;
    return give(status, capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    return give(count, graph->work.size());
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long) {
    return give(out, new CUgraphExec_st{graph->work});
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiate(out, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    ENTER_COUNTED;
    for (const Work& each : graph->work) enqueue(stream, each);
    return cudaSuccess;
}

// Events may still point to the graph, so only its work goes.
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return give(&graph->work, std::vector<Work>()); }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
    delete graph;
    return cudaSuccess;
}

// Kernels. The calls with two underscores are those that nvcc's generated code makes.

void** __cudaRegisterFatBinary(void*) {
    static void* handle;
    return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
cudaError_t __cudaGetKernel(const void** handle, const void* kernel) { return give(handle, kernel); }

void __cudaRegisterFunction(void**, const char* kernel, char* name) {
    if (strstr(name, "11spin_kernelEl")) sleep_kernel = kernel;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t memory, void* stream) {
    pushed = {grid, block, memory, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* memory, void** stream) {
    *grid = pushed.grid;
    *block = pushed.block;
    *memory = pushed.memory;
    return give(stream, pushed.stream);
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

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
    *out = {};
    out->maxThreadsPerBlock = 1024;
    out->numRegs = 32;
    out->ptxVersion = out->binaryVersion = 90;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    return give(blocks, 2);
}

// The rest of the driver.

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** found, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
    void* own = dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
    if (result) *result = cudaDriverEntryPointSuccess;
    return give(found, own ? own : (void*)unsupported);
}

CUresult cuDriverGetVersion(int* version) { return CUresult(give(version, CUDA_VERSION)); }

CUresult cuGetErrorString(CUresult error, const char** text) {
    return CUresult(give(text, cudaGetErrorString(cudaError_t(error))));
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice) {
    return CUresult(give(value, attribute_of(cudaDeviceAttr(name))));
}

CUresult cuMemHostRegister(void* pointer, size_t size, unsigned) {
    return CUresult(cudaHostRegister(pointer, size, 0));
}
CUresult cuMemHostUnregister(void* pointer) { return CUresult(cudaHostUnregister(pointer)); }

// cuBLAS. build.py writes the rest: each product is a launch, and all else succeeds.

int cublasCreate_v2(void** handle) { return give(handle, &context()); }
int cublasGetMathMode(void*, int* mode) { return give(mode, 0); }
int cublasGetPointerMode_v2(void*, int* mode) { return give(mode, 0); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
    return give(found, 1);
}

}  // extern "C"
