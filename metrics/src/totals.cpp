// Brings metrics' states to the host, and merges them across ranks.

#include <limits>

#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>
#include <fmt/format.h>

#include "comm/internal/consensus.h"
#include "comm/internal/errors.h"
#include "metrics/src/gather/gather.h"
#include "metrics/src/metric_state_impl.h"

namespace lockstep {

const at::Tensor& Totals::at(std::string_view name) const {
  if (const auto found = tensors_.find(name); found != tensors_.end()) return found->second;
  detail::throw_locally("Totals::at",
                        fmt::format("expected a name that the metric declared, got '{}'. "
                                    "Declare it, or correct it.",
                                    name));
}

}  // namespace lockstep

namespace lockstep::detail {

namespace {

/// A declared piece of state, and where its total is.
struct Entry {
  const Slot* slot;
  at::Tensor* total;
};

/// Sums can be large, so they are reduced and never gathered: all of one dtype at once.
void merge_sums(CheckedGroup& group, const CollectiveCall& call, std::vector<Entry> entries,
                at::ScalarType dtype) {
  std::erase_if(entries, [&](Entry entry) {
    return entry.slot->rule != Merge::sum || entry.slot->dtype != dtype;
  });
  if (entries.empty()) return;
  const auto flat = c10::fmap(entries, [](Entry entry) { return entry.total->view(-1); });
  const at::Tensor sums = at::cat(flat);
  all_reduce(group, call.with_op(Reduce::sum), sums);
  std::int64_t start = 0;
  for (const at::Tensor& total : flat) {
    total.copy_(sums.narrow(0, start, total.numel()));
    start += total.numel();
  }
}

/// Rows, minima and maxima, in one gather.
void merge_the_rest(CheckedGroup& group, const CollectiveCall& call, std::vector<Entry> entries) {
  std::erase_if(entries, [](Entry entry) { return entry.slot->rule == Merge::sum; });
  if (entries.empty()) return;
  Value own{.kind = Value::Kind::fields};
  for (const auto [slot, total] : entries) {
    own.children.push_back(
        to_value(slot->rule == Merge::concatenate ? *total : total->unsqueeze(0)));
  }
  const std::optional<Value> all =
      gather_nested(group, call, Arrangement::concatenated, typeid(Totals), own, /*ids=*/{},
                    {.to_host = true, .max_bytes = std::numeric_limits<std::int64_t>::max()});
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const at::Tensor& rows = all->children[i].tensor;
    const Merge rule = entries[i].slot->rule;
    *entries[i].total = rule == Merge::min   ? rows.amin(0)
                        : rule == Merge::max ? rows.amax(0)
                                             : rows;
  }
}

Totals totals_of(const MetricStateImpl& impl) {
  Totals totals;
  for (const Slot& slot : impl.slots) MetricAccess::tensors(totals)[slot.name] = slot.total();
  return totals;
}

}  // namespace

Totals local_totals(const MetricState& state) {
  score_backlog(state);
  const MetricStateImpl& impl = MetricAccess::impl(state);
  if (const std::string problem = impl.update_error(); !problem.empty()) {
    throw_locally("compute", problem);
  }
  return totals_of(impl);
}

std::vector<Totals> group_totals(const Group& group, std::span<const MetricState* const> states,
                                 CallSite site) {
  CheckedGroup& ranks = CheckedGroup::of(group);
  CollectiveCall call{.operation = "compute", .site = std::move(site)};
  std::vector<Totals> totals(states.size());
  std::vector<Entry> entries;
  std::vector<std::string> config_lines;
  // This waits for the device, so the next check sees a failure there.
  call.attempt([&] {
    for (std::size_t i = 0; i < states.size(); ++i) {
      score_backlog(*states[i]);
      const MetricStateImpl& impl = MetricAccess::impl(*states[i]);
      call.set_error(impl.update_error());
      totals[i] = totals_of(impl);
      for (const Slot& slot : impl.slots)
        entries.push_back({&slot, &MetricAccess::tensors(totals[i])[slot.name]});
      std::ranges::move(impl.config_lines(), std::back_inserter(config_lines));
    }
  });
  require_same(ranks, call, config_lines,
               "Every rank must compute the same metrics, with the same options.");
  if (group.size() == 1) return totals;

  merge_sums(ranks, call, entries, at::kLong);
  merge_sums(ranks, call, entries, at::kDouble);
  merge_the_rest(ranks, call, entries);
  return totals;
}

}  // namespace lockstep::detail
