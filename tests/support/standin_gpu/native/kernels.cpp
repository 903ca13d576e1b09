// Gives ATen's CUDA operators their results.
//
// The real operator runs, so its checks, allocations, copies, synchronisations and use of the generator are torch's
// own. Its kernel launches do nothing. If it made any, the CPU's operator is queued on the stream, over the same
// memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAGuard.h>

#include <utility>

#include "standin.hpp"

namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

template <class Change>
IValue each_tensor(const IValue& value, const Change& change) {
    if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value.toTensor();
    if (!value.isList()) return value;
    c10::impl::GenericList changed(value.toList().elementType());
    for (const IValue& element : value.toListRef()) changed.push_back(each_tensor(element, change));
    return changed;
}

// It holds no reference to the memory, so the caching allocator reuses that as early as it would on a GPU.
Tensor on_host(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
    auto options = tensor.options().device(at::kCPU);
    Tensor twin = at::from_blob(standin::host(tensor.data_ptr()), tensor.sizes(), tensor.strides(), options);
    twin._set_conj(tensor.is_conj());
    twin._set_neg(tensor.is_neg());
    return twin;
}

void store(const IValue& from, const IValue& to) {
    if (to.isList())
        for (size_t i = 0; i < to.toListRef().size(); i++) store(from.toListRef()[i], to.toListRef()[i]);
    if (!to.isTensor() || !to.toTensor().defined() || !from.toTensor().defined()) return;
    const Tensor &source = from.toTensor(), &target = to.toTensor();
    if (source.data_ptr() != target.data_ptr() && source.numel() == target.numel())
        target.copy_(source.reshape(target.sizes()));
}

void run_on_cpu(const c10::OperatorHandle& op, Stack& stack, const std::optional<at::Generator>& generator) {
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    if (op.schema().name() != "aten::native_dropout") return op.callBoxed(stack);
    Tensor input = stack[0].toTensor();  // The CPU's takes no generator, and would draw from the job's.
    double kept = 1 - stack[1].toDouble();
    Tensor mask = input.new_empty(input.sizes(), at::kBool).bernoulli_(kept, generator);
    stack = {input.mul(mask).mul_(1 / kept), mask};
}

// Takes the place of one CUDA operator.
struct Shadow : c10::OperatorKernel {
    c10::SafeKernelFunction real;
    bool sizes_need_values, is_random;

    explicit Shadow(const c10::OperatorHandle& op)
        : real(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)),
          sizes_need_values(op.schema().name() == "aten::nonzero" ||
                            op.schema().name().find("unique") != std::string::npos),
          is_random(op.hasTag(at::Tag::nondeterministic_seeded)) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
        const auto& schema = op.schema();
        Stack arguments(stack->end() - schema.arguments().size(), stack->end());
        if (sizes_need_values) return run_now(op, arguments, stack);
        int outer = std::exchange(standin::launches(), 0);
        real.callBoxed(op, keys, stack);
        if (!std::exchange(standin::launches(), outer)) return;
        TORCH_CHECK(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU), "standin: the CPU has no ",
                    schema.name());
        standin::count(schema.name());

        c10::impl::ForceDispatchKeyGuard plain({}, c10::autograd_dispatch_keyset_with_ADInplaceOrView);
        Stack results(stack->end() - schema.returns().size(), stack->end());
        at::Device device(at::kCUDA);
        auto twin = [&](const Tensor& tensor) {
            if (tensor.is_cuda()) device = tensor.device();
            return on_host(tensor);
        };
        for (IValue& each : arguments) each = each.isDevice() ? IValue(at::Device(at::kCPU)) : each_tensor(each, twin);
        for (IValue& each : results) each = each_tensor(each, twin);
        auto generator = is_random ? std::optional(seeded(schema, arguments, device)) : std::nullopt;
        c10::cuda::CUDAGuard on_its_device(device);  // The default stream is that of the current one.
        standin::enqueue(c10::cuda::getCurrentCUDAStream().stream(), [=]() mutable {
            try {
                run_on_cpu(op, arguments, generator);
                for (size_t i = 0; i < results.size(); i++) store(arguments[i], results[i]);
            } catch (const c10::Error& error) {
                fprintf(stderr, "standin: %s failed: %s\n", op.schema().name().c_str(), error.what_without_backtrace());
            }
        });
    }

    // The numbers follow from the CUDA generator's seed and offset, which the real operator has just advanced.
    static at::Generator seeded(const c10::FunctionSchema& schema, Stack& arguments, at::Device device) {
        auto place = schema.argumentIndexWithName("generator");
        bool given = place && arguments[*place].isGenerator();
        at::Generator cuda = given ? arguments[*place].toGenerator() : at::globalContext().defaultGenerator(device);
        uint64_t mixed = (cuda.current_seed() * 0x9E3779B97F4A7C15 + cuda.get_offset()) * 0xBF58476D1CE4E5B9;
        at::Generator cpu = at::detail::createCPUGenerator(mixed >> 32);
        if (place) arguments[*place] = cpu;
        return cpu;
    }

    // These wait for the stream on a GPU too.
    static void run_now(const c10::OperatorHandle& op, Stack arguments, Stack* stack) {
        at::Device device = arguments[0].toTensor().device();
        stack->resize(stack->size() - arguments.size());
        for (IValue& each : arguments) each = each_tensor(each, [](const Tensor& tensor) { return tensor.cpu(); });
        run_on_cpu(op, arguments, std::nullopt);
        for (IValue& each : arguments)
            stack->push_back(each_tensor(each, [&](const Tensor& tensor) { return tensor.to(device); }));
    }
};

struct Silence : c10::WarningHandler {
    void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" void standin_install() {
    Silence silence;  // torch warns of each kernel that is replaced.
    c10::WarningUtils::WarningHandlerGuard quiet(&silence);
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const auto& name : dispatcher.getAllOpNames()) {
        auto op = dispatcher.findSchema(name);
        if (!op || !name.name.starts_with("aten::")) continue;
        if (!op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) && name.name != "aten::copy_") continue;
        auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Shadow>(*op));
        new auto(
            dispatcher.registerImpl(name, c10::DispatchKey::CUDA, std::move(kernel), std::nullopt, nullptr, "standin"));
    }
    // These have no counterpart on the CPU, and torch has plainer ways.
    at::Context& context = at::globalContext();
    context.setUserEnabledCuDNN(false);
    context.setSDPUseFlash(false);
    context.setSDPUseMemEfficient(false);
    context.setSDPUseCuDNN(false);
}
