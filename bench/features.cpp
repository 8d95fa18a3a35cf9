// The features of bench/features that C++ has too, under the same names and at the same sizes.

#include <cmath>

#include <ATen/Context.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <fmt/format.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include <lockstep/checkpoints.h>
#include <lockstep/gather.h>
#include <lockstep/metrics.h>
#include <lockstep/sampler.h>
#include <lockstep/weights.h>

#include "bench/contest.h"

namespace lockstep::bench {
namespace {

constexpr std::int64_t kClasses = 11;

/// `name` has a place for the size.
void time_call(const Contest& contest, std::string_view name, std::int64_t size, int calls,
               const std::function<void()>& call) {
  const auto repeat = [&] {
    for (int i = 0; i < calls; ++i) call();
    return 0.0;
  };
  contest.race({{"cpp_" + fmt::format(fmt::runtime(name), size), repeat, calls}},
               calls > 1 ? 7 : 3);
}

void time_updates(const Contest& contest, std::int64_t rows) {
  const auto time = [&](std::string_view name, auto metric, const auto&... inputs) {
    time_call(contest, fmt::format("{}_update_{{}}_rows", name), rows,
              static_cast<int>(30'000 / rows + 2), [&] { metric.update(inputs...); });
  };
  const at::Tensor logits = at::randn({rows, kClasses});
  const at::Tensor labels = at::randint(kClasses, {rows}, at::kLong);
  const at::Tensor flags = at::randint(2, {rows, kClasses}, at::kLong);
  time("Classification", Classification({.num_classes = kClasses}), logits, labels);
  time("ConfusionMatrix", ConfusionMatrix({.num_classes = kClasses}), logits, labels);
  time("Calibration", Calibration(), logits, labels);
  time("MultiLabel", MultiLabel({.num_classes = kClasses}), logits, flags);
  time("BinaryRanking", BinaryRanking(), at::randn({rows}), at::randint(2, {rows}, at::kLong));
  time("ClassRanking", ClassRanking({.num_classes = kClasses}), logits, labels);
  time("Perplexity", Perplexity(), at::randn({1, rows, 301}),
       at::randint(301, {1, rows}, at::kLong));
  time("Regression", Regression(), at::randn({rows}), at::randn({rows}));
  time("Summary", Summary(), at::randn({rows}));
}

void time_gathers(const Contest& contest, std::int64_t count) {
  std::vector<std::int64_t> numbers;
  std::vector<std::string> texts;
  for (std::int64_t i = contest.world.rank(); i < count; i += contest.world.size()) {
    numbers.push_back(i * 7);
    texts.push_back(fmt::format("the answer to question {}", i));
  }
  time_call(contest, "gather_of_{}_ints", count, 3,
            [&] { std::ignore = gather_concatenated(contest.world, numbers); });
  time_call(contest, "gather_of_{}_strings", count, 3,
            [&] { std::ignore = gather_concatenated(contest.world, texts); });
}

void time_epoch(const Contest& contest, std::int64_t count) {
  const Sampler sampler(count, contest.world,
                        {.global_batch_size = 8L * contest.world.size(), .shuffle = true});
  time_call(contest, "an_epoch_of_{}_indices_8_a_batch", count, 3, [&] {
    for (const at::Tensor& rows : sampler.epoch(0)) std::ignore = rows;
  });
}

void time_files(const Contest& contest, std::int64_t weights) {
  constexpr int kLayers = 24;
  const std::int64_t width = std::llround(std::sqrt(static_cast<double>(weights) / kLayers));
  at::manual_seed(0);
  torch::nn::Module model;
  for (int i = 0; i < kLayers; ++i)
    model.register_module(std::to_string(i), torch::nn::Linear(width, width));
  torch::optim::AdamW optimizer(model.parameters());
  for (at::Tensor& parameter : model.parameters()) parameter.mutable_grad() = parameter.detach();
  optimizer.step();

  const World& world = contest.world;
  const std::string file = contest.new_folder() + ".safetensors";
  time_call(contest, "save_weights_{}_weights", weights, 1,
            [&] { save_weights(file, model, world); });
  time_call(contest, "load_weights_{}_weights", weights, 1,
            [&] { load_weights(file, model, world); });
  Checkpoints run(contest.new_folder(), model, world, {.optimizers = {&optimizer}, .keep = 1});
  time_call(contest, "save_{}_weights_and_AdamW", weights, 1,
            [&, step = 0]() mutable { run.save({.step = ++step}); });
  time_call(contest, "resume_{}_weights_and_AdamW", weights, 1,
            [&] { std::ignore = run.resume(); });
}

}  // namespace

void time_features(const Contest& contest) {
  for (const std::int64_t rows : {32, 3'001, 30'010}) time_updates(contest, rows);
  for (const std::int64_t count : {33, 20'001, 200'010}) time_gathers(contest, count);
  for (const std::int64_t count : {101, 20'001, 200'010}) time_epoch(contest, count);
  for (const std::int64_t weights : {97'000, 9'700'000, 97'000'000}) time_files(contest, weights);
}

}  // namespace lockstep::bench
