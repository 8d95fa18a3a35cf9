#pragma once

#include <span>
#include <vector>

#include "sharding/src/reducer/sharded_params.h"
#include "sharding/src/reducer/usage.h"

namespace lockstep::detail {

/// What becomes of a `backward()` that is not Lockstep's.
enum class PlainBackward {
  allowed,
  /// It throws once an optimizer has used a gradient that no step has shared.
  watched,
  refused,
};

/// What the trainable parameters' `grad()` holds that is not from the step's own passes: what the
/// last step left, and what a plain `backward()` added. It is set aside, and added at the end.
///
/// Parameters are known by their positions in the replica. The arguments must outlive it.
class CarriedGradients {
 public:
  CarriedGradients(GroupImpl& group, const ModelView& replica, const ShardedParams& sharded_params);

  /// Autograd has added to a gradient outside this model's passes; if `in_another_pass`, within
  /// those of another `DataParallel`.
  void note_plain(std::size_t index, bool in_another_pass);

  /// `refuse` throws, with the cause that it is given. A plain backward ends in the caller's own
  /// code, where no binding could translate the exception for another language.
  void treat_plain(PlainBackward treatment, void (*refuse)(const std::string& cause) = nullptr) {
    treatment_ = treatment;
    refuse_ = refuse;
  }

  /// Whether that has happened since the last step.
  [[nodiscard]] bool has_plain(std::size_t index) const { return histories_[index].has_plain; }

  /// Before a step. Copies the gradients, and changes nothing, so it may fail.
  void copy_aside();
  /// Once the step is open. Leaves the parameters without gradients.
  void begin_step();
  /// Before each later call of the step. Takes what has come since the last.
  void take_plain();

  /// Fills in the fields of `usage` that are about carried gradients.
  void describe(std::size_t index, Usage& usage) const;
  /// Collective if there were plain gradients. Returns what to add to each slot's sum, which is the
  /// same on every rank, or is this rank's part. `indices` are the slots' positions.
  std::vector<at::Tensor> reduce(CollectiveCall call, std::span<const std::size_t> indices,
                                 std::span<const Usage> merged, bool ran_a_pass);
  /// Records the gradients as the step leaves them.
  void end_step();
  /// Gives each parameter the gradient that it had before the step, after an error.
  void abandon_step();

 private:
  struct Entry {
    at::Tensor earlier;
    at::Tensor within_step;
    /// `earlier` may differ between ranks.
    bool is_foreign = false;
    std::int64_t edits = 0;
  };
  /// What has become of `grad()` since Lockstep last set it.
  struct History {
    const void* data = nullptr;
    std::int64_t version = 0;
    /// That of the parameter itself, which an optimizer raises.
    std::int64_t parameter_version = 0;
    bool has_plain = false;
    bool is_from_another_pass = false;
  };

  void require_not_from_another_pass(std::size_t index) const;

  GroupImpl& group_;
  const ModelView& replica_;
  const ShardedParams& sharded_;
  std::vector<Entry> entries_;
  std::vector<History> histories_;
  PlainBackward treatment_ = PlainBackward::watched;
  void (*refuse_)(const std::string&) = nullptr;
  bool has_warned_of_unshared_ = false;
  bool has_warned_of_unequal_ = false;
};

}  // namespace lockstep::detail
