#include "sync_bn/src/layer.h"

#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include "comm/src/collectives.h"
#include "comm/src/transport/reduction.h"

namespace lockstep::detail {
namespace {

/// A cue's argument is the batch's number, with this bit set for backward.
constexpr std::uint32_t kBackward = 1U << 31;

/// A rank's row in the forward exchange: C means, C variances, its count and its momentum. Being
/// double whatever the input is, it holds any count exactly, and a follower can make one blindly.
constexpr std::int64_t row_length(std::int64_t channels) {
  return 2 * channels + 2;
}

at::Tensor row_of(const at::Tensor& input, std::int64_t count, double momentum) {
  const at::TensorOptions doubles = input.options().dtype(at::kDouble);
  const auto number = [&](double value) { return at::full({1}, value, doubles); };
  const std::int64_t channels = input.size(1);
  if (count == 0) return at::cat({at::zeros({2 * channels + 1}, doubles), number(momentum)});

  // The CPU kernel answers in the type of the running statistics that it is given.
  const at::ScalarType wide = accumulation_type(input.scalar_type());
  const at::Tensor scratch =
      wide == input.scalar_type() ? at::Tensor() : at::zeros({channels}, doubles.dtype(wide));
  const auto [mean, variance] = at::batch_norm_update_stats(input, scratch, scratch, 0);
  return at::cat({mean.to(at::kDouble), variance.to(at::kDouble),
                  number(static_cast<double>(count)), number(momentum)});
}

/// In a larger group, gathering the rows would cost more than a second exchange, and the total
/// would grow with the square of the group's size.
constexpr int kMostRanksToGather = 8;

/// Collective. Merges the ranks' rows into `batch`, and returns the momentum. Variances are merged
/// as deviations from the common mean, not as raw squares, which would cancel under a large mean.
at::Tensor merge_rows(Communicator& group, Signature call, const at::Tensor& row, Batch& batch) {
  const std::int64_t channels = (row.numel() - row_length(0)) / 2;
  const auto means = [&](const at::Tensor& rows) { return rows.narrow(-1, 0, channels); };
  const auto counts = [&](const at::Tensor& rows) { return rows.narrow(-1, 2 * channels, 1); };
  const auto spreads = [&](const at::Tensor& rows) {
    return means(rows).sub(batch.mean).square_().add_(rows.narrow(-1, channels, channels));
  };
  if (group.size() <= kMostRanksToGather) {
    const auto [rows, outcome] = gather(group, std::move(call), row);
    batch.count = outcome.total;
    const at::Tensor shares = counts(rows).div(batch.count);
    batch.mean = means(rows).mul(shares).sum(0);
    batch.variance = spreads(rows).mul_(shares).sum(0);
    return rows.select(1, -1).max();
  }
  call.op = Reduce::sum;
  const at::Tensor average = row.mul(counts(row));
  batch.count = all_reduce(group, call, average).total;
  batch.mean = means(average.div_(batch.count));
  batch.variance = spreads(row).mul_(counts(row)).div_(batch.count);
  all_reduce(group, std::move(call), batch.variance);
  return average[-1];
}

}  // namespace

std::shared_ptr<NormLayer> NormLayer::create(Communicator& group, std::uint32_t id, CallSite site,
                                             std::int64_t channels, const NormTensors& tensors) {
  auto layer = std::make_shared<NormLayer>(group, id, std::move(site), channels, tensors);
  if (group.size() == 1) return layer;
  const std::weak_ptr<NormLayer> weak = layer;
  add_handler(group, id,
              {.is_alive =
                   [weak] {
                     const auto alive = weak.lock();
                     return alive && !alive->is_orphan();
                   },
               .join = [weak](std::uint32_t argument,
                              bool has_failed) { weak.lock()->follow(argument, has_failed); }});
  return layer;
}

NormLayer::NormLayer(Communicator& group, std::uint32_t id, CallSite site, std::int64_t channels,
                     const NormTensors& tensors)
    : group_(group.shared_from_this()),
      id_(id),
      site_(std::move(site)),
      channels_(channels),
      has_key_(tensors.key().defined()),
      weight_(tensors.weight),
      running_mean_(tensors.running_mean),
      running_var_(tensors.running_var),
      num_batches_tracked_(tensors.num_batches_tracked) {}

at::Tensor NormLayer::key() const {
  const at::Tensor mean = running_mean_.lock();
  return mean.defined() ? mean : weight_.lock();
}

at::Tensor NormLayer::zeros(at::IntArrayRef shape) const {
  const at::Tensor own = key();
  return at::zeros(
      shape, at::device(own.defined() ? own.device() : group_->job().device).dtype(at::kDouble));
}

std::string NormLayer::problem_with(const at::Tensor& input) const {
  if (input.dim() < 2 || input.size(1) != channels_ || !input.is_floating_point()) {
    return fmt::format(
        "expected floating-point input of the shape [N, {}, ...], got {}. Put the "
        "channels second.",
        channels_, describe(input.scalar_type(), input.sizes()));
  }
  if (const at::Tensor own = key(); own.defined() && own.device() != input.device()) {
    return fmt::format("expected input on the layer's device, {}, got it on {}. Move it there.",
                       own.device().str(), input.device().str());
  }
  return {};
}

Batch NormLayer::merge_statistics(const at::Tensor& input, double momentum) {
  if (std::string problem = problem_with(input); !problem.empty()) {
    return exchange(zeros({row_length(channels_)}), 0, std::move(problem));
  }
  const std::int64_t count = input.numel() / channels_;
  Batch batch = exchange(row_of(input, count, momentum), count, {});
  if (count > 0) last_own_batch_ = batch.number;
  return batch;
}

Batch NormLayer::exchange(const at::Tensor& row, std::int64_t count, std::string problem) {
  const std::uint32_t number = (batches_ + 1) % kBackward;
  // The count rides on the check as well, so that the host knows the total without asking the GPU.
  const Signature call{.operation = "batch_norm",
                       .site = site_,
                       .problem = std::move(problem),
                       .ballot = {.cue = cue_for(id_, number), .total = count}};
  Batch batch{.mean = {}, .variance = {}, .number = number};
  const at::Tensor momentum = merge_rows(*group_, call, row, batch);
  batches_ = number;
  if (batch.count == 0) return batch;
  if (batch.count == 1) {
    throw Error(
        fmt::format("lockstep: rank {}, in {}: expected more than one value per channel over "
                    "all ranks of the group, got 1. Use a larger batch, or drop_last.",
                    group_->world_rank(), call.describe()));
  }

  update_running_statistics(batch, momentum);
  return batch;
}

void NormLayer::update_running_statistics(const Batch& batch, const at::Tensor& momentum) const {
  const auto blend = [&](const WeakTensor& statistic, const at::Tensor& value) {
    const at::Tensor running = statistic.lock();
    if (running.defined()) running.copy_(running.to(at::kDouble).lerp(value, momentum));
  };
  const auto count = static_cast<double>(batch.count);
  blend(running_mean_, batch.mean);
  blend(running_var_, batch.variance.mul(count / (count - 1)));
}

void NormLayer::merge_gradient_sums(const at::Tensor& sums, std::uint32_t number,
                                    std::string problem) {
  Signature call{.operation = "batch_norm_backward",
                 .site = site_,
                 .op = Reduce::sum,
                 .problem = std::move(problem),
                 .ballot = {.cue = cue_for(id_, number | kBackward)}};
  const BackwardOrder& order = group_->job().backward_order;
  order.vote(call.ballot);
  order.apply(all_reduce(*group_, std::move(call), sums));
}

void NormLayer::follow(std::uint32_t argument, bool has_failed) {
  const c10::NoGradGuard no_grad;
  if ((argument & kBackward) == 0) {
    if (const at::Tensor tracked = num_batches_tracked_.lock(); tracked.defined()) tracked.add_(1);
    exchange(zeros({row_length(channels_)}), 0, {});
    return;
  }
  const std::uint32_t number = argument & ~kBackward;
  // The others' losses depend on this rank's rows through the statistics, and only this rank's
  // backward could carry that gradient on to the layers below.
  const bool owes_gradient = !has_failed && number <= last_own_batch_;
  merge_gradient_sums(zeros({2, channels_}), number,
                      owes_gradient
                          ? "this rank's rows went through the layer, but its loss does not "
                            "depend on it. Give the loss a weight of 0 in place of "
                            "detaching it, or of calling idle() after a forward pass."
                          : "");
}

}  // namespace lockstep::detail
