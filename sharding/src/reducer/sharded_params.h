#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "sharding/src/model/model_view.h"

namespace lockstep::detail {

/// Null for a gradient that is undefined or sparse.
inline const void* data_of(const at::Tensor& gradient) {
  return gradient.defined() && gradient.has_storage() ? gradient.const_data_ptr() : nullptr;
}

/// Which of a model's parameters belong to a sharded optimizer, and so get only this rank's part of
/// their gradient. They are known by their positions in the replica.
class ShardedParams {
 public:
  explicit ShardedParams(std::span<const NamedTensor> parameters);

  /// `add` and `remove` take effect at the start of the next step.
  void add(std::size_t index, bool keeps_whole) {
    ++(keeps_whole ? entries_[index].whole : entries_[index].optimizers);
  }
  void remove(std::size_t index, bool keeps_whole);

  [[nodiscard]] bool have_changed() const;
  /// Collective. Applies the calls of `add` and `remove`.
  void apply_changes(CheckedGroup& group, const CollectiveCall& call);

  [[nodiscard]] bool is_sharded(std::size_t index) const { return entries_[index].is_sharded; }
  /// Whether each rank updates only its part, from a whole gradient or not. The replicas then stay
  /// the same even if the ranks' gradients do not.
  [[nodiscard]] bool is_updated_in_parts(std::size_t index) const {
    return entries_[index].is_sharded || entries_[index].whole > 0;
  }
  [[nodiscard]] bool any() const { return std::ranges::any_of(entries_, &Entry::is_sharded); }

  /// Records the gradients as Lockstep leaves them.
  void record_gradients();
  /// The error for a sharded gradient that was edited since: the code that edited it saw only a
  /// part.
  [[nodiscard]] std::string problem_with_gradient(std::size_t index) const;

 private:
  struct Entry {
    NamedTensor parameter;
    int optimizers = 0;
    /// The optimizers that take whole gradients.
    int whole = 0;
    bool is_sharded = false;
    const c10::TensorImpl* recorded_gradient = nullptr;
    /// An assignment to Python's `grad.data` changes neither the tensor nor its version.
    const void* recorded_data = nullptr;
    std::int64_t recorded_version = 0;
  };

  std::vector<Entry> entries_;
};

}  // namespace lockstep::detail
