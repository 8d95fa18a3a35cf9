#include "sharding/src/reducer/sharded_params.h"

#include <algorithm>

#include <fmt/format.h>

#include "comm/src/collectives/consensus.h"

namespace lockstep::detail {

Claims::Claims(std::span<const NamedTensor> parameters) {
  for (const NamedTensor& parameter : parameters) entries_.push_back({.parameter = parameter});
}

void Claims::remove(std::size_t index, bool keeps_whole) {
  Entry& entry = entries_[index];
  if (keeps_whole) {
    --entry.whole;
    return;
  }
  // The next optimizer would take the part that is left for a whole gradient.
  if (--entry.claims == 0 && entry.is_sharded) entry.parameter.tensor.mutable_grad().reset();
}

bool Claims::have_changed() const {
  return std::ranges::any_of(
      entries_, [](const Entry& entry) { return entry.is_sharded != (entry.claims > 0); });
}

void Claims::enact(Communicator& group, const Signature& call) {
  std::vector<std::string> facts;
  for (const Entry& entry : entries_) {
    if (entry.claims > 0) facts.push_back(fmt::format("'{}' sharded", entry.parameter.name));
  }
  require_same(group, call, facts, "Keep the same ShardedOptimizer alive on every rank.");
  for (Entry& entry : entries_) entry.is_sharded = entry.claims > 0;
  any_ = !facts.empty();
}

void Claims::seal_gradients() {
  for (Entry& entry : entries_) {
    const at::Tensor& gradient = entry.parameter.tensor.grad();
    if (!entry.is_sharded || !gradient.defined()) continue;
    entry.sealed_gradient = gradient.unsafeGetTensorImpl();
    entry.sealed_version = gradient._version();
  }
}

std::string Claims::problem_with_gradient(std::size_t index) const {
  const Entry& entry = entries_[index];
  const at::Tensor& gradient = entry.parameter.tensor.grad();
  if (!entry.is_sharded || !gradient.defined() ||
      (gradient.unsafeGetTensorImpl() == entry.sealed_gradient &&
       gradient._version() == entry.sealed_version)) {
    return {};
  }
  return fmt::format(
      "expected the gradient of '{}' as DataParallel left it, got one that was changed since, "
      "though each rank holds only a part of it. Clip with DataParallel::clip_grad_norm, or give "
      "the ShardedOptimizer `.whole_gradients = true`.",
      entry.parameter.name);
}

}  // namespace lockstep::detail
