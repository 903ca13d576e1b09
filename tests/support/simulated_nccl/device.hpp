// The simulated GPU beneath backend.cpp: its streams, its queue of kernels, its transfers and its readings.

#pragma once

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include <fstream>
#include <thread>

namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr size_t BUFFER_BYTES = 1 << 19;
constexpr int SET_UP = 8;  // operations, among them those by which DDP compares its models

struct Message {
    int peer;
    Tensor data;
    std::string path;
};

struct Operation {
    std::string kind;
    std::vector<Message> sends, receives;
    Tensors touched, results;
    std::function<void()> finish = [] {};
    std::vector<std::shared_ptr<Operation>> after;
    std::atomic<bool> done = false;
    Clock::time_point issued = Clock::now();
    c10::intrusive_ptr<c10::ivalue::Future> outcome = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
};
using Op = std::shared_ptr<Operation>;

// Never destroyed, as threads outlive `main`.
struct Device {
    std::mutex mutex;
    std::vector<Op> unfinished;
    std::atomic<int> waiting = 0, finished = 0;
    int issued = 0, launched = 0, queue = getenv("LAUNCH_QUEUE") ? atoi(getenv("LAUNCH_QUEUE")) : 0;
    pid_t owner = getpid();
} &device = *new Device;

thread_local std::vector<Op> stream;  // the operations that this thread's stream waits for
thread_local bool on_device = false;

void prune(std::vector<Op>& ops) {
    std::erase_if(ops, [](const Op& op) { return op->done.load(); });
}

void spin(const std::vector<Op>& ops, Clock::time_point until = Clock::time_point::max()) {
    std::optional<pybind11::gil_scoped_release> released;
    if (!ops.empty() && PyGILState_Check()) released.emplace();
    for (auto& op : ops)
        while (!op->done && Clock::now() < until) sched_yield();
}

bool touches(const Op& op, const Tensor& tensor) {
    if (!tensor.defined() || !tensor.has_storage()) return false;
    return std::ranges::any_of(op->touched, [&](auto& own) { return own.storage().is_alias_of(tensor.storage()); });
}

bool is_view(const at::RecordFunction& call) {
    auto schema = call.operator_schema();
    auto alias = schema && !schema->returns().empty() ? schema->returns()[0].alias_info() : nullptr;
    return alias && !alias->isWrite();
}

// Runs before each of torch's operators. `resolve_conj` is the only one that `tolist()` and `numpy()` call.
std::unique_ptr<at::ObserverContext> before_launch(const at::RecordFunction& call) {
    std::string_view name = call.name();
    if (on_device || !name.starts_with("aten::") || getpid() != device.owner) return nullptr;
    bool syncs = name == "aten::_local_scalar_dense" || name == "aten::resolve_conj";
    std::unique_lock lock(device.mutex);
    prune(device.unfinished);
    if (device.unfinished.empty()) device.launched = 0;
    if (device.unfinished.empty() || (!syncs && is_view(call))) return nullptr;
    Tensors inputs;
    for (auto& input : call.inputs()) {
        if (input.isTensor()) inputs.push_back(input.toTensor());
        if (input.isTensorList()) std::ranges::copy(input.toTensorVector(), std::back_inserter(inputs));
    }
    std::vector<Op> awaited = syncs ? stream : std::vector<Op>();
    for (auto& op : device.unfinished)
        if (std::ranges::any_of(inputs, [&](auto& input) { return touches(op, input); })) awaited.push_back(op);
    bool has_room = !syncs && !awaited.empty() && device.issued > SET_UP && device.launched++ < device.queue;
    lock.unlock();
    spin(awaited, has_room ? awaited[0]->issued + 1s : Clock::time_point::max());
    return nullptr;
}

void publish(const std::string& path, const std::string& text) {
    std::ofstream(path + ".new", std::ios::binary) << text;
    rename((path + ".new").c_str(), path.c_str());
}

// The readings are those of an H100: spinning in NCCL, in matrix products, and idle.
void report_load(std::string stem) {
    pthread_setname_np(pthread_self(), "cuda-EvtHandlr");
    for (int waited = 0;; std::this_thread::sleep_for(200ms)) {
        bool works = device.finished.exchange(0);
        waited = device.waiting && !works ? waited + 1 : 0;
        publish(stem + ".rates", waited ? "100 0" : works ? "100 45" : "0 0");
        publish(stem + ".power_mw", waited ? "127000" : works ? "600000" : "110000");
    }
}

std::string header(const Operation& op, const Tensor& data) {
    return op.kind + " " + std::to_string(data.nbytes()) + "\n";
}

bool try_receive(const Operation& op, const Message& message) {
    std::ifstream file(message.path, std::ios::binary);
    std::string first;
    if (!std::getline(file, first) || first + "\n" != header(op, message.data)) return false;
    auto arrived = at::empty(message.data.sizes(), message.data.options());
    file.read(static_cast<char*>(arrived.data_ptr()), arrived.nbytes());
    message.data.copy_(arrived);
    return !unlink(message.path.c_str());
}

void carry_out(Operation& op) {
    for (auto& earlier : std::exchange(op.after, {}))
        while (!earlier->done) usleep(200);
    device.waiting++;
    for (auto& message : op.sends) {
        auto data = message.data.contiguous();
        publish(message.path, header(op, data) + std::string(static_cast<char*>(data.data_ptr()), data.nbytes()));
    }
    auto is_sent = [](auto& message) { return message.data.nbytes() <= BUFFER_BYTES || access(message.path.c_str(), F_OK); };
    for (int round = 0;; usleep(++round < 500 ? 100 : 5000)) {
        std::erase_if(op.receives, [&](auto& message) { return try_receive(op, message); });
        if (op.receives.empty() && std::ranges::all_of(op.sends, is_sent)) break;
    }
    op.finish();
    device.waiting--, device.finished++;
    op.done = true;
}

}  // namespace
