#pragma once

#include <functional>
#include <memory>

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// For as long as it lives, calls a function each time autograd has added to a leaf's `grad()`. It
/// is on the tensor, not on a graph node, so it survives `to()` and sees recomputed segments.
class GradientHook {
 public:
  GradientHook(at::Tensor leaf, std::function<void()> on_gradient);
  GradientHook(GradientHook&&) noexcept = default;
  ~GradientHook();

  /// Puts the hook back if it has been displaced, as by Python's
  /// `register_post_accumulate_grad_hook`.
  void attach();

 private:
  at::Tensor leaf_;
  std::shared_ptr<std::function<void()>> on_gradient_;
};

}  // namespace lockstep::detail
