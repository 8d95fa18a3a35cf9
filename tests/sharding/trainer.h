#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim.h>

#include <lockstep/checkpoints.h>
#include <lockstep/sharded_optimizer.h>
#include <lockstep/synchronize_batch_norm.h>

#include "tests/support/training.h"

// A small training run, on ranks and in plain LibTorch, for the tests of the sharded optimizer and
// of checkpoints.

namespace lockstep::testing {

namespace fs = std::filesystem;
namespace optim = torch::optim;

/// Has a parameter of each awkward kind: tied, frozen, sometimes unused, strided, scalar and empty.
struct OddNet : torch::nn::Module {
  explicit OddNet(at::Device place, std::uint64_t seed = 1) {
    at::manual_seed(seed);
    register_module("norm", norm);
    first = register_parameter("first", at::randn({7, 5}).t());
    register_parameter("tied", first);
    rare = register_parameter("rare", at::randn({7}));
    gain = register_parameter("gain", at::randn({}));
    frozen = register_parameter("frozen", at::randn({5}), /*requires_grad=*/false);
    empty = register_parameter("empty", at::randn({0, 3}));
    to(place, at::kDouble);
  }

  at::Tensor loss(const at::Tensor& rows, std::int64_t step, double dropout = 0) {
    const at::Tensor inputs =
        at::outer(rows.to(at::kDouble) + 1, at::arange(1, 6, at::kDouble)).sin().to(first.device());
    at::Tensor hidden = at::dropout(norm(inputs.mm(first)).tanh(), dropout, /*train=*/true);
    if (step % 3 == 1) hidden = hidden * rare;
    return (hidden.mm(first.t()) * gain + frozen - inputs).square().mean() + empty.sum();
  }

  torch::nn::BatchNorm1d norm{7};
  at::Tensor first, rare, gain, frozen, empty;
};

/// A kind of optimizer, with every option that adds state turned on.
struct Recipe {
  using Groups = std::vector<optim::OptimizerParamGroup>;

  template <class Optimizer, class Options>
  static Recipe of(std::string name, const Options& options) {
    return {std::move(name), std::make_shared<Options>(options), [options](const Groups& groups) {
              return std::make_unique<Optimizer>(groups, options);
            }};
  }

  static std::vector<Recipe> all() {
    return {
        of<optim::AdamW>("AdamW", optim::AdamWOptions(0.02).amsgrad(true)),
        of<optim::Adam>("Adam", optim::AdamOptions(0.02).betas({0.8, 0.9}).weight_decay(0.1)),
        of<optim::SGD>("SGD", optim::SGDOptions(0.01).momentum(0.9).nesterov(true)),
        of<optim::RMSprop>("RMSprop", optim::RMSpropOptions(0.002).momentum(0.5).centered(true)),
        of<optim::Adagrad>(
            "Adagrad", optim::AdagradOptions(0.05).lr_decay(0.1).initial_accumulator_value(0.5))};
  }

  /// Two groups, the second at half the rate.
  [[nodiscard]] Groups groups_for(OddNet& model) const {
    Groups groups;
    groups.emplace_back(
        std::vector{model.first, model.rare, model.gain, model.frozen, model.empty});
    groups.emplace_back(model.norm->parameters(), options->clone())
        .options()
        .set_lr(options->get_lr() / 2);
    return groups;
  }

  std::string name;
  std::shared_ptr<optim::OptimizerOptions> options;
  std::function<std::unique_ptr<optim::Optimizer>(const Groups&)> make_stock;
};

/// Gives batches of 9, 9 and 2 rows, so that in every third step some ranks are idle.
inline Sampler make_sampler(const Group& group) {
  return {20, group, {.global_batch_size = 9, .shuffle = true, .seed = 3, .min_rows_per_rank = 2}};
}

inline constexpr double kMaxNorm = 2;

/// One process, and nothing of Lockstep but the order of samples.
inline std::shared_ptr<OddNet> train_alone(const Recipe& recipe, std::int64_t steps) {
  const Sampler sampler = make_sampler(world().split_every(1));
  auto model = std::make_shared<OddNet>(at::kCPU);
  const auto optimizer = recipe.make_stock(recipe.groups_for(*model));
  optim::StepLR scheduler(*optimizer, 3, 0.5);
  // `parameters()` would count the tied one twice.
  const std::vector distinct{model->first, model->rare, model->gain, model->norm->weight,
                             model->norm->bias};
  for (std::int64_t step = 0; step < steps; ++step) {
    optimizer->zero_grad();
    model->loss(sampler.epoch(step / 3)[step % 3], step).backward();
    torch::nn::utils::clip_grad_norm_(distinct, kMaxNorm);
    optimizer->step();
    scheduler.step();
  }
  return model;
}

struct TrainerOptions {
  Recipe recipe = Recipe::all().front();
  bool is_sharded = true;
  std::uint64_t seed = 1;
  double dropout = 0;
  bool synchronizes_norm = true;
};

/// The same on the ranks of a group.
struct Trainer {
  explicit Trainer(const Group& ranks, const TrainerOptions& chosen = {})
      : group(ranks),
        options(chosen),
        model(device(), options.seed),
        parallel(model, group,
                 {.bucket_bytes = 64,
                  .loss_scaling = LossScaling{.initial_scale = 4, .growth_interval = 3}}),
        optimizer(options.is_sharded
                      ? std::make_unique<ShardedOptimizer>(
                            parallel, options.recipe.groups_for(model), *options.recipe.options)
                      : options.recipe.make_stock(options.recipe.groups_for(model))),
        scheduler(*optimizer, 3, 0.5),
        sampler(make_sampler(group)) {
    if (options.synchronizes_norm) synchronize_batch_norm(model, group);
  }

  Checkpoints checkpoints(const fs::path& folder, std::int64_t keep = 2) {
    return {folder,
            model,
            group,
            {.optimizers = {optimizer.get()},
             .schedulers = {&scheduler},
             .loss_scales = {&parallel},
             .sampler = &sampler,
             .keep = keep}};
  }

  void train_to(std::int64_t last) {
    for (; step < last; ++step) {
      const at::Tensor rows = sampler.epoch(step / 3)[step % 3];
      optimizer->zero_grad();
      rows.numel() == 0 ? parallel.idle()
                        : parallel.backward(model.loss(rows, step, options.dropout),
                                            static_cast<double>(rows.numel()));
      parallel.clip_grad_norm(kMaxNorm);
      optimizer->step();
      scheduler.step();
    }
  }

  /// Trains to each of the steps, and saves there.
  void save_at(Checkpoints& checkpoints, std::initializer_list<std::int64_t> steps) {
    for (const std::int64_t last : steps) {
      train_to(last);
      checkpoints.save({.step = step, .epoch = step / 3, .batch = step % 3});
    }
  }

  std::int64_t resume(Checkpoints& checkpoints) {
    step = checkpoints.resume().value_or(Progress{}).step;
    return step;
  }

  Group group;
  TrainerOptions options;
  OddNet model;
  DataParallel parallel;
  std::unique_ptr<optim::Optimizer> optimizer;
  optim::StepLR scheduler;
  Sampler sampler;
  std::int64_t step = 0;
};

/// Collective. Runs `work` on a group of the first `count` ranks, while the others wait.
inline void on_first_ranks(int count, const std::function<void(const Group&)>& work) {
  const Group part = world().split(rank() < count ? 0 : 1);
  if (rank() < count) work(part);
  world().barrier();
}

/// Collective. Runs `work` on rank 0, while the others wait.
inline void once(const std::function<void()>& work) {
  world().barrier();
  if (rank() == 0) work();
  world().barrier();
}

inline std::string read_file(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

inline void write_file(const fs::path& path, std::string_view bytes) {
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << bytes;
}

/// Collective. It does not exist yet.
inline fs::path shared_scratch_folder() {
  return fs::temp_directory_path() /
         ("lockstep-test-" + std::to_string(world().broadcast(getpid())));
}

/// Gives each test a folder that all ranks share.
class InFolder : public ::testing::Test {
 protected:
  void TearDown() override {
    once([this] { fs::remove_all(folder); });
  }

  [[nodiscard]] std::set<std::string> listing(const fs::path& within = {}) const {
    std::set<std::string> names;
    world().barrier();
    for (const auto& entry : fs::directory_iterator(folder / within))
      names.insert(entry.path().filename());
    names.erase(".lockstep-lock");
    world().barrier();
    return names;
  }

  const fs::path folder = shared_scratch_folder();
};

}  // namespace lockstep::testing
