// Trains a document tagger that has unused parameters, batch norm and a loss weighted by tokens:
//   lockstep run -n 2 train_multimodal

#include <torch/optim/adamw.h>

#include <lockstep/data_parallel.h>
#include <lockstep/progress_bar.h>
#include <lockstep/sampler.h>
#include <lockstep/synchronize_batch_norm.h>
#include <lockstep/world.h>

#include "examples/support/program.h"
#include "examples/support/training.h"
#include "examples/train_multimodal/tagger.h"

namespace examples {
namespace {

constexpr std::int64_t kDocuments = 501;

struct Flags {
  std::int64_t steps = 200;
  std::int64_t global_batch_size = 16;
  std::string dtype = "float32";
  std::string sync_bn = "world";
};

void add_flags(CLI::App& app, Flags& flags) {
  app.add_option("--steps", flags.steps, "The step to stop at")->check(CLI::NonNegativeNumber);
  app.add_option("--global-batch-size", flags.global_batch_size, "Documents a step, over all ranks")
      ->check(CLI::PositiveNumber);
  app.add_option("--dtype", flags.dtype, "The model's type")
      ->check(CLI::IsMember({"float32", "float64", "bfloat16"}));
  app.add_option("--sync-bn", flags.sync_bn, "Batch norm spans the world, a node, or every N ranks")
      ->check(CLI::IsMember({"world", "node"}) | CLI::Range(1, 1 << 20));
}

lockstep::Group batch_norm_group(const lockstep::Group& world, const std::string& choice) {
  if (choice == "world") return world;
  return choice == "node" ? world.node() : world.split_every(std::stoi(choice));
}

}  // namespace
}  // namespace examples

int main(int argc, char** argv) {
  using namespace examples;
  Flags flags;
  Program program("Trains a small document tagger on generated data.");
  add_flags(program, flags);
  program.parse_or_exit(argc, argv);

  const lockstep::World world;
  const Documents documents = Documents::generate(kDocuments);
  world.seed_per_rank(1);
  Tagger model;
  model.to(world.device(), dtype_named(flags.dtype));
  lockstep::synchronize_batch_norm(model, batch_norm_group(world, flags.sync_bn));
  // Each smaller group has running statistics of its own, which are averaged at the end.
  lockstep::DataParallel parallel(model, world,
                                  {.buffers = flags.sync_bn == "world" ? lockstep::Buffers::checked
                                                                       : lockstep::Buffers::local});
  torch::optim::AdamW optimizer(model.parameters(), torch::optim::AdamWOptions(3e-3));
  const lockstep::Sampler sampler(
      kDocuments, world,
      {.global_batch_size = flags.global_batch_size, .shuffle = true, .seed = 1});

  lockstep::ProgressBar bar("training", flags.steps, world.rank() == 0);
  for (std::int64_t step = 0; step < flags.steps; ++step) {
    const at::Tensor rows =
        sampler.epoch(step / sampler.num_batches())[step % sampler.num_batches()];
    optimizer.zero_grad();
    if (rows.numel() == 0) {
      parallel.idle();
    } else {
      const Documents batch = documents.select(rows);
      parallel.backward_sum(model.summed_loss(batch), static_cast<double>(batch.count_tokens()));
    }
    optimizer.step();
    bar.show(step + 1);
  }

  if (flags.sync_bn != "world") lockstep::average_running_statistics(model, world);
  parallel.verify_replicas();
  std::vector<std::string> unused;
  for (const lockstep::UnusedParameter& parameter : parallel.unused_parameters())
    unused.push_back(parameter.name);
  program.report(world, {{"weights_l2", weights_l2(model)}, {"unused_parameters", unused}});
}
