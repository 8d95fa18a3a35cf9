// Finds the examples that a model is least sure of, by MC dropout, as active learning does. Memory
// grows with neither the number of examples nor the number of draws.

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>

#include <lockstep/mc_dropout.h>
#include <lockstep/top_samples.h>
#include <lockstep/world.h>

#include "examples/support/program.h"

namespace {

namespace nn = torch::nn;

constexpr std::int64_t kFeatures = 8;

struct Classifier : nn::Module {
  nn::Linear hidden = register_module("hidden", nn::Linear(kFeatures, 32));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(32));
  nn::Dropout dropout = register_module("dropout", nn::Dropout(0.5));
  nn::Linear head = register_module("head", nn::Linear(32, 10));

  at::Tensor forward(const at::Tensor& features) {
    return head(dropout(norm(hidden(features)).relu()));
  }
};

/// Points that spread evenly through a cube. They depend on the example's index alone.
at::Tensor features_of(const at::Tensor& rows) {
  static const at::Tensor steps =
      at::tensor({2., 3., 5., 7., 11., 13., 17., 19.}, at::kDouble).sqrt();
  return rows.unsqueeze(1).mul(steps).frac_().sub_(0.5).mul_(10).to(at::kFloat);
}

}  // namespace

int main(int argc, char** argv) {
  examples::Program program("The generated examples with the largest BALD score");
  std::int64_t count = 1'000'000;
  std::int64_t top = 10;
  lockstep::McDropoutOptions options;
  program.add_option("--examples", count, "How many")->check(CLI::NonNegativeNumber);
  program.add_option("--draws", options.draws, "Forward passes an example")
      ->check(CLI::PositiveNumber);
  program.add_option("--max-rows", options.max_rows, "The most rows in one pass")
      ->check(CLI::PositiveNumber);
  program.add_option("--top", top, "How many examples to report")->check(CLI::PositiveNumber);
  program.parse_or_exit(argc, argv);

  const lockstep::World world;
  at::manual_seed(1);  // The same weights on every rank.
  Classifier model;
  model.to(world.device());
  lockstep::TopSamples most_uncertain({.k = top});
  const lockstep::LoopResult loop = lockstep::mc_dropout(
      model, count, world, options,
      [&](const at::Tensor& rows) { return model.forward(features_of(rows).to(world.device())); },
      [&](const at::Tensor& rows, const lockstep::Uncertainty& scores) {
        most_uncertain.update(rows, scores.bald);
      });

  const lockstep::RankedSamples ranked = most_uncertain.compute(world);
  program.report(world, {{"top", ranked.ids},
                         {"bald", ranked.scores},
                         {"largest_forward_rows",
                          world.all_reduce(loop.largest_forward_rows, lockstep::Reduce::max)}});
}
