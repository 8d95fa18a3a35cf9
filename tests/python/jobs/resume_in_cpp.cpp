// Trains the model of test_languages.py:  resume_in_cpp FOLDER LAST_STEP

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/step_lr.h>

#include <lockstep/checkpoints.h>
#include <lockstep/summary.h>
#include <lockstep/synchronize_batch_norm.h>
#include <lockstep/world.h>

int main(int /*count*/, char** arguments) {
  namespace nn = torch::nn;
  const lockstep::World world;
  nn::Sequential model(nn::Linear(2, 3), nn::Tanh(), nn::BatchNorm1d(3));
  model->to(at::kDouble);
  lockstep::synchronize_batch_norm(*model, world);
  lockstep::DataParallel parallel(*model, world);
  torch::optim::AdamW optimizer(model->parameters());
  torch::optim::StepLR scheduler(optimizer, /*step_size=*/100);
  const lockstep::Sampler sampler(63, world, {.global_batch_size = 7, .shuffle = true, .seed = 2});
  lockstep::Summary seen;
  lockstep::Checkpoints checkpoints(arguments[1], *model, world,
                                    {.optimizers = {&optimizer},
                                     .schedulers = {&scheduler},
                                     .sampler = &sampler,
                                     .objects = {{"seen", &seen}}});

  lockstep::Progress progress = checkpoints.resume().value_or(lockstep::Progress{});
  for (; progress.step < std::stoll(arguments[2]); ++progress.step) {
    const at::Tensor rows = sampler.epoch(0)[progress.step].to(at::kDouble);
    optimizer.zero_grad();
    parallel.backward(model->forward(at::stack({rows.sin(), rows.cos()}, 1)).exp().mean(),
                      static_cast<double>(rows.numel()));
    optimizer.step();
    scheduler.step();
    seen.update(rows);
  }
  progress.values["writer"] = "C++";
  checkpoints.save(progress);
}
