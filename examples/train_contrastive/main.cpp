// Learns to match two noisy views of each sample, with every other sample of the global batch as a
// negative:  lockstep run -n 2 train_contrastive

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <lockstep/data_parallel.h>
#include <lockstep/differentiable.h>
#include <lockstep/sampler.h>
#include <lockstep/sync_batch_norm.h>
#include <lockstep/world.h>

#include "examples/support/program.h"

namespace {

/// InfoNCE: each of this rank's `queries` has to pick its own key from those of all ranks.
at::Tensor contrastive_loss(const at::Tensor& queries, const at::Tensor& keys,
                            const lockstep::Group& group) {
  const std::vector<at::Tensor> parts = lockstep::differentiable::all_gather_ragged(keys, group);
  std::int64_t first = 0;
  for (int rank = 0; rank < group.rank(); ++rank) first += parts[rank].size(0);
  const at::Tensor own =
      at::arange(first, first + keys.size(0), at::device(keys.device()).dtype(at::kLong));
  return at::cross_entropy_loss(queries.mm(at::cat(parts).t()), own);
}

}  // namespace

int main(int argc, char** argv) {
  examples::Program program("Trains with a contrastive loss over the global batch.");
  program.parse_or_exit(argc, argv);
  const lockstep::World world;

  // The last batch of an epoch has two samples, so a third rank is idle there.
  constexpr std::int64_t kSamples = 10 * 25 + 2;
  at::manual_seed(1);
  const at::Tensor views =
      (at::randn({kSamples, 16}, at::kDouble) + 0.3 * at::randn({2, kSamples, 16}, at::kDouble))
          .to(world.device());
  torch::nn::Sequential model(torch::nn::Linear(16, 32), lockstep::SyncBatchNorm(32, world),
                              torch::nn::ReLU(), torch::nn::Linear(32, 8));
  model->to(world.device(), at::kDouble);
  lockstep::DataParallel parallel(*model, world, {.report_loss = true});
  torch::optim::SGD optimizer(model->parameters(), 0.05);

  const lockstep::Sampler sampler(kSamples, world, {.global_batch_size = 25, .shuffle = true});
  std::vector<double> losses;
  for (int epoch = 0; epoch < 5; ++epoch) {
    at::Tensor total = at::zeros({}, views.options());
    for (const at::Tensor& rows : sampler.epoch(epoch)) {
      optimizer.zero_grad();
      if (rows.numel() == 0) {
        total += parallel.idle().mean_loss;
      } else {
        const at::Tensor queries = model->forward(views[0].index({rows}));
        const at::Tensor keys = model->forward(views[1].index({rows}));
        total +=
            parallel
                .backward(contrastive_loss(queries, keys, world), static_cast<double>(rows.numel()))
                .mean_loss;
      }
      optimizer.step();
    }
    losses.push_back(total.item<double>() / static_cast<double>(sampler.num_batches()));
  }
  program.report(world, {{"first_loss", losses.front()}, {"last_loss", losses.back()}});
}
