#include "sharding/src/reducer/carried_gradients.h"

#include <algorithm>

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include "comm/internal/consensus.h"
#include "comm/internal/errors.h"
#include "sharding/src/tensors/gradient_math.h"

namespace lockstep::detail {
namespace {

/// Waits for the device.
bool has_nonzero(const at::Tensor& gradient) {
  return gradient.to_dense().any().item<bool>();
}

/// In row-major order, and in memory of its own.
at::Tensor copy_of(const at::Tensor& gradient, const at::Tensor& parameter) {
  return gradient.detach().to_dense().to(parameter.device(), parameter.scalar_type(), false,
                                         /*copy=*/true, at::MemoryFormat::Contiguous);
}

void keep_only(const at::Tensor& gradient, Range part) {
  const at::Tensor flat = gradient.view(-1);
  flat.slice(0, 0, part.begin).zero_();
  flat.slice(0, part.end).zero_();
}

}  // namespace

CarriedGradients::CarriedGradients(CheckedGroup& group, const ModelView& replica,
                                   const ShardedParams& sharded_params)
    : group_(group),
      replica_(replica),
      sharded_(sharded_params),
      entries_(replica.parameters.size()),
      histories_(replica.parameters.size()) {}

void CarriedGradients::note_local_backward(std::size_t index, bool in_another_pass) {
  const auto& [name, parameter] = replica_.parameters[index];
  History& history = histories_[index];
  const std::int64_t version = parameter.grad().defined() ? parameter.grad()._version() : 0;
  const bool last_was_dropped =
      history.has_local_gradient && !history.is_from_another_pass && version != history.version + 1;
  const bool was_used = last_was_dropped && parameter._version() != history.parameter_version;
  history = {.version = version,
             .parameter_version = parameter._version(),
             .has_local_gradient = true,
             .is_from_another_pass = in_another_pass};
  // A program that never takes a step through Lockstep never runs the drift check.
  if (!in_another_pass && (treatment_ == LocalBackward::refused ||
                           (treatment_ == LocalBackward::watched && was_used))) {
    const std::string cause = fmt::format(
        "'{}' got a gradient from a plain backward(), which no other rank sees. Write "
        "parallel.backward(loss) in place of loss.backward(). For the gradient of an input, use "
        "autograd's grad().",
        name);
    if (refuse_ != nullptr) refuse_(cause);
    throw_locally("backward", cause);
  }
  if (!last_was_dropped || group_.size() == 1 || group_.rank() != 0 ||
      std::exchange(has_warned_of_unshared_, true))
    return;
  advise(fmt::format(
      "'{}' got a gradient from a plain backward(), which was never shared with the other ranks. "
      "If an optimizer used it, the replicas have drifted: call parallel.backward in its "
      "place.",
      name));
}

void CarriedGradients::require_not_from_another_pass(std::size_t index) const {
  const auto& [name, parameter] = replica_.parameters[index];
  // It is scaled for the other's step, and every rank would make the same mistake with it.
  if (!histories_[index].is_from_another_pass || !has_nonzero(parameter.grad())) return;
  throw Error(
      fmt::format("'{}' has a gradient from the backward of another DataParallel. Wrap all that "
                  "one loss trains in one DataParallel, or call zero_grad() before this call.",
                  name));
}

void CarriedGradients::copy_aside() {
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const auto& [name, parameter] = replica_.parameters[index];
    const at::Tensor& gradient = parameter.grad();
    Entry& entry = entries_[index] = {};
    if (!parameter.requires_grad() || !gradient.defined()) continue;
    require_not_from_another_pass(index);
    const History& history = histories_[index];
    entry.is_external = history.has_local_gradient || data_of(gradient) != history.data;
    if (entry.is_external && sharded_.is_sharded(index) && has_nonzero(gradient)) {
      throw Error(fmt::format(
          "'{}' has a gradient from outside the last step, which cannot be added to a sharded one. "
          "Call zero_grad() before this step, or give the ShardedOptimizer `whole_gradients`.",
          name));
    }
    if (!entry.is_external) entry.edits = gradient._version() - history.version + 1;
    if (entry.edits > 1 && group_.size() > 1) {
      // Zeroing is the one edit that is known to be right on a part.
      const std::string problem = sharded_.problem_with_gradient(index);
      if (!problem.empty() && has_nonzero(gradient)) throw Error(problem);
    }
    entry.earlier = copy_of(gradient, parameter);
  }
}

void CarriedGradients::begin_step() {
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const at::Tensor& parameter = replica_.parameters[index].tensor;
    if (!parameter.requires_grad()) continue;
    parameter.mutable_grad().reset();
    histories_[index] = {};
  }
}

void CarriedGradients::take_local_gradients() {
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const at::Tensor& parameter = replica_.parameters[index].tensor;
    if (!parameter.requires_grad() || !parameter.grad().defined()) continue;
    require_not_from_another_pass(index);
    at::Tensor& sum = entries_[index].within_step;
    const at::Tensor gradient = copy_of(parameter.grad(), parameter);
    sum = sum.defined() ? sum.add_(gradient) : gradient;
    parameter.mutable_grad().reset();
    histories_[index] = {};
  }
}

void CarriedGradients::describe(std::size_t index, GradStatus& status) const {
  const Entry& entry = entries_[index];
  status.external = entry.is_external ? 1 : 0;
  status.local_backward = entry.within_step.defined() ? 1 : 0;
  status.edits = sharded_.is_updated_in_parts(index) ? static_cast<std::int32_t>(entry.edits) : 0;
  status.negated_edits = -status.edits;
}

std::vector<at::Tensor> CarriedGradients::reduce(CollectiveCall call,
                                                 std::span<const std::size_t> indices,
                                                 std::span<const GradStatus> merged,
                                                 bool ran_a_pass) {
  std::vector<at::Tensor> carried;
  for (const std::size_t index : indices) carried.push_back(entries_[index].earlier);

  if (std::ranges::any_of(
          merged, [](const GradStatus& all) { return all.external + all.local_backward > 0; })) {
    // An idle rank that ran no plain backward does not count in its mean.
    const bool takes_part = ran_a_pass || std::ranges::any_of(entries_, [](const Entry& entry) {
                              return entry.is_external || entry.within_step.defined();
                            });
    CollectiveCall counting = call;
    counting.header.count = takes_part ? 1 : 0;
    const std::int64_t contributors = group_.check(counting).count;
    const CollectiveCall sum = call.with_op(Reduce::sum);
    std::string unequal;
    for (std::size_t slot = 0; slot < indices.size(); ++slot) {
      const auto& [name, parameter] = replica_.parameters[indices[slot]];
      // Also says whether this rank's own gradient is another, if `compares`.
      const auto mean_of = [&](at::Tensor own, bool compares) {
        if (!own.defined() || !takes_part) own = at::zeros(parameter.sizes(), parameter.options());
        const at::Tensor mean = own.div(contributors);
        all_reduce(group_, sum, mean);
        return std::pair(
            mean, compares && takes_part && contributors > 1 && !is_within_rounding(own, mean));
      };
      if (merged[slot].external != 0) {
        const auto [mean, differs] = mean_of(carried[slot], !has_warned_of_unequal_);
        carried[slot] = mean;
        if (differs && unequal.empty()) unequal = name;
      }
      if (merged[slot].local_backward == 0) continue;
      const auto [mean, differs] = mean_of(entries_[indices[slot]].within_step, true);
      carried[slot] = carried[slot].defined() ? mean.add_(carried[slot]) : mean;
      if (!differs) continue;
      call.set_error(fmt::format(
          "expected a plain backward() within a step to give '{}' the same gradient on every rank "
          "that has data, got different ones, whose weights are unknown. Add that term to the "
          "loss.",
          name));
    }
    const auto first = first_text(group_, call, unequal);
    if (first && !std::exchange(has_warned_of_unequal_, true) && group_.rank() == 0) {
      advise(fmt::format(
          "a plain backward() before the step gave '{}' different gradients on different ranks. "
          "They are averaged with equal weights, which is what one process gets only if the ranks "
          "have equal shares. parallel.accumulate takes a weight.",
          first->text));
    }
  }

  std::vector<Partition> partitions;
  for (std::size_t slot = 0; slot < indices.size(); ++slot) {
    if (!carried[slot].defined() || !sharded_.is_sharded(indices[slot])) continue;
    if (partitions.empty()) partitions = Partition::of_all(replica_.parameters, group_.size());
    keep_only(carried[slot], partitions[indices[slot]].of(group_.rank()));
  }
  return carried;
}

void CarriedGradients::end_step() {
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const at::Tensor& parameter = replica_.parameters[index].tensor;
    if (!parameter.requires_grad()) continue;
    const at::Tensor& gradient = parameter.grad();
    histories_[index] = {data_of(gradient), gradient.defined() ? gradient._version() : 0};
    entries_[index] = {};
  }
}

void CarriedGradients::abandon_step() {
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const at::Tensor& parameter = replica_.parameters[index].tensor;
    const Entry entry = std::exchange(entries_[index], {});
    if (!parameter.requires_grad() && !entry.earlier.defined()) continue;
    parameter.mutable_grad() = entry.earlier;
    histories_[index] = {.data = entry.is_external ? nullptr : data_of(entry.earlier),
                         .version = entry.earlier.defined() ? entry.earlier._version() : 0};
  }
}

}  // namespace lockstep::detail
