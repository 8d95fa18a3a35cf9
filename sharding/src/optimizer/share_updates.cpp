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

/// Parts of one dtype, side by side, for one all-gather.
struct Exchange {
  at::TensorOptions options;
  /// What each rank sends.
  std::vector<std::vector<Segment>> shares;
  /// The elements that are set aside in each rank's share.
  std::int64_t filled = 0;
};

/// Collective. Leaves the exchange empty.
void send_shares(CheckedGroup& group, const CollectiveCall& call, Exchange& exchange) {
  if (exchange.filled == 0) return;
  const std::int64_t width =
      (exchange.filled + kShareAlignment - 1) / kShareAlignment * kShareAlignment;
  const at::Tensor sent = at::empty({width}, exchange.options);
  pack_into(sent, exchange.shares[group.rank()]);
  std::vector<Segment> all;
  for (std::vector<Segment>& share : exchange.shares) {
    std::int64_t padding = width;
    for (const Segment& segment : std::exchange(share, {}))
      padding -= all.emplace_back(segment).range.size();
    all.push_back({nullptr, {0, padding}});
  }
  unpack(gather(group, call, sent).parts.view(-1), all);
  exchange.filled = 0;
}

}  // namespace

void share_updates(CheckedGroup& group, const CollectiveCall& call, std::span<const Update> updates,
                   bool on_host) {
  if (group.size() == 1) return;
  const std::int64_t bytes = (on_host ? kHostRoundBytes : kGpuRoundBytes) / group.size();
  std::map<at::ScalarType, Exchange> exchanges;
  for (const auto& [parameter, weights, partition] : updates) {
    Exchange& exchange = exchanges[weights.scalar_type()];
    exchange.options = weights.options();
    exchange.shares.resize(group.size());
    const std::int64_t capacity = std::max<std::int64_t>(bytes / weights.element_size(), 1);
    for (std::int64_t done = 0; done < partition.widest();) {
      const std::int64_t width = std::min(partition.widest() - done, capacity - exchange.filled);
      for (int rank = 0; rank < group.size(); ++rank) {
        const Range part = partition.of(rank);
        const Range strip{part.begin + done, std::min(part.end, part.begin + done + width)};
        if (strip.size() > 0) exchange.shares[rank].push_back({&weights, strip});
      }
      done += width;
      exchange.filled += width;
      if (exchange.filled == capacity) send_shares(group, call, exchange);
    }
  }
  for (auto& [dtype, rest] : exchanges) send_shares(group, call, rest);
}

}  // namespace lockstep::detail
