// Synchronised batch norm together with DataParallel: idle ranks, accumulation and ordering.

#include "tests/support/training.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <rapidcheck/gtest.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <lockstep/data_parallel.h>
#include <lockstep/synchronize_batch_norm.h>

#include "tests/support/gpu_counts.h"

namespace lockstep::testing {
namespace {

namespace nn = torch::nn;

constexpr std::int64_t kIgnored = -100;

/// Rows, and the optional layers that they take.
struct Rows {
  at::Tensor inputs;
  at::Tensor labels;
  bool take_middle = false;
  bool take_last = false;

  [[nodiscard]] double tokens() const { return labels.ne(kIgnored).sum().item<double>(); }
};

struct Network : nn::Module {
  explicit Network(at::Device place) {
    at::manual_seed(0);
    for (const at::Tensor& leaf : parameters()) leaf.detach().normal_();
    to(place, at::kDouble);
  }

  /// The summed loss of parts whose rows go through batch norm together.
  at::Tensor loss(const std::vector<Rows>& parts, bool recomputes = false) {
    std::vector<std::int64_t> sizes;
    std::vector<at::Tensor> pieces;
    for (const Rows& part : parts) {
      sizes.push_back(part.inputs.size(0));
      pieces.push_back(part.inputs.to(first->weight.device()));
    }
    pieces = lower(first(at::cat(pieces))).tanh().split_with_sizes(sizes);
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (parts[i].take_middle) pieces[i] = pieces[i] + middle(pieces[i]).tanh();
    }
    const auto segment = [this](const at::Tensor& x) { return upper(x); };
    pieces = (recomputes ? Recomputed::of(segment, at::cat(pieces)) : segment(at::cat(pieces)))
                 .split_with_sizes(sizes);
    at::Tensor sum = at::zeros({}, first->weight.options());
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const at::Tensor logits = parts[i].take_last ? last(pieces[i]) : pieces[i];
      sum = sum + at::cross_entropy_loss(logits, parts[i].labels.to(logits.device()), {},
                                         at::Reduction::Sum, kIgnored);
    }
    return sum;
  }

  nn::Linear first = register_module("first", nn::Linear(nn::LinearOptions(3, 3).bias(false)));
  nn::BatchNorm1d lower = register_module("lower", nn::BatchNorm1d(3));
  nn::Linear middle = register_module("middle", nn::Linear(3, 3));
  nn::BatchNorm1d upper =
      register_module("upper", nn::BatchNorm1d(nn::BatchNormOptions(3).momentum(std::nullopt)));
  nn::Linear last = register_module("last", nn::Linear(3, 3));
};

Rows random_rows(std::int64_t count, bool is_masked = false) {
  const at::Tensor labels = at::randint(3, {count}, at::kLong);
  return {at::randn({count, 3}, at::kDouble), is_masked ? labels.fill_(kIgnored) : labels};
}

/// Each rank's passes in one step. Some ranks have none, and some passes are masked throughout.
std::vector<std::vector<Rows>> draw_step() {
  std::vector<std::vector<Rows>> passes(ranks());
  for (auto& own : passes) {
    for (int count = draw(0, 2); count > 0; --count) {
      const int rows = draw(2, 4);
      own.push_back(random_rows(rows, /*is_masked=*/draw(0, 3) == 3));
      own.back().take_middle = draw(0, 1) == 1;
      own.back().take_last = draw(0, 1) == 1;
    }
  }
  return passes;
}

/// What one process would compute, with a model for each batch-norm group so that each keeps its
/// own running statistics.
void step_by_hand(std::vector<std::unique_ptr<Network>>& models, const std::vector<int>& leader_of,
                  const std::vector<std::vector<Rows>>& passes, bool recomputes) {
  double total = 0;
  for (const auto& own : passes) {
    for (const Rows& rows : own) total += rows.tokens();
  }
  for (int leader = 0; leader < ranks(); ++leader) {
    models[leader]->zero_grad();
    for (std::size_t pass = 0; pass < 2; ++pass) {
      std::vector<Rows> parts;
      for (int member = 0; member < ranks(); ++member) {
        if (leader_of[member] == leader && pass < passes[member].size())
          parts.push_back(passes[member][pass]);
      }
      if (!parts.empty())
        models[leader]->loss(parts, recomputes).div(std::max(total, 1.0)).backward();
    }
  }
  for (std::size_t i = 0; i < models.front()->parameters().size(); ++i) {
    at::Tensor sum;
    for (const auto& model : models) {
      const at::Tensor gradient = model->parameters()[i].grad();
      if (gradient.defined() && total > 0) sum = sum.defined() ? sum + gradient : gradient;
    }
    for (const auto& model : models)
      model->parameters()[i].mutable_grad() = sum.defined() ? sum.clone() : sum;
  }
}

RC_GTEST_PROP(Training, UnevenStepsGiveTheResultOfOneProcess, ()) {
  static const std::vector<Group> groups{world(), world().node(), world().split(rank() / 3),
                                         world().split(rank() % 2)};
  const Group& group = groups[draw(0, 3)];
  const std::vector<int> leader_of = world().all_gather(group.broadcast(rank()));
  const bool recomputes = draw(0, 3) == 3;

  Network model(device());
  synchronize_batch_norm(model, group);
  DataParallel parallel(model, world(), {.bucket_bytes = draw(0, 1) == 0 ? 1 : 100});
  const auto options = torch::optim::SGDOptions(0.1).momentum(0.9);
  torch::optim::SGD optimizer(model.parameters(), options);
  std::vector<std::unique_ptr<Network>> references;
  std::vector<at::Tensor> reference_leaves;
  for (int i = 0; i < ranks(); ++i) {
    for (const at::Tensor& leaf :
         references.emplace_back(std::make_unique<Network>(at::kCPU))->parameters()) {
      reference_leaves.push_back(leaf);
    }
  }
  torch::optim::SGD plain(reference_leaves, options);

  at::manual_seed(draw(0, 1000));
  for (int step = 0; step < 2; ++step) {
    const auto passes = draw_step();
    step_by_hand(references, leader_of, passes, recomputes);
    plain.step();

    optimizer.zero_grad();
    take_link_log();
    const std::vector<Rows>& own = passes[rank()];
    if (own.size() == 2)
      parallel.accumulate_sum(model.loss({own.front()}, recomputes), own.front().tokens());
    own.empty() ? parallel.idle()
                : parallel.backward_sum(model.loss({own.back()}, recomputes), own.back().tokens());
    optimizer.step();

    // The ranks of a group share two communicators, and must use both in one order.
    const auto order = group.all_gather(
        std::hash<std::string>{}(fmt::format("{}", fmt::join(take_link_log(), ";"))));
    LOCKSTEP_PROPERTY(::testing::AssertionResult(order.front() == order.back()));
    const Network& reference = *references[leader_of[rank()]];
    LOCKSTEP_PROPERTY(same_gradients(model.parameters(), reference.parameters(), 1e-8));
    LOCKSTEP_PROPERTY(same_state(model, reference, 1e-8));
  }
  parallel.verify_replicas(group);
}

class Step : public ::testing::Test {
 protected:
  void SetUp() override {
    LOCKSTEP_NEEDS_RANKS(> 1);
    synchronize_batch_norm(model, world());
    for (int other = 0; other < ranks(); ++other)
      parts.push_back(random_rows(3, /*is_masked=*/other == 0));
  }

  void expect_a_sound_step() {
    Network reference(at::kCPU);
    reference.loss(parts).div(3 * (ranks() - 1)).backward();
    model.zero_grad();
    // The mean that `cross_entropy` takes is NaN on the masked rank.
    const at::Tensor inputs = parts[rank()].inputs.to(device());
    const at::Tensor logits = model.upper(model.lower(model.first(inputs)).tanh());
    parallel.backward(at::cross_entropy_loss(logits, parts[rank()].labels.to(device())),
                      parts[rank()].tokens());
    EXPECT_TRUE(same_gradients(model.parameters(), reference.parameters(), 1e-10));
  }

  Network model{device()};
  DataParallel parallel{model, world(), {.bucket_bytes = 1}};
  std::vector<Rows> parts;
};

TEST_F(Step, AFullyMaskedRankStillPassesGradientOn) {
  expect_a_sound_step();
}

TEST_F(Step, AnEarlierBackwardThatKeptTheGraphChangesNothing) {
  Network reference(at::kCPU);
  reference.loss(parts).div(3 * (ranks() - 1)).backward();
  const at::Tensor loss = model.loss({parts[rank()]});
  loss.backward({}, /*retain_graph=*/true);
  model.zero_grad();
  parallel.backward_sum(loss, parts[rank()].tokens());
  EXPECT_TRUE(same_gradients(model.parameters(), reference.parameters(), 1e-10));
}

TEST_F(Step, AnExceptionBetweenTwoLayersReachesAllRanks) {
  const at::Tensor hidden = model.lower(model.first(parts[rank()].inputs.to(device())));
  const at::Tensor loss =
      model.upper(on_backward(hidden, [] { TORCH_CHECK(rank() != 1, "out of luck"); }))
          .square()
          .sum();
  EXPECT_THAT(error_of([&] { parallel.backward(loss, 1); }),
              AllOf(HasSubstr("rank 1"), HasSubstr("out of luck")));
  expect_a_sound_step();
}

TEST_F(Step, ADetachedLossIsRefusedByTheLayersName) {
  const at::Tensor loss = model.loss({parts[rank()]});
  EXPECT_THAT(
      error_of([&] { parallel.backward(rank() == 1 ? loss.detach() : loss, 1); }),
      AllOf(HasSubstr("rank 1"), HasSubstr("\"upper\""), HasSubstr("does not depend on it")));
  expect_a_sound_step();
}

TEST_F(Step, StreamsOfDifferentLengths) {
  const at::Tensor w = parameter(0);
  DataParallel stream({w}, world());
  torch::optim::SGD optimizer({w}, 1);
  for (int left = rank() == 0 ? 3 : 2; world().any(left > 0); --left) {
    optimizer.zero_grad();
    if (left == 0) {
      stream.idle();
    } else {
      // The first term has no gradient, but takes backward through the layer.
      stream.backward(model.lower(parts[rank()].inputs.to(device()) + w).square().sum() * 0 +
                          w * (rank() == 0 ? 2 : 4),
                      1);
    }
    optimizer.step();
  }
  EXPECT_NEAR(w.item<double>(), -2 * (2 + 4.0 * (ranks() - 1)) / ranks() - 2, 1e-12);
  EXPECT_EQ(model.lower->num_batches_tracked.item<int>(), 3);
  parallel.verify_replicas();
}

TEST_F(Step, DeviceCollectivesHaveOneOrderWhateverEachRankUses) {
  if (!on_mock_nccl()) GTEST_SKIP() << "needs the mock's NCCL";
  int overlapped = 0;
  // Each step's layout comes from a step in which the ranks used other parameters.
  for (int step = 0; step < 16; ++step) {
    Rows rows = random_rows(3);
    rows.take_middle = step % 2 == 0 || (step / 2 + rank()) % 2 == 0;
    rows.take_last = step % 2 == 0 || (step / 4 + rank()) % 3 == 0;
    model.zero_grad();
    take_link_log();
    step > 8 && step % 2 == 1 && rank() == 1 ? parallel.idle()
                                             : parallel.backward_sum(model.loss({rows}), 3);

    const std::vector<std::string> log = take_link_log();
    const std::string order = fmt::format("{}", fmt::join(log, "; "));
    EXPECT_TRUE(
        identical_on_all_ranks(at::tensor(std::vector<std::uint8_t>(order.begin(), order.end()))))
        << order;
    // Buckets have 3 or 9 elements, and the layers' sums have 6.
    overlapped += order.find("float64[9]") < order.rfind("float64[6]") ? 1 : 0;
  }
  EXPECT_GT(overlapped, 0) << "no bucket left between the layers";
}

}  // namespace
}  // namespace lockstep::testing
