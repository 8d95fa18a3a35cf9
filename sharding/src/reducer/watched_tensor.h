#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// A tensor over the memory of `tensor` whose version counts the edits made through it alone, and
/// also those made through its `data()`, as LibTorch's `clip_grad_norm_` makes them.
inline at::Tensor watched_alias(const at::Tensor& tensor) {
  struct Watched final : c10::TensorImpl {
    explicit Watched(const at::Tensor& like)
        : TensorImpl(c10::Storage(like.storage()), like.key_set(), like.dtype()) {
      set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    }
    c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& /*fresh*/,
                                                           bool may_reshape) const override {
      return TensorImpl::shallow_copy_and_detach(version_counter(), may_reshape);
    }
    c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& /*fresh*/,
                                                           bool may_reshape) const override {
      return TensorImpl::shallow_copy_and_detach(version_counter(), may_reshape);
    }
  };
  return at::detail::make_tensor<Watched>(tensor);
}

}  // namespace lockstep::detail
