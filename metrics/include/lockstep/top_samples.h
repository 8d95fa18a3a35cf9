#pragma once

#include <cstdint>
#include <vector>

#include <lockstep/group.h>
#include <lockstep/state_dict.h>

namespace lockstep {

struct TopSamplesOptions {
  std::int64_t k = 0;
  /// Keeps the smallest scores, as a margin needs.
  bool smallest = false;
};

/// Best first, and of equal scores the smaller id.
struct RankedSamples {
  std::vector<std::int64_t> ids;
  std::vector<double> scores;
};

/// The k samples with the largest scores, such as the most uncertain ones, in O(k) memory.
class LOCKSTEP_API TopSamples {
 public:
  explicit TopSamples(const TopSamplesOptions& options);

  /// `ids` and `scores` are 1-D and of one length; an id that is given twice may come back twice.
  /// It neither communicates nor waits for the GPU.
  void update(const at::Tensor& ids, const at::Tensor& scores);

  /// Collective. The same on every rank. Throws on all if a score was NaN.
  [[nodiscard]] RankedSamples compute(const Group& group, CallSite site = {}) const;

  /// For a checkpoint, as a `Metric`'s.
  [[nodiscard]] StateDict state_dict(const Group& group) const;
  void load_state_dict(const StateDict& saved, const Group& group);

 private:
  [[nodiscard]] RankedSamples merge(const Group& group, CallSite site, bool refuses_nan) const;

  TopSamplesOptions options_;
  /// The candidates, in pieces. A key is a score, negated where the smallest are wanted.
  std::vector<at::Tensor> ids_;
  std::vector<at::Tensor> keys_;
  std::int64_t candidates_ = 0;
};

}  // namespace lockstep
