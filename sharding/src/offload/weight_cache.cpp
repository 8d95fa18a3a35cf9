#include "sharding/src/offload/weight_cache.h"

#include <algorithm>

#include <c10/core/StreamGuard.h>
#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/internal/graph_capture.h"
#include "comm/internal/host_memory.h"
#include "comm/internal/profiling.h"
#include "comm/internal/streams.h"
#include "comm/internal/text.h"
#include "sharding/src/offload/frozen_storage.h"
#include "sharding/src/offload/placement.h"

namespace lockstep::detail {

WeightCache::WeightCache(const std::vector<at::Tensor>& hosts, at::Tensor window, bool poisons)
    : window_(std::move(window)), poisons_(poisons), history_(static_cast<int>(hosts.size())) {
  for (const at::Tensor& host : hosts) weights_.push_back({host});
  if (window_.is_cpu()) return;
  copy_stream_ = stream_from_pool(window_.device());
  // The allocator may have given the window memory that this stream is still using.
  readers_.push_back(current_stream(window_.device()));
  pin_all();
}

// Where the GPU has failed, the program's own next use of it is to say so.
// NOLINTBEGIN(bugprone-empty-catch)

WeightCache::~WeightCache() {
  if (!copy_stream_ || !process_.is_this_one()) return;
  try {
    // Copies that were started ahead still read the store, and write the window.
    copy_stream_->synchronize();
    for (const c10::Stream reader : readers_) record_stream(window_, reader);
  } catch (const c10::Error&) {
  }
}

void WeightCache::put_back(int weight) noexcept {
  const std::scoped_lock lock(mutex_);
  weights_[weight].is_held = false;
  weights_[weight].overflow.reset();
  try {
    for (Time time = history_.next(); time < history_.horizon(); ++time) {
      if (!weights_[history_.at(time)].offset && !load(history_.at(time), time)) return;
    }
  } catch (const c10::Error&) {
  }
}

// NOLINTEND(bugprone-empty-catch)

void WeightCache::pin_all() {
  std::int64_t pinned_bytes = 0;
  try {
    for (Weight& weight : weights_) {
      weight.pinned =
          pin_memory({static_cast<std::byte*>(weight.host.data_ptr()), weight.host.nbytes()});
      pinned_bytes += weight.host.numel();
    }
  } catch (const std::exception& error) {
    const std::string cause = summary_of(error);
    notify(fmt::format(
        "rank {}, in offload: the driver would pin only {:.2f} GB of the weights ({}). Results are "
        "the same, but the host waits for each copy of the others, which is slower.",
        process_rank, static_cast<double>(pinned_bytes) / 1e9, cause.substr(0, cause.find('\n'))));
  }
}

void* WeightCache::fetch(int weight, std::int64_t tokens) {
  if (is_capturing(window_.device())) {
    throw_locally(
        "offload",
        "expected no CUDA graph, since a replay would read weights that have left the GPU, "
        "got a capture. Run the model without CUDA graphs, or give it a max_device_bytes "
        "that holds all of it.");
  }
  const std::scoped_lock lock(mutex_);
  Weight& own = weights_[weight];
  history_.add(weight);
  if (copy_stream_ && std::ranges::count(readers_, current_stream(window_.device())) == 0)
    readers_.push_back(current_stream(window_.device()));
  profile_fetch(tokens, [&] {
    if (!own.offset && !load(weight, /*time=*/-1)) {
      const OutOfSight unseen;
      own.overflow = own.host.to(window_.device(), /*non_blocking=*/true, /*copy=*/true);
    } else if (own.arrival) {
      own.arrival->block(current_stream(window_.device()));
    }
  });
  own.is_held = true;
  return own.offset ? static_cast<std::byte*>(window_.data_ptr()) + *own.offset
                    : own.overflow.data_ptr();
}

std::optional<std::int64_t> WeightCache::find_room(std::int64_t bytes, Time time) const {
  std::optional<std::int64_t> best;
  // The first use of any occupant of a place, and then the fewest bytes that leave.
  std::pair<Time, std::int64_t> best_merit{time, 0};
  const auto consider = [&](std::int64_t offset) {
    if (offset + bytes > window_.numel()) return;
    std::pair<Time, std::int64_t> merit{UseHistory::kNever, 0};
    // Every place that is considered starts between two occupants.
    const auto end = occupants_.lower_bound(offset + bytes);
    for (auto each = occupants_.lower_bound(offset); each != end && merit > best_merit; ++each) {
      const Weight& occupant = weights_[each->second];
      if (occupant.is_held) return;
      merit = {std::min(merit.first, history_.next_use(each->second)),
               merit.second - occupant.host.numel()};
    }
    if (merit <= best_merit) return;
    best = offset;
    best_merit = merit;
  };
  consider(0);
  for (const auto& [offset, occupant] : occupants_)
    consider(offset + aligned_for_kernels(weights_[occupant].host.numel()));
  return best;
}

bool WeightCache::load(int weight, Time time) {
  Weight& own = weights_[weight];
  const std::optional<std::int64_t> offset = find_room(own.host.numel(), time);
  if (!offset) return false;

  const OutOfSight unseen;
  const c10::OptionalStreamGuard on_copy_stream(copy_stream_);
  for (const c10::Stream reader : readers_) wait_for_stream(reader);
  const auto end = occupants_.lower_bound(*offset + own.host.numel());
  for (auto each = occupants_.lower_bound(*offset); each != end; each = occupants_.erase(each)) {
    Weight& occupant = weights_[each->second];
    occupant.offset.reset();
    if (poisons_) window_.narrow(0, each->first, occupant.host.numel()).fill_(0xff);
  }
  window_.narrow(0, *offset, own.host.numel()).copy_(own.host, /*non_blocking=*/true);
  own.arrival = mark_stream(window_.device());
  own.offset = offset;
  occupants_[*offset] = weight;
  return true;
}

}  // namespace lockstep::detail
