#include "sharding/src/loss/term_values.h"

#include "sharding/src/loss/reductions.h"

namespace lockstep::detail {
namespace {

/// LibTorch takes a callback as a plain function.
thread_local TermValues* recording = nullptr;

}  // namespace

TermValues::TermValues()
    : callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(nullptr, record)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))) {
  recording = this;
}

void TermValues::stop() {
  if (recording == this) recording = nullptr;
  if (callback_ != 0) at::removeCallback(std::exchange(callback_, 0));
}

void TermValues::record(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  if (recording == nullptr || call.outputs().empty() || !call.outputs().front().isTensor()) return;
  const at::Tensor& result = call.outputs().front().toTensor();
  if (!result.defined() || result.dim() > 0 || !result.grad_fn()) return;
  const Node& node = *result.grad_fn();
  if (recording->values_.contains(node.sequence_nr()) || !reduction_of(node)) return;
  // A copy, since a program may go on with `loss += other`.
  recording->values_[node.sequence_nr()] = result.detach().to(at::kDouble, false, /*copy=*/true);
}

at::Tensor TermValues::of(const Node& node) const {
  const auto found = values_.find(node.sequence_nr());
  return found == values_.end() ? at::Tensor() : found->second;
}

}  // namespace lockstep::detail
