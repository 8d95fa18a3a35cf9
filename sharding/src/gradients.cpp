#include "sharding/src/gradients.h"

#include <algorithm>
#include <atomic>
#include <iterator>

#include <ATen/ops/full.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include "comm/src/text.h"

namespace lockstep::detail {
namespace {

std::atomic<int> passes_under_way = 0;

std::vector<NamedTensor> trainable_of(const Replica& replica) {
  std::vector<NamedTensor> trainable;
  std::ranges::copy_if(
      replica.parameters, std::back_inserter(trainable),
      [](const NamedTensor& parameter) { return parameter.tensor.requires_grad(); });
  return trainable;
}

std::vector<Buckets::Member> members_of(const Replica& replica, const Claims& claims, int ranks) {
  const std::vector<Partition> partitions = Partition::of_all(replica.parameters, ranks);
  std::vector<Buckets::Member> members;
  for (std::size_t i = 0; i < partitions.size(); ++i) {
    const at::Tensor& parameter = replica.parameters[i].tensor;
    if (!parameter.requires_grad()) continue;
    members.push_back(
        {parameter, claims.is_sharded(i) ? std::optional(partitions[i]) : std::nullopt});
  }
  return members;
}

at::Tensor take_gradient(const NamedTensor& parameter) {
  return std::exchange(parameter.tensor.mutable_grad(), at::Tensor());
}

}  // namespace

Gradients::Form::Form(const at::Tensor& parameter)
    : trainable(parameter.requires_grad()),
      dtype(parameter.scalar_type()),
      device(parameter.device()),
      shape(parameter.sizes()),
      strides(parameter.strides()) {}

Gradients::Gradients(Communicator& group, const Signature& call, const Replica& replica,
                     const Claims& claims, const DataParallelOptions& options)
    : group_(group),
      trainable_(trainable_of(replica)),
      buckets_(group, call, members_of(replica, claims, group.size()), replica.device(), options),
      extras_(trainable_.size()) {
  for (const NamedTensor& parameter : replica.parameters) forms_.emplace_back(parameter.tensor);
  for (int slot = 0; slot < std::ssize(trainable_); ++slot) {
    hooks_.emplace_back(trainable_[slot].tensor, [this, slot] { on_gradient(slot); });
  }
}

const NamedTensor* Gradients::first_change(const Replica& replica) const {
  for (std::size_t i = 0; i < forms_.size(); ++i) {
    if (Form(replica.parameters[i].tensor) != forms_[i]) return &replica.parameters[i];
  }
  return nullptr;
}

void Gradients::begin_step() {
  usage_.assign(trainable_.size(), {});
  for (int slot = 0; slot < std::ssize(trainable_); ++slot) {
    const at::Tensor gradient = take_gradient(trainable_[slot]);
    const Extra since = std::exchange(extras_[slot], {});
    if (!gradient.defined()) continue;
    Usage& usage = usage_[slot];
    usage.foreign = since.touched || !gradient.has_storage() ||
                            gradient.const_data_ptr() != buckets_.view(slot).const_data_ptr()
                        ? 1
                        : 0;
    const auto is_nonzero = [&] { return gradient.to_dense().any().item<bool>(); };
    usage.crossed = since.crossed && is_nonzero() ? 1 : 0;
    usage.stray = usage.foreign != 0 && buckets_.is_sharded(slot) && is_nonzero() ? 1 : 0;
    usage.edits = static_cast<std::int32_t>(gradient._version() - since.version) + 1;
    usage.negated_edits = -usage.edits;
    extras_[slot].set_aside =
        gradient.to_dense().to(buckets_.view(slot).options(), false, /*copy=*/true);
  }
  if (!next_order_.empty()) buckets_.arrange(std::exchange(next_order_, {}));
  buckets_.begin_step();
  clear_ = false;
}

void Gradients::run_pass(const at::Tensor& loss, double seed, bool is_last, bool worthless) {
  pass_ = Pass{is_last, worthless, std::vector<int>(trainable_.size())};
  ++passes_under_way;
  const auto leave = c10::make_scope_exit([this] {
    pass_.reset();
    --passes_under_way;
  });
  if (loss.requires_grad()) {
    // By way of double, so that a seed too large for half becomes infinity and not an exception.
    const at::Scalar rounded = at::scalar_tensor(seed, at::kDouble).to(loss.scalar_type()).item();
    loss.backward(at::full(loss.sizes(), rounded, loss.options()));
  }
  for (std::size_t slot = 0; slot < usage_.size(); ++slot) {
    usage_[slot].missed = usage_[slot].arrival == 0 ? 1 : 0;
    usage_[slot].irregular = is_last && pass_->arrivals[slot] != 1 ? 1 : 0;
  }
}

void Gradients::on_plain_gradient(int slot) {
  Extra& extra = extras_[slot];
  const at::Tensor& gradient = trainable_[slot].tensor.grad();
  const std::int64_t version = gradient.defined() ? gradient._version() : 0;
  const bool last_was_dropped =
      extra.touched && !extra.crossed && version != extra.next_plain_version;
  extra.touched = true;
  extra.crossed = passes_under_way > 0;
  extra.next_plain_version = version + 1;
  if (!last_was_dropped || group_.size() == 1 || group_.rank() != 0 ||
      std::exchange(has_warned_of_plain_, true))
    return;
  notify(fmt::format(
      "'{}' got a gradient from a plain backward(), which was never shared with the other ranks. "
      "If an "
      "optimizer used it, the replicas have drifted: call DataParallel::backward in its place.",
      trainable_[slot].name));
}

void Gradients::on_gradient(int slot) {
  if (!pass_) return on_plain_gradient(slot);
  at::Tensor gradient = take_gradient(trainable_[slot]);
  if (!gradient.defined()) return;
  if (gradient.layout() != at::kStrided) {
    throw Error(
        fmt::format("expected dense gradients, got a sparse one for '{}'. Turn off the "
                    "layer's `sparse` option.",
                    trainable_[slot].name));
  }
  if (pass_->worthless) gradient = at::zeros_like(gradient);
  usage_[slot].arrival = ++pass_->arrival_count;

  if (buckets_.has_left(slot)) {
    at::Tensor& late = extras_[slot].late;
    // A copy, since backward may hand one piece of memory to several tensors.
    late = late.defined() ? late.add_(gradient) : gradient.clone();
    usage_[slot].late = 1;
  } else {
    buckets_.add(slot, std::move(gradient));
  }
  if (++pass_->arrivals[slot] == 1 && pass_->is_last) {
    buckets_.complete(slot);
    if (clear_) buckets_.send_first(buckets_.count_full());
  }
}

void Gradients::release(int count, bool clear) {
  clear_ = clear_ || clear;
  buckets_.send_first(clear_ ? std::max(count, buckets_.count_full()) : count);
}

at::Tensor Gradients::reduce_apart(Signature call, int slot, const at::Tensor& own, Reduce op) {
  const at::Tensor& like = buckets_.view(slot);
  at::Tensor values = own.defined() ? own : at::zeros(like.sizes(), like.options());
  call.op = op;
  all_reduce(group_, std::move(call), values);
  return values;
}

std::vector<at::Tensor> Gradients::finish_sums(const Signature& call,
                                               std::span<const Usage> merged) {
  for (int slot = 0; slot < std::ssize(merged); ++slot) {
    if (merged[slot].arrival != 0) buckets_.send_bucket_of(slot);
  }
  std::vector<at::Tensor> sums = buckets_.finish();
  for (int slot = 0; slot < std::ssize(merged); ++slot) {
    if (merged[slot].late == 0) continue;
    buckets_.view(slot).add_(reduce_apart(call, slot, extras_[slot].late, Reduce::sum));
  }
  next_order_ = order_for(merged);
  return sums;
}

void Gradients::end_step(const Signature& call, std::span<const Usage> merged, bool keep_sums) {
  for (int slot = 0; slot < std::ssize(merged); ++slot) {
    at::Tensor earlier = std::exchange(extras_[slot], {}).set_aside;
    // A gradient from a plain backward() is this rank's own: averaged, it cannot make replicas
    // drift.
    if (merged[slot].foreign != 0) earlier = reduce_apart(call, slot, earlier, Reduce::mean);

    const at::Tensor& view = buckets_.writable(slot);
    const bool has_sum = keep_sums && merged[slot].arrival != 0;
    if (earlier.defined()) has_sum ? view.add_(earlier) : view.copy_(earlier);
    trainable_[slot].tensor.mutable_grad() = has_sum || earlier.defined() ? view : at::Tensor();
  }
  if (keep_sums) buckets_.keep_own_parts();
  // Afterwards, since the views of one array share a version.
  for (int slot = 0; slot < std::ssize(merged); ++slot)
    extras_[slot].version = buckets_.view(slot)._version();
}

void Gradients::abandon_step() {
  for (std::size_t slot = 0; slot < trainable_.size(); ++slot) {
    trainable_[slot].tensor.mutable_grad() = std::exchange(extras_[slot], {}).set_aside;
  }
}

}  // namespace lockstep::detail
