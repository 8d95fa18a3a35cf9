#pragma once

#include "sharding/src/checkpoint/manifest.h"
#include "sharding/src/optimizer/sharded_optimizer_impl.h"

namespace lockstep::detail {

/// One interface to a LibTorch or a sharded optimizer: state for a range of each parameter.
struct OptimizerAdapter {
  struct Member {
    std::string name;
    at::Tensor parameter;
    Range range;
    /// Null unless it is sharded.
    ShardedOptimizerImpl::Piece* piece = nullptr;
    /// Null unless it is sharded, and of a type that has master weights.
    at::Tensor* master = nullptr;
  };

  /// Throws unless the optimizer is of a known kind, has finite options, and is for `model` and
  /// `group`. `added` are parameter groups that it is about to get.
  OptimizerAdapter(optim::Optimizer& optimizer, const ModelView& model, const CheckedGroup& group,
                   const ShardedOptimizerImpl::Groups& added = {});

  /// Empty if it has none.
  [[nodiscard]] Moments moments_of(const Member& member) const;
  void set_moments(const Member& member, const Moments& moments) const;

  optim::Optimizer& optimizer;
  /// Null for a LibTorch optimizer.
  ShardedOptimizerImpl* shard = nullptr;
  const Algorithm* algorithm;
  std::vector<Member> members;
  Manifest::Optimizer description;
};

}  // namespace lockstep::detail
