// Random mixes of the features of training, against plain LibTorch in one process.

#include <rapidcheck/gtest.h>

#include "tests/sharding/trainer.h"

namespace lockstep::testing {
namespace {

bool flip() {
  return draw(0, 1) == 1;
}

/// What one step does, for any number of ranks.
struct MixedStep {
  /// The rows of each pass, which the ranks share.
  std::vector<at::Tensor> passes;
  bool toggles_frozen = draw(0, 3) == 0;
  bool keeps_zeros = flip();
  bool is_summed = flip();
  bool weighs_by_tensor = flip();
  bool adds_plain_penalty = draw(0, 3) == 0;
  bool clips = flip();
};

/// A stretch of steps that one program takes, between a resume and a save.
struct Leg {
  int ranks = draw(1, testing::ranks());
  bool is_sharded = flip();
  bool saves_in_background = flip();
  std::int64_t bucket_bytes = draw(1, 600);
  std::vector<MixedStep> steps{};
};

std::vector<Leg> draw_legs() {
  std::vector<Leg> legs(draw(1, 3));
  std::int64_t next = 0;
  for (Leg& leg : legs) {
    leg.steps.resize(draw(1, 3));
    for (MixedStep& step : leg.steps) {
      for (int passes = draw(1, 3); passes > 0; --passes) {
        step.passes.push_back(at::arange(next, next + draw(4, 24)));
        next += step.passes.back().numel();
      }
    }
  }
  return legs;
}

/// What both sides do before a step.
void prepare(OddNet& model, optim::Optimizer& optimizer, const MixedStep& step) {
  optimizer.zero_grad(/*set_to_none=*/step.toggles_frozen || !step.keeps_zeros);
  if (step.toggles_frozen) model.frozen.requires_grad_(!model.frozen.requires_grad());
}

void step_alone(OddNet& model, optim::Optimizer& optimizer, const MixedStep& step,
                std::int64_t number) {
  prepare(model, optimizer, step);
  const std::int64_t total = at::cat(step.passes).numel();
  for (const at::Tensor& rows : step.passes)
    (model.loss(rows, number) * rows.numel() / total).backward();
  if (step.adds_plain_penalty) model.first.square().mean().backward();
  // `parameters()` would count the tied one twice.
  const std::vector distinct{model.first,  model.rare,         model.gain,
                             model.frozen, model.norm->weight, model.norm->bias};
  if (step.clips) torch::nn::utils::clip_grad_norm_(distinct, kMaxNorm);
  optimizer.step();
}

void step_together(OddNet& model, DataParallel& parallel, optim::Optimizer& optimizer,
                   const MixedStep& step, std::int64_t number, const Group& group) {
  prepare(model, optimizer, step);
  // The same ranks have rows in every pass of a step, at least two each, and the others are idle.
  const int busy = std::min(group.size(), 1 + static_cast<int>(number % 2));
  const int place = (group.rank() + static_cast<int>(number)) % group.size();
  bool has_ended = false;
  for (std::size_t pass = 0; place < busy && pass < step.passes.size(); ++pass) {
    const at::Tensor rows =
        busy == 1 ? step.passes[pass]
                  : step.passes[pass].split_with_sizes({2, step.passes[pass].numel() - 2})[place];
    const auto weight = static_cast<double>(rows.numel());
    const at::Tensor loss = model.loss(rows, number) * (step.is_summed ? weight : 1);
    has_ended = pass + 1 == step.passes.size() && !step.adds_plain_penalty;
    const auto run = [&](const auto& given) {
      if (!has_ended)
        return step.is_summed ? parallel.accumulate_sum(loss, given)
                              : parallel.accumulate(loss, given);
      step.is_summed ? parallel.backward_sum(loss, given) : parallel.backward(loss, given);
    };
    step.weighs_by_tensor ? run(at::full({}, weight, doubles())) : run(weight);
  }
  if (place < busy && step.adds_plain_penalty) model.first.square().mean().backward();
  if (!has_ended) parallel.idle();
  if (step.clips) parallel.clip_grad_norm(kMaxNorm);
  optimizer.step();
}

class Mix : public InFolder {};

RC_GTEST_FIXTURE_PROP(Mix, AnyMixOfFeaturesGivesTheWeightsOfOneProcess, ()) {
  const Recipe recipe = Recipe::all()[draw(0, 4)];
  const bool scales_loss = flip();
  const bool trainable_only = flip();
  const auto buffers = static_cast<Buffers>(draw(0, 3));
  OddNet reference(at::kCPU);
  const auto plain = recipe.make_stock(recipe.groups_for(reference));
  optim::StepLR plain_scheduler(*plain, 3, 0.5);

  std::int64_t done = 0;
  for (const Leg& leg : draw_legs()) {
    for (std::size_t i = 0; i < leg.steps.size(); ++i) {
      step_alone(reference, *plain, leg.steps[i], done + static_cast<std::int64_t>(i));
      plain_scheduler.step();
    }
    ::testing::AssertionResult result = ::testing::AssertionSuccess();
    on_first_ranks(leg.ranks, [&](const Group& group) {
      OddNet model(device());
      synchronize_batch_norm(model, group);
      DataParallel parallel(
          model, group,
          {.bucket_bytes = leg.bucket_bytes,
           .loss_scaling = scales_loss ? std::optional(LossScaling{4, 2}) : std::nullopt,
           .buffers = buffers});
      std::unique_ptr<optim::Optimizer> optimizer = recipe.make_stock(recipe.groups_for(model));
      if (leg.is_sharded)
        optimizer =
            std::make_unique<ShardedOptimizer>(parallel, recipe.groups_for(model), *recipe.options);
      optim::StepLR scheduler(*optimizer, 3, 0.5);
      Checkpoints checkpoints(folder, model, group,
                              {.optimizers = {optimizer.get()},
                               .schedulers = {&scheduler},
                               .loss_scales = {&parallel},
                               .trainable_only = trainable_only});
      Progress progress = checkpoints.resume().value_or(Progress{});
      for (const MixedStep& step : leg.steps) {
        step_together(model, parallel, *optimizer, step, progress.step++, group);
        scheduler.step();
      }
      leg.saves_in_background ? checkpoints.save_async(progress) : void(checkpoints.save(progress));
      result = same_state(model, reference, 1e-9);
    });
    LOCKSTEP_PROPERTY(result);
    done += std::ssize(leg.steps);
    // A checkpoint has no gradients, so the next leg has none to keep as zeros.
    plain->zero_grad();
  }
}

}  // namespace
}  // namespace lockstep::testing
