#pragma once

#include <cstdint>
#include <filesystem>

#include <ATen/core/Tensor.h>

namespace examples {

struct LabelledImages {
  /// uint8 [count, height, width].
  at::Tensor images;
  /// int64 [count].
  at::Tensor labels;

  [[nodiscard]] std::int64_t size() const { return labels.numel(); }
};

struct ImageSet {
  LabelledImages train;
  LabelledImages test;
  std::int64_t num_classes;
};

/// Reads the four IDX files of an MNIST-like folder, each gzipped or not. Throws an error that
/// names the file if one is missing, damaged, or does not fit the others.
ImageSet read_images(const std::filesystem::path& folder);

/// Small noisy images of ten patterns. They are the same on every rank and in every run.
ImageSet generate_images();

}  // namespace examples
