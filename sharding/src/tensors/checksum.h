#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "sharding/src/tensors/partition.h"
#include "sharding/src/tensors/readback.h"

namespace lockstep::detail {

/// Some of the bytes of a dense tensor, in memory order.
struct Bytes {
  at::Tensor tensor;
  Range range;
};

/// A hash of bytes that is computed on the device that has them, and is the same on any device.
/// Checkpoints store it, so it must never change: docs/reference/formats.md defines it.
class Checksum {
 public:
  /// Of the pieces, joined. Does not wait for the device.
  explicit Checksum(std::span<const Bytes> pieces);
  /// Of a whole tensor's values in row-major order.
  static Checksum of(const at::Tensor& tensor);

  [[nodiscard]] bool is_ready() const { return !row_sums_ || row_sums_->is_ready(); }
  /// Waits for the device, unless it is ready.
  [[nodiscard]] std::uint64_t value() const;

 private:
  explicit Checksum(std::uint64_t value) : value_(value) {}

  /// The first is for bytes on the host, and the second for those on a GPU.
  std::uint64_t value_ = 0;
  std::optional<Readback> row_sums_;
};

/// Of each tensor's values in row-major order. Waits for the device.
std::vector<std::uint64_t> checksums_of(std::span<const NamedTensor> tensors);

/// Collective. The positions of this rank's checksums that are not rank 0's.
std::vector<std::size_t> differing_from_first(CheckedGroup& group, const CollectiveCall& call,
                                              std::span<const std::uint64_t> checksums);

}  // namespace lockstep::detail
