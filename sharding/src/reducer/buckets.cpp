#include "sharding/src/reducer/buckets.h"

#include <algorithm>

#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones.h>

#include "comm/internal/streams.h"
#include "comm/internal/tensors.h"

namespace lockstep::detail {
namespace {

/// To 16 bytes at least, in bfloat16 too.
std::int64_t aligned(std::int64_t offset) {
  constexpr std::int64_t kElements = 8;
  return (offset + kElements - 1) / kElements * kElements;
}

/// A tensor over the memory of `tensor` whose version counts the edits made through it alone, and
/// also those made through its `data()`, as LibTorch's `clip_grad_norm_` makes them.
at::Tensor watched_alias(const at::Tensor& tensor) {
  struct Watched final : c10::TensorImpl {
    explicit Watched(const at::Tensor& like)
        : TensorImpl(c10::Storage(like.storage()), like.key_set(), like.dtype()) {
      set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    }
    c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& /*fresh*/,
                                                           bool may_reshape) const override {
      return TensorImpl::shallow_copy_and_detach(version_counter(), may_reshape);
    }
    c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& /*fresh*/,
                                                           bool may_reshape) const override {
      return TensorImpl::shallow_copy_and_detach(version_counter(), may_reshape);
    }
  };
  return at::detail::make_tensor<Watched>(tensor);
}

}  // namespace

Buckets::Buckets(CheckedGroup& group, const CollectiveCall& call, const ModelView& replica,
                 const ShardedParams& sharded_params, const DataParallelOptions& options)
    : options_(options),
      rank_(group.rank()),
      ranks_(group.size()),
      sums_(group, call, replica.device(), "the sum of gradients") {
  const bool narrows = options.bfloat16_transfer && ranks_ > 1;
  std::map<at::ScalarType, std::int64_t> totals;
  const std::vector<Partition> partitions = Partition::of_all(replica.parameters, ranks_);
  for (std::size_t i = 0; i < partitions.size(); ++i) {
    const at::Tensor& parameter = replica.parameters[i].tensor;
    if (!parameter.requires_grad()) continue;
    Slot& slot = slots_.emplace_back(Slot{parameter});
    if (sharded_params.is_sharded(i)) slot.partition = partitions[i];
    // A smaller gradient is still in the cache when it is copied.
    constexpr std::size_t kUnbucketedBytes = 1 << 20;
    slot.is_unbucketed = sums_.shares_cores() && !narrows && !slot.partition &&
                         parameter.nbytes() >= kUnbucketedBytes &&
                         parameter.is_non_overlapping_and_dense();
    totals[parameter.scalar_type()] += aligned(slot.extent());
  }
  for (const auto& [dtype, numel] : totals) {
    arrays_[dtype] = sums_.allocate(numel, dtype);
    if (narrows && (dtype == at::kFloat || dtype == at::kDouble))
      wire_arrays_[dtype] = sums_.allocate(numel, at::kBFloat16);
  }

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
  find_gaps();
}

void Buckets::find_gaps() {
  std::map<at::ScalarType, std::vector<std::int64_t>> places;
  for (const Slot& slot : slots_) {
    if (slot.is_unbucketed) continue;
    for (std::int64_t i = slot.parameter.numel(); i < aligned(slot.extent()); ++i)
      places[slot.parameter.scalar_type()].push_back(slot.memory.storage_offset() + i);
  }
  for (auto& [dtype, indices] : places) {
    gaps_[dtype] = send_to(arrays_.at(dtype).device(),
                           at::from_blob(indices.data(), {std::ssize(indices)}, at::kLong).clone());
  }
}

void Buckets::close_bucket(std::vector<int> slots, std::int64_t& offset) {
  const at::ScalarType dtype = slots_[slots.front()].parameter.scalar_type();
  const at::Tensor& array = arrays_.at(dtype);
  const at::Tensor& wire = wire_arrays_.contains(dtype) ? wire_arrays_.at(dtype) : array;
  std::ranges::stable_sort(slots, {}, [this](int slot) {
    return std::pair(slots_[slot].partition.has_value(), slots_[slot].is_reduce_scattered());
  });
  Bucket& bucket = buckets_.emplace_back(Bucket{std::move(slots)});
  const std::int64_t start = offset;
  std::int64_t end = start;
  std::int64_t common_end = start;
  for (const int index : bucket.slots) {
    Slot& slot = slots_[index];
    slot.bucket = static_cast<int>(buckets_.size()) - 1;
    if (slot.is_unbucketed) continue;
    const at::Tensor& like = slot.parameter;
    slot.memory = array.narrow(0, offset, slot.extent());
    const at::Tensor in_order = slot.memory.narrow(0, 0, like.numel()).view(like.sizes());
    // Detached, since zero_grad(false) calls detach_(), which a view refuses.
    slot.view = slot.partition ? watched_alias(in_order)
                : like.is_non_overlapping_and_dense()
                    ? in_order.as_strided(like.sizes(), like.strides()).detach()
                    : in_order.detach();
    end = offset + slot.extent();
    if (slot.is_reduce_scattered()) {
      bucket.scattered.push_back(wire.slice(0, offset, end));
    } else {
      common_end = end;
    }
    offset = aligned(end);
  }
  bucket.data = array.slice(0, start, end);
  bucket.wire = wire.is_same(array) ? bucket.data : wire.slice(0, start, end);
  bucket.common = wire.slice(0, start, common_end);
  if (ranks_ > 1) mark_peers_parts(bucket);
}

void Buckets::mark_peers_parts(Bucket& bucket) const {
  // The places of this rank's parts in the bucket.
  std::vector<Range> own_parts;
  std::optional<std::int64_t> first;
  for (const int index : bucket.slots) {
    const Slot& slot = slots_[index];
    if (!slot.partition || slot.extent() == 0) continue;
    const Range own = slot.partition->of(rank_);
    if (slot.is_reduce_scattered()) {
      if (own.begin > 0) bucket.peers_parts.push_back(slot.memory.slice(0, 0, own.begin));
      if (own.end < slot.extent()) bucket.peers_parts.push_back(slot.memory.slice(0, own.end));
      continue;
    }
    const std::int64_t start = slot.memory.storage_offset() - bucket.data.storage_offset();
    if (!first) first = start;
    own_parts.push_back({start - *first + own.begin, start - *first + own.end});
  }
  if (!first) return;
  bucket.small_sharded = bucket.data.slice(0, first, bucket.common.numel());
  const at::Tensor mask = at::ones(bucket.small_sharded.sizes(), at::kBool);
  bool* const belongs_to_peer = mask.data_ptr<bool>();
  for (const Range& own : own_parts) std::fill_n(belongs_to_peer + own.begin, own.size(), false);
  bucket.belongs_to_peer = send_to(bucket.data.device(), mask);
}

const at::Tensor& Buckets::view(int slot) {
  at::Tensor& view = slots_[slot].view;
  if (!view.defined()) view = at::empty_like(slots_[slot].parameter);
  return view;
}

const at::Tensor& Buckets::writable(int slot) {
  // Backward may give one piece of memory to several tensors.
  if (slots_[slot].is_unbucketed && view(slot).storage().use_count() > 1) {
    slots_[slot].view = view(slot).clone();
  }
  return view(slot);
}

void Buckets::begin_step(bool accumulates) {
  accumulates_ = accumulates;
  discard_.reset();
  // In every step, since clipping by a norm of NaN spreads that to the gaps too.
  for (const auto& [dtype, indices] : gaps_) arrays_.at(dtype).index_fill_(0, indices, 0);
  for (Slot& slot : slots_) {
    slot.filled = false;
    slot.in_float.reset();
    if (slot.is_unbucketed) slot.view.reset();
  }
  for (Bucket& bucket : buckets_) {
    bucket.incomplete = static_cast<int>(bucket.slots.size());
    bucket.launched = false;
    bucket.streams.clear();
  }
  launched_count_ = 0;
}

void Buckets::add(int slot, at::Tensor gradient, double factor) {
  if (!gradient.is_cpu()) {
    const c10::Stream stream = current_stream(gradient.device());
    std::vector<c10::Stream>& streams = buckets_[slots_[slot].bucket].streams;
    if (std::ranges::count(streams, stream) == 0) streams.push_back(stream);
  }
  Slot& own = slots_[slot];
  const at::ScalarType precision = accumulation_type(gradient.scalar_type());
  const bool widens = accumulates_ && precision != gradient.scalar_type();
  if (std::exchange(own.filled, true)) {
    (widens ? own.in_float : writable(slot)).add_(gradient, factor);
    return;
  }
  if (widens) {
    own.in_float = gradient.to(precision);
  } else if (own.is_unbucketed && gradient.strides() == own.parameter.strides()) {
    own.view = std::move(gradient);
  } else {
    view(slot).copy_(gradient);
  }
  if (factor != 1) (widens ? own.in_float : writable(slot)).mul_(factor);
}

void Buckets::scale(double factor) {
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    const Slot& own = slots_[slot];
    if (own.filled) (own.in_float.defined() ? own.in_float : writable(slot)).mul_(factor);
  }
}

int Buckets::count_full() const {
  int count = launched_count_;
  while (count < regular_count_ && buckets_[count].incomplete == 0) ++count;
  return count;
}

void Buckets::launch_first(int count) {
  for (; launched_count_ < count; ++launched_count_) launch(launched_count_);
}

void Buckets::launch(int index) {
  Bucket& bucket = buckets_[index];
  if (std::exchange(bucket.launched, true)) return;
  for (const c10::Stream& stream : bucket.streams) wait_for_stream(stream);
  for (const int slot : bucket.slots) {
    if (!slots_[slot].filled) view(slot).zero_();
    // Kept until the step's end, since it may belong to another stream than this one.
    if (slots_[slot].in_float.defined()) view(slot).copy_(slots_[slot].in_float);
  }
  if (discard_.defined()) bucket.data.masked_fill_(discard_, 0);
  if (!bucket.wire.is_same(bucket.data)) bucket.wire.copy_(bucket.data);
  if (!sums_.can_scatter()) return sums_.start_sum(bucket.wire);
  sums_.start_sum(bucket.common);
  sums_.start_sum_of_parts(bucket.scattered);
}

std::vector<at::Tensor> Buckets::finish() {
  std::vector<at::Tensor> summed;
  for (const Bucket& bucket : buckets_) {
    if (!bucket.launched) continue;
    summed.push_back(bucket.data);
    for (const int slot : bucket.slots) {
      if (!slots_[slot].is_unbucketed) continue;
      // In memory order, which is its parameter's on every rank.
      summed.push_back(writable(slot).as_strided({view(slot).numel()}, {1}));
      sums_.start_sum(summed.back());
    }
  }
  sums_.finish();
  for (Slot& slot : slots_) slot.in_float.reset();
  for (const Bucket& bucket : buckets_) {
    if (bucket.launched && !bucket.wire.is_same(bucket.data)) bucket.data.copy_(bucket.wire);
  }
  return summed;
}

void Buckets::keep_own_parts() const {
  for (const Bucket& bucket : buckets_) {
    if (!bucket.launched) continue;
    if (bucket.belongs_to_peer.defined())
      bucket.small_sharded.masked_fill_(bucket.belongs_to_peer, 0);
    if (!bucket.peers_parts.empty()) at::_foreach_zero_(bucket.peers_parts);
  }
}

std::vector<at::Tensor> Buckets::coalesce(const std::vector<at::Tensor>& gradients) const {
  std::vector<at::Tensor> result;
  std::map<at::ScalarType, std::vector<Range>> in_arrays;
  for (const at::Tensor& gradient : gradients) {
    const auto array = arrays_.find(gradient.scalar_type());
    if (array != arrays_.end() && gradient.has_storage() && gradient.is_alias_of(array->second) &&
        gradient.is_non_overlapping_and_dense()) {
      const std::int64_t start = gradient.storage_offset();
      in_arrays[array->first].push_back({start, start + gradient.numel()});
    } else {
      result.push_back(gradient);
    }
  }
  for (auto& [dtype, ranges] : in_arrays) {
    const at::Tensor& array = arrays_.at(dtype);
    std::ranges::sort(ranges, {},
                      [](const Range& range) { return std::pair(range.begin, range.end); });
    for (auto next = ranges.begin(); next != ranges.end();) {
      Range run = *next++;
      while (next != ranges.end() && next->begin == aligned(run.end)) run.end = next++->end;
      result.push_back(array.as_strided({run.size()}, {1}, run.begin));
    }
  }
  return result;
}

}  // namespace lockstep::detail
