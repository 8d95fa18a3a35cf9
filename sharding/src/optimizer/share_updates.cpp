#include "sharding/src/optimizer/share_updates.h"

#include <map>

#include <ATen/ops/empty.h>

#include "sharding/src/tensors/segments.h"

namespace lockstep::detail {
namespace {

/// The host's allocator maps larger blocks anew each time, and a GPU's round should hide its
/// launch.
constexpr std::int64_t kHostRoundBytes = 16 << 20;
constexpr std::int64_t kGpuRoundBytes = 128 << 20;
/// NCCL cannot use vector instructions for a rank's share that is not aligned.
constexpr std::int64_t kShareAlignment = 8;

/// Packs parts of one dtype side by side, and all-gathers them whenever a round is full.
class Rounds {
 public:
  Rounds(CheckedGroup& group, const CollectiveCall& call, std::int64_t bytes,
         const at::Tensor& like)
      : group_(group),
        call_(call),
        options_(like.options()),
        capacity_(std::max<std::int64_t>(bytes / group.size() / like.element_size(), 1)),
        shares_(group.size()) {}

  void add(const Update& update) {
    for (std::int64_t done = 0; done < update.partition.widest();) {
      const std::int64_t width = std::min(update.partition.widest() - done, capacity_ - filled_);
      for (int rank = 0; rank < group_.size(); ++rank) {
        const Range part = update.partition.of(rank);
        const Range strip{part.begin + done, std::min(part.end, part.begin + done + width)};
        if (strip.size() > 0) shares_[rank].push_back({&update.weights, strip});
      }
      done += width;
      filled_ += width;
      if (filled_ == capacity_) flush();
    }
  }

  void flush() {
    if (filled_ == 0) return;
    const std::int64_t width = (filled_ + kShareAlignment - 1) / kShareAlignment * kShareAlignment;
    const at::Tensor sent = at::empty({width}, options_);
    pack_into(sent, shares_[group_.rank()]);
    std::vector<Segment> all;
    for (std::vector<Segment>& share : shares_) {
      std::int64_t padding = width;
      for (const Segment& segment : std::exchange(share, {}))
        padding -= all.emplace_back(segment).range.size();
      all.push_back({nullptr, {0, padding}});
    }
    unpack(gather(group_, call_, sent).parts.view(-1), all);
    filled_ = 0;
  }

 private:
  CheckedGroup& group_;
  const CollectiveCall& call_;
  at::TensorOptions options_;
  /// Of one rank's share of a round.
  std::int64_t capacity_;
  std::int64_t filled_ = 0;
  /// What each rank sends in this round.
  std::vector<std::vector<Segment>> shares_;
};

}  // namespace

void share_updates(CheckedGroup& group, const CollectiveCall& call, std::span<const Update> updates,
                   bool on_host) {
  if (group.size() == 1) return;
  const std::int64_t bytes = on_host ? kHostRoundBytes : kGpuRoundBytes;
  std::map<at::ScalarType, Rounds> rounds;
  for (const Update& update : updates) {
    rounds.try_emplace(update.weights.scalar_type(), group, call, bytes, update.weights)
        .first->second.add(update);
  }
  for (auto& [dtype, rest] : rounds) rest.flush();
}

}  // namespace lockstep::detail
