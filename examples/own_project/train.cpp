// Learns to tell the two arms of a spiral apart:  lockstep run -n 2 ./train

#include <iostream>
#include <numbers>

#include <torch/torch.h>

#include <lockstep/lockstep.h>

int main() {
  const lockstep::World world;

  // Every rank holds the whole data set, and the sampler tells it which rows are its own.
  constexpr std::int64_t kSamples = 1001;
  const at::Tensor labels = torch::arange(kSamples, world.device()).remainder(2);
  const at::Tensor radius = torch::linspace(0.1, 1, kSamples, world.device());
  const at::Tensor angle = 6 * radius + std::numbers::pi * labels;
  const at::Tensor points = torch::stack({radius * angle.cos(), radius * angle.sin()}, 1);

  world.seed_per_rank(1);
  torch::nn::Sequential model(torch::nn::Linear(2, 64), torch::nn::BatchNorm1d(64),
                              torch::nn::ReLU(), torch::nn::Linear(64, 2));
  model->to(world.device());
  lockstep::synchronize_batch_norm(*model, world);
  lockstep::DataParallel parallel(*model, world);
  torch::optim::Adam optimizer(model->parameters(), 0.01);

  const lockstep::Sampler sampler(kSamples, world, {.global_batch_size = 128, .shuffle = true});
  for (int epoch = 0; epoch < 30; ++epoch) {
    for (const at::Tensor& rows : sampler.epoch(epoch)) {
      optimizer.zero_grad();
      if (rows.numel() == 0) {
        parallel.idle();
      } else {
        const at::Tensor logits = model->forward(points.index({rows}));
        parallel.backward(torch::cross_entropy_loss(logits, labels.index({rows})),
                          static_cast<double>(rows.numel()));
      }
      optimizer.step();
    }
  }

  lockstep::Classification scores({.num_classes = 2});
  lockstep::evaluate(
      *model, kSamples, world, {.show_progress = false},
      [&](const at::Tensor& rows) { return model->forward(points.index({rows})); },
      [&](const at::Tensor& rows, const at::Tensor& logits) {
        scores.update(logits, labels.index({rows}));
      });
  const lockstep::ClassificationResult result = scores.compute(world);
  if (world.rank() == 0) std::cout << result;
}
