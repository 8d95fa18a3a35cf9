#include "sharding/src/reducer/gradient_hook.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

namespace lockstep::detail {
namespace {

using torch::autograd::PostAccumulateGradHook;
using torch::autograd::impl::post_acc_grad_hooks;

/// A tensor has room for one hook, so ours keeps the one that it displaced.
struct Link final : PostAccumulateGradHook {
  void operator()(const at::Tensor& leaf) override {
    if (previous) (*previous)(leaf);
    if (const auto live = action.lock()) (*live)();
  }

  std::unique_ptr<PostAccumulateGradHook> previous;
  std::weak_ptr<std::function<void()>> action;
};

}  // namespace

GradientHook::GradientHook(at::Tensor leaf, std::function<void()> on_gradient)
    : leaf_(std::move(leaf)),
      on_gradient_(std::make_shared<std::function<void()>>(std::move(on_gradient))) {
  attach();
}

void GradientHook::attach() {
  for (auto* hook = post_acc_grad_hooks(leaf_).get(); const auto* link = dynamic_cast<Link*>(hook);
       hook = link->previous.get()) {
    if (link->action.lock() == on_gradient_) return;
  }
  auto link = std::make_unique<Link>();
  link->previous = std::move(post_acc_grad_hooks(leaf_));
  link->action = on_gradient_;
  torch::autograd::impl::set_post_acc_grad_hooks(leaf_, std::move(link));
}

GradientHook::~GradientHook() {
  if (!leaf_.defined()) return;
  on_gradient_.reset();
  std::unique_ptr<PostAccumulateGradHook>* hook = &post_acc_grad_hooks(leaf_);
  while (auto* link = dynamic_cast<Link*>(hook->get())) {
    if (link->action.expired()) {
      *hook = std::move(link->previous);
    } else {
      hook = &link->previous;
    }
  }
}

}  // namespace lockstep::detail
