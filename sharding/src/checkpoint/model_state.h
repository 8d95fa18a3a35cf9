#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "sharding/src/checkpoint/rank_files.h"

namespace lockstep::detail {

/// A model's part of a checkpoint: its tensors, and what is frozen. It remembers how the model
/// began, to tell what the run has changed from what the program sets up each time.
class ModelState {
 public:
  ModelState(ModelView model, bool trainable_only);

  [[nodiscard]] const ModelView& model() const { return model_; }
  void refresh() { model_.refresh(); }
  /// Records the values as they are now, if they are needed later.
  void take_baseline();

  /// Collective. Compares the replicas, and adds the buffers in which this rank differs from rank
  /// 0. Fills in the manifest, and returns the tensors of the model's file.
  std::vector<NamedTensor> add_to(RankContents& contents, Manifest& manifest, CheckedGroup& group,
                                  CollectiveCall call);

  /// Reads and checks the saved model. Adds to `notes` what is not restored; of what is frozen,
  /// only if the program `trains`.
  Commit stage(RankFiles& files, const Manifest& saved, const CheckedGroup& group, bool trains,
               std::vector<std::string>& notes);

 private:
  void check_omitted(const Manifest& saved, const fs::path& checkpoint,
                     std::vector<std::string>& notes) const;
  void check_order(const Manifest& saved, const fs::path& checkpoint) const;

  ModelView model_;
  bool trainable_only_;
  /// By name: whether a parameter needed a gradient at first.
  std::map<std::string, bool> was_trainable_;
  /// For `trainable_only`: the checksums of the tensors that a checkpoint may leave out.
  std::map<std::string, std::uint64_t> baseline_;
  /// For a list of tensors: their checksums at first.
  std::vector<std::uint64_t> initial_;
};

/// The first of `tensors` that shows training to have failed; null if none does. A buffer may hold
/// infinities, as a mask does, but no NaN.
const NamedTensor* first_not_finite(std::span<const NamedTensor> tensors,
                                    const std::set<std::string>& buffers);

}  // namespace lockstep::detail
