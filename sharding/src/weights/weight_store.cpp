#include "sharding/src/weights/weight_store.h"

#include <unistd.h>

#include <algorithm>

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <fmt/format.h>

#include "comm/internal/host_memory.h"
#include "sharding/src/offload/frozen_storage.h"
#include "sharding/src/reducer/drift.h"

namespace lockstep::detail {
namespace {

/// Each weight has pages of its own, so that the driver can pin it alone.
std::int64_t pages_for(const StoredWeight& weight) {
  const std::int64_t page = sysconf(_SC_PAGESIZE);
  return (static_cast<std::int64_t>(weight.layout.nbytes()) + page - 1) / page * page;
}

constexpr std::int64_t kPieceElements = 1 << 18;

/// Reads the pieces of a weight for which `is_own_turn` holds. Those of a tied copy pass through
/// one `scratch`, since the heap would keep many freed ones.
void read_pieces(const StoredWeight& weight, const at::Tensor& target, const at::Tensor& scratch,
                 const std::function<bool()>& is_own_turn) {
  const bool is_flat = target.is_contiguous();
  const std::int64_t step = is_flat ? kPieceElements : target.numel();
  for (std::int64_t first = 0; first < target.numel(); first += step) {
    if (!is_own_turn()) continue;
    const std::int64_t count = std::min(step, target.numel() - first);
    const at::Tensor piece = is_flat ? target.view(-1).narrow(0, first, count) : target;
    const auto [file, entry] = weight.sources.front();
    file->open(*entry).read_into(piece, first);
    for (const auto [tied_file, tied] : std::span(weight.sources).subspan(1)) {
      const at::Tensor copy =
          is_flat ? scratch.view(piece.scalar_type()).narrow(0, 0, count) : at::empty_like(piece);
      tied_file->open(*tied).read_into(copy, first);
      if (piece.equal(copy)) continue;
      throw Error(fmt::format(
          "expected one tensor in the files for '{}', which is tied in the model, got two that "
          "differ. Build the model without the tie.",
          weight.name));
    }
  }
}

}  // namespace

std::int64_t store_bytes(std::span<const StoredWeight> weights) {
  std::int64_t total = 0;
  for (const StoredWeight& weight : weights) total += pages_for(weight);
  return total;
}

std::vector<at::Tensor> fill_store(CheckedGroup& group, CollectiveCall call,
                                   std::span<const StoredWeight> weights) {
  if (weights.empty()) return {};
  const Group node = group.handle().node();
  CheckedGroup& machine = CheckedGroup::of(node);
  const std::shared_ptr<std::byte> store = share_memory(machine, store_bytes(weights));
  if (!store) {
    call.set_error(fmt::format(
        "expected {:.2f} GB of memory that this machine's ranks can share, got none. Run them as "
        "one user in one container, and without a `ulimit -f` or `ulimit -v` below that size.",
        static_cast<double>(store_bytes(weights)) / 1e9));
  }

  std::vector<NamedTensor> stored;
  call.attempt([&] {
    std::byte* next = store.get();
    std::int64_t turn = 0;
    const at::Tensor scratch = at::empty({kPieceElements}, at::kDouble).view(at::kByte);
    for (const StoredWeight& weight : weights) {
      const at::Tensor host = at::from_blob(
          std::exchange(next, next + pages_for(weight)),
          {static_cast<std::int64_t>(weight.layout.nbytes())}, [store](void* /*kept_alive*/) {},
          at::kByte);
      stored.push_back(
          {weight.name,
           tensor_on(c10::make_intrusive<FrozenStorage>(weight.name, host, host), weight.layout)});
      const at::Tensor target = in_store(stored.back().tensor);
      if (!weight.sources.empty()) {
        read_pieces(weight, target, scratch,
                    [&] { return turn++ % machine.size() == machine.rank(); });
      } else if (machine.rank() == 0) {
        target.copy_(weight.tensor);
      }
    }
  });
  group.check(call);

  if (machine.size() < group.size()) {
    const std::string drift =
        describe_drift(group, "frozen weight", find_drifted(group, call, stored));
    if (!drift.empty())
      call.set_error(drift +
                     " Give every machine the same files, or build the model with one seed.");
    group.check(call);
  }
  std::vector<at::Tensor> tensors(stored.size());
  std::ranges::transform(stored, tensors.begin(), &NamedTensor::tensor);
  return tensors;
}

}  // namespace lockstep::detail
