// NCCL's behaviour on the CPU, as a c10d backend that torch's own hook records under the name `nccl2`.
//
// As in NCCL:
// - A call returns at once. A group's operations run in order, each after those that the calling stream waited for.
// - Operations pair up by order. Those of different kinds or sizes never end. A barrier is an all-reduce of one float.
// - Whoever only sends, such as a broadcast's root, is done as soon as a small message is in the peer's buffer.
// - A batch of sends and receives ends as a whole, and tags are ignored.
// - The thread spins later: at a synchronisation, in a barrier, in `shutdown`, or in a launch once the queue is full.
// - The recorder hears of an ending from an unnamed watchdog, once a second, which also aborts at the time-out.
//
// Not as in NCCL: torch's CPU kernels cannot be queued. One that needs an operation's result waits for it, as if the
// queue were full, so results are exact. With LAUNCH_QUEUE set, that many run on stale data instead, once the operation
// has taken a second. `backward()` runs on the calling thread, and each thread has a stream of its own.
// Messages are files in the folder SIMULATED_NCCL, beside each GPU's readings for NVML.

#include <dlfcn.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <deque>
#include <iostream>

#include "device.hpp"

namespace {

using Handle = c10::intrusive_ptr<c10d::Work>;

void reduce_into(const Tensor& result, const Tensors& parts, const c10d::ReduceOp& how) {
    using Kind = c10d::ReduceOp;
    auto all = at::stack(parts);
    auto value = how == Kind::MAX ? all.amax(0) : how == Kind::MIN ? all.amin(0) : how == Kind::PRODUCT ? all.prod(0) : all.sum(0);
    result.copy_((how == Kind::AVG ? value / int64_t(parts.size()) : value).view(result.sizes()));
}

struct Work : c10d::Work {
    Op op;
    bool blocks;

    explicit Work(Op op, bool blocks = false) : op(std::move(op)), blocks(blocks) {}
    bool isCompleted() override { return op->done; }
    bool isSuccess() const override { return true; }
    Tensors result() override { return op->results; }
    bool hasFutureResult() const override { return true; }
    c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override { return op->outcome; }

    void synchronize() override {
        prune(stream);
        stream.push_back(op);
    }

    bool wait(std::chrono::milliseconds timeout) override {
        for (auto until = Clock::now() + timeout; timeout.count() && !op->done; usleep(1000))
            TORCH_CHECK_WITH(DistBackendError, Clock::now() < until, "NCCL operation timed out");
        synchronize();
        if (blocks) spin(stream);
        return true;
    }

    // A CUDA future is complete at once, and makes whoever uses its value wait on the stream.
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
        auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
        future->markCompleted(op->results);
        synchronize();
        return future;
    }
};

// What a backend shares with its threads, which outlive it.
struct Communicator {
    std::mutex mutex;
    std::condition_variable wake;
    std::deque<Op> queued, unreported;
    std::string log_prefix;
    std::chrono::milliseconds timeout;

    void progress() {
        pthread_setname_np(pthread_self(), "NCCL Progress 0");
        on_device = true;
        c10::InferenceMode no_versions;
        for (;;) {
            std::unique_lock lock(mutex);
            wake.wait(lock, [&] { return !queued.empty(); });
            auto& op = *new Op(queued.front());  // freeing a tensor here could need the GIL
            queued.pop_front();
            lock.unlock();
            carry_out(*op);
        }
    }

    void report_endings() {
        std::lock_guard lock(mutex);
        for (; !unreported.empty() && unreported.front()->done; unreported.pop_front())
            unreported.front()->outcome->markCompleted(c10::IValue(uint8_t(c10d::WorkResult::SUCCESS)));
        auto waited = unreported.empty() ? 0ms : duration_cast<std::chrono::milliseconds>(Clock::now() - unreported.front()->issued);
        if (waited > timeout) {
            std::cerr << log_prefix << "Operation timed out after " << waited.count() << " ms" << std::endl;
            abort();
        }
    }
};

class Backend : public c10d::Backend {
    std::string folder;
    c10::intrusive_ptr<Options> options;
    Communicator& shared = *new Communicator;
    uint64_t collectives = 0;
    std::map<std::pair<int, int>, int> transfers;
    Op batch;

    Op begin(const std::string& kind, const Tensors& inputs, const Tensors& results) {
        auto op = std::make_shared<Operation>();
        op->kind = kind, op->touched = inputs, op->results = results;
        op->touched.insert(op->touched.end(), results.begin(), results.end());
        collectives++;
        return op;
    }

    std::string path(const Op& op, int from, int to) {
        auto number = op->kind == "transfer" ? c10::str("p", transfers[{from, to}]++) : c10::str("c", collectives);
        return c10::str(folder, "/", number, "-", from, "-", to);
    }

    void give(const Op& op, int peer, const Tensor& data) { op->sends.push_back({peer, data, path(op, rank_, peer)}); }
    void take(const Op& op, int peer, const Tensor& data) { op->receives.push_back({peer, data, path(op, peer, rank_)}); }

    void take_reduced(const Op& op, const Tensor& result, const c10d::ReduceOp& how) {
        Tensors parts;
        for (int peer = 0; peer < size_; peer++) {
            parts.push_back(at::empty(result.sizes(), result.options()));
            take(op, peer, parts.back());
        }
        op->finish = [=] { reduce_into(result, parts, how); };
    }

    Handle exchange(const std::string& kind, const Tensors& outputs, const Tensors& inputs, bool is_async, Tensors results = {}) {
        auto op = begin(kind, inputs, results.empty() ? outputs : results);
        for (int peer = 0; peer < size_; peer++) {
            if (!inputs.empty()) give(op, peer, inputs[inputs.size() > 1 ? peer : 0]);
            if (!outputs.empty()) take(op, peer, outputs[peer]);
        }
        return launch(op, is_async);
    }

    Handle launch(const Op& op, bool is_async, bool blocks = false) {
        shared.report_endings();
        auto work = c10::make_intrusive<Work>(op, blocks);
        {
            std::scoped_lock lock(device.mutex, shared.mutex);
            op->after = stream;
            device.unfinished.push_back(op), device.issued++;
            shared.queued.push_back(op), shared.unreported.push_back(op);
        }
        shared.wake.notify_one();
        if (!is_async) work->synchronize();
        return work;
    }

    Handle transfer(Tensor& data, int peer, bool sends) {
        auto op = batch ? batch : std::make_shared<Operation>();
        op->kind = "transfer", op->touched.push_back(data), op->results.push_back(data);
        sends ? give(op, peer, data) : take(op, peer, data);
        return batch ? Handle(c10::make_intrusive<Work>(op)) : launch(op, true);
    }

    Tensors chunks(const Tensor& whole) { return whole.detach().view({size_, -1}).unbind(); }

public:
    explicit Backend(const c10d::DistributedBackendOptions& given) : c10d::Backend(given.group_rank, given.group_size) {
        auto timeout = duration_cast<std::chrono::milliseconds>(given.timeout);
        options = c10::make_intrusive<Options>("nccl2", timeout);
        std::string root = getenv("SIMULATED_NCCL"), pattern = root + "/group-XXXXXX";
        if (rank_ == 0) given.store->set("folder", std::string(mkdtemp(pattern.data())));
        given.store->set(c10::str("here", rank_), std::string("yes"));
        for (int peer = 0; peer < size_; peer++) given.store->wait({c10::str("here", peer)}, timeout);
        folder = given.store->get_to_str("folder");
        shared.timeout = timeout;
        shared.log_prefix = c10::str("[E WorkNCCL.cpp] [TC][rank=", rank_, "][name=", given.group_id, "] ");
        std::thread([&own = shared] { own.progress(); }).detach();
        std::thread([&own = shared] { for (;; sleep(1)) own.report_endings(); }).detach();
        static std::once_flag started;
        std::call_once(started, [&] {
            device.owner = getpid();
            at::addGlobalCallback(at::RecordFunctionCallback(before_launch).needsInputs(true));
            std::thread(report_load, c10::str(root, "/", rank_)).detach();
            void* driver = dlopen((root + "/driver/libcuda.so.1").c_str(), RTLD_NOW);
            reinterpret_cast<void (*)(int)>(dlsym(driver, "use"))(rank_);
        });
    }

    const std::string getBackendName() const override { return "nccl2"; }
    c10::intrusive_ptr<Options> getBackendOptions() override { return options; }
    uint64_t getSequenceNumberForGroup() override { return collectives; }
    void setSequenceNumberForGroup() override {}
    bool supportsCoalescing() const override { return true; }
    void startCoalescing() override { batch = std::make_shared<Operation>(); }
    Handle endCoalescing() override { return launch(std::exchange(batch, nullptr), true); }
    Handle send(Tensors& data, int peer, int) override { return transfer(data[0], peer, true); }
    Handle recv(Tensors& data, int peer, int) override { return transfer(data[0], peer, false); }

    // Destroying a communicator waits for its own operations, and for the other members on the node.
    void shutdown() override {
        std::unique_lock lock(shared.mutex);
        std::vector<Op> own(shared.unreported.begin(), shared.unreported.end());
        lock.unlock();
        spin(own);
        shared.report_endings();
        publish(c10::str(folder, "/left-", rank_), "");
        for (int peer = 0; peer < size_; peer++)
            while (access(c10::str(folder, "/left-", peer).c_str(), F_OK)) usleep(1000);
    }

    Handle allreduce(Tensors& data, const c10d::AllreduceOptions& how) override {
        auto op = begin("all_reduce", data, data);
        for (int peer = 0; peer < size_; peer++) give(op, peer, data[0]);
        take_reduced(op, data[0], how.reduceOp);
        return launch(op, how.asyncOp);
    }

    Handle barrier(const c10d::BarrierOptions&) override {
        auto op = begin("all_reduce", {}, {});
        for (int peer = 0; peer < size_; peer++) give(op, peer, at::zeros(1)), take(op, peer, at::zeros(1));
        return launch(op, false, true);
    }

    Handle reduce(Tensors& data, const c10d::ReduceOptions& how) override {
        auto op = begin("reduce", data, data);
        give(op, how.rootRank, data[0]);
        if (rank_ == how.rootRank) take_reduced(op, data[0], how.reduceOp);
        return launch(op, how.asyncOp);
    }

    Handle broadcast(Tensors& data, const c10d::BroadcastOptions& how) override {
        auto op = begin("broadcast", data, data);
        for (int peer = 0; peer < size_ && rank_ == how.rootRank; peer++) give(op, peer, data[0]);
        take(op, how.rootRank, data[0]);
        return launch(op, how.asyncOp);
    }

    Handle gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& how) override {
        auto op = begin("gather", inputs, rank_ == how.rootRank ? outputs[0] : Tensors());
        give(op, how.rootRank, inputs[0]);
        for (int peer = 0; peer < size_ && rank_ == how.rootRank; peer++) take(op, peer, outputs[0][peer]);
        return launch(op, how.asyncOp);
    }

    Handle scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& how) override {
        auto op = begin("scatter", rank_ == how.rootRank ? inputs[0] : Tensors(), outputs);
        for (int peer = 0; peer < size_ && rank_ == how.rootRank; peer++) give(op, peer, inputs[0][peer]);
        take(op, how.rootRank, outputs[0]);
        return launch(op, how.asyncOp);
    }

    Handle allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& how) override {
        return exchange("all_gather", outputs[0], inputs, how.asyncOp);
    }

    Handle all_gather_single(Tensor& output, Tensor& input, const c10d::AllgatherOptions& how) override {
        return exchange("all_gather", chunks(output), {input}, how.asyncOp, {output});
    }

    Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& how) override {
        return exchange("all_to_all", outputs, inputs, how.asyncOp);
    }

    Handle all_to_all_single(Tensor& output, Tensor& input, std::vector<int64_t>& output_sizes, std::vector<int64_t>& input_sizes, const c10d::AllToAllOptions& how) override {
        auto split = [&](Tensor& whole, auto& sizes) { return sizes.empty() ? chunks(whole) : whole.detach().split_with_sizes(sizes); };
        return exchange("all_to_all", split(output, output_sizes), split(input, input_sizes), how.asyncOp, {output});
    }

    Handle reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ReduceScatterOptions& how) override {
        auto op = begin("reduce_scatter", inputs[0], outputs);
        for (int peer = 0; peer < size_; peer++) give(op, peer, inputs[0][peer]);
        take_reduced(op, outputs[0], how.reduceOp);
        return launch(op, how.asyncOp);
    }

    Handle reduce_scatter_single(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& how) override {
        Tensors outputs{output};
        std::vector<Tensors> inputs{chunks(input)};
        return reduce_scatter(outputs, inputs, how);
    }

    // DTensor calls these two with one tensor each.
    Handle all_gather_single_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& how) override {
        TORCH_CHECK(inputs.size() == 1, "not simulated");
        return all_gather_single(outputs[0], inputs[0], how);
    }

    Handle reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& how) override {
        TORCH_CHECK(inputs.size() == 1, "not simulated");
        return reduce_scatter_single(outputs[0], inputs[0], how);
    }
};

}  // namespace

PYBIND11_MODULE(simulated_nccl_backend, module) {
    module.def("create", [](const c10d::DistributedBackendOptions& options, pybind11::handle) {
        pybind11::gil_scoped_release released;
        return c10::intrusive_ptr<c10d::Backend>(c10::make_intrusive<Backend>(options));
    });
}
