// Trains a small CNN on any number of ranks:  lockstep run -n 2 train_classifier --data FOLDER

#include <cstdio>

#include <fmt/format.h>
#include <torch/optim/adamw.h>

#include <lockstep/checkpoints.h>
#include <lockstep/classification.h>
#include <lockstep/data_parallel.h>
#include <lockstep/evaluate.h>
#include <lockstep/progress_bar.h>
#include <lockstep/sampler.h>
#include <lockstep/sharded_optimizer.h>
#include <lockstep/stop_signal.h>
#include <lockstep/synchronize_batch_norm.h>
#include <lockstep/world.h>

#include "examples/support/program.h"
#include "examples/support/training.h"
#include "examples/train_classifier/classifier.h"
#include "examples/train_classifier/images.h"

namespace examples {
namespace {

struct Flags {
  std::string data;
  std::int64_t epochs = 2;
  std::optional<std::int64_t> steps;
  std::int64_t global_batch_size = 64;
  std::uint64_t seed = 1;
  std::string dtype = "float32";
  double dropout = 0;
  bool shard_optimizer = false;
  std::string checkpoint;
  std::int64_t checkpoint_every = 100;
};

void add_flags(CLI::App& app, Flags& flags) {
  app.add_option("--data", flags.data,
                 "A folder of IDX files, as MNIST's; default: generated images");
  app.add_option("--epochs", flags.epochs, "Passes over the data")->check(CLI::NonNegativeNumber);
  app.add_option("--steps", flags.steps, "The step to stop at, in place of --epochs")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--global-batch-size", flags.global_batch_size, "Rows a step, over all ranks")
      ->check(CLI::PositiveNumber);
  app.add_option("--seed", flags.seed, "For the weights, the order of samples and dropout");
  app.add_option("--dtype", flags.dtype, "The model's type")
      ->check(CLI::IsMember({"float32", "float64", "bfloat16"}));
  app.add_option("--dropout", flags.dropout, "Before the last layer")->check(CLI::Range(0.0, 1.0));
  app.add_flag("--shard-optimizer", flags.shard_optimizer, "Keep 1/N of its state on each rank");
  CLI::Option* checkpoint =
      app.add_option("--checkpoint", flags.checkpoint,
                     "A folder to resume from, and to save in: also at the end and on SIGTERM");
  app.add_option("--checkpoint-every", flags.checkpoint_every, "Steps between checkpoints")
      ->check(CLI::PositiveNumber)
      ->needs(checkpoint);
}

/// From pinned memory, a copy to the GPU does not hold up the host.
at::Tensor send(const at::Tensor& batch, at::Device device) {
  return device.is_cpu() ? batch : batch.pin_memory().to(device, /*non_blocking=*/true);
}

/// The model's logits for some rows of a set, and their labels.
std::pair<at::Tensor, at::Tensor> predict(torch::nn::Sequential& model, const LabelledImages& set,
                                          const at::Tensor& rows) {
  const at::Tensor weight = model->parameters().front();
  const at::Tensor bytes = send(set.images.index_select(0, rows), weight.device());
  return {model->forward(bytes.to(weight.scalar_type()).unsqueeze(1) / 255),
          send(set.labels.index_select(0, rows), weight.device())};
}

std::unique_ptr<torch::optim::Optimizer> make_optimizer(torch::nn::Sequential& model,
                                                        lockstep::DataParallel& parallel,
                                                        bool sharded) {
  const torch::optim::AdamWOptions options(1e-3);
  if (!sharded) return std::make_unique<torch::optim::AdamW>(model->parameters(), options);
  return std::make_unique<lockstep::ShardedOptimizer>(parallel, model->parameters(), options);
}

/// Where this run began and ended, counted from the start of training.
struct Steps {
  std::int64_t first;
  std::int64_t last;
};

Steps train(torch::nn::Sequential& model, const LabelledImages& set, const Flags& flags,
            const lockstep::World& world) {
  lockstep::DataParallel parallel(*model, world);
  const auto optimizer = make_optimizer(model, parallel, flags.shard_optimizer);
  const lockstep::Sampler sampler(
      set.size(), world,
      {.global_batch_size = flags.global_batch_size, .shuffle = true, .seed = flags.seed});

  lockstep::Progress progress;
  std::optional<lockstep::Checkpoints> checkpoints;
  std::optional<lockstep::StopSignal> stop;
  if (!flags.checkpoint.empty()) {
    checkpoints = lockstep::Checkpoints(flags.checkpoint, *model, world,
                                        {.optimizers = {optimizer.get()}, .sampler = &sampler});
    progress = checkpoints->resume().value_or(progress);
    stop.emplace(world);
  }

  const std::int64_t first = progress.step;
  const std::int64_t steps = flags.steps.value_or(flags.epochs * sampler.num_batches());
  lockstep::ProgressBar bar("training", std::max<std::int64_t>(steps - first, 0),
                            world.rank() == 0);
  while (progress.step < steps) {
    const at::Tensor rows = sampler.epoch(progress.epoch)[progress.batch];
    optimizer->zero_grad();
    if (rows.numel() == 0) {
      parallel.idle();
    } else {
      const auto [logits, labels] = predict(model, set, rows);
      parallel.backward(at::cross_entropy_loss(logits, labels), static_cast<double>(rows.numel()));
    }
    optimizer->step();
    bar.show(++progress.step - first, fmt::format("epoch {}", progress.epoch + 1));
    progress.epoch = progress.step / sampler.num_batches();
    progress.batch = progress.step % sampler.num_batches();

    if (!checkpoints) continue;
    const bool is_last = stop->requested() || progress.step == steps;
    if (is_last || progress.step % flags.checkpoint_every == 0) checkpoints->save(progress);
    if (is_last) break;
  }
  return {first, progress.step};
}

lockstep::ClassificationResult score(torch::nn::Sequential& model, const ImageSet& data,
                                     const lockstep::World& world) {
  lockstep::Classification scores({.num_classes = data.num_classes});
  lockstep::evaluate(
      *model, data.test.size(), world, {.show_progress = false},
      [&](const at::Tensor& rows) { return predict(model, data.test, rows); },
      [&](const at::Tensor& /*rows*/, const auto& batch) {
        scores.update(batch.first, batch.second);
      });
  return scores.compute(world);
}

}  // namespace
}  // namespace examples

int main(int argc, char** argv) {
  using namespace examples;
  Flags flags;
  Program program("Trains a small CNN, and reports its accuracy on the test images.");
  add_flags(program, flags);
  program.parse_or_exit(argc, argv);

  const lockstep::World world;
  if (flags.data.empty() && world.rank() == 0) {
    std::fputs("No --data was given: training on small generated images.\n", stderr);
  }
  const ImageSet data = flags.data.empty() ? generate_images() : read_images(flags.data);

  world.seed_per_rank(flags.seed);
  torch::nn::Sequential model = make_classifier(
      data.train.images.size(1), data.train.images.size(2), data.num_classes, flags.dropout);
  model->to(world.device(), dtype_named(flags.dtype));
  lockstep::synchronize_batch_norm(*model, world);

  const Steps steps = train(model, data.train, flags, world);
  const lockstep::ClassificationResult scores = score(model, data, world);
  program.report(world, {{"steps", steps.last},
                         {"resumed_from", steps.first},
                         {"samples", scores.samples},
                         {"accuracy", scores.accuracy},
                         {"weights_l2", weights_l2(*model)}});
}
