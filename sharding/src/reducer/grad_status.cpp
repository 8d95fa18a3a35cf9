#include "sharding/src/reducer/grad_status.h"

#include <algorithm>

#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::detail {

std::vector<GradStatus> merge_statuses(CheckedGroup& group, const CollectiveCall& call,
                                       std::span<const GradStatus> own) {
  constexpr std::int64_t kFields = sizeof(GradStatus) / sizeof(std::int32_t);
  const at::Tensor table = at::empty({std::ssize(own), kFields}, at::kInt);
  auto* const records = static_cast<GradStatus*>(table.data_ptr());
  std::ranges::copy(own, records);
  all_reduce(group, call.with_op(Reduce::max), table);
  return {records, records + own.size()};
}

std::string problem_with_leftovers(std::span<const NamedTensor> parameters,
                                   std::span<const GradStatus> merged) {
  for (std::size_t slot = 0; slot < merged.size(); ++slot) {
    if (merged[slot].edits != -merged[slot].negated_edits) {
      return fmt::format(
          "the last step's gradient of '{}' was cleared or changed on some ranks only. "
          "Call zero_grad() on every rank, idle ones too.",
          parameters[slot].name);
    }
  }
  return {};
}

std::vector<Buckets::Place> order_for(std::span<const GradStatus> merged) {
  using enum Buckets::Timing;
  std::vector<Buckets::Place> order;
  for (int slot = 0; slot < std::ssize(merged); ++slot) {
    const GradStatus& status = merged[slot];
    order.push_back({status.arrival == 0     ? unused
                     : status.irregular != 0 ? irregular
                                             : regular,
                     slot});
  }
  std::ranges::stable_sort(order, {}, [&](const Buckets::Place& place) {
    return std::pair(place.timing, place.timing == regular ? merged[place.slot].arrival : 0);
  });
  return order;
}

std::vector<UnusedParameter> find_unused(CheckedGroup& group, const CollectiveCall& call,
                                         std::span<const NamedTensor> parameters,
                                         std::span<const GradStatus> own,
                                         std::span<const GradStatus> merged) {
  std::vector<int> listed;
  for (int slot = 0; slot < std::ssize(merged); ++slot) {
    if (merged[slot].missed != 0) listed.push_back(slot);
  }
  at::Tensor used_by;
  if (std::ranges::any_of(listed, [&](int slot) { return merged[slot].arrival != 0; })) {
    const at::Tensor used = at::empty({std::ssize(listed)}, at::kBool);
    std::ranges::transform(listed, used.data_ptr<bool>(),
                           [&](int slot) { return own[slot].arrival != 0; });
    used_by = gather(group, call, used).parts;
  }

  std::vector<UnusedParameter> unused;
  for (std::size_t i = 0; i < listed.size(); ++i) {
    unused.push_back({parameters[listed[i]].name, {}});
    for (int rank = 0; rank < group.size(); ++rank) {
      if (!used_by.defined() || !used_by.const_data_ptr<bool>()[rank * listed.size() + i]) {
        unused.back().ranks.push_back(rank);
      }
    }
  }
  return unused;
}

void UnusedHint::observe(std::span<const NamedTensor> parameters,
                         std::span<const GradStatus> merged) {
  constexpr int kSteps = 5;
  constexpr std::size_t kMostNames = 12;
  if (steps_ == kSteps) return;
  std::vector<std::string> still_unused;
  for (std::size_t slot = 0; slot < merged.size(); ++slot) {
    const std::string& name = parameters[slot].name;
    if (merged[slot].arrival == 0 && (steps_ == 0 || std::ranges::count(suspects_, name) > 0)) {
      still_unused.push_back(name);
    }
  }
  suspects_ = std::move(still_unused);
  if (++steps_ < kSteps || suspects_.empty()) return;

  if (suspects_.size() == parameters.size()) {
    return advise(
        fmt::format("no loss reached any parameter in the first {} steps, so nothing is trained. "
                    "Look for detach(), code that runs without gradients, or another model.",
                    kSteps));
  }
  const std::size_t shown = std::min(suspects_.size(), kMostNames);
  advise(fmt::format(
      "no rank used {}{} in the first {} steps. Training is correct as it is; if they are never "
      "used, freezing them saves memory.",
      fmt::join(std::span(suspects_).first(shown), ", "),
      shown < suspects_.size() ? fmt::format(" and {} more", suspects_.size() - shown) : "",
      kSteps));
}

}  // namespace lockstep::detail
