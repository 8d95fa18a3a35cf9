#include "sharding/src/reducer/reducer.h"

#include <algorithm>
#include <atomic>

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

namespace lockstep::detail {
namespace {

std::atomic<int> passes_under_way = 0;

}  // namespace

Reducer::Form Reducer::form_of(const at::Tensor& parameter) {
  return {parameter.requires_grad(), parameter.scalar_type(), parameter.device(),
          at::DimVector(parameter.sizes()), at::DimVector(parameter.strides())};
}

Reducer::Reducer(CheckedGroup& group, const CollectiveCall& call, const ModelView& replica,
                 const ShardedParams& sharded_params, CarriedGradients& carried,
                 const DataParallelOptions& options)
    : group_(group), carried_(carried), buckets_(group, call, replica, sharded_params, options) {
  for (std::size_t index = 0; index < replica.parameters.size(); ++index) {
    const NamedTensor& parameter = replica.parameters[index];
    forms_.push_back(form_of(parameter.tensor));
    if (!parameter.tensor.requires_grad()) continue;
    hooks_.emplace_back(parameter.tensor,
                        [this, slot = static_cast<int>(trainable_.size())] { on_gradient(slot); });
    trainable_.push_back(parameter);
    indices_.push_back(index);
  }
}

const NamedTensor* Reducer::first_change(const ModelView& replica) const {
  for (std::size_t i = 0; i < forms_.size(); ++i) {
    if (form_of(replica.parameters[i].tensor) != forms_[i]) return &replica.parameters[i];
  }
  return nullptr;
}

void Reducer::begin_step(bool accumulates) {
  statuses_.assign(trainable_.size(), {});
  late_.assign(trainable_.size(), {});
  if (!next_order_.empty()) buckets_.arrange(std::exchange(next_order_, {}));
  buckets_.begin_step(accumulates);
  schedule_.begin_step(accumulates && std::ranges::any_of(trainable_, [](const NamedTensor& each) {
                         return each.tensor.scalar_type() == at::kHalf;
                       }));
  has_run_a_pass_ = false;
}

void Reducer::run_pass(Backward backward, const at::Tensor& loss, PassScale scale, bool is_last) {
  for (GradientHook& hook : hooks_) hook.attach();
  buckets_.discard_if(scale.has_zero_weight_on_device);
  pass_ = Pass{is_last, std::move(scale), std::vector<int>(trainable_.size())};
  has_run_a_pass_ = true;
  ++passes_under_way;
  const auto leave = c10::make_scope_exit([this] {
    pass_.reset();
    --passes_under_way;
  });
  if (loss.requires_grad()) {
    // Converted as a tensor, so that a seed too large for half is infinity and not an exception.
    const at::Tensor seed = pass_->scale.seed.to(loss.scalar_type());
    backward(loss, seed.is_cpu() ? at::full(loss.sizes(), seed.item(), loss.options())
                                 : seed.view(loss.sizes()));
  }
  for (std::size_t slot = 0; slot < statuses_.size(); ++slot) {
    statuses_[slot].missed = statuses_[slot].arrival == 0 ? 1 : 0;
    statuses_[slot].irregular = is_last && pass_->arrivals[slot] != 1 ? 1 : 0;
  }
}

std::span<const GradStatus> Reducer::statuses() {
  for (std::size_t slot = 0; slot < statuses_.size(); ++slot)
    carried_.describe(indices_[slot], statuses_[slot]);
  return statuses_;
}

void Reducer::on_gradient(int slot) {
  if (!pass_) return carried_.note_local_backward(indices_[slot], passes_under_way > 0);
  at::Tensor gradient = std::exchange(trainable_[slot].tensor.mutable_grad(), at::Tensor());
  if (!gradient.defined()) return;
  if (gradient.layout() != at::kStrided) {
    throw Error(
        fmt::format("expected dense gradients, got a sparse one for '{}'. Turn off the "
                    "layer's `sparse` option.",
                    trainable_[slot].name));
  }
  const PassScale& scale = pass_->scale;
  if (scale.has_zero_weight) gradient = at::zeros_like(gradient);
  statuses_[slot].arrival = ++pass_->arrival_count;

  if (buckets_.launched(slot)) {
    at::Tensor& late = late_[slot];
    late = late.defined() ? late.add_(gradient, scale.factor) : gradient.mul(scale.factor);
    if (scale.has_zero_weight_on_device.defined())
      late.masked_fill_(scale.has_zero_weight_on_device, 0);
    statuses_[slot].late = 1;
  } else {
    buckets_.add(slot, std::move(gradient), scale.factor);
  }
  if (++pass_->arrivals[slot] == 1 && pass_->is_last) {
    buckets_.complete(slot);
    schedule_.on_slot_complete();
  }
}

std::vector<at::Tensor> Reducer::finish_sums(const CollectiveCall& call,
                                             std::span<const GradStatus> merged) {
  for (int slot = 0; slot < std::ssize(merged); ++slot) {
    if (merged[slot].arrival != 0) buckets_.launch_bucket_of(slot);
  }
  std::vector<at::Tensor> sums = buckets_.finish();
  for (int slot = 0; slot < std::ssize(merged); ++slot) {
    if (merged[slot].late == 0) continue;
    const at::Tensor& view = buckets_.view(slot);
    at::Tensor late = std::exchange(late_[slot], {});
    if (!late.defined()) late = at::zeros(view.sizes(), view.options());
    all_reduce(group_, call.with_op(Reduce::sum), late);
    view.add_(late);
  }
  next_order_ = order_for(merged);
  return sums;
}

void Reducer::end_step(const CollectiveCall& call, std::span<const GradStatus> merged,
                       bool keep_sums) {
  const std::vector<at::Tensor> carried = carried_.reduce(call, indices_, merged, has_run_a_pass_);
  for (int slot = 0; slot < std::ssize(merged); ++slot) {
    const at::Tensor& view = buckets_.writable(slot);
    const bool has_sum = keep_sums && merged[slot].arrival != 0;
    const bool carries = carried[slot].defined();
    if (carries) has_sum ? view.add_(carried[slot]) : view.copy_(carried[slot]);
    trainable_[slot].tensor.mutable_grad() = has_sum || carries ? view : at::Tensor();
  }
  if (keep_sums) buckets_.keep_own_parts();
}

}  // namespace lockstep::detail
