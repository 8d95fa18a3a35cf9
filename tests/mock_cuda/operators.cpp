// ATen's operators on the CUDA key. Each runs twice. First comes a dry run of LibTorch's own CUDA
// code, which checks devices and types, allocates, and launches kernels that do nothing. Then the
// stream's thread replays the operator with its CPU kernel, on the same memory.

#include <algorithm>
#include <cstdlib>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "tests/mock_cuda/cpu_kernels.h"
#include "tests/mock_cuda/devices.h"
#include "tests/mock_cuda/kernels.h"
#include "tests/mock_cuda/memory.h"
#include "tests/mock_cuda/report.h"
#include "tests/mock_cuda/streams.h"

namespace mock {
namespace {

using c10::IValue;
constexpr auto kCuda = c10::DispatchKey::CUDA;

std::vector<at::Tensor> tensors_in(const Stack& values) {
  std::vector<at::Tensor> found;
  for (const IValue& value : values)
    map_tensors(value, [&](const at::Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}

/// Like a kernel's pointer, the alias does not keep the memory from being reused.
IValue on_host(const IValue& value, bool writes, std::vector<Access>& accesses) {
  if (value.isDevice()) return c10::Device(c10::kCPU);
  return map_tensors(value, [&](const at::Tensor& tensor) {
    if (!tensor.is_cuda())
      return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
    if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
    at::Tensor alias = at::from_blob(backing(tensor.const_data_ptr()), tensor.sizes(),
                                     tensor.strides(), tensor.scalar_type());
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    accesses.push_back({tensor.const_data_ptr(), alias.storage().nbytes(), writes});
    return alias;
  });
}

/// Its draws follow the CUDA generator's state, so that seeding and restoring that take effect.
at::Generator generator_like(const IValue& given, c10::Device device) {
  const at::Generator cuda =
      given.isGenerator() ? given.toGenerator() : at::globalContext().defaultGenerator(device);
  // PyTorch refuses to show the offset on a stream that is capturing.
  const c10::cuda::CUDAStreamGuard outside(c10::cuda::getDefaultCUDAStream(device.index()));
  return at::detail::createCPUGenerator(c10::hash_combine(cuda.current_seed(), cuda.get_offset()));
}

/// Device tensors in the shapes of `known`, for an operator whose dry run could not make them.
Stack allocate_results(const c10::FunctionSchema& schema, const Stack& given, const Stack& known,
                       c10::Device device) {
  Stack results;
  for (const IValue& value : known) {
    results.push_back(map_tensors(value, [&](const at::Tensor& tensor) {
      if (!schema.arguments().back().is_out())
        return at::empty(tensor.sizes(), tensor.options().device(device));
      return given[given.size() - known.size() + results.size()].toTensor().resize_(tensor.sizes());
    }));
  }
  return results;
}

void write_results(const Stack& targets, const Stack& computed) {
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const std::vector<at::Tensor> to = tensors_in({targets[i]});
    const std::vector<at::Tensor> from = tensors_in({computed[i]});
    for (std::size_t j = 0; j < std::min(to.size(), from.size()); ++j) {
      // Some results are scratch space that only one of the two kernels fills.
      if (to[j].numel() == from[j].numel()) to[j].copy_(from[j].reshape(to[j].sizes()));
    }
  }
}

/// Fills `results`; or, if the dry run could not give their shapes, makes them.
void replay(const c10::OperatorHandle& op, const Stack& given, Stack& results, bool needs_data) {
  const c10::FunctionSchema& schema = op.schema();
  const std::vector<at::Tensor> tensors = tensors_in(given);
  const c10::Device device = std::ranges::find_if(tensors, &at::Tensor::is_cuda)->device();
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device.index());
  const c10::DeviceGuard on_device(device);

  std::vector<Access> accesses;
  Stack arguments;
  for (const IValue& value : given) {
    const c10::Argument& argument = schema.arguments()[arguments.size()];
    if (argument.name() == "generator") {
      arguments.emplace_back(generator_like(value, device));
    } else if (needs_data && argument.is_out()) {
      arguments.emplace_back(at::empty({0}, value.toTensor().scalar_type()));
    } else {
      arguments.push_back(on_host(value, is_written(argument), accesses));
    }
  }
  std::function<Stack()> values = [=, generator = generator_like({}, device)] {
    return compute(op, arguments, generator);
  };
  if (needs_data) {
    stream.synchronize();
    Stack known = values();
    results = allocate_results(schema, given, known, device);
    values = [known = std::move(known)] { return known; };
  }
  Stack targets;
  for (const IValue& result : results) {
    const bool is_argument = schema.returns()[targets.size()].alias_info() != nullptr;
    targets.push_back(is_argument && !needs_data ? IValue() : on_host(result, true, accesses));
  }
  enqueue(stream, schema.name(), accesses, [=] {
    const c10::InferenceMode may_write_any_tensor;
    try {
      write_results(targets, values());
    } catch (const c10::Error& error) {
      complain(op.schema().name() + " failed on the CPU; a GPU might assert: " + error.msg());
    }
  });
}

class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(const c10::OperatorHandle& op)
      : cuda_(op.getComputedKernelForDispatchKey(kCuda)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    DryRun* const outer = dry_run();
    const std::string& name = op.schema().name();
    // In these cases the outer operator is replayed as a whole.
    if (outer != nullptr && (outer->has_launched || !can_compute(op)))
      return cuda_.callBoxed(op, keys, stack);

    const Stack given = torch::jit::pop(*stack, op.schema().arguments().size());
    Stack results = given;
    DryRun own;
    bool needs_data = false;
    try {
      dry_run() = &own;
      const auto restore = c10::make_scope_exit([&] { dry_run() = outer; });
      cuda_.callBoxed(op, keys, &results);
    } catch (const NeedsData&) {
      needs_data = true;
    }
    if (own.has_launched && can_compute(op)) {
      const c10::impl::ExcludeDispatchKeyGuard below(
          c10::autograd_dispatch_keyset_with_ADInplaceOrView);
      replay(op, given, results, needs_data);
    } else if (own.has_launched) {
      complain(name + " has no CPU kernel, and was not run");
    }

    // LibTorch's own convolution launches kernels for each sample, where cuDNN would need few.
    if (name.starts_with("aten::convolution")) own.launches = 1;
    if (outer != nullptr) {
      outer->launches += own.launches;
    } else if (own.launches > 0) {
      count("ops", 1, name + " " + std::to_string(own.launches));
      count("kernels", own.launches);
    }
    stack->insert(stack->end(), results.begin(), results.end());
  }

 private:
  c10::SafeKernelFunction cuda_;
};

void replace_cuda_kernels() {
  struct Silence final : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard of_overriding(&silence);
  static auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", kCuda, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    // Other operators reach the device only through these.
    if (op->hasKernelForDispatchKey(kCuda) || name.name == "aten::copy_" ||
        name.name == "aten::convolution") {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(*op)));
    }
  }
}

void report_at_exit(int status, void* /*argument*/) {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  drain();
  for (std::size_t gpu = 0; allocator::get()->initialized() && gpu < visible_gpus().size(); ++gpu) {
    count_peak(
        "peak_allocated_bytes",
        allocator::getDeviceStats(static_cast<c10::DeviceIndex>(gpu)).allocated_bytes[0].peak);
  }
  finish_report(status);
}

[[maybe_unused]] const int installed = [] {
  at::Context& context = at::globalContext();
  context.setUserEnabledCuDNN(false);
  context.setSDPUseCuDNN(false);
  context.setSDPUseFlash(false);
  context.setSDPUseMemEfficient(false);
  replace_cuda_kernels();
  return on_exit(report_at_exit, nullptr);
}();

}  // namespace
}  // namespace mock
