// Implements the GPUs themselves: their contexts, streams and memory.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <map>
#include <sstream>
#include <thread>

#include "standin.hpp"

namespace standin {
namespace {

constexpr size_t PAGE = 2 << 20;

struct State {
    std::recursive_mutex lock;
    std::vector<int> visible;
    Context contexts[MOST_GPUS];
    std::map<const void*, size_t> allocated;
    std::map<std::string, long> counts;
    size_t next_address = 0, used = 0;
};

// It is never destroyed, because streams and torch's destructors go on while the process exits.
State& state = *new State;

// The first MEMORY bytes fault when the host touches them, and the next as many hold their contents.
char* device_memory;
std::atomic<bool> started, forked;
thread_local Load* served;

std::vector<int> visible_gpus() {
    std::vector<int> found;
    if (const char* chosen = getenv("CUDA_VISIBLE_DEVICES")) {
        std::istringstream list(chosen);
        for (int gpu; list >> gpu && gpu >= 0 && gpu < gpu_count(); list.ignore()) found.push_back(gpu);
    } else {
        for (int gpu = 0; gpu < gpu_count(); gpu++) found.push_back(gpu);
    }
    return found;
}

void serve(CUstream_st* stream) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    pthread_setname_np(pthread_self(), "cuda-stream");
    served = state.contexts[stream->device].load;
    for (;; stream->done++) {
        std::unique_lock guard(stream->lock);
        stream->filled.wait(guard, [&] { return !stream->queue.empty(); });
        Work work = std::move(stream->queue.front());
        stream->queue.pop_front();
        guard.unlock();
        work();
        served->worked_at_ns = now_ns();
    }
}

bool is_torchs_watchdog() {
    char name[16];
    return !pthread_getname_np(pthread_self(), name, sizeof name) && !strncmp(name, "pt_nccl", 7);
}

}  // namespace

Spinning::Spinning() { served->spinning++; }
Spinning::~Spinning() { served->spinning--; }

int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
int gpu_count() { return std::min(setting("STANDIN_GPUS", 2), MOST_GPUS); }
std::string folder() { return getenv("STANDIN_DIR"); }
int64_t now_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

void* map_file(const std::string& name, size_t size) {
    int file = open((folder() + "/" + name).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, size)) {
        perror("standin");
        abort();
    }
    void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return mapped;
}

void count(const std::string& call) {
    static const bool is_wanted = setting("STANDIN_COUNT", 0);
    if (!is_wanted || is_torchs_watchdog()) return;
    std::lock_guard guard(state.lock);
    state.counts[call]++;
}

bool start() {
    if (started) return !forked;
    std::lock_guard guard(state.lock);
    if (started) return true;
    state.visible = visible_gpus();
    device_memory = (char*)mmap(nullptr, 2 * MEMORY, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    return started = true;
}

bool is_ready() { return started && !forked; }
const std::vector<int>& visible() { return state.visible; }
Context* contexts() { return state.contexts; }

int& current_device() {
    static thread_local int ordinal;
    return ordinal;
}

Context& context() {
    Context& found = state.contexts[current_device()];
    if (found.exists()) return found;
    std::lock_guard guard(state.lock);
    if (found.exists()) return found;
    std::string gpu = std::to_string(state.visible.at(current_device()));
    count("context on GPU " + gpu);
    if (setting("STANDIN_LOG", 0))
        fprintf(stderr, "standin: pid %d, thread %d: context on GPU %s\n", getpid(), gettid(), gpu.c_str());
    found.default_stream = found.streams.emplace_back(new CUstream_st{current_device()});
    found.load = (Load*)map_file("gpu-" + gpu + "-" + std::to_string(getpid()), sizeof(Load));
    return found;
}

CUstream_st* new_stream() {
    std::lock_guard guard(state.lock);
    return context().streams.emplace_back(new CUstream_st{current_device()});
}

// CUDA has three handles for the default stream: 0, 1 and 2.
CUstream_st* resolve(CUstream_st* stream) { return uintptr_t(stream) > 2 ? stream : context().default_stream; }

std::vector<CUstream_st*> all_streams() {
    std::lock_guard guard(state.lock);
    return context().streams;
}

CUevent_st end_of(CUstream_st* stream) {
    stream = resolve(stream);
    return {stream, stream->issued, now_ns(), stream->capture};
}

void enqueue(CUstream_st* stream, Work work) {
    static const size_t room = setting("STANDIN_QUEUE", 1024);
    stream = resolve(stream);
    if (CUgraph_st* graph = stream->capture) return graph->work.push_back(std::move(work));
    wait_on_host([&] { return stream->issued - stream->done < room; });
    std::lock_guard guard(stream->lock);
    stream->queue.push_back(std::move(work));
    if (stream->issued++ == 0) std::thread(serve, stream).detach();
    stream->filled.notify_one();
}

void wait_on_host(const std::function<bool()>& is_done) {
    static const bool spins = setting("STANDIN_SPIN", 0);
    if (!spins) return wait_napping(is_done);
    while (!is_done()) sched_yield();
}

// The naps grow, so that a job that hangs costs next to nothing.
void wait_napping(const std::function<bool()>& is_done) {
    for (long turn = 0; !is_done(); turn++) usleep(turn < 200 ? 20 : turn < 1000 ? 500 : 5000);
}

// No address is used twice, so that a stale one shows.
void* allocate(size_t size) {
    std::lock_guard guard(state.lock);
    size = (size + PAGE - 1) / PAGE * PAGE;
    if (state.next_address + size > MEMORY) return nullptr;
    void* pointer = device_memory + state.next_address;
    mprotect(host(pointer), size, PROT_READ | PROT_WRITE);
    state.allocated[pointer] = size;
    state.next_address += size;
    state.used += size;
    return pointer;
}

void release(void* pointer) {
    std::lock_guard guard(state.lock);
    madvise(host(pointer), state.allocated[pointer], MADV_DONTNEED);
    state.used -= state.allocated[pointer];
    state.allocated.erase(pointer);
}

size_t memory_used() { return state.used; }
bool on_device(const void* pointer) { return device_memory && size_t((char*)pointer - device_memory) < MEMORY; }
char* host(const void* pointer) { return (char*)pointer + (on_device(pointer) ? MEMORY : 0); }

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

// Returns the calls that were made since it was last asked, as lines of "NUMBER NAME".
extern "C" const char* standin_counts() {
    static std::string text;
    std::lock_guard guard(state.lock);
    text.clear();
    for (auto& [call, number] : state.counts) text += std::to_string(number) + " " + call + "\n";
    state.counts.clear();
    return text.c_str();
}

// The stubs of cuBLAS's products call this.
extern "C" int standin_launch() { return launch(); }

}  // namespace standin
