#include "sync_bn/src/layer.h"

#include <limits>

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <lockstep/filler.h>

#include "comm/internal/errors.h"

namespace lockstep::detail {
namespace {

/// A join tag's argument is the batch's number, with these bits set for backward and for double.
constexpr std::uint32_t kBackward = 1U << 31;
constexpr std::uint32_t kInDouble = 1U << 30;

std::uint32_t tag_argument(const Batch& batch) {
  return batch.number | (batch.dtype == at::kDouble ? kInDouble : 0);
}

/// In a larger group, gathering the rows would cost more than a second exchange, and the total
/// would grow with the square of the group's size.
constexpr int kMostRanksToGather = 8;

/// Collective. Tells the ranks that have joined the settings that the ranks with data were called
/// with.
NormSettings share_settings(CheckedGroup& group, const CollectiveCall& call,
                            std::optional<NormSettings> own) {
  const at::Tensor values = at::full({2}, std::numeric_limits<double>::lowest(), at::kDouble);
  auto& shared = *static_cast<NormSettings*>(values.data_ptr());
  if (own) shared = *own;
  all_reduce(group, call.with_op(Reduce::max), values);
  return shared;
}

}  // namespace

std::shared_ptr<NormLayer> NormLayer::create(CheckedGroup& group, std::uint32_t id, CallSite site,
                                             std::int64_t channels, const NormTensors& tensors,
                                             TensorReader read) {
  auto layer =
      std::make_shared<NormLayer>(group, id, std::move(site), channels, tensors, std::move(read));
  if (group.size() == 1) return layer;
  const std::weak_ptr<NormLayer> weak = layer;
  group.add_join_handler(
      id, {.is_alive =
               [weak] {
                 const auto alive = weak.lock();
                 return alive && !alive->is_orphan();
               },
           .join = [weak](std::uint32_t argument,
                          bool has_failed) { weak.lock()->join(argument, has_failed); }});
  return layer;
}

NormLayer::NormLayer(CheckedGroup& group, std::uint32_t id, CallSite site, std::int64_t channels,
                     const NormTensors& tensors, TensorReader read)
    : group_(group.shared_from_this()),
      id_(id),
      site_(std::move(site)),
      channels_(channels),
      has_key_(tensors.key().defined()),
      read_(std::move(read)) {
  use(tensors);
}

void NormLayer::use(const NormTensors& tensors) {
  weight_ = WeakTensor(tensors.weight);
  running_mean_ = WeakTensor(tensors.running_mean);
  running_var_ = WeakTensor(tensors.running_var);
  num_batches_tracked_ = WeakTensor(tensors.num_batches_tracked);
}

void NormLayer::refresh() {
  if (const auto now = read_ ? read_() : std::nullopt) use(*now);
}

at::Tensor NormLayer::key() const {
  const at::Tensor mean = running_mean_.lock();
  return mean.defined() ? mean : weight_.lock();
}

at::Tensor NormLayer::zeros(at::IntArrayRef shape, at::ScalarType dtype) const {
  const at::Tensor own = key();
  return at::zeros(shape, at::device(own.defined() ? own.device() : group_->device()).dtype(dtype));
}

std::string NormLayer::problem_with(const at::Tensor& input) const {
  if (input.dim() < 2 || input.size(1) != channels_ || !input.is_floating_point()) {
    return fmt::format(
        "expected floating-point input of the shape [N, {}, ...], got {}. Put the "
        "channels second.",
        channels_, describe_tensor(input));
  }
  if (const at::Tensor own = key(); own.defined() && own.device() != input.device()) {
    return fmt::format("expected input on the layer's device, {}, got it on {}. Move it there.",
                       own.device().str(), input.device().str());
  }
  return {};
}

Batch NormLayer::merge_statistics(const at::Tensor& input, const NormSettings& settings) {
  refresh();
  std::string problem = problem_with(input);
  const bool fills_in = is_filler();
  const std::int64_t count = problem.empty() && !fills_in ? input.numel() / channels_ : 0;
  const at::Tensor own = key();
  const bool in_double = (own.defined() ? own : input).scalar_type() == at::kDouble;
  const at::ScalarType dtype = in_double ? at::kDouble : at::kFloat;
  const at::Tensor row = count > 0 ? local_row(input, dtype) : zeros({2 * channels_ + 1}, dtype);
  Batch batch = exchange(row, count, settings, std::move(problem));
  batch.is_filler = fills_in;
  if (count > 0) last_own_batch_ = batch.number;
  return batch;
}

Batch NormLayer::exchange(const at::Tensor& row, std::int64_t count,
                          std::optional<NormSettings> settings, std::string problem) {
  Batch batch{.number = (batches_ + 1) % kInDouble, .dtype = row.scalar_type()};
  // The check tells the host the total count and the first rank with rows, without asking the GPU.
  CollectiveCall call{.operation = "batch_norm",
                      .site = site_,
                      .error = std::move(problem),
                      .header = {.join_tag = {id_, tag_argument(batch)},
                                 .count = count,
                                 .first_rank = count > 0 ? group_->rank() : CheckHeader::kNone,
                                 .flags = settings ? 0U : CheckHeader::joined}};
  const bool gathers = group_->size() <= kMostRanksToGather;
  Gathered merged;
  if (gathers) {
    merged = gather(*group_, call, row);
  } else {
    call.op = Reduce::sum;
    merged.parts = row.to(at::kDouble).mul(count);
    merged.outcome = all_reduce(*group_, call, merged.parts);
  }
  batches_ = batch.number;
  batch.count = merged.outcome.count;
  if (batch.count == 0) return batch;
  if (batch.count == 1) {
    throw_locally(CollectiveCall{call.operation, site_}.describe(),
                  "expected more than one value per channel over "
                  "all ranks of the group, got 1. Use a larger batch, or drop_last.");
  }

  if (merged.outcome.has(CheckHeader::joined)) settings = share_settings(*group_, call, settings);
  const RunningStatistics running{running_mean_.lock(), running_var_.lock()};
  if (gathers) {
    batch.statistics = NormKernels::of(row.device(), batch.count)
                           .merge(merged.parts.slice(0, merged.outcome.first_rank), batch.count,
                                  *settings, running);
    return batch;
  }
  const at::Tensor mean = RowParts(merged.parts).means.div(batch.count);
  const RowParts own(row);
  const at::Tensor variance =
      own.means.sub(mean)
          .square_()
          .add_(own.variances)
          .mul_(static_cast<double>(count) / static_cast<double>(batch.count));
  all_reduce(*group_, std::move(call), variance);
  batch.statistics = finish_statistics(mean, variance, batch.count, *settings, running);
  return batch;
}

void NormLayer::merge_gradient_sums(const at::Tensor& sums, const Batch& batch,
                                    std::string problem) {
  CollectiveCall call{.operation = "batch_norm_backward",
                      .site = site_,
                      .op = Reduce::sum,
                      .error = std::move(problem),
                      .header = {.join_tag = {id_, tag_argument(batch) | kBackward}}};
  group_->deferred().before_expected_call(call.header);
  group_->deferred().after_expected_call(all_reduce(*group_, std::move(call), sums));
}

void NormLayer::join(std::uint32_t argument, bool has_failed) {
  const c10::NoGradGuard no_grad;
  const Batch batch{.number = argument % kInDouble,
                    .dtype = (argument & kInDouble) != 0 ? at::kDouble : at::kFloat};
  if ((argument & kBackward) == 0) {
    refresh();
    if (const at::Tensor tracked = num_batches_tracked_.lock(); tracked.defined()) tracked.add_(1);
    exchange(zeros({2 * channels_ + 1}, batch.dtype), 0, std::nullopt);
    return;
  }
  // The others' losses depend on this rank's rows through the statistics, and only this rank's
  // backward could carry that gradient on to the layers below.
  const bool owes_gradient = !has_failed && batch.number <= last_own_batch_;
  merge_gradient_sums(zeros({2, channels_}, batch.dtype), batch,
                      owes_gradient
                          ? "this rank's rows went through the layer, but its loss does not "
                            "depend on it. Give the loss a weight of 0 in place of "
                            "detaching it, or of calling idle() after a forward pass."
                          : "");
}

}  // namespace lockstep::detail
