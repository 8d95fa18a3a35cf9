#include "sharding/src/reducer/data_parallel_impl.h"

#include <algorithm>
#include <cmath>
#include <exception>

#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <lockstep/filler.h>

#include "comm/internal/consensus.h"
#include "comm/internal/errors.h"
#include "comm/internal/graph_capture.h"
#include "comm/internal/profiling.h"
#include "sharding/src/reducer/pass_check.h"
#include "sharding/src/reducer/share_buffers.h"
#include "sharding/src/tensors/gradient_math.h"

namespace lockstep::detail {
namespace {

void require_same_options(CheckedGroup& group, CollectiveCall call,
                          const DataParallelOptions& options) {
  const std::optional<LossScaling>& scaling = options.loss_scaling;
  const std::string scaling_text =
      scaling ? fmt::format("loss scaling from {} with growth_interval {}", scaling->initial_scale,
                            scaling->growth_interval)
              : "no loss scaling";
  if (options.bucket_bytes < 1) {
    call.set_error(
        fmt::format("expected a positive bucket_bytes, got {}. Correct it.", options.bucket_bytes));
  }
  if (scaling && !(std::isnormal(scaling->initial_scale) && scaling->initial_scale > 0 &&
                   scaling->growth_interval > 0)) {
    call.set_error(
        fmt::format("expected a positive scale and interval, got {}. Correct them.", scaling_text));
  }
  require_same(group, std::move(call),
               {fmt::format("bucket_bytes {}", options.bucket_bytes),
                fmt::format("bfloat16_transfer {}", options.bfloat16_transfer), scaling_text,
                fmt::format("check_replicas {}", options.check_replicas),
                fmt::format("buffers of kind {}", static_cast<int>(options.buffers)),
                fmt::format("report_loss {}", options.report_loss)},
               "Pass the same options on every rank.");
}

}  // namespace

DataParallelImpl::DataParallelImpl(CheckedGroup& group, ModelView replica,
                                   const DataParallelOptions& options, CallSite site)
    : group_(group.shared_from_this()),
      replica_(std::move(replica)),
      options_(options),
      sharded_(replica_.parameters),
      carried_(group, replica_, sharded_),
      scaler_(options.loss_scaling) {
  const CollectiveCall call{.operation = "DataParallel", .site = std::move(site)};
  require_same_options(group, call, options);
  serial_ = group.next_serial();
  rebuild(call);
  replica_.broadcast(group, call);
  if (options.check_replicas && group.size() > 1) {
    drift_.emplace(group, call, replica_, options.buffers == Buffers::checked);
  } else {
    carried_.set_local_backward(LocalBackward::allowed);
  }
}

DataParallelImpl::~DataParallelImpl() {
  if (step_) group_->expected_calls().expect_any_number(false);
  if (!step_ || std::uncaught_exceptions() > 0 || group_->rank() != 0) return;
  advise(
      "a DataParallel ends with its step still open, so that step gave no gradients. End each "
      "run of accumulate() with backward() or idle().");
}

std::string DataParallelImpl::problem_with_gradients() const {
  if (step_) return "the step is still open. Call backward() or idle() first.";
  const auto has_gradient = [](const NamedTensor& each) { return each.tensor.grad().defined(); };
  if (has_begun_ || std::ranges::none_of(replica_.parameters, has_gradient)) return {};
  return "expected gradients from parallel.backward, got some that this rank made alone. Call "
         "it in place of loss.backward().";
}

std::vector<at::Tensor> DataParallelImpl::coalesce(const std::vector<at::Tensor>& gradients) const {
  return reducer_ ? reducer_->buckets().coalesce(gradients) : gradients;
}

void DataParallelImpl::rebuild(const CollectiveCall& call) {
  reducer_.reset();
  replica_.require_same_structure(*group_, call);
  sharded_.apply_changes(*group_, call);
  reducer_ = std::make_unique<Reducer>(*group_, call, replica_, sharded_, carried_, options_);
}

void DataParallelImpl::check_request(const PassRequest& request, CollectiveCall& call) {
  if (const NamedTensor* changed = step_ ? reducer_->first_change(replica_) : nullptr) {
    call.set_error(
        fmt::format("'{}' was frozen, unfrozen or moved in the middle of a step. Do that "
                    "between steps.",
                    changed->name));
  }
  if (const std::string name = step_ ? "" : replica_.refresh_buffers(); !name.empty()) {
    call.set_error(fmt::format(
        "'{}' was added or replaced after the model was wrapped. Make a new DataParallel.", name));
  }
  if (!request.loss) return;
  const at::Tensor& loss = *request.loss;
  if (step_ && request.has_weight == step_->weights.uses_term_shares()) {
    call.set_error(std::string(kMixedWeights));
  } else if (!loss.defined()) {
    call.set_error("expected a loss, got none. Call idle() on a rank that has no data.");
  } else if (loss.numel() != 1 || !loss.is_floating_point()) {
    call.set_error(
        fmt::format("expected a loss of one floating-point number, got {}. Take its mean.",
                    describe_tensor(loss)));
  } else if (loss.requires_grad() && !replica_.parameters.empty() &&
             loss.device() != replica_.device()) {
    call.set_error(
        fmt::format("expected the loss on the model's device, {}, got it on {}. Compute it "
                    "there, with the targets moved to the world's device.",
                    replica_.device().str(), loss.device().str()));
  }
}

void DataParallelImpl::take_weight(PassRequest& request, CollectiveCall& call) {
  for (; !unchecked_weights_.empty() && unchecked_weights_.front().is_ready();
       unchecked_weights_.pop_front()) {
    const auto weight = unchecked_weights_.front().values().item<double>();
    if (std::isfinite(weight) && weight >= 0) continue;
    call.set_error(
        fmt::format("expected a weight of 0 or more, got {} on the GPU in an earlier step, whose "
                    "gradients were wrong. Pass the number of rows or tokens in the loss.",
                    weight));
  }
  if (const std::optional<at::Tensor> tensor = std::exchange(request.weight_tensor, {})) {
    if (!tensor->defined() || tensor->numel() != 1 || tensor->is_complex()) {
      call.set_error(fmt::format("expected a weight of one real number, got {}. Take its sum.",
                                 tensor->defined() ? describe_tensor(*tensor) : "nothing"));
    } else if (!tensor->is_cpu() && tensor->device() == replica_.device() && !step_ &&
               request.is_last && !scaler_.enabled()) {
      request.weight_tensor = tensor;
    } else {
      call.attempt([&] { request.weight = tensor->item<double>(); });
    }
  }
  check_weight(request.weight, call);
}

void DataParallelImpl::read_loss(PassRequest& request, CollectiveCall& call) {
  if (!request.loss || request.has_weight || request.is_filler) return;
  call.attempt([&] {
    const bool adds_up = request.is_summed || group_->size() == 1;
    request.terms = adds_up ? TermShares::of_sum()
                            : TermShares(*request.loss, replica_.parameters, verified_losses_);
  });
}

StepResult DataParallelImpl::run(PassRequest request, const CallSite& site) {
  const ProfilerRange range("backward");
  has_begun_ = true;
  CollectiveCall call{.operation = "backward", .site = site, .error = request.problem};
  // The tag names no handler, and only tells apart the steps of two models that look alike.
  call.header.join_tag = {0, static_cast<std::uint32_t>(serial_)};
  // This test comes first, since the query of an event would end the capture with another message.
  if (group_->size() > 1 && is_capturing(replica_.device()))
    throw_locally(call.describe(), problem_with_capture(replica_.device()));
  request.is_filler = is_filler();
  if (request.is_filler) {
    request.weight = 0;
    request.weight_tensor.reset();
  }
  take_weight(request, call);
  check_request(request, call);
  read_loss(request, call);
  call.attempt([&] { step_ ? carried_.take_local_gradients() : carried_.copy_aside(); });
  try {
    if (!step_ || step_->checks_again()) check_before_pass(call, request);
    if (request.loss && call.error.empty()) run_pass(request, call);
    if (!request.is_last && call.error.empty()) return {};
    for (PassRequest nothing; step_->checks_again();) check_before_pass(call, nothing);
    call.operation = "the end of backward";
    return finish_step(std::move(call));
  } catch (...) {
    if (step_) {
      carried_.abandon_step();
      reducer_.reset();
    }
    end_step();
    throw;
  }
}

void DataParallelImpl::check_before_pass(CollectiveCall call, PassRequest& request) {
  const c10::NoGradGuard no_grad;
  group_->join_calls(call);
  const bool is_first = !step_;
  const bool changed = is_first && (!reducer_ || sharded_.have_changed() ||
                                    reducer_->first_change(replica_) != nullptr);
  const bool expects_layer_calls =
      group_->expected_calls().any() || (!request.is_last && group_->count_joinable_groups() > 0);
  CollectiveCall with_checksum = call;
  bool has_checksum = false;
  if (is_first && drift_)
    with_checksum.attempt([&] { has_checksum = drift_->add_checksum(with_checksum.header); });
  if (request.loss) with_checksum.header.first_rank = group_->rank();
  const SamplerNotes::Notes notes = SamplerNotes::of_process().take();
  PassTotals all{.excess_weight = is_first ? request.weight : step_->weights.excess(request.weight),
                 .with_weight = request.loss && request.has_weight ? 1.0 : 0.0,
                 .without_weight = request.loss && !request.has_weight ? 1.0 : 0.0,
                 .more_passes = request.is_last ? 0.0 : 1.0,
                 .expects_layer_calls = expects_layer_calls ? 1.0 : 0.0,
                 .changed = changed ? 1.0 : 0.0,
                 .weight_on_device = request.weight_tensor ? 1.0 : 0.0,
                 .lacks_checksum = has_checksum ? 0.0 : 1.0,
                 .took_epoch = notes.epoch ? 1.0 : 0.0,
                 .passed_empty_share = notes.passed_empty_share ? 1.0 : 0.0,
                 .terms = request.terms.own()};
  const CheckHeader outcome = sum_over_ranks(*group_, with_checksum, all);
  require_matching_passes(*group_, call, all, notes, request.loss && request.is_last);

  if (all.weight_on_device > 0 && all.more_passes > 0) {
    // The other ranks' later passes need the total on the host.
    if (const auto tensor = std::exchange(request.weight_tensor, {}))
      call.attempt([&] { request.weight = tensor->item<double>(); });
    check_weight(request.weight, call);
    all.weight_on_device = 0;
    all.excess_weight = request.weight;
    sum_over_ranks(*group_, call, all.excess_weight);
  }
  if (is_first) {
    if (all.changed > 0) rebuild(call);
    if (drift_) drift_->apply(call, outcome, all.lacks_checksum == 0);
    const bool accumulates = all.more_passes > 0;
    step_ = Step{.accumulates = accumulates};
    if (all.with_weight + all.without_weight < group_->size() &&
        outcome.first_rank != CheckHeader::kNone) {
      step_->idle_ranks = {.first_other = outcome.first_rank, .includes_this = !request.loss};
    }
    carried_.begin_step();
    reducer_->begin_step(accumulates);
  }
  step_->more_passes = all.more_passes > 0;
  step_->expects_layer_calls = all.expects_layer_calls > 0;
  if (all.without_weight > 0) {
    step_->weights.use_term_shares(all.terms);
    return request.terms.exchange(*group_, call, all.terms, replica_.device());
  }
  if (all.weight_on_device == 0) return step_->weights.raise_reference(all.excess_weight);
  step_->weights.add_on_device(*group_, call, request, replica_.device());
  if (request.weight_tensor) unchecked_weights_.emplace_back(*request.weight_tensor);
}

void DataParallelImpl::run_pass(const PassRequest& request, CollectiveCall& call) {
  StepWeights& weights = step_->weights;
  const bool exchanges = group_->expected_calls().any();
  reducer_->schedule().begin_pass(step_->outlook(), request.is_last);

  const int failures = group_->checks_failed();
  const std::uint64_t checks = group_->checks_made();
  try {
    if (options_.report_loss) weights.add_loss(request);
    reducer_->run_pass(request.backward, *request.loss,
                       weights.add_pass(request, scaler_.scale(), exchanges), request.is_last);
  } catch (const CommunicationError&) {
    throw;
  } catch (const std::exception& error) {
    if (group_->checks_failed() != failures) throw;
    // This rank finishes the step's collectives, and then reports the error to all.
    call.set_error_from_exception();
  } catch (...) {
    call.set_error_from_exception();
  }
  if (group_->checks_made() == checks || exchanges || weights.excess(request.weight) == 0 ||
      group_->size() == 1 || std::exchange(has_warned_of_scale_, true)) {
    return;
  }
  advise(fmt::format(
      "rank {}, in {}: this pass weighs more than the step's first on all ranks together, so it "
      "runs at a scale of its own. If the collective call within it exchanges gradients, they do "
      "not add up. Put the heaviest pass first.",
      group_->world_rank(), call.describe()));
}

std::vector<GradStatus> DataParallelImpl::check_at_end(CollectiveCall& call) {
  Reducer& reducer = *reducer_;
  reducer.schedule().end_passes(step_->outlook(), call);
  try {
    std::vector<GradStatus> merged = merge_statuses(*group_, call, reducer.statuses());
    call.set_error(problem_with_leftovers(reducer.parameters(), merged));
    if (!call.error.empty()) group_->check(call);
    return merged;
  } catch (const CommunicationError&) {
    throw;
  } catch (const MismatchError&) {
    throw;
  } catch (const Error&) {
    // A pass failed. Every rank has launched the same buckets, so their sums can finish.
    reducer.buckets().finish();
    throw;
  }
}

StepResult DataParallelImpl::finish_step(CollectiveCall call) {
  const c10::NoGradGuard no_grad;
  const std::vector<GradStatus> merged = check_at_end(call);
  Reducer& reducer = *reducer_;
  StepWeights& weights = step_->weights;
  if (step_->accumulates) weights.add_up(*group_, call);

  StepResult result{.total_weight = weights.total()};
  final_factor_ = weights.final_factor();
  if (weights.any()) {
    double factor = final_factor_;
    if (reducer.schedule().waits_for_total()) reducer.buckets().scale(std::exchange(factor, 1));
    const std::vector<at::Tensor> sums = reducer.finish_sums(call, merged);
    if (scaler_.enabled()) {
      double overflows = unscale_and_check(sums, factor / scaler_.scale()) ? 0 : 1;
      // A rank sees only its own part of a sharded sum.
      if (sharded_.any()) sum_over_ranks(*group_, call, overflows);
      result.overflowed = overflows > 0;
      scaler_.update(result.overflowed);
    } else if (factor != 1) {
      for (const at::Tensor& sum : sums) sum.mul_(factor);
    }
    if (group_->rank() == 0) hint_.observe(reducer.parameters(), merged);
  }
  if (options_.report_loss) result.mean_loss = weights.mean_loss(*group_, call, replica_.device());
  if (group_->size() > 1 &&
      (options_.buffers == Buffers::broadcast || options_.buffers == Buffers::average)) {
    // A later pass's forward may have replaced some.
    std::ignore = replica_.refresh_buffers();
    share_buffers(
        *group_, call, replica_,
        options_.buffers == Buffers::average ? std::optional(weights.own_share()) : std::nullopt);
  }
  if (step_->idle_ranks && options_.buffers == Buffers::checked) {
    std::ignore = replica_.refresh_buffers();
    catch_up_buffers(*group_, call, replica_, *step_->idle_ranks);
  }
  unused_ = find_unused(*group_, call, reducer.parameters(), reducer.statuses(), merged);
  reducer.end_step(call, merged, weights.any() && !result.overflowed);
  if (result.overflowed) {
    // Zeros that zero_grad(false) left would still let momentum and weight decay act.
    for (const NamedTensor& parameter : reducer.parameters())
      parameter.tensor.mutable_grad().reset();
  }
  carried_.end_step();
  sharded_.record_gradients();
  ++steps_ended_;
  // A batch that an earlier pass of this step skipped is not the next step's.
  std::ignore = SamplerNotes::of_process().take();
  end_profiled_step(weights.own());
  end_step();
  return result;
}

void DataParallelImpl::end_step() {
  step_.reset();
  group_->defer(nullptr);
  group_->expected_calls().expect_any_number(false);
}

}  // namespace lockstep::detail
