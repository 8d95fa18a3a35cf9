#pragma once

#include <map>
#include <optional>
#include <vector>

#include <lockstep/data_parallel.h>

#include "comm/internal/async_reducer.h"
#include "sharding/src/reducer/sharded_params.h"
#include "sharding/src/tensors/partition.h"

namespace lockstep::detail {

/// The memory that gradients are summed in: one array for each dtype, cut into buckets that are
/// launched in the same order on every rank. A slot is one parameter's place in it. Slots are
/// aligned for vector instructions, and the gaps between them hold zeros.
///
/// Among the CPUs of one machine, a step is bound by memory traffic and not by waiting. There a
/// large gradient is unbucketed: it stays where backward made it, and is summed at the end, with
/// half the traffic.
class Buckets {
 public:
  /// When a slot is expected to fill, which decides when its bucket can be launched.
  enum class Timing {
    regular,    ///< Once in each last pass: launched during backward.
    irregular,  ///< On some ranks only, or several times: launched when the step is over.
    unused,     ///< Nowhere: need not be launched.
  };
  struct Place {
    Timing timing;
    int slot;
    bool operator==(const Place&) const = default;
  };

  /// Collective. Lays the trainable parameters out last to first, which is roughly backward's
  /// order.
  Buckets(CheckedGroup& group, const CollectiveCall& call, const ModelView& replica,
          const ShardedParams& sharded_params, const DataParallelOptions& options);

  /// Lays the slots out anew, between steps and alike on every rank. `order` has every slot,
  /// regular ones first.
  void arrange(std::vector<Place> order);

  /// The slot's memory, in the shape and, unless it is sharded, the strides of its parameter.
  [[nodiscard]] const at::Tensor& view(int slot);
  /// As `view`, in memory that no other gradient uses.
  const at::Tensor& writable(int slot);
  [[nodiscard]] bool launched(int slot) const { return buckets_[slots_[slot].bucket].launched; }

  /// If the step `accumulates`, 16-bit gradients add up in float, beside the buckets.
  void begin_step(bool accumulates);
  /// Adds `factor` times the gradient to what the slot has got in this step.
  void add(int slot, at::Tensor gradient, double factor);
  /// Multiplies all gradients that this rank has added. No bucket may have been launched yet.
  void scale(double factor);
  /// Zeroes this step's buckets at their launch if `condition`, on their device, turns out true.
  void discard_if(at::Tensor condition) { discard_ = std::move(condition); }
  /// Records that the slot expects no further gradient in this step.
  void complete(int slot) { --buckets_[slots_[slot].bucket].incomplete; }

  /// The number of leading buckets that are complete.
  [[nodiscard]] int count_full() const;
  [[nodiscard]] int count_regular() const { return regular_count_; }
  [[nodiscard]] int count_launched() const { return launched_count_; }
  /// Launches the first `count` buckets, unless they have been.
  void launch_first(int count);
  /// Launches the slot's bucket, unless it has been.
  void launch_bucket_of(int slot) { launch(slots_[slot].bucket); }

  /// Waits for the sums, and returns the memory that took part.
  std::vector<at::Tensor> finish();
  /// Zeroes the other ranks' parts of the sharded slots that were summed.
  void keep_own_parts() const;

  /// The same values in fewer tensors: gradients that are neighbours in an array become one.
  [[nodiscard]] std::vector<at::Tensor> coalesce(const std::vector<at::Tensor>& gradients) const;

 private:
  struct Slot {
    /// Whether it is reduce-scattered on its own, and so is padded to equal parts.
    [[nodiscard]] bool is_reduce_scattered() const { return partition && partition->is_large(); }
    [[nodiscard]] std::int64_t extent() const {
      if (is_unbucketed) return 0;
      return is_reduce_scattered() ? partition->padded_numel() : parameter.numel();
    }

    at::Tensor parameter;
    /// Set where each rank needs only its own part of the sum.
    std::optional<Partition> partition{};
    bool is_unbucketed = false;
    at::Tensor memory{};
    at::Tensor view{};
    at::Tensor in_float{};
    int bucket = 0;
    bool filled = false;
  };
  struct Bucket {
    std::vector<int> slots;
    at::Tensor data{};
    /// The memory that is sent: `data`, or the bucket's place in the bfloat16 array.
    at::Tensor wire{};
    /// The leading part of `wire`, which is all-reduced, and the slots that are reduce-scattered.
    at::Tensor common{};
    std::vector<at::Tensor> scattered{};
    /// The small sharded slots, which lie together, and which of their elements are not this
    /// rank's.
    at::Tensor small_sharded{};
    at::Tensor belongs_to_peer{};
    /// The other ranks' parts of the large sharded slots.
    std::vector<at::Tensor> peers_parts{};
    /// The streams on which backward has filled the bucket's slots in this step.
    std::vector<c10::Stream> streams{};
    int incomplete = 0;
    bool launched = false;
  };

  void close_bucket(std::vector<int> slots, std::int64_t& offset);
  void mark_peers_parts(Bucket& bucket) const;
  void find_gaps();
  void launch(int index);

  DataParallelOptions options_;
  int rank_;
  int ranks_;
  AsyncReducer sums_;
  std::map<at::ScalarType, at::Tensor> arrays_;
  /// The bfloat16 copies of arrays. They are made ahead, so that a launch cannot run out of memory.
  std::map<at::ScalarType, at::Tensor> wire_arrays_;
  /// The indices of each array's elements that belong to no parameter.
  std::map<at::ScalarType, at::Tensor> gaps_;
  std::vector<Slot> slots_;
  std::vector<Bucket> buckets_;
  std::vector<Place> order_;
  int regular_count_ = 0;
  bool accumulates_ = false;
  at::Tensor discard_;
  /// The leading buckets that have been launched.
  int launched_count_ = 0;
};

}  // namespace lockstep::detail
