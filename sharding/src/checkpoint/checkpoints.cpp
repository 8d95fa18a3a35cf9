#include <algorithm>

#include <fmt/format.h>

#include <lockstep/checkpoints.h>

#include "comm/internal/consensus.h"
#include "comm/internal/errors.h"
#include "sharding/src/checkpoint/optimizer_adapter.h"
#include "sharding/src/checkpoint/run.h"
#include "sharding/src/checkpoint/schedulers.h"
#include "sharding/src/model/torchscript.h"
#include "sharding/src/reducer/data_parallel_impl.h"
#include "sharding/src/sampler/sampler_plan.h"

namespace lockstep {
namespace detail {
namespace {

Manifest::Order order_of(const SamplerPlan& plan) {
  Manifest::Order order{{"num_samples", plan.num_samples},
                        {"global_batch_size", plan.options.global_batch_size},
                        {"shuffle", plan.options.shuffle ? 1 : 0},
                        {"seed", plan.order->is_random() ? plan.options.seed : 0},
                        {"drop_last", plan.options.drop_last ? 1 : 0}};
  if (const std::uint64_t hash = plan.order->weights_hash()) order["weights_checksum"] = hash;
  if (const std::uint64_t hash = plan.order->lengths_hash()) order["lengths_checksum"] = hash;
  return order;
}

}  // namespace

Run::Run(fs::path folder, ModelView model, const Group& group, const CheckpointOptions& options,
         CallSite site)
    : group_(CheckedGroup::of(group).shared_from_this()),
      options_(options),
      directory_(std::move(folder),
                 model.parameters.empty() ? at::Tensor() : model.parameters.front().tensor),
      model_(std::move(model), options.trainable_only) {
  CollectiveCall call{.operation = "Checkpoints", .site = std::move(site)};
  call.require_at_least("keep", options.keep, 1);
  if (directory_.folder().empty())
    call.set_error("expected a folder, got an empty path. Name one.");
  if (std::ranges::count(options.optimizers, nullptr) > 0 ||
      std::ranges::count(options.schedulers, nullptr) > 0 ||
      std::ranges::count(options.loss_scales, nullptr) > 0 ||
      std::ranges::any_of(options.objects, [](const auto& item) { return !item.second.save; })) {
    call.set_error("expected objects to save, got a null pointer among them. Leave it out.");
  }
  call.attempt([&] { model_.take_baseline(); });
  std::ignore = describe(std::move(call));
}

Run::~Run() {
  if (!process_.is_this_one()) return;
  try {
    wait();
  } catch (const std::exception& error) {
    notify(fmt::format("the last checkpoint was not saved: {}", summary_of(error)));
    fail_at_exit();
  }
}

Manifest Run::describe(CollectiveCall call) {
  Manifest manifest;
  std::vector<std::string> config_lines;
  call.attempt([&] {
    model_.refresh();
    const ModelView& model = model_.model();
    for (const auto& [name, tensor] : model.state()) {
      config_lines.push_back(fmt::format("'{}' of {}", name, describe_tensor(tensor)));
    }
    for (torch::optim::Optimizer* optimizer : options_.optimizers) {
      const auto& described = manifest.optimizers.emplace_back(
          OptimizerAdapter(*optimizer, model, *group_).description);
      config_lines.push_back(
          fmt::format("{} with {} parameter groups", described.algorithm, described.groups.size()));
    }
    for (torch::optim::LRScheduler* scheduler : options_.schedulers) {
      manifest.scheduler_steps.push_back(step_count_of(*scheduler));
      config_lines.push_back(
          fmt::format("a scheduler at step {}", manifest.scheduler_steps.back()));
    }
    for (const DataParallel* parallel : options_.loss_scales) {
      manifest.loss_scales.push_back(DataParallelAccess::impl(*parallel)->scaler().state());
      config_lines.push_back(fmt::format("a loss scale of {}", parallel->loss_scale()));
    }
    for (const auto& [name, object] : options_.objects)
      config_lines.push_back(fmt::format("the object '{}'", name));
    if (options_.sampler != nullptr) manifest.sampler = order_of(*options_.sampler->plan_);
  });
  require_same(*group_, std::move(call), config_lines,
               "Build and step the same objects on every rank.");
  return manifest;
}

}  // namespace detail

using detail::ModelView;
using detail::Run;

Checkpoints::Checkpoints(std::filesystem::path folder, const torch::nn::Module& model,
                         const Group& group, const CheckpointOptions& options, CallSite site)
    : run_(std::make_unique<Run>(std::move(folder), ModelView::of(model), group, options,
                                 std::move(site))) {}

Checkpoints::Checkpoints(std::filesystem::path folder, const torch::jit::Module& model,
                         const Group& group, const CheckpointOptions& options, CallSite site)
    : run_(std::make_unique<Run>(std::move(folder), ModelView::of(model), group, options,
                                 std::move(site))) {
  detail::keep_unoptimised(model);
}

Checkpoints::Checkpoints(std::filesystem::path folder, const std::vector<at::Tensor>& parameters,
                         const Group& group, const CheckpointOptions& options, CallSite site)
    : run_(std::make_unique<Run>(std::move(folder), ModelView::of(parameters), group, options,
                                 std::move(site))) {}

Checkpoints::Checkpoints(Checkpoints&&) noexcept = default;
Checkpoints& Checkpoints::operator=(Checkpoints&&) noexcept = default;
Checkpoints::~Checkpoints() = default;

std::filesystem::path Checkpoints::save(const Progress& progress, CallSite site) {
  return run_->save(progress, {.operation = "Checkpoints::save", .site = std::move(site)});
}

void Checkpoints::save_async(const Progress& progress, CallSite site) {
  run_->save_async(progress, {.operation = "Checkpoints::save_async", .site = std::move(site)});
}

std::optional<std::filesystem::path> Checkpoints::wait() {
  return run_->wait();
}

std::optional<Progress> Checkpoints::resume(CallSite site) {
  return run_->resume(Run::Which::newest,
                      {.operation = "Checkpoints::resume", .site = std::move(site)});
}

std::optional<Progress> Checkpoints::resume_best(CallSite site) {
  return run_->resume(Run::Which::best,
                      {.operation = "Checkpoints::resume_best", .site = std::move(site)});
}

}  // namespace lockstep
