#pragma once

#include <lockstep/export.h>

namespace lockstep {

/// Whether this rank's batch is a filler: a copy of another rank's row, which a loader hands out
/// when the global batch has too few rows for every rank. The program runs on it as on any batch,
/// and it adds nothing to gradients, synchronised batch norm, reported losses or metrics.
[[nodiscard]] LOCKSTEP_API bool is_filler();

/// Says whether the batch is a filler, for as long as it lives. Lockstep's loaders hold one, and a
/// loader of your own can. Of several marks, the one that was made or set last counts.
class LOCKSTEP_API FillerMark {
 public:
  [[nodiscard]] explicit FillerMark(bool is_filler) { set(is_filler); }
  FillerMark(const FillerMark&) = delete;
  FillerMark& operator=(const FillerMark&) = delete;
  ~FillerMark();

  void set(bool is_filler);
};

}  // namespace lockstep
