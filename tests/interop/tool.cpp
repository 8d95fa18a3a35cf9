// Does to a TorchScript model what test_interop.py asks, in the order of the options below.

#include <CLI/CLI.hpp>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/optim/sgd.h>

#include <lockstep/checkpoints.h>
#include <lockstep/mc_dropout.h>
#include <lockstep/synchronize_batch_norm.h>
#include <lockstep/weights.h>
#include <lockstep/world.h>

namespace {

constexpr std::int64_t kSamples = 8;

struct Flags {
  std::string model;
  std::vector<std::string> loads;
  lockstep::LoadWeightsOptions load_options;
  std::string use;
  std::int64_t steps = 0;
  std::string checkpoints;
  std::string save;
  lockstep::SaveWeightsOptions save_options;
};

/// For a model of three features.
at::Tensor forward(torch::jit::Module& model, const at::Tensor& rows) {
  return model.forward({at::outer(rows + 1.0, at::arange(1.0, 4.0)).cos()}).toTensor();
}

/// A number that shows what the loop computed.
double use(torch::jit::Module& model, const std::string& way, const lockstep::World& world) {
  double sum = 0;
  const auto run = [&](const at::Tensor& rows) { return forward(model, rows); };
  if (way == "evaluate") {
    lockstep::evaluate(model, kSamples, world, {.show_progress = false}, run,
                       [&](const at::Tensor& /*rows*/, const at::Tensor& outputs) {
                         sum += outputs.sum().item<double>();
                       });
  } else if (way == "mc_dropout") {
    lockstep::mc_dropout(model, kSamples, world, {.show_progress = false}, run,
                         [&](const at::Tensor& /*rows*/, const lockstep::Uncertainty& result) {
                           sum += result.variance.sum().item<double>();
                         });
  } else {
    lockstep::synchronize_batch_norm(model, world);
    model.train();
    world.seed_per_rank(1);
    sum = run(at::arange(kSamples).chunk(world.size())[world.rank()]).square().sum().item<double>();
  }
  return world.all_reduce(sum);
}

void train(torch::jit::Module& model, const Flags& flags, const lockstep::World& world) {
  std::vector<at::Tensor> parameters;
  for (const at::Tensor& parameter : model.parameters()) parameters.push_back(parameter);
  world.seed_per_rank(1);
  lockstep::DataParallel parallel(model, world, {.buffers = lockstep::Buffers::local});
  torch::optim::SGD optimizer(parameters, 0.1);
  lockstep::Checkpoints checkpoints(flags.checkpoints, model, world,
                                    {.optimizers = {&optimizer}, .trainable_only = true});
  for (auto step = checkpoints.resume().value_or(lockstep::Progress{}).step; step < flags.steps;
       ++step) {
    optimizer.zero_grad();
    parallel.backward(forward(model, at::arange(kSamples) + step + world.rank()).sin().mean(), 1);
    optimizer.step();
  }
  checkpoints.save({.step = flags.steps});
}

}  // namespace

int main(int argc, char** argv) {
  Flags flags;
  CLI::App app;
  app.add_option("model", flags.model)->required();
  app.add_option("--load", flags.loads);
  app.add_option("--ignore", flags.load_options.ignore);
  app.add_option("--use", flags.use)
      ->check(CLI::IsMember({"evaluate", "mc_dropout", "synchronize"}));
  app.add_option("--checkpoints", flags.checkpoints);
  app.add_option("--steps", flags.steps);
  app.add_option("--save", flags.save);
  app.add_option("--prefix", flags.save_options.prefix);
  app.add_option("--config", flags.save_options.config);
  app.add_flag("--adapter-only", flags.save_options.adapter_only);
  app.add_option("--lora-alpha", flags.save_options.lora_alpha);
  CLI11_PARSE(app, argc, argv);

  const lockstep::World world;
  torch::jit::Module model = torch::jit::load(flags.model);
  for (const std::string& path : flags.loads)
    lockstep::load_weights(path, model, world, flags.load_options);
  if (!flags.use.empty()) {
    const double result = use(model, flags.use, world);
    if (world.rank() == 0) std::cout << result << '\n';
  }
  if (!flags.checkpoints.empty()) train(model, flags, world);
  if (!flags.save.empty()) lockstep::save_weights(flags.save, model, world, flags.save_options);
}
