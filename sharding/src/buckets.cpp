#include "sharding/src/buckets.h"

#include <algorithm>

#include <ATen/ops/empty_like.h>

#include "sharding/src/watched_tensor.h"

namespace lockstep::detail {

Buckets::Buckets(Communicator& group, const Signature& call, std::vector<Member> members,
                 at::Device device, const DataParallelOptions& options)
    : options_(options), rank_(group.rank()), lane_(group, call, device) {
  std::map<at::ScalarType, std::int64_t> totals;
  for (Member& member : members) {
    // A smaller gradient is still in the cache when it is copied.
    constexpr std::size_t kLooseBytes = 1 << 20;
    const bool is_loose = lane_.shares_cores() && !member.partition &&
                          member.parameter.nbytes() >= kLooseBytes &&
                          member.parameter.is_non_overlapping_and_dense();
    slots_.push_back({std::move(member.parameter), member.partition, is_loose});
    totals[slots_.back().parameter.scalar_type()] += slots_.back().extent();
  }
  for (const auto& [dtype, numel] : totals) arrays_[dtype] = lane_.allocate(numel, dtype);

  std::vector<Place> order;
  for (auto slot = static_cast<int>(slots_.size()); slot-- > 0;)
    order.push_back({Timing::regular, slot});
  arrange(std::move(order));
}

void Buckets::arrange(std::vector<Place> order) {
  if (order == order_) return;
  order_ = std::move(order);
  buckets_.clear();

  struct Filling {
    std::vector<int> slots;
    std::int64_t bytes = 0;
    std::int64_t offset = 0;
  };
  std::map<at::ScalarType, Filling> open;
  const auto close = [this](Filling& bucket) {
    if (!bucket.slots.empty()) close_bucket(std::exchange(bucket.slots, {}), bucket.offset);
    bucket.bytes = 0;
  };
  auto next = order_.begin();
  for (const Timing timing : {Timing::regular, Timing::irregular, Timing::unused}) {
    for (; next != order_.end() && next->timing == timing; ++next) {
      const at::Tensor& parameter = slots_[next->slot].parameter;
      Filling& bucket = open[parameter.scalar_type()];
      bucket.slots.push_back(next->slot);
      bucket.bytes += slots_[next->slot].extent() * parameter.element_size();
      if (bucket.bytes >= options_.bucket_bytes) close(bucket);
    }
    for (auto& [dtype, bucket] : open) close(bucket);
    if (timing == Timing::regular) regular_count_ = static_cast<int>(buckets_.size());
  }
}

void Buckets::close_bucket(std::vector<int> slots, std::int64_t& offset) {
  const at::Tensor& array = arrays_.at(slots_[slots.front()].parameter.scalar_type());
  const std::int64_t start = offset;
  std::int64_t common_end = start;
  std::ranges::stable_partition(slots, [this](int slot) { return !slots_[slot].travels_alone(); });
  for (const int index : slots) {
    Slot& slot = slots_[index];
    slot.bucket = static_cast<int>(buckets_.size());
    if (slot.is_loose) continue;
    const at::Tensor& like = slot.parameter;
    slot.memory = array.narrow(0, offset, slot.extent());
    const at::Tensor in_order = slot.memory.narrow(0, 0, like.numel()).view(like.sizes());
    // Detached, since zero_grad(false) calls detach_(), which a view refuses.
    slot.view = slot.partition ? watched_alias(in_order)
                : like.is_non_overlapping_and_dense()
                    ? in_order.as_strided(like.sizes(), like.strides()).detach()
                    : in_order.detach();
    offset += slot.extent();
    if (!slot.travels_alone()) common_end = offset;
  }
  buckets_.push_back({.data = array.slice(0, start, offset),
                      .common = array.slice(0, start, common_end),
                      .slots = std::move(slots)});
}

const at::Tensor& Buckets::view(int slot) {
  at::Tensor& view = slots_[slot].view;
  if (!view.defined()) view = at::empty_like(slots_[slot].parameter);
  return view;
}

const at::Tensor& Buckets::writable(int slot) {
  // Backward may hand one piece of memory to several tensors.
  if (slots_[slot].is_loose && view(slot).storage().use_count() > 1) {
    slots_[slot].view = view(slot).clone();
  }
  return view(slot);
}

at::ScalarType Buckets::wire_dtype(at::ScalarType dtype) const {
  const bool narrows = options_.bfloat16_transfer && (dtype == at::kFloat || dtype == at::kDouble);
  return narrows ? at::kBFloat16 : dtype;
}

void Buckets::begin_step() {
  for (Slot& slot : slots_) {
    slot.filled = false;
    if (slot.is_loose) slot.view.reset();
  }
  for (Bucket& bucket : buckets_) {
    bucket.incomplete = static_cast<int>(bucket.slots.size());
    bucket.has_left = false;
  }
  sent_count_ = 0;
}

void Buckets::add(int slot, at::Tensor gradient) {
  if (std::exchange(slots_[slot].filled, true)) {
    writable(slot).add_(gradient);
  } else if (slots_[slot].is_loose && gradient.strides() == slots_[slot].parameter.strides()) {
    slots_[slot].view = std::move(gradient);
  } else {
    view(slot).copy_(gradient);
  }
}

int Buckets::count_full() const {
  int count = sent_count_;
  while (count < regular_count_ && buckets_[count].incomplete == 0) ++count;
  return count;
}

void Buckets::send_first(int count) {
  for (; sent_count_ < count; ++sent_count_) send(sent_count_);
}

void Buckets::send(int index) {
  Bucket& bucket = buckets_[index];
  if (std::exchange(bucket.has_left, true)) return;
  for (const int slot : bucket.slots) {
    if (!slots_[slot].filled) view(slot).zero_();
  }
  const at::ScalarType wire = wire_dtype(bucket.data.scalar_type());
  lane_.start_sum(bucket.common, wire);
  for (const int member : bucket.slots) {
    const Slot& slot = slots_[member];
    if (!slot.travels_alone()) continue;
    slot.memory.slice(0, slot.parameter.numel()).zero_();
    lane_.start_sum(slot.memory, wire, /*own_part_only=*/true);
  }
}

void Buckets::keep_own_part(int slot) {
  const Range own = slots_[slot].partition->of(rank_);
  slots_[slot].memory.slice(0, 0, own.begin).zero_();
  slots_[slot].memory.slice(0, own.end).zero_();
}

std::vector<at::Tensor> Buckets::finish() {
  std::vector<at::Tensor> summed;
  for (const Bucket& bucket : buckets_) {
    if (!bucket.has_left) continue;
    summed.push_back(bucket.data);
    for (const int slot : bucket.slots) {
      if (!slots_[slot].is_loose) continue;
      // As it lies in memory, which is as its parameter does on every rank.
      summed.push_back(writable(slot).as_strided({view(slot).numel()}, {1}));
      lane_.start_sum(summed.back(), wire_dtype(summed.back().scalar_type()));
    }
  }
  lane_.finish();
  return summed;
}

}  // namespace lockstep::detail
