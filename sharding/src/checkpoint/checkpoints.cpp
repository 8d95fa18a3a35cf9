#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/checkpoints.h>

#include "comm/src/consensus.h"
#include "sharding/src/checkpoint/model_state.h"
#include "sharding/src/checkpoint/optimizer_state.h"
#include "sharding/src/checkpoint/run.h"
#include "sharding/src/sampler_plan.h"
#include "sharding/src/stepper.h"

namespace lockstep {
namespace detail {
namespace {

Manifest::Order order_of(const Sampler& sampler) {
  const SamplerPlan& plan = SamplerAccess::plan(sampler);
  return {{"num_samples", plan.num_samples},
          {"global_batch_size", plan.options.global_batch_size},
          {"shuffle", plan.options.shuffle ? 1 : 0},
          {"seed", plan.options.shuffle ? plan.options.seed : 0},
          {"drop_last", plan.options.drop_last ? 1 : 0}};
}

std::unique_ptr<Run> start_run(fs::path folder, Replica model, const Group& group,
                               const CheckpointOptions& options, CallSite site) {
  Signature call{.operation = "Checkpoints", .site = std::move(site)};
  call.require_at_least("keep", options.keep, 1);
  if (folder.empty()) call.object("expected a folder, got an empty path. Name one.");
  if (std::ranges::count(options.optimizers, nullptr) +
          std::ranges::count(options.schedulers, nullptr) +
          std::ranges::count(options.loss_scales, nullptr) >
      0) {
    call.object("expected objects to save, got a null pointer among them. Leave it out.");
  }
  auto run = std::make_unique<Run>(Run{GroupAccess::state(group).shared_from_this(),
                                       std::move(model), options, Shelf(std::move(folder))});
  std::ignore = run->describe(std::move(call));
  return run;
}

}  // namespace

Manifest Run::describe(Signature call) {
  Manifest manifest;
  std::vector<std::string> facts;
  call.attempt([&] {
    model.refresh();
    for (const auto& [name, tensor] : state_of(model)) {
      facts.push_back(
          fmt::format("'{}' of {}", name, detail::describe(tensor.scalar_type(), tensor.sizes())));
    }
    for (torch::optim::Optimizer* optimizer : options.optimizers) {
      const auto& described =
          manifest.optimizers.emplace_back(describe_optimizer(*optimizer, model, *group));
      facts.push_back(
          fmt::format("{} with {} parameter groups", described.algorithm, described.groups.size()));
    }
    for (torch::optim::LRScheduler* scheduler : options.schedulers) {
      manifest.scheduler_steps.push_back(step_count_of(*scheduler));
      facts.push_back(fmt::format("a scheduler at step {}", manifest.scheduler_steps.back()));
    }
    for (const DataParallel* parallel : options.loss_scales) {
      manifest.loss_scales.push_back(DataParallelAccess::state(*parallel)->scaler().state());
      facts.push_back(fmt::format("a loss scale of {}", parallel->loss_scale()));
    }
    if (options.sampler != nullptr) manifest.sampler = order_of(*options.sampler);
  });
  require_same(*group, std::move(call), facts, "Build and step the same objects on every rank.");
  return manifest;
}

}  // namespace detail

using detail::Replica;

Checkpoints::Checkpoints(std::filesystem::path folder, const torch::nn::Module& model,
                         const Group& group, const CheckpointOptions& options, CallSite site)
    : run_(detail::start_run(std::move(folder), Replica::of(model), group, options,
                             std::move(site))) {}

Checkpoints::Checkpoints(std::filesystem::path folder, const torch::jit::Module& model,
                         const Group& group, const CheckpointOptions& options, CallSite site)
    : run_(detail::start_run(std::move(folder), Replica::of(model), group, options,
                             std::move(site))) {}

Checkpoints::Checkpoints(std::filesystem::path folder, const std::vector<at::Tensor>& parameters,
                         const Group& group, const CheckpointOptions& options, CallSite site)
    : run_(detail::start_run(std::move(folder), Replica::of(parameters), group, options,
                             std::move(site))) {}

Checkpoints::Checkpoints(Checkpoints&&) noexcept = default;
Checkpoints& Checkpoints::operator=(Checkpoints&&) noexcept = default;
Checkpoints::~Checkpoints() = default;

std::filesystem::path Checkpoints::save(const Progress& progress, CallSite site) {
  return run_->save(progress, {.operation = "Checkpoints::save", .site = std::move(site)});
}

std::optional<Progress> Checkpoints::resume(CallSite site) {
  return run_->resume({.operation = "Checkpoints::resume", .site = std::move(site)});
}

}  // namespace lockstep
