#pragma once

#include <functional>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

// Copies between a caller's tensors and the plain ones that a back end takes.

namespace lockstep::detail {

/// Keeps autograd out of a collective's copies, whatever kind of tensor they touch.
class BelowAutograd : c10::impl::ExcludeDispatchKeyGuard {
 public:
  BelowAutograd() : ExcludeDispatchKeyGuard(c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

/// The type that sums of `dtype` are kept in.
inline c10::ScalarType accumulation_type(c10::ScalarType dtype) {
  return dtype == c10::kHalf || dtype == c10::kBFloat16 ? c10::kFloat : dtype;
}

/// A tensor with this key has memory only within an operator, and may refuse to be written.
inline constexpr c10::DispatchKey kGuardedKey = c10::DispatchKey::DeferredInit;

/// Whether a tensor's memory is exactly its values, in order, and may be used by its address.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor.key_set().has(kGuardedKey);
}

/// Whether two plain tensors share a byte. Two storages may, as two views of a NumPy array do.
inline bool overlap(const at::Tensor& one, const at::Tensor& other) {
  const auto* const first = static_cast<const char*>(one.const_data_ptr());
  const auto* const second = static_cast<const char*>(other.const_data_ptr());
  return one.device() == other.device() && std::less{}(first, second + other.nbytes()) &&
         std::less{}(second, first + one.nbytes());
}

/// As `tensor.to(device)`, but a copy from the host never waits for the GPU.
inline at::Tensor send_to(at::Device device, const at::Tensor& tensor) {
  if (!tensor.is_cpu() || device.is_cpu()) return tensor.to(device);
  // A copy from pageable memory may wait, and one from the caller's pinned memory could read what
  // the caller writes next. LibTorch keeps ours from reuse until the copy is done.
  const at::Tensor pinned =
      at::empty(tensor.sizes(), at::dtype(tensor.scalar_type()).pinned_memory(true));
  return pinned.copy_(tensor).to(device, /*non_blocking=*/true);
}

/// Gives `tensor` the values of its plain copy, and tells autograd that it changed.
inline void write_back(const at::Tensor& tensor, const at::Tensor& plain) {
  if (!plain.is_same(tensor)) tensor.copy_(plain);
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

/// For a caller whose tensors are on `origin`, and a back end that wants them on `place`.
struct Places {
  at::Device origin;
  at::Device place;

  /// New memory for the back end to fill.
  [[nodiscard]] at::Tensor output(at::IntArrayRef shape, at::ScalarType dtype) const {
    return at::empty(shape, at::device(place).dtype(dtype));
  }

  /// `tensor` itself if the back end can fill it, and else new memory.
  [[nodiscard]] at::Tensor output(const at::Tensor& tensor) const {
    if (tensor.device() == place && is_plain(tensor)) return tensor;
    return output(tensor.sizes(), tensor.scalar_type());
  }

  /// The same, with the tensor's values.
  [[nodiscard]] at::Tensor input(const at::Tensor& tensor) const {
    at::Tensor plain = output(tensor);
    if (!plain.is_same(tensor)) plain.copy_(tensor.resolve_conj().resolve_neg());
    return plain;
  }

  /// A filled `output`, on the caller's device.
  [[nodiscard]] at::Tensor deliver(const at::Tensor& result) const {
    return result.defined() ? result.to(origin) : result;
  }
};

}  // namespace lockstep::detail
