#include <memory>

#include <ATen/ops/cross_entropy_loss.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <lockstep/data_parallel.h>
#include <lockstep/sampler.h>
#include <lockstep/sharded_optimizer.h>
#include <lockstep/synchronize_batch_norm.h>

#include "bench/contest.h"
#include "comm/src/diagnostics/timeline.h"
#include "examples/train_classifier/classifier.h"
#include "sharding/src/reducer/drift.h"

namespace lockstep::bench {
namespace {

namespace nn = torch::nn;

constexpr std::int64_t kRows = 32;
constexpr int kSteps = 31;

/// A step of SGD with momentum, whose answer is its loss. `spare` are parameters that it never
/// uses.
std::function<double()> step_of(nn::Sequential model, const at::Tensor& inputs,
                                const at::Tensor& labels, const Group* group,
                                const std::vector<at::Tensor>& spare = {}) {
  std::vector<at::Tensor> parameters = model->parameters();
  parameters.insert(parameters.end(), spare.begin(), spare.end());
  const auto optimizer =
      std::make_shared<torch::optim::SGD>(parameters, torch::optim::SGDOptions(1e-3).momentum(0.9));
  const auto parallel =
      group != nullptr ? std::make_shared<DataParallel>(parameters, *group) : nullptr;
  return [=]() mutable {
    optimizer->zero_grad();
    const at::Tensor loss = at::cross_entropy_loss(model->forward(inputs), labels);
    parallel ? static_cast<void>(parallel->backward(loss, kRows)) : loss.backward();
    optimizer->step();
    return loss.item<double>();
  };
}

nn::Sequential load_mlp(const Contest& contest) {
  nn::Sequential model(nn::Linear(784, 2048), nn::ReLU(), nn::Linear(2048, 2048), nn::ReLU(),
                       nn::Linear(2048, 2048), nn::ReLU(), nn::Linear(2048, 10));
  for (const auto& item : model->named_parameters()) {
    item->detach().copy_(contest.load(item.key(), item->sizes(), at::kFloat));
  }
  return model;
}

}  // namespace

void train_mlp(const Contest& contest) {
  const World& world = contest.world;
  const at::Tensor inputs = contest.load("inputs", {-1, kRows, 784}, at::kFloat)[world.rank()];
  const at::Tensor labels = contest.load("classes", {-1, kRows}, at::kLong)[world.rank()];
  const auto race = [&](const char* name, const Group* group,
                        const std::vector<at::Tensor>& spare) {
    contest.race({{name, step_of(load_mlp(contest), inputs, labels, group, spare)}}, kSteps);
  };
  // One after the other, as the peer's are, so that each finds its own weights in the cache.
  race("mlp_alone", nullptr, {});
  race("mlp", &world, {});
  race("mlp_unused", &world, nn::Linear(2048, 2048)->parameters());
}

void train_cnn(const Contest& contest) {
  // With the same batch on every rank, both kinds of batch norm give the same answer.
  const at::Tensor images = contest.load("inputs", {-1, kRows, 1, 28, 28}, at::kFloat)[0];
  const at::Tensor labels = contest.load("classes", {-1, kRows}, at::kLong)[0];
  const auto step = [&](bool synchronized) {
    contest.world.seed_per_rank(1);
    const nn::Sequential model = examples::make_classifier(28, 28, 10, 0);
    if (synchronized) synchronize_batch_norm(*model.ptr(), contest.world);
    return step_of(model, images, labels, &contest.world);
  };
  contest.race({{"cnn", step(true)}, {"cnn_plain", step(false)}}, 3 * kSteps);
}

void train_unequally(const Contest& contest) {
  constexpr std::int64_t kBatch = 1536;
  constexpr int kStepsToSettle = 80;
  const World& world = contest.world;
  const at::Tensor images = contest.load("inputs", {-1, 1, 28, 28}, at::kFloat);
  const at::Tensor labels = contest.load("classes", {-1}, at::kLong);
  const auto step = [&](bool balances) {
    at::manual_seed(1);
    nn::Sequential model(nn::Flatten(), nn::Linear(784, 256), nn::Tanh());
    for (int layer = 0; layer < 8; ++layer)
      model->extend(*nn::Sequential(nn::Linear(256, 256), nn::Tanh()));
    model->push_back(nn::Linear(256, 10));
    const auto parallel = std::make_shared<DataParallel>(*model.ptr(), world);
    const auto optimizer = std::make_shared<torch::optim::SGD>(model->parameters(), 1e-2);
    const Sampler sampler(kBatch, world, {.global_batch_size = kBatch});
    std::function<double()> run = [=, &world, epoch = 0]() mutable {
      const at::Tensor rows = sampler.epoch(epoch++)[0].remainder(labels.numel());
      const auto loss = [&] {
        return at::cross_entropy_loss(model->forward(images.index_select(0, rows)),
                                      labels.index_select(0, rows));
      };
      optimizer->zero_grad();
      // Rank 1 has half the speed, since it does everything twice.
      parallel->backward(world.rank() == 1 ? (loss() + loss()) / 2 : loss(),
                         static_cast<double>(rows.numel()));
      optimizer->step();
      if (balances) sampler.balance();
      return model->parameters().back().abs().sum().item<double>();
    };
    for (int settling = 0; settling < kStepsToSettle; ++settling) run();
    return run;
  };
  contest.race({{"equal_shares", step(false)}}, kSteps);
  contest.race({{"balanced", step(true)}}, kSteps);
}

void time_profile(const Contest& contest) {
  const at::Tensor images = contest.load("inputs", {-1, kRows, 1, 28, 28}, at::kFloat)[0];
  const at::Tensor labels = contest.load("classes", {-1, kRows}, at::kLong)[0];
  const nn::Sequential model = examples::make_classifier(28, 28, 10, 0);
  synchronize_batch_norm(*model.ptr(), contest.world);
  const auto step = step_of(model, images, labels, &contest.world);
  // Step by step in turn, since the cost is less than the noise between two runs.
  const auto with = [&](detail::Timeline* timeline) {
    return [=] { return detail::timeline = timeline, step(); };
  };
  contest.race(
      {{"profiled", with(&detail::Timeline::start(at::kCPU))}, {"unprofiled", with(nullptr)}},
      10 * kSteps);
}

void check_drift(const Contest& contest) {
  const World& world = contest.world;
  detail::CheckedGroup& group = detail::CheckedGroup::of(world);
  const at::Tensor inputs = contest.load("inputs", {-1, kRows, 784}, at::kFloat)[world.rank()];
  const at::Tensor labels = contest.load("classes", {-1, kRows}, at::kLong)[world.rank()];
  // Alone, since its share of a step is less than the noise between two steps.
  const auto race = [&](const std::string& name, const nn::Sequential& model) {
    const detail::CollectiveCall call{.operation = "check", .site = {}};
    const auto step = step_of(model, inputs, labels, &world);
    const detail::ModelView replica = detail::ModelView::of(*model.ptr());
    detail::DriftCheck drift(group, call, replica, /*includes_buffers=*/true);
    const auto check = [&] {
      detail::CheckHeader header;
      const bool is_ready = drift.add_checksum(header);
      header.count *= world.size();
      drift.apply(call, header, is_ready);
      return 0.0;
    };
    contest.race({{name + "_step", step}, {name + "_check", check}}, 5 * kSteps);
  };
  race("large", load_mlp(contest));
  race("small", nn::Sequential(nn::Linear(784, 16), nn::ReLU(), nn::Linear(16, 10)));
}

void step_optimizers(const Contest& contest) {
  const auto step = [&](bool is_sharded) {
    std::vector<at::Tensor> leaves(5000);
    for (at::Tensor& leaf : leaves) leaf = at::ones({32}).requires_grad_();
    const auto parallel = std::make_shared<DataParallel>(leaves, contest.world);
    std::shared_ptr<torch::optim::Optimizer> optimizer;
    if (is_sharded) {
      optimizer =
          std::make_shared<ShardedOptimizer>(*parallel, leaves, torch::optim::AdamWOptions());
    } else {
      optimizer = std::make_shared<torch::optim::AdamW>(leaves);
    }
    parallel->backward(at::cat(leaves).square().sum(), 1);
    return [parallel, optimizer, last = leaves.back()] {
      optimizer->step();
      return last[0].item<double>();
    };
  };
  const std::string ranks = std::to_string(contest.world.size());
  contest.race({{"sharded_on_" + ranks, step(true)}, {"stock_on_" + ranks, step(false)}}, kSteps);
}

}  // namespace lockstep::bench
