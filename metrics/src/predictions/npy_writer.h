#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include <ATen/core/Tensor.h>

#include "comm/internal/files.h"
#include "comm/internal/group.h"

namespace lockstep::detail {

/// What all of a collector's rows have in common.
struct RowForm {
  at::ScalarType dtype;
  /// For ragged rows, without their first dimension.
  std::vector<std::int64_t> shape;
  bool is_ragged;

  bool operator==(const RowForm&) const = default;
  [[nodiscard]] std::string describe() const;
};

/// Writes rows to a NumPy file (format 1.0) in data-set order, in whatever order they come.
///
/// Rows of one size go straight to their places. A ragged row's place is known only at the end, so
/// until then it is kept in its rank's spill file, and its length in the file of offsets.
class NpyWriter {
 public:
  /// Collective.
  NpyWriter(CheckedGroup& group, CollectiveCall call, std::filesystem::path path,
            std::int64_t num_samples);

  /// The tensors are contiguous and on the CPU.
  void write(std::span<const std::int64_t> ids, const at::Tensor& values);
  void write_ragged(std::int64_t id, const at::Tensor& row);

  /// Collective, once every sample has been written.
  void finish(CollectiveCall call, const RowForm& form);

  /// Removes what all ranks have written. An error may end the job without running destructors.
  void discard() const;

 private:
  /// Returns the total.
  [[nodiscard]] std::int64_t turn_lengths_into_offsets() const;
  void place_ragged_rows(std::int64_t item_bytes) const;

  CheckedGroup& group_;
  std::filesystem::path path_;
  std::int64_t num_samples_;
  std::string draft_name_;
  std::optional<DraftFile> values_;
  std::optional<DraftFile> offsets_;
  std::optional<DraftFile> spill_;
  std::int64_t spill_bytes_ = 0;
};

}  // namespace lockstep::detail
