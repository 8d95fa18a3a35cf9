#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include <lockstep/sharded_optimizer.h>

#include "sharding/src/optimizer/algorithm.h"
#include "sharding/src/optimizer/share_updates.h"

namespace lockstep::detail {

/// One rank's share of a sharded optimizer: the state and the update of its part of each parameter.
class ShardedOptimizerImpl {
 public:
  using Groups = std::vector<optim::OptimizerParamGroup>;

  /// This rank's part of one parameter.
  struct Piece {
    Partition partition;
    PartState state{};
    bool is_registered = false;
    bool has_had_entry = false;
  };

  /// Collective.
  ShardedOptimizerImpl(const std::shared_ptr<DataParallelImpl>& parallel_impl, const Groups& groups,
                       const optim::OptimizerOptions& defaults,
                       const ShardedOptimizerOptions& options, CallSite site);
  ShardedOptimizerImpl(const ShardedOptimizerImpl&) = delete;
  ShardedOptimizerImpl& operator=(const ShardedOptimizerImpl&) = delete;
  ~ShardedOptimizerImpl();

  /// Collective. The groups are passed anew, since schedulers and users change them at will.
  void step(const Groups& groups);
  /// Makes the next step of the `DataParallel` shard these parameters' gradients.
  void register_parameters(const Groups& groups);

  /// An empty entry in the optimizer's `state()` stands for each parameter's state. This makes
  /// them, and drops the state of those that the program has removed.
  void forget_cleared(optim::Optimizer& optimizer);

  [[nodiscard]] CheckedGroup& group() const { return *group_; }
  [[nodiscard]] const Algorithm& algorithm() const { return *algorithm_; }
  [[nodiscard]] Piece& piece_of(const at::Tensor& parameter) {
    return pieces_[index_of(parameter)];
  }

 private:
  /// Throws for a tensor that is not the model's.
  [[nodiscard]] std::size_t index_of(const at::Tensor& parameter) const;
  /// Throws unless a group's options suit the algorithm.
  [[nodiscard]] std::string describe_options(const Groups& groups, std::size_t number) const;
  /// Throws unless a step can be taken. Returns what must be the same on all ranks. Adds to `plain`
  /// the gradients that a plain `backward()` has added to.
  [[nodiscard]] std::vector<std::string> check_step(const Groups& groups,
                                                    std::vector<NamedTensor>& plain) const;
  /// For each listed parameter, the round in which it is updated, or -1 if it is not. Parameters
  /// that share memory are updated one by one, as in one process; all others are in round 0.
  [[nodiscard]] std::vector<int> plan_rounds(const Groups& groups) const;
  /// Updates this rank's parts. Returns an entry for each parameter of the round.
  std::vector<Update> update_own_parts(const Groups& groups, std::span<const int> rounds,
                                       int round);

  std::weak_ptr<DataParallelImpl> impl_;
  std::shared_ptr<CheckedGroup> group_;
  ShardedOptimizerOptions options_;
  /// Where it was made, for the messages of `step`, which cannot take a call site.
  CallSite site_;
  const Algorithm* algorithm_;
  Hyperparameters defaults_;
  /// All the model's parameters, and a piece for each.
  std::vector<NamedTensor> parameters_;
  std::vector<Piece> pieces_;
  std::unordered_map<const c10::TensorImpl*, std::size_t> indices_;
};

}  // namespace lockstep::detail
