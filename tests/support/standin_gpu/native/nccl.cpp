// Implements libnccl for one machine. Each pair of ranks has pipes in shared memory, and every operation is a set of
// transfers over those.
//
// A call only queues work on its stream. Work that meets another kind or size, or nobody, spins until it is aborted.
#include <nccl.h>
#include <signal.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "standin.hpp"

using namespace standin;

namespace {

constexpr size_t PIPE_BYTES = 1 << 20;  // Whoever only sends may run so far ahead.
constexpr int MOST_RANKS = 8;

enum Kind : size_t { TRANSFER, ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE, GATHER };
enum Direction { SEND, RECEIVE };

struct Pipe {
    std::atomic<size_t> written, read;
    char bytes[PIPE_BYTES];
};

// What a rank tells the others as they meet.
struct Member {
    int pid, colour, key;
};

struct Shared {
    std::atomic<int> arrived;
    Member members[MOST_RANKS];
    Pipe for_transfers[MOST_RANKS][MOST_RANKS], for_collectives[MOST_RANKS][MOST_RANKS];  // By sender, then receiver.
};

struct Header {
    size_t kind, size;

    bool operator==(const Header&) const = default;
};

// One end of a message, which is a header and then the data.
struct Transfer {
    Pipe* pipe;
    Direction direction;
    Header header;
    char* data;
    size_t moved = 0;
    Header heard = {};

    bool is_done() const { return moved == sizeof header + header.size; }

    void advance() {
        if (moved < sizeof header)
            moved += move((char*)(direction == SEND ? &header : &heard) + moved, sizeof header - moved);
        if (moved < sizeof header || (direction == RECEIVE && heard != header)) return;
        size_t offset = moved - sizeof header;
        moved += move(data + offset, header.size - offset);
    }

    // Moves as many of these bytes as the pipe allows now, and returns their number.
    size_t move(char* own, size_t wanted) {
        auto& position = direction == SEND ? pipe->written : pipe->read;
        for (size_t done = 0;;) {
            size_t filled = pipe->written - pipe->read, at = position % PIPE_BYTES;
            size_t size = std::min({direction == SEND ? PIPE_BYTES - filled : filled, PIPE_BYTES - at, wanted - done});
            if (!size) return done;
            if (direction == SEND) {
                memcpy(pipe->bytes + at, own + done, size);
            } else {
                memcpy(own + done, pipe->bytes + at, size);
            }
            position += size;
            done += size;
        }
    }
};

}  // namespace

struct ncclComm {
    std::string name;
    Shared* shared;
    int rank, size, splits = 0;
    std::atomic<size_t> issued{0}, finished{0};  // Its kernels run in order, whatever their streams.
    std::atomic<bool> aborted{false};
};

namespace {

// What one group of calls does on one stream.
struct Kernel {
    cudaStream_t stream;
    ncclComm* comm;
    std::vector<Transfer> transfers;
    std::vector<Work> afterwards;
    size_t turn = 0;

    void send(int peer, Kind kind, const void* data, size_t size) {
        transfers.push_back({pipe(kind, comm->rank, peer), SEND, {kind, size}, host(data)});
    }

    void receive(int peer, Kind kind, void* data, size_t size) {
        transfers.push_back({pipe(kind, peer, comm->rank), RECEIVE, {kind, size}, host(data)});
    }

    Pipe* pipe(Kind kind, int from, int to) const {
        return &(kind == TRANSFER ? comm->shared->for_transfers : comm->shared->for_collectives)[from][to];
    }

    // Returns whether all its transfers are done. Each end of a pipe serves them in order.
    bool advance() {
        std::vector<std::pair<Pipe*, Direction>> busy;
        for (auto& each : transfers) {
            if (std::count(busy.begin(), busy.end(), std::pair(each.pipe, each.direction))) continue;
            each.advance();
            if (!each.is_done()) busy.emplace_back(each.pipe, each.direction);
        }
        return busy.empty();
    }

    void operator()() {
        Spinning spinning;
        wait_napping([&] { return comm->aborted || (comm->finished == turn && advance()); });
        if (!comm->aborted)
            for (auto& step : afterwards) step();
        comm->finished++;
    }
};

thread_local int group_depth;
thread_local std::deque<Kernel> grouped;

// One call, which is a group by itself unless it is in one.
struct Call {
    Kernel* kernel;

    Call(const char* name, ncclComm* comm, cudaStream_t stream) {
        count(name);
        ncclGroupStart();
        auto is_same = [&](const Kernel& each) { return each.comm == comm && each.stream == stream; };
        auto found = std::find_if(grouped.begin(), grouped.end(), is_same);
        kernel = found != grouped.end() ? &*found : &grouped.emplace_back(Kernel{stream, comm});
    }
    ~Call() { ncclGroupEnd(); }
    Kernel* operator->() { return kernel; }
};

size_t width(ncclDataType_t type) {
    switch (type) {
        case ncclFloat16:
        case ncclBfloat16: return 2;
        case ncclInt32:
        case ncclUint32:
        case ncclFloat32: return 4;
        case ncclInt64:
        case ncclUint64:
        case ncclFloat64: return 8;
        default: return 1;
    }
}

template <class Number>
Number combine(ncclRedOp_t op, Number left, Number right) {
    switch (op) {
        case ncclMax: return std::max(left, right);
        case ncclMin: return std::min(left, right);
        case ncclProd: return left * right;
        default: return left + right;
    }
}

template <class Stored, class Sum = Stored>
void reduce(const char* parts, char* out, size_t count, int ranks, ncclRedOp_t op) {
    for (size_t i = 0; i < count; i++) {
        Sum sum = ((Stored*)parts)[i];
        for (int rank = 1; rank < ranks; rank++) sum = combine<Sum>(op, sum, ((Stored*)parts)[rank * count + i]);
        ((Stored*)out)[i] = op == ncclAvg ? Sum(sum / ranks) : sum;
    }
}

auto reducer_for(ncclDataType_t type) {
    switch (type) {
        case ncclFloat16: return reduce<__half, float>;
        case ncclBfloat16: return reduce<__nv_bfloat16, float>;
        case ncclFloat32: return reduce<float>;
        case ncclFloat64: return reduce<double>;
        case ncclInt32:
        case ncclUint32: return reduce<int32_t>;
        case ncclInt64:
        case ncclUint64: return reduce<int64_t>;
        case ncclInt8: return reduce<int8_t>;
        default: return reduce<uint8_t>;
    }
}

// Takes a part from every rank, and reduces them in the order of the ranks.
void receive_reduced(Call& call, Kind kind, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op) {
    size_t size = count * width(type);
    int ranks = call->comm->size;
    std::shared_ptr<char[]> parts(new char[size * ranks]);
    for (int peer = 0; peer < ranks; peer++) call->receive(peer, kind, &parts[peer * size], size);
    call->afterwards.push_back([=] { reducer_for(type)(parts.get(), host(out), count, ranks, op); });
}

// Blocks until all ranks have come.
Shared* meet(const std::string& name, int size, int rank, int colour = 0, int key = 0) {
    auto* shared = (Shared*)map_file("nccl-" + name, sizeof(Shared));
    shared->members[rank] = {getpid(), colour, key};
    shared->arrived++;
    wait_napping([&] { return shared->arrived >= size; });
    return shared;
}

ncclResult_t join(ncclComm_t* comm, const std::string& name, int size, int rank) {
    if (size > MOST_RANKS) return ncclInvalidArgument;
    *comm = new ncclComm{name, meet(name, size, rank), rank, size};
    return ncclSuccess;
}

bool has_lost_a_peer(const ncclComm* comm) {
    auto is_gone = [](const Member& member) { return kill(member.pid, 0) != 0; };
    return std::any_of(comm->shared->members, comm->shared->members + comm->size, is_gone);
}

// Stores a call's result, and returns success.
template <class Result, class Value>
ncclResult_t give(Result* out, Value value) {
    *out = value;
    return ncclSuccess;
}

}  // namespace

// Communicators.

ncclResult_t ncclGetVersion(int* version) { return give(version, NCCL_VERSION_CODE); }
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { return give(size, comm->size); }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { return give(rank, comm->rank); }
const char* ncclGetLastError(ncclComm_t) { return ""; }

const char* ncclGetErrorString(ncclResult_t result) {
    if (result == ncclRemoteError) return "remote process exited or there was a network error";
    return result == ncclSuccess ? "no error" : "not supported by the stand-in";
}

// Over NVLink a dead peer is silent. Over a network, an operation that waits for it fails.
// A test breaks the network itself by making the file `nccl-error`.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
    static const bool over_network = setting("STANDIN_NETWORK", 0);
    bool has_failed = over_network && comm->finished < comm->issued && has_lost_a_peer(comm);
    has_failed |= access((folder() + "/nccl-error").c_str(), F_OK) == 0;
    return give(error, has_failed ? ncclRemoteError : ncclSuccess);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    unsigned long number;
    if (getrandom(&number, sizeof number, 0) < 0) return ncclSystemError;
    *id = {};
    snprintf(id->internal, sizeof id->internal, "%lx", number);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
    return join(comm, id.internal, size, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
    return join(comm, id.internal, size, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int key, ncclComm_t* part, ncclConfig_t*) {
    std::string name = comm->name + "." + std::to_string(comm->splits++);
    const Member* members = meet(name, comm->size, comm->rank, colour, key)->members;
    if (colour == NCCL_SPLIT_NOCOLOR) return give(part, nullptr);
    int size = 0, rank = 0;
    for (int peer = 0; peer < comm->size; peer++) {
        if (members[peer].colour != colour) continue;
        size++;
        if (std::pair(members[peer].key, peer) < std::pair(key, comm->rank)) rank++;
    }
    return join(part, name + "-" + std::to_string(colour), size, rank);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    wait_napping([&] { return comm->finished == comm->issued; });
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommFinalize(comm); }

// After a time-out torch aborts twice, the second time with no communicator.
ncclResult_t ncclCommAbort(ncclComm_t comm) { return comm ? give(&comm->aborted, true) : ncclSuccess; }

// Groups of calls.

ncclResult_t ncclGroupStart() { return give(&group_depth, group_depth + 1); }

ncclResult_t ncclGroupEnd() {
    if (--group_depth > 0) return ncclSuccess;
    for (; !grouped.empty(); grouped.pop_front()) {
        Kernel& kernel = grouped.front();
        if (resolve(kernel.stream)->capture) {
            fputs("standin: NCCL in a graph is not supported\n", stderr);
            abort();
        }
        kernel.turn = kernel.comm->issued++;
        enqueue(kernel.stream, kernel);
    }
    return ncclSuccess;
}

// Operations.

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    Call(__func__, comm, stream)->send(peer, TRANSFER, in, count * width(type));
    return ncclSuccess;
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    Call(__func__, comm, stream)->receive(peer, TRANSFER, out, count * width(type));
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    Call call(__func__, comm, stream);
    for (int peer = 0; peer < comm->size; peer++) call->send(peer, ALL_REDUCE, in, count * width(type));
    receive_reduced(call, ALL_REDUCE, out, count, type, op);
    return ncclSuccess;
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    Call call(__func__, comm, stream);
    call->send(root, REDUCE, in, count * width(type));
    if (comm->rank == root) receive_reduced(call, REDUCE, out, count, type, op);
    return ncclSuccess;
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    Call call(__func__, comm, stream);
    size_t size = count * width(type);
    for (int peer = 0; peer < comm->size; peer++) call->send(peer, REDUCE_SCATTER, (char*)in + peer * size, size);
    receive_reduced(call, REDUCE_SCATTER, out, count, type, op);
    return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    Call call(__func__, comm, stream);
    size_t size = count * width(type);
    for (int peer = 0; peer < comm->size; peer++) {
        call->send(peer, ALL_GATHER, in, size);
        call->receive(peer, ALL_GATHER, (char*)out + peer * size, size);
    }
    return ncclSuccess;
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
    Call call(__func__, comm, stream);
    size_t size = count * width(type);
    call->send(root, GATHER, in, size);
    if (comm->rank == root)
        for (int peer = 0; peer < comm->size; peer++) call->receive(peer, GATHER, (char*)out + peer * size, size);
    return ncclSuccess;
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
    Call call(__func__, comm, stream);
    size_t size = count * width(type);
    for (int peer = 0; peer < comm->size; peer++) {
        call->send(peer, TRANSFER, (char*)in + peer * size, size);
        call->receive(peer, TRANSFER, (char*)out + peer * size, size);
    }
    return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    Call call(__func__, comm, stream);
    size_t size = count * width(type);
    if (comm->rank == root)
        for (int peer = 0; peer < comm->size; peer++) call->send(peer, BROADCAST, in, size);
    call->receive(root, BROADCAST, out, size);
    return ncclSuccess;
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    return ncclBroadcast(data, data, count, type, root, comm, stream);
}

// Newer versions have each of these with one more argument at the end, which the callee may ignore.
#define WITH_CONFIG(name) asm(".globl " #name "Config\n.set " #name "Config, " #name)

WITH_CONFIG(ncclAllReduce);
WITH_CONFIG(ncclReduce);
WITH_CONFIG(ncclReduceScatter);
WITH_CONFIG(ncclAllGather);
WITH_CONFIG(ncclGather);
WITH_CONFIG(ncclAlltoAll);
WITH_CONFIG(ncclBroadcast);
