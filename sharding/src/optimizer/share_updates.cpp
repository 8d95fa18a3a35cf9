#include "sharding/src/optimizer/share_updates.h"

#include <map>

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>

#include "comm/src/collectives.h"

namespace lockstep::detail {
namespace {

constexpr std::int64_t kRoundBytes = 16 << 20;

/// Copies that a GPU makes with a few kernels in all.
struct Copies {
  void add(const at::Tensor& target, const at::Tensor& source) {
    targets.push_back(target);
    sources.push_back(source);
  }
  void run() const {
    if (!targets.empty()) at::_foreach_copy_(targets, sources);
  }

  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> sources;
};

/// Packs parts of one dtype side by side, and all-gathers them whenever a round is full.
class Rounds {
 public:
  Rounds(Communicator& group, const Signature& call, at::ScalarType dtype)
      : group_(group),
        call_(call),
        capacity_(std::max<std::int64_t>(
            kRoundBytes / group.size() / static_cast<std::int64_t>(c10::elementSize(dtype)), 1)) {}

  void add(const Update& update) {
    const at::Tensor& parameter = update.parameter;
    const at::Tensor flat = parameter.is_contiguous()
                                ? parameter.detach().view(-1)
                                : at::empty({parameter.numel()}, parameter.options());
    for (std::int64_t done = 0; done < update.partition.widest();) {
      const std::int64_t width = std::min(update.partition.widest() - done, capacity_ - filled_);
      strips_.push_back({&update, flat, {done, done + width}, filled_});
      done += width;
      filled_ += width;
      if (filled_ == capacity_) flush();
    }
  }

  void flush() {
    if (strips_.empty()) return;
    const at::Tensor sent = at::empty({filled_}, strips_.front().flat.options());
    Copies packing;
    for (const Strip& strip : strips_) {
      const at::Tensor values = strip.update->own.slice(0, strip.columns.begin, strip.columns.end);
      if (values.numel() > 0) packing.add(sent.narrow(0, strip.offset, values.numel()), values);
    }
    packing.run();
    unpack(gather(group_, call_, sent).parts.view(-1));
    strips_.clear();
    filled_ = 0;
  }

 private:
  /// The same stretch of every rank's part of one parameter.
  struct Strip {
    const Update* update;
    /// The parameter in row-major order: its own memory, if it is contiguous.
    at::Tensor flat;
    Range columns;
    /// Where it lies in each rank's share of the round.
    std::int64_t offset;
  };

  void unpack(const at::Tensor& received) const {
    Copies unpacking;
    for (const auto& [update, flat, columns, offset] : strips_) {
      for (int rank = 0; rank < group_.size(); ++rank) {
        const Range part = update->partition.of(rank);
        const std::int64_t count = std::min(part.size(), columns.end) - columns.begin;
        if (count <= 0) continue;
        unpacking.add(flat.narrow(0, part.begin + columns.begin, count),
                      received.narrow(0, rank * filled_ + offset, count));
      }
    }
    unpacking.run();
    for (const auto& [update, flat, columns, offset] : strips_) {
      if (update->parameter.is_contiguous() || columns.end < update->partition.widest()) continue;
      update->parameter.copy_(flat.view(update->parameter.sizes()));
    }
  }

  Communicator& group_;
  const Signature& call_;
  std::int64_t capacity_;
  std::int64_t filled_ = 0;
  std::vector<Strip> strips_;
};

}  // namespace

void share_updates(Communicator& group, const Signature& call, std::span<const Update> updates) {
  std::map<at::ScalarType, Rounds> rounds;
  for (const Update& update : updates) {
    const at::ScalarType dtype = update.parameter.scalar_type();
    rounds.try_emplace(dtype, group, call, dtype).first->second.add(update);
  }
  for (auto& [dtype, rest] : rounds) rest.flush();
}

}  // namespace lockstep::detail
