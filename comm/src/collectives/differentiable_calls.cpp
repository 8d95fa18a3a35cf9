#include "comm/src/collectives/differentiable_calls.h"

#include <bit>
#include <iterator>
#include <sstream>

#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <fmt/ranges.h>

#include "comm/internal/consensus.h"
#include "comm/src/collectives/arguments.h"
#include "comm/src/collectives/collectives.h"

namespace lockstep::detail {
namespace {

using Step = DifferentiableCall;

constexpr std::size_t kMostAwaited = 4096;

std::string name_of(Step step) {
  constexpr std::array kNames{"all_gather", "all_gather_ragged", "all_reduce", "reduce_scatter"};
  return fmt::format("{}differentiable::{}{}", step.is_backward ? "the backward of " : "",
                     kNames[step.form], step.is_mean ? "(mean)" : "");
}

/// What a rank that joins has to know of the call.
std::string describe_for_joining(const at::Tensor& tensor, const CallSite& site) {
  return fmt::format("{} {} {}\n{}", static_cast<int>(tensor.scalar_type()),
                     tensor.is_cpu() ? 1 : 0, fmt::join(tensor.sizes(), " "), site.label);
}

/// Its tensor, which adds nothing. Also gives `call` the others' label.
at::Tensor neutral_tensor(const GroupImpl& group, Step step, const std::string& description,
                          CollectiveCall& call) {
  const std::size_t end = description.find('\n');
  call.site.label = description.substr(end + 1);
  std::istringstream numbers(description.substr(0, end));
  int dtype = 0;
  bool is_cpu = false;
  numbers >> dtype >> is_cpu;
  std::vector<std::int64_t> shape(std::istream_iterator<std::int64_t>(numbers), {});
  if (!step.is_backward && step.form == Step::all_gather_ragged && !shape.empty()) {
    shape.front() = 0;
  } else if (!step.is_backward && step.form <= Step::all_gather_ragged) {
    call.set_error(
        "this rank is idle, so it has no part to give. Gather rows with "
        "the differentiable all_gather_ragged, where it has none.");
  }
  return at::zeros(
      shape,
      at::device(is_cpu ? at::kCPU : group.device()).dtype(static_cast<at::ScalarType>(dtype)));
}

std::vector<at::Tensor> run_plain(GroupImpl& group, Step step, const CollectiveCall& call,
                                  const at::Tensor& tensor) {
  if (step.form == (step.is_backward ? Step::reduce_scatter : Step::all_gather))
    return {gather(group, call, tensor).parts};
  if (step.form == (step.is_backward ? Step::all_gather : Step::reduce_scatter))
    return {reduce_scatter(group, call.with_op(Reduce::sum), tensor)};
  if (step.form == Step::all_gather_ragged && !step.is_backward)
    return gather_ragged(group, call, tensor);
  const at::Tensor sum = tensor.detach().clone(at::MemoryFormat::Contiguous);
  all_reduce(group, call.with_op(Reduce::sum), sum);
  return {sum};
}

}  // namespace

DifferentiableResult exchange(GroupImpl& group, Step step, const CallSite& site,
                              const std::optional<at::Tensor>& tensor, std::string error) {
  const std::string operation = name_of(step);
  CollectiveCall call{
      .operation = operation, .site = site, .error = std::move(error), .is_users_data = true};
  if (step.is_mean) call.op = Reduce::mean;
  const bool needs_gradient = tensor && take_input(call, *tensor, group.size()) &&
                              c10::GradMode::is_enabled() && tensor->requires_grad();
  call.op.reset();

  CollectiveCall announcement{
      .operation = operation,
      .site = labelled(site, ""),
      .error = call.error,
      .header = {.join_tag = {kBuiltInHandler, std::bit_cast<std::uint32_t>(step)},
                 .count = tensor ? 1 : 0}};
  announcement.header.set(CheckHeader::joined, !tensor);
  announcement.header.set(CheckHeader::any, needs_gradient);
  if (step.is_backward) group.deferred().before_expected_call(announcement.header);
  const CheckHeader outcome = group.check(announcement);
  if (group.differentiable_calls == 0 && group.size() > 1)
    group.add_join_handler(kBuiltInHandler, {.is_alive = [] { return true; }, .join = nullptr});
  if (step.is_backward) {
    group.awaiting_gradient.erase(step.number);
  } else {
    ++group.differentiable_calls;
    if (needs_gradient && tensor->numel() > 0) group.awaiting_gradient.insert(step.number);
    if (group.awaiting_gradient.size() > kMostAwaited)
      group.awaiting_gradient.erase(group.awaiting_gradient.begin());
  }

  at::Tensor own = tensor.value_or(at::Tensor());
  if (outcome.has(CheckHeader::joined)) {
    const auto first =
        first_text(group, announcement, tensor ? describe_for_joining(own, site) : "");
    if (!tensor) own = neutral_tensor(group, step, first->text, call);
  }
  DifferentiableResult result{run_plain(group, step, call, own), outcome.count,
                              outcome.has(CheckHeader::any)};
  if (step.is_backward) group.deferred().after_expected_call(outcome);
  return result;
}

void GroupImpl::join_built_in(std::uint32_t argument, bool has_failed) {
  const auto step = std::bit_cast<Step>(argument);
  // The others' losses depend on this rank's tensor, and only this rank's backward could carry that
  // gradient on to the parameters.
  const bool is_needed =
      step.is_backward && !has_failed && awaiting_gradient.erase(step.number) > 0;
  const CallSite site = waiter().call().site;
  exchange(*this, step, site, std::nullopt,
           is_needed ? "this rank's tensor went into the call, but its loss does not depend on the "
                       "result. Use the result in every rank's loss, if only with a factor of 0."
                     : "");
}

}  // namespace lockstep::detail
