#include "tests/support/test_device.h"

#include <atomic>
#include <cstdlib>
#include <cstring>

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

namespace lockstep::testing {
namespace {

constexpr auto kType = at::DeviceType::PrivateUse1;
const at::Device test_device(kType, 0);
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

std::atomic<std::int64_t> synchronisations = 0;
/// The fallback's own copies stand for work on the device.
thread_local bool in_kernel = false;

/// Switches between a real address and one that faults when it is read.
void* toggle_disguise(const void* address) {
  constexpr std::uintptr_t kNonCanonical = std::uintptr_t{1} << 55;
  if (address == nullptr) return nullptr;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(address) ^ kNonCanonical);
}

struct Allocator final : at::Allocator {
  at::DataPtr allocate(std::size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes);
    return {toggle_disguise(memory), memory, c10::free_cpu, test_device};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    std::memcpy(toggle_disguise(to), toggle_disguise(from), bytes);
  }
} allocator;

/// One device with one stream, on which everything has always finished.
struct GuardImpl final : c10::impl::NoOpDeviceGuardImpl<kType> {
  [[nodiscard]] at::Device exchangeDevice(at::Device /*device*/) const override {
    return test_device;
  }
  [[nodiscard]] at::Device getDevice() const override { return test_device; }
  [[nodiscard]] c10::Stream getStream(at::Device /*device*/) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, test_device);
  }
  [[nodiscard]] c10::Stream getDefaultStream(at::Device device) const override {
    return getStream(device);
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return stream;
  }
  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override {}
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override { ++synchronisations; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  [[nodiscard]] at::Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetCPUAllocator();
  }
};

at::Tensor empty(at::IntArrayRef shape, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(shape, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(shape, strides, &allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

const at::Tensor& reallocate(const at::Tensor& self, at::IntArrayRef shape,
                             std::optional<at::MemoryFormat> format) {
  if (self.sizes() != shape) {
    const at::Tensor fresh = empty(shape, self.scalar_type(), {}, {}, {}, format);
    self.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    self.unsafeGetTensorImpl()->set_sizes_and_strides(shape, fresh.strides(), 0);
  }
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): as the schema of resize_
                // demands.
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.is_cpu() && !non_blocking && !in_kernel) ++synchronisations;
  // LOCKSTEP_TEST_ZEROS names the copies that are to go wrong.
  static const char* const zeros = std::getenv("LOCKSTEP_TEST_ZEROS");
  const bool fails = zeros != nullptr && !from.is_cpu() &&
                     std::string_view(zeros) == (to.is_cpu() ? "to-host" : "on-device");
  fails ? host_alias(to).zero_() : host_alias(to).copy_(host_alias(from));
  return to;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, reallocate(to, from.sizes(), std::nullopt), false);
}

at::Scalar read_scalar(const at::Tensor& self) {
  ++synchronisations;
  return host_alias(self).item();
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (const c10::IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    const bool is_host_array = argument.isTensor() && argument.toTensor().defined() &&
                               argument.toTensor().is_cpu() && argument.toTensor().dim() > 0;
    TORCH_CHECK(!is_host_array, "Expected all tensors to be on the same device, but ",
                op.schema().name(), " found ", test_device, " and cpu");
  }
  in_kernel = true;
  const auto leave = c10::make_scope_exit([] { in_kernel = false; });
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

at::Tensor on_host(const std::optional<at::Tensor>& tensor) {
  return tensor && tensor->defined() ? host_alias(*tensor) : at::Tensor();
}

at::Tensor on_device(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.to(test_device) : tensor;
}

// LibTorch leaves convolutions on other devices to these two operators.
at::Tensor convolution(const at::Tensor& input, const at::Tensor& weight,
                       const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                       at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                       at::IntArrayRef output_padding, std::int64_t groups) {
  return on_device(at::convolution(on_host(input), on_host(weight), on_host(bias), stride, padding,
                                   dilation, transposed, output_padding, groups));
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> convolution_backward(
    const at::Tensor& grad, const at::Tensor& input, const at::Tensor& weight,
    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
    at::IntArrayRef output_padding, std::int64_t groups, std::array<bool, 3> wanted) {
  const auto [of_input, of_weight, of_bias] = at::convolution_backward(
      on_host(grad), on_host(input), on_host(weight), at::IntArrayRef{grad.size(1)}, stride,
      padding, dilation, transposed, output_padding, groups, wanted);
  return {on_device(of_input), on_device(of_weight), on_device(of_bias)};
}

/// The fallback would drop the update of the running statistics, which the schema does not declare.
std::tuple<at::Tensor, at::Tensor, at::Tensor> batch_norm(
    const at::Tensor& input, const std::optional<at::Tensor>& weight,
    const std::optional<at::Tensor>& bias, const std::optional<at::Tensor>& mean,
    const std::optional<at::Tensor>& variance, bool training, double momentum, double eps) {
  const auto [output, saved_mean, saved_scale] =
      at::native_batch_norm(on_host(input), on_host(weight), on_host(bias), on_host(mean),
                            on_host(variance), training, momentum, eps);
  return {on_device(output), on_device(saved_mean), on_device(saved_scale)};
}

void register_kernels() {
  static torch::Library kernels(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1,
                                __FILE__, __LINE__);
  kernels.impl("empty.memory_format", empty);
  kernels.impl("empty_strided", empty_strided);
  kernels.impl("resize_", reallocate);
  kernels.impl("_copy_from", copy_from);
  kernels.impl("_copy_from_and_resize", copy_from_and_resize);
  kernels.impl("_local_scalar_dense", read_scalar);
  kernels.impl("as_strided", at::native::as_strided_tensorimpl);
  kernels.impl("view", at::native::view);
  kernels.impl("unfold", at::native::unfold);
  kernels.impl("_reshape_alias", at::native::_reshape_alias);
  kernels.impl("view_as_real", at::native::view_as_real);
  kernels.impl("view_as_complex", at::native::view_as_complex);
  kernels.impl("convolution_overrideable", convolution);
  kernels.impl("convolution_backward_overrideable", convolution_backward);
  kernels.impl("native_batch_norm", batch_norm);
  // Lets `Module::to` move a parameter in place, as it can to a GPU.
  kernels.impl("_has_compatible_shallow_copy_type",
               [](const at::Tensor&, const at::Tensor&) { return true; });

  static torch::Library rest(torch::Library::IMPL, "_", c10::DispatchKey::PrivateUse1, __FILE__,
                             __LINE__);
  rest.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());

  // A copy to or from this device reads the conjugate and negative bits itself.
  for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    static std::vector<torch::Library> lazy_bits;
    lazy_bits.emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__)
        .impl("_copy_from", torch::CppFunction::makeFallthrough());
  }
}

}  // namespace

at::Device register_test_device() {
  static GuardImpl guard;
  static Hooks hooks;
  c10::register_privateuse1_backend("second");
  c10::impl::DeviceGuardImplRegistrar(kType, &guard);
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  register_kernels();
  return test_device;
}

at::Tensor host_alias(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  at::Tensor alias = at::from_blob(
      toggle_disguise(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
      [owner = tensor.storage()](void*) {}, at::dtype(tensor.scalar_type()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

std::int64_t host_synchronisations() {
  return synchronisations;
}

}  // namespace lockstep::testing
