// libnccl for one machine. Each pair of ranks has pipes in shared memory, and every operation is transfers over those.
//
// A call only queues work on its stream. Work that meets another kind or size, or nobody, spins until it is aborted.
#include <nccl.h>
#include <sys/random.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "standin.hpp"

using namespace standin;

namespace {

constexpr size_t PIPE = 1 << 20, MOST_RANKS = 8;  // whoever only sends may run a pipe's length ahead
enum Kind : size_t { TRANSFER, ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE, GATHER };

struct Pipe {
    std::atomic<size_t> written, read;
    char bytes[PIPE];
};

struct Shared {
    std::atomic<int> arrived;
    struct {
        int colour, key;
    } splits[MOST_RANKS];
    Pipe pipes[2][MOST_RANKS][MOST_RANKS];  // for transfers and for collectives; from; to
};

struct Header {
    size_t kind, size;
};

struct Transfer {
    Pipe* pipe;
    bool sends;
    Header header;
    char* data;
    size_t moved = 0;
    Header heard = {};

    bool is_done() const { return moved == sizeof header + header.size; }

    void advance() {
        while (!is_done()) {
            bool in_header = moved < sizeof header;
            if (!sends && !in_header && memcmp(&heard, &header, sizeof header)) return;
            char* own = in_header ? (char*)(sends ? &header : &heard) + moved : data + moved - sizeof header;
            auto& position = sends ? pipe->written : pipe->read;
            size_t filled = pipe->written - pipe->read, at = position % PIPE;
            size_t size = std::min(
                {sends ? PIPE - filled : filled, PIPE - at, sizeof header + (in_header ? 0 : header.size) - moved});
            if (!size) return;
            sends ? memcpy(pipe->bytes + at, own, size) : memcpy(own, pipe->bytes + at, size);
            position += size, moved += size;
        }
    }
};

}  // namespace

struct ncclComm {
    std::string name;
    Shared* shared;
    int rank, size, splits = 0;
    std::atomic<size_t> issued{0}, finished{0};  // its kernels run in order, whatever their streams
    std::atomic<bool> aborted{false};
};

namespace {

// What one group of calls does on one stream.
struct Kernel {
    cudaStream_t stream;
    ncclComm* comm;
    std::vector<Transfer> transfers;
    std::vector<std::function<void()>> afterwards;
    size_t turn = 0;

    void add(bool sends, int peer, Kind kind, const void* data, size_t size) {
        Pipe* pipe = &comm->shared->pipes[kind != TRANSFER][sends ? comm->rank : peer][sends ? peer : comm->rank];
        transfers.push_back({pipe, sends, {kind, size}, host(data)});
    }

    bool advance() {
        std::vector<std::pair<Pipe*, bool>> busy;  // each end of a pipe serves its transfers in order
        for (auto& each : transfers) {
            if (std::count(busy.begin(), busy.end(), std::pair(each.pipe, each.sends))) continue;
            each.advance();
            if (!each.is_done()) busy.emplace_back(each.pipe, each.sends);
        }
        return busy.empty();
    }

    void operator()() {
        Spinning spinning;
        wait_until([&] { return comm->aborted || (comm->finished == turn && advance()); }, false);
        if (!comm->aborted)
            for (auto& step : afterwards)
                step();
        comm->finished++;
    }
};

thread_local int depth;
thread_local std::deque<Kernel> grouped;

// One call, which is a group by itself unless it is in one.
struct Call {
    Kernel* kernel;

    Call(const char* name, ncclComm* comm, cudaStream_t stream) {
        count(name);
        ncclGroupStart();
        auto same =
            std::find_if(grouped.begin(), grouped.end(), [&](auto& k) { return k.comm == comm && k.stream == stream; });
        kernel = same != grouped.end() ? &*same : &grouped.emplace_back(Kernel{stream, comm});
    }
    ~Call() { ncclGroupEnd(); }
    Kernel* operator->() { return kernel; }
};

size_t width(ncclDataType_t type) {
    switch (type) {
        case ncclFloat16:
        case ncclBfloat16:
            return 2;
        case ncclInt32:
        case ncclUint32:
        case ncclFloat32:
            return 4;
        case ncclInt64:
        case ncclUint64:
        case ncclFloat64:
            return 8;
        default:
            return 1;
    }
}

template <class Stored, class Sum = Stored>
void fold(const char* parts, char* out, size_t count, int ranks, ncclRedOp_t op) {
    for (size_t i = 0; i < count; i++) {
        Sum sum = ((Stored*)parts)[i];
        for (int rank = 1; rank < ranks; rank++) {
            Sum next = ((Stored*)parts)[rank * count + i];
            sum = op == ncclMax    ? std::max(sum, next)
                  : op == ncclMin  ? std::min(sum, next)
                  : op == ncclProd ? sum * next
                                   : sum + next;
        }
        ((Stored*)out)[i] = op == ncclAvg ? Sum(sum / ranks) : sum;
    }
}

auto folder_for(ncclDataType_t type) {
    switch (type) {
        case ncclFloat16:
            return fold<__half, float>;
        case ncclBfloat16:
            return fold<__nv_bfloat16, float>;
        case ncclFloat32:
            return fold<float>;
        case ncclFloat64:
            return fold<double>;
        case ncclInt32:
        case ncclUint32:
            return fold<int32_t>;
        case ncclInt64:
        case ncclUint64:
            return fold<int64_t>;
        case ncclInt8:
            return fold<int8_t>;
        default:
            return fold<uint8_t>;
    }
}

// Takes a part from every rank, and reduces them in the order of the ranks.
void receive_reduced(Call& call, Kind kind, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op) {
    size_t size = count * width(type);
    int ranks = call->comm->size;
    std::shared_ptr<char[]> parts(new char[size * ranks]);
    for (int peer = 0; peer < ranks; peer++)
        call->add(false, peer, kind, &parts[peer * size], size);
    call->afterwards.push_back([=] { folder_for(type)(parts.get(), host(out), count, ranks, op); });
}

Shared* meet(const std::string& name, int size, const std::function<void(Shared*)>& before = [](Shared*) {}) {
    auto* shared = (Shared*)map_file("nccl-" + name, sizeof(Shared));
    before(shared);
    shared->arrived++;
    wait_until([&] { return shared->arrived >= size; }, false);
    return shared;
}

ncclResult_t join(ncclComm_t* comm, const std::string& name, int size, int rank) {
    if (size_t(size) > MOST_RANKS) return ncclInvalidArgument;
    *comm = new ncclComm{name, meet(name, size), rank, size};
    return ncclSuccess;
}

}  // namespace

#define OK return ncclSuccess
#define PEERS for (int peer = 0; peer < comm->size; peer++)

ncclResult_t ncclGetVersion(int* version) {
    *version = NCCL_VERSION_CODE;
    OK;
}
const char* ncclGetErrorString(ncclResult_t result) { return result ? "not supported by the stand-in" : "no error"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
    *error = ncclSuccess;
    OK;
}  // as over NVLink: a dead peer is silent
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
    *size = comm->size;
    OK;
}
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
    *rank = comm->rank;
    OK;
}
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
    return join(comm, id.internal, size, rank);
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
    return join(comm, id.internal, size, rank);
}
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    wait_until([&] { return comm->finished == comm->issued; }, false);
    OK;
}
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommFinalize(comm); }
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (comm) comm->aborted = true;
    OK;
}  // after a time-out, torch aborts twice
ncclResult_t ncclGroupStart() {
    depth++;
    OK;
}

ncclResult_t ncclGroupEnd() {
    if (--depth) OK;
    for (; !grouped.empty(); grouped.pop_front()) {
        grouped.front().turn = grouped.front().comm->issued++;
        enqueue(grouped.front().stream, grouped.front());
    }
    OK;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    unsigned long number;
    *id = {};
    if (getrandom(&number, sizeof number, 0) < 0) return ncclSystemError;
    snprintf(id->internal, sizeof id->internal, "%lx", number);
    OK;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int key, ncclComm_t* part, ncclConfig_t*) {
    std::string name = comm->name + "." + std::to_string(comm->splits++);
    auto* told = meet(name, comm->size, [&](Shared* shared) { shared->splits[comm->rank] = {colour, key}; })->splits;
    if (*part = nullptr; colour == NCCL_SPLIT_NOCOLOR) OK;
    int size = 0, rank = 0;
    PEERS if (told[peer].colour == colour) size++, rank += std::pair(told[peer].key, peer) < std::pair(key, comm->rank);
    return join(part, name + "-" + std::to_string(colour), size, rank);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    Call(__func__, comm, stream)->add(true, peer, TRANSFER, in, count * width(type));
    OK;
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    Call(__func__, comm, stream)->add(false, peer, TRANSFER, out, count * width(type));
    OK;
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    Call call(__func__, comm, stream);
    PEERS call->add(true, peer, ALL_REDUCE, in, count * width(type));
    receive_reduced(call, ALL_REDUCE, out, count, type, op);
    OK;
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    Call call(__func__, comm, stream);
    call->add(true, root, REDUCE, in, count * width(type));
    if (comm->rank == root) receive_reduced(call, REDUCE, out, count, type, op);
    OK;
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    Call call(__func__, comm, stream);
    size_t size = count * width(type);
    PEERS call->add(true, peer, REDUCE_SCATTER, (char*)in + peer * size, size);
    receive_reduced(call, REDUCE_SCATTER, out, count, type, op);
    OK;
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    Call call(__func__, comm, stream);
    size_t size = count * width(type);
    PEERS call->add(true, peer, ALL_GATHER, in, size),
        call->add(false, peer, ALL_GATHER, (char*)out + peer * size, size);
    OK;
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
    Call call(__func__, comm, stream);
    size_t size = count * width(type);
    call->add(true, root, GATHER, in, size);
    if (comm->rank == root) PEERS call->add(false, peer, GATHER, (char*)out + peer * size, size);
    OK;
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
    Call call(__func__, comm, stream);
    size_t size = count * width(type);
    PEERS call->add(true, peer, TRANSFER, (char*)in + peer * size, size),
        call->add(false, peer, TRANSFER, (char*)out + peer * size, size);
    OK;
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    Call call(__func__, comm, stream);
    if (comm->rank == root) PEERS call->add(true, peer, BROADCAST, in, count * width(type));
    call->add(false, root, BROADCAST, out, count * width(type));
    OK;
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    return ncclBroadcast(data, data, count, type, root, comm, stream);
}

// Newer versions have each of these with one more argument at the end, which the callee may ignore.
#define WITH_CONFIG(name) asm(".globl " #name "Config\n.set " #name "Config, " #name);
WITH_CONFIG(ncclAllReduce)
WITH_CONFIG(ncclReduce) WITH_CONFIG(ncclReduceScatter) WITH_CONFIG(ncclAllGather) WITH_CONFIG(ncclGather)
    WITH_CONFIG(ncclAlltoAll) WITH_CONFIG(ncclBroadcast)
