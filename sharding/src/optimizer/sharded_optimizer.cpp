#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <lockstep/sharded_optimizer.h>

#include "comm/internal/errors.h"
#include "sharding/src/optimizer/sharded_optimizer_impl.h"
#include "sharding/src/reducer/data_parallel_impl.h"

namespace lockstep {
namespace {

[[noreturn]] void refuse_archive(std::string_view operation) {
  detail::throw_locally(fmt::format("ShardedOptimizer::{}", operation),
                        "an archive holds one process's state, and this "
                        "rank has only a part. Use lockstep::Checkpoints.");
}

}  // namespace

using torch::optim::OptimizerOptions;
using torch::optim::OptimizerParamGroup;

ShardedOptimizer::ShardedOptimizer(DataParallel& parallel, std::vector<at::Tensor> parameters,
                                   const OptimizerOptions& defaults,
                                   const ShardedOptimizerOptions& options, CallSite site)
    : ShardedOptimizer(parallel, std::vector{OptimizerParamGroup(std::move(parameters))}, defaults,
                       options, std::move(site)) {}

ShardedOptimizer::ShardedOptimizer(DataParallel& parallel,
                                   const std::vector<OptimizerParamGroup>& groups,
                                   const OptimizerOptions& defaults,
                                   const ShardedOptimizerOptions& options, CallSite site)
    : Optimizer(groups, defaults.clone()),
      impl_(std::make_unique<detail::ShardedOptimizerImpl>(
          detail::DataParallelAccess::impl(parallel), param_groups_, defaults, options,
          std::move(site))) {
  impl_->forget_cleared(*this);
}

ShardedOptimizer::ShardedOptimizer(ShardedOptimizer&&) noexcept = default;
ShardedOptimizer& ShardedOptimizer::operator=(ShardedOptimizer&&) noexcept = default;
ShardedOptimizer::~ShardedOptimizer() = default;

at::Tensor ShardedOptimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_graph(true);
    loss = closure();
  }
  impl_->forget_cleared(*this);
  impl_->step(param_groups_);
  return loss;
}

void ShardedOptimizer::save(torch::serialize::OutputArchive& /*archive*/) const {
  refuse_archive("save");
}

void ShardedOptimizer::load(torch::serialize::InputArchive& /*archive*/) {
  refuse_archive("load");
}

}  // namespace lockstep
