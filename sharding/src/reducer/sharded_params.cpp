#include "sharding/src/reducer/sharded_params.h"

#include <fmt/format.h>

#include "comm/internal/consensus.h"

namespace lockstep::detail {

ShardedParams::ShardedParams(std::span<const NamedTensor> parameters) {
  for (const NamedTensor& parameter : parameters) entries_.push_back({.parameter = parameter});
}

void ShardedParams::remove(std::size_t index, bool keeps_whole) {
  Entry& entry = entries_[index];
  if (keeps_whole) {
    --entry.whole;
    return;
  }
  // The next optimizer would take the part that is left for a whole gradient.
  if (--entry.optimizers == 0 && entry.is_sharded) entry.parameter.tensor.mutable_grad().reset();
}

bool ShardedParams::have_changed() const {
  return std::ranges::any_of(
      entries_, [](const Entry& entry) { return entry.is_sharded != (entry.optimizers > 0); });
}

void ShardedParams::apply_changes(CheckedGroup& group, const CollectiveCall& call) {
  std::vector<std::string> config_lines;
  for (const Entry& entry : entries_) {
    if (entry.optimizers > 0)
      config_lines.push_back(fmt::format("'{}' sharded", entry.parameter.name));
  }
  require_same(group, call, config_lines, "Keep the same ShardedOptimizer alive on every rank.");
  for (Entry& entry : entries_) entry.is_sharded = entry.optimizers > 0;
}

void ShardedParams::record_gradients() {
  for (Entry& entry : entries_) {
    const at::Tensor& gradient = entry.parameter.tensor.grad();
    if (!entry.is_sharded || !gradient.defined()) continue;
    entry.recorded_gradient = gradient.unsafeGetTensorImpl();
    entry.recorded_data = data_of(gradient);
    entry.recorded_version = gradient._version();
  }
}

std::string ShardedParams::problem_with_gradient(std::size_t index) const {
  const Entry& entry = entries_[index];
  const at::Tensor& gradient = entry.parameter.tensor.grad();
  if (!entry.is_sharded || !gradient.defined() ||
      (gradient.unsafeGetTensorImpl() == entry.recorded_gradient &&
       data_of(gradient) == entry.recorded_data && gradient._version() == entry.recorded_version)) {
    return {};
  }
  return fmt::format(
      "expected the gradient of '{}' as DataParallel left it, got one that was changed since, "
      "though each rank holds only a part of it. Clip with {}, or give "
      "the ShardedOptimizer `whole_gradients`.",
      entry.parameter.name, spelled("DataParallel::clip_grad_norm"));
}

}  // namespace lockstep::detail
