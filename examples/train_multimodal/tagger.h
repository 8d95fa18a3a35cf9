#pragma once

#include <cstdint>

#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

namespace examples {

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
  static Documents generate(std::int64_t count);

  [[nodiscard]] Documents select(const at::Tensor& rows) const;
  [[nodiscard]] std::int64_t count_tokens() const;
};

/// Tags each word of a document from the text and a picture of the page. Like the pretrained models
/// that such taggers are put together from, it computes things that the task never uses: two of its
/// feature pyramid's three outputs, and a pooled summary of the text.
class Tagger : public torch::nn::Module {
 public:
  Tagger();

  /// The sum of the loss over the unmasked tokens. The documents may be on any device.
  at::Tensor summed_loss(const Documents& documents);

 private:
  struct Text {
    at::Tensor tokens;
    at::Tensor pooled;
  };

  Text encode(const at::Tensor& words);
  std::vector<at::Tensor> pyramid(const at::Tensor& pages);

  torch::nn::Embedding embedding_{nullptr};
  torch::nn::Linear attention_{nullptr};
  torch::nn::Linear pooler_{nullptr};
  torch::nn::ModuleList stages_;
  torch::nn::ModuleList outputs_;
  torch::nn::Linear head_{nullptr};
};

}  // namespace examples
