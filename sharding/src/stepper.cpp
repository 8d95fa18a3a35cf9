#include "sharding/src/stepper.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <exception>

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include "comm/src/consensus.h"
#include "comm/src/text.h"
#include "sharding/src/gradient_math.h"

namespace lockstep::detail {
namespace {

template <std::size_t N>
std::array<double, N> sum_over_ranks(Communicator& group, Signature call,
                                     std::array<double, N> values) {
  const at::Tensor tensor = at::empty({N}, at::kDouble);
  std::ranges::copy(values, tensor.data_ptr<double>());
  call.op = Reduce::sum;
  all_reduce(group, std::move(call), tensor);
  std::copy_n(tensor.const_data_ptr<double>(), N, values.begin());
  return values;
}

void require_same_options(Communicator& group, Signature call, const DataParallelOptions& options) {
  const std::optional<LossScaling>& scaling = options.loss_scaling;
  const std::string scaling_text =
      scaling ? fmt::format("loss scaling from {} with growth_interval {}", scaling->initial_scale,
                            scaling->growth_interval)
              : "no loss scaling";
  if (options.bucket_bytes < 1) {
    call.object(
        fmt::format("expected a positive bucket_bytes, got {}. Correct it.", options.bucket_bytes));
  }
  if (scaling && !(std::isnormal(scaling->initial_scale) && scaling->initial_scale > 0 &&
                   scaling->growth_interval > 0)) {
    call.object(
        fmt::format("expected a positive scale and interval, got {}. Correct them.", scaling_text));
  }
  require_same(group, std::move(call),
               {fmt::format("bucket_bytes {}", options.bucket_bytes),
                fmt::format("bfloat16_transfer {}", options.bfloat16_transfer), scaling_text},
               "Pass the same options on every rank.");
}

}  // namespace

Stepper::Stepper(Communicator& group, Replica replica, const DataParallelOptions& options,
                 CallSite site)
    : group_(group.shared_from_this()),
      replica_(std::move(replica)),
      options_(options),
      claims_(replica_.parameters),
      scaler_(options.loss_scaling) {
  const Signature call{.operation = "DataParallel", .site = std::move(site)};
  require_same_options(group, call, options);
  serial_ = group.next_serial();
  rebuild(call);
  replica_.broadcast(group, call);
}

Stepper::~Stepper() {
  if (step_) group_->job().backward_order.overlap({});
  if (!step_ || std::uncaught_exceptions() > 0 || group_->rank() != 0) return;
  notify(
      "a DataParallel ends with its step still open, so that step gave no gradients. End each "
      "run of accumulate() with backward() or idle().");
}

std::string Stepper::problem_with_gradients() const {
  if (step_) return "the step is still open. Call backward() or idle() first.";
  const auto has_gradient = [](const NamedTensor& each) { return each.tensor.grad().defined(); };
  if (has_begun_ || std::ranges::none_of(replica_.parameters, has_gradient)) return {};
  return "expected gradients from DataParallel::backward, got some that this rank made alone. Call "
         "it in place of loss.backward().";
}

std::vector<at::Tensor> Stepper::coalesce(const std::vector<at::Tensor>& gradients) const {
  return gradients_ ? gradients_->buckets().coalesce(gradients) : gradients;
}

Signature Stepper::signature(std::string_view moment, const CallSite& site) const {
  // The cue has no handler. It tells apart the steps of two models that look alike.
  return {.operation = moment, .site = site, .ballot = {.cue = cue_for(0, serial_)}};
}

void Stepper::rebuild(const Signature& call) {
  gradients_.reset();
  replica_.require_same_structure(*group_, call);
  claims_.enact(*group_, call);
  gradients_ = std::make_unique<Gradients>(*group_, call, replica_, claims_, options_);
}

void Stepper::check(const PassRequest& request, Signature& call) const {
  if (const NamedTensor* changed = step_ ? gradients_->first_change(replica_) : nullptr) {
    call.object(
        fmt::format("'{}' was frozen, unfrozen or moved in the middle of a step. Do that "
                    "between steps.",
                    changed->name));
  }
  if (const std::string name = step_ ? "" : replica_.first_newcomer(); !name.empty()) {
    call.object(fmt::format(
        "'{}' was added or replaced after the model was wrapped. Make a new DataParallel.", name));
  }
  if (!request.loss) return;
  const at::Tensor& loss = *request.loss;
  if (!std::isfinite(request.weight) || request.weight < 0) {
    call.object(
        fmt::format("expected a weight of 0 or more, got {}. Pass the number of rows or "
                    "tokens in the loss.",
                    request.weight));
  } else if (!loss.defined()) {
    call.object(
        "expected a loss, got an undefined tensor. Call idle() on a rank that has no data.");
  } else if (loss.numel() != 1 || !loss.is_floating_point()) {
    call.object(fmt::format("expected a loss of one floating-point number, got {}. Take its mean.",
                            describe(loss.scalar_type(), loss.sizes())));
  } else if (loss.requires_grad() && !replica_.parameters.empty() &&
             loss.device() != replica_.device()) {
    call.object(
        fmt::format("expected the loss on the model's device, {}, got it on {}. Compute it "
                    "there, with the targets moved to world.device().",
                    replica_.device().str(), loss.device().str()));
  }
}

StepResult Stepper::run(const PassRequest& request, const CallSite& site) {
  has_begun_ = true;
  Signature call = signature("backward", site);
  check(request, call);
  try {
    if (!step_ || step_->reference == 0) open(call, request.weight, request.is_last);
    if (request.loss && call.problem.empty()) run_pass(request, call);
    if (!request.is_last && call.problem.empty()) return {};
    // Until some pass has had weight, each one starts with a meeting.
    while (step_->reference == 0 && step_->more_passes) open(call, 0, /*is_last=*/true);
    call.operation = "the end of backward";
    return close(std::move(call));
  } catch (...) {
    if (step_) {
      gradients_->abandon_step();
      gradients_.reset();
    }
    end_step();
    throw;
  }
}

void Stepper::open(Signature call, double weight, bool is_last) {
  follow(*group_, call);
  const bool changed = !step_ && (!gradients_ || claims_.have_changed() ||
                                  gradients_->first_change(replica_) != nullptr);
  const bool layers_ahead =
      group_->job().backward_order.layers_pending() || (!is_last && count_followed(*group_) > 0);
  const auto [total, with_more, with_layers, with_changes] = sum_over_ranks<4>(
      *group_, call, {weight, is_last ? 0.0 : 1.0, layers_ahead ? 1.0 : 0.0, changed ? 1.0 : 0.0});

  if (!step_) {
    const c10::NoGradGuard no_grad;
    if (with_changes > 0) rebuild(call);
    gradients_->begin_step();
  }
  step_ = Step{.reference = total, .more_passes = with_more > 0, .layers_ahead = with_layers > 0};
}

void Stepper::run_pass(const PassRequest& request, Signature& call) {
  step_->own_weight += request.weight;
  const double share = request.is_summed ? 1 : request.weight;
  const double seed = request.weight == 0 ? 0 : scaler_.scale() * share / step_->reference;
  // A loss without weight adds nothing, even if it is NaN. But synchronised layers hand this rank
  // gradient from the others' losses, and that must be kept.
  const bool worthless = request.weight == 0 && !group_->job().backward_order.layers_pending();
  if (request.is_last) offer_buckets(/*finished=*/false);
  // In every pass, since another rank may be in its last.
  group_->job().backward_order.overlap({
      .count_sent = [this] { return gradients_->count_sent_freely(); },
      .catch_up = [&buckets = gradients_->buckets()](
                      int count) { buckets.send_first(std::min(count, buckets.count_regular())); },
  });

  const int failures = group_->agreement().failures();
  try {
    gradients_->run_pass(*request.loss, seed, request.is_last, worthless);
  } catch (const CommunicationError&) {
    throw;
  } catch (const std::exception& error) {
    if (group_->agreement().failures() != failures) throw;
    // The others know nothing of it yet: keep them company to the end of the step, then tell them.
    call.object(std::string(cause_of(error)));
  }
}

void Stepper::offer_buckets(bool finished) {
  if (step_->reference == 0) return;
  Gradients& gradients = *gradients_;
  if (!step_->layers_ahead) return gradients.release(0, /*clear=*/true);
  // A vote orders buckets against one group's layers. Against several, they wait until all are
  // done.
  if (count_followed(*group_) != 1) return;
  group_->job().backward_order.offer({
      .count_full =
          [&gradients, finished] {
            return finished ? gradients.buckets().count_regular()
                            : gradients.buckets().count_full();
          },
      .release = [&gradients](int count, bool clear) { gradients.release(count, clear); },
      .finished = finished,
  });
}

StepResult Stepper::close(Signature call) {
  const c10::NoGradGuard no_grad;
  Gradients& gradients = *gradients_;
  const bool has_weight = step_->reference > 0;
  const auto send_regular = [&] {
    if (has_weight) gradients.release(gradients.buckets().count_regular(), /*clear=*/true);
  };
  group_->job().backward_order.overlap({});
  offer_buckets(/*finished=*/true);
  if (!step_->layers_ahead) send_regular();
  follow(*group_, call, send_regular);

  std::vector<Usage> merged;
  try {
    merged = merge_usage(*group_, call, gradients.usage());
    call.object(problem_with_leftovers(gradients.parameters(), merged));
    if (!call.problem.empty()) group_->agree(call);
  } catch (const CommunicationError&) {
    throw;
  } catch (const MismatchError&) {
    throw;
  } catch (const Error&) {
    // A pass failed. Every rank has sent the same buckets, so those can end in good order.
    gradients.buckets().finish();
    throw;
  }

  StepResult result{.total_weight = step_->reference};
  if (has_weight) {
    if (step_->more_passes)
      result.total_weight = sum_over_ranks<1>(*group_, call, {step_->own_weight})[0];
    const double factor = step_->reference / result.total_weight / scaler_.scale();
    const std::vector<at::Tensor> sums = gradients.finish_sums(call, merged);
    if (scaler_.enabled()) {
      result.overflowed = !unscale_and_check(sums, factor);
      // A rank sees only its own part of a sharded sum.
      if (claims_.any())
        result.overflowed =
            sum_over_ranks<1>(*group_, call, {result.overflowed ? 1.0 : 0.0})[0] > 0;
      scaler_.update(result.overflowed);
    } else if (factor != 1) {
      for (const at::Tensor& sum : sums) sum.mul_(factor);
    }
    if (group_->rank() == 0) hint_.observe(gradients.parameters(), merged);
  }
  unused_ = find_unused(*group_, call, gradients.parameters(), gradients.usage(), merged);
  gradients.end_step(call, merged, has_weight && !result.overflowed);
  // Zeros that zero_grad(false) left would still let momentum and weight decay act.
  if (result.overflowed) gradients.abandon_step();
  claims_.seal_gradients();
  end_step();
  return result;
}

void Stepper::end_step() {
  step_.reset();
  group_->job().backward_order.end_step();
}

}  // namespace lockstep::detail
