#pragma once

#include <cmath>
#include <cstdint>

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

namespace examples {

namespace nn = torch::nn;

inline constexpr std::int64_t kVocabulary = 40;
inline constexpr std::int64_t kTags = 5;
/// The label of padding, which `cross_entropy_loss` ignores.
inline constexpr std::int64_t kMasked = -100;

/// Scanned pages with their words.
struct Documents {
  /// [count, 1, 16, 16].
  at::Tensor pages;
  /// int64 [count, length].
  at::Tensor words;
  /// int64 [count, length]. Some documents are masked throughout.
  at::Tensor tags;

  /// The same on every rank and in every run.
  static Documents generate(std::int64_t count) {
    constexpr std::int64_t kLength = 12;
    const at::Generator generator = at::detail::createCPUGenerator(1);
    const at::Tensor words = at::randint(kVocabulary, {count, kLength}, generator, at::kLong);
    const at::Tensor is_form = at::randint(2, {count, 1}, generator, at::kLong);
    const at::Tensor lengths = at::randint(kLength + 1, {count, 1}, generator, at::kLong);
    // A word's tag depends on the kind of document, which only the page shows.
    return {.pages = at::randn({count, 1, 16, 16}, generator).add(is_form.view({-1, 1, 1, 1})),
            .words = words,
            .tags = words.add(is_form).remainder(kTags).masked_fill(at::arange(kLength).ge(lengths),
                                                                    kMasked)};
  }

  [[nodiscard]] Documents select(const at::Tensor& rows) const {
    return {pages.index_select(0, rows), words.index_select(0, rows), tags.index_select(0, rows)};
  }
  [[nodiscard]] std::int64_t count_tokens() const {
    return tags.ne(kMasked).sum().item<std::int64_t>();
  }
};

/// Tags each word of a document from the text and a picture of the page. Like the pretrained models
/// that such taggers are put together from, it computes things that the task never uses: two of its
/// feature pyramid's three outputs, and a pooled summary of the text.
class Tagger : public nn::Module {
 public:
  Tagger() {
    for (int level = 0; level < kLevels; ++level) {
      stages_->push_back(convolution_block(level == 0 ? 1 : kWidth, /*stride=*/2));
      outputs_->push_back(convolution_block(kWidth, /*stride=*/1));
    }
    head_ = register_module("head", nn::Linear(kWidth, kTags));
  }

  /// The sum of the loss over the unmasked tokens. The documents may be on any device.
  at::Tensor summed_loss(const Documents& documents) {
    const at::Device device = head_->weight.device();
    const at::Tensor text = encode(documents.words.to(device)).tokens;
    const at::Tensor page =
        pyramid(documents.pages.to(head_->weight.options())).front().mean({2, 3});
    const at::Tensor logits = head_((text + page.unsqueeze(1)).tanh());
    return at::cross_entropy_loss(logits.flatten(0, 1), documents.tags.to(device).flatten(), {},
                                  at::Reduction::Sum, kMasked);
  }

 private:
  static constexpr std::int64_t kWidth = 16;
  static constexpr int kLevels = 3;

  struct Text {
    at::Tensor tokens;
    at::Tensor pooled;
  };

  static nn::Sequential convolution_block(std::int64_t inputs, std::int64_t stride) {
    return nn::Sequential(
        nn::Conv2d(nn::Conv2dOptions(inputs, kWidth, 3).stride(stride).padding(1).bias(false)),
        nn::BatchNorm2d(kWidth), nn::ReLU());
  }

  Text encode(const at::Tensor& words) {
    const at::Tensor embedded = embedding_(words);
    const std::vector<at::Tensor> parts = attention_(embedded).chunk(3, -1);
    const at::Tensor weights =
        parts[0].matmul(parts[1].transpose(1, 2)).div(std::sqrt(kWidth)).softmax(-1);
    const at::Tensor tokens = embedded + weights.matmul(parts[2]);
    return {tokens, pooler_(tokens.select(1, 0)).tanh()};
  }

  std::vector<at::Tensor> pyramid(const at::Tensor& pages) {
    std::vector<at::Tensor> levels;
    for (const auto& stage : *stages_) {
      levels.push_back(
          stage->as<nn::Sequential>()->forward(levels.empty() ? pages : levels.back()));
    }
    // From coarse to fine, each level takes in the one above it.
    for (int level = kLevels - 2; level >= 0; --level) {
      levels[level] =
          levels[level] + at::upsample_nearest2d(levels[level + 1], levels[level].sizes().slice(2));
    }
    for (int level = 0; level < kLevels; ++level) {
      levels[level] = outputs_[level]->as<nn::Sequential>()->forward(levels[level]);
    }
    return levels;
  }

  nn::Embedding embedding_ = register_module("embedding", nn::Embedding(kVocabulary, kWidth));
  // No bias: softmax would cancel the keys', and Adam would amplify the rounding noise that is
  // left.
  nn::Linear attention_ =
      register_module("attention", nn::Linear(nn::LinearOptions(kWidth, 3 * kWidth).bias(false)));
  nn::Linear pooler_ = register_module("pooler", nn::Linear(kWidth, kWidth));
  nn::ModuleList stages_ = register_module("stages", nn::ModuleList());
  nn::ModuleList outputs_ = register_module("outputs", nn::ModuleList());
  nn::Linear head_{nullptr};
};

}  // namespace examples
