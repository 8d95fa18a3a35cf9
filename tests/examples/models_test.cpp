// The examples' models on ranks, against plain LibTorch in one process, element by element.

#include <torch/optim/adamw.h>

#include <lockstep/data_parallel.h>
#include <lockstep/sampler.h>
#include <lockstep/synchronize_batch_norm.h>

#include "examples/train_classifier/classifier.h"
#include "examples/train_classifier/images.h"
#include "examples/train_multimodal/tagger.h"
#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

struct Loss {
  at::Tensor sum;
  double weight;
};

/// Takes the global batch size.
class FiftyStepsOf : public ::testing::TestWithParam<std::int64_t> {
 protected:
  template <class Model>
  void expect_same_weights(Model& model, Model& reference,
                           const std::function<Loss(Model&, const at::Tensor&)>& loss_of) {
    model.to(device(), at::kDouble);
    reference.to(at::kDouble);
    synchronize_batch_norm(model, world());
    DataParallel parallel(model, world());
    torch::optim::AdamW optimizer(model.parameters());
    torch::optim::AdamW plain(reference.parameters());
    const Sampler sampler(kSamples, world(), {.global_batch_size = GetParam(), .shuffle = true});

    for (std::int64_t step = 0; step < 50; ++step) {
      const at::Tensor rows =
          sampler.epoch(step / sampler.num_batches())[step % sampler.num_batches()];
      optimizer.zero_grad();
      if (rows.numel() == 0) {
        parallel.idle();
      } else {
        const Loss own = loss_of(model, rows);
        parallel.backward_sum(own.sum, own.weight);
      }
      optimizer.step();

      const Loss whole = loss_of(reference, at::cat(world().all_gather_ragged(rows)));
      plain.zero_grad();
      if (whole.weight > 0) whole.sum.div(whole.weight).backward();
      plain.step();
    }
    EXPECT_TRUE(same_state(model, reference, 1e-9));
    parallel.verify_replicas();
  }

  static constexpr std::int64_t kSamples = 101;
};

TEST_P(FiftyStepsOf, TheClassifier) {
  const examples::LabelledImages data = examples::generate_images().train;
  const auto make = [&] {
    at::manual_seed(1);
    return examples::make_classifier(data.images.size(1), data.images.size(2), 10, /*dropout=*/0);
  };
  expect_same_weights<torch::nn::SequentialImpl>(
      *make(), *make(), [&](auto& model, const at::Tensor& rows) {
        const at::TensorOptions like = model.parameters().front().options();
        const at::Tensor logits =
            model.forward(data.images.index_select(0, rows).to(like).unsqueeze(1) / 255);
        const at::Tensor labels = data.labels.index_select(0, rows).to(like.device());
        return Loss{at::cross_entropy_loss(logits, labels, {}, at::Reduction::Sum),
                    static_cast<double>(rows.numel())};
      });
}

TEST_P(FiftyStepsOf, TheTagger) {
  const auto documents = examples::Documents::generate(kSamples);
  const auto make = [] {
    at::manual_seed(1);
    return std::make_shared<examples::Tagger>();
  };
  expect_same_weights<examples::Tagger>(*make(), *make(), [&](auto& model, const at::Tensor& rows) {
    const examples::Documents batch = documents.select(rows);
    return Loss{model.summed_loss(batch), static_cast<double>(batch.count_tokens())};
  });
}

INSTANTIATE_TEST_SUITE_P(GlobalBatchOf, FiftyStepsOf, ::testing::Values(11, 2, 1));

}  // namespace
}  // namespace lockstep::testing
