#include <filesystem>

#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <fmt/format.h>
#include <torch/optim/adamw.h>

#include <lockstep/checkpoints.h>
#include <lockstep/sharded_optimizer.h>

#include "bench/contest.h"

namespace lockstep::bench {

void resume_checkpoints(const Contest& contest) {
  const World& world = contest.world;
  std::vector<at::Tensor> leaves(5000);
  for (at::Tensor& leaf : leaves) leaf = at::ones({32}).requires_grad_();
  DataParallel parallel(leaves, world);
  ShardedOptimizer optimizer(parallel, leaves, torch::optim::AdamWOptions());
  parallel.backward(at::cat(leaves).square().sum(), 1);
  optimizer.step();
  Checkpoints checkpoints(contest.new_folder(), leaves, world, {.optimizers = {&optimizer}});
  checkpoints.save({});
  // Ranks that share cores wait for each other's work, which a rank's own time leaves out.
  contest.race({{fmt::format("resume_on_{}", world.size()),
                 [&] { return static_cast<double>(checkpoints.resume().value().step); }}},
               5, Contest::Clock::processor);
}

void keep_checkpoints(const Contest& contest) {
  const auto saves_after = [&](std::int64_t kept) {
    const auto checkpoints =
        std::make_shared<Checkpoints>(contest.new_folder(), std::vector{at::ones({32})},
                                      contest.world, CheckpointOptions{.keep = kept});
    auto save = [checkpoints, step = std::int64_t{0}]() mutable {
      checkpoints->save({.step = ++step});
      return 0.0;
    };
    for (std::int64_t count = 0; count < kept; ++count) save();
    return save;
  };
  contest.race({{"save_keeping_2", saves_after(2)}, {"save_keeping_2000", saves_after(2000)}}, 101);
}

}  // namespace lockstep::bench
