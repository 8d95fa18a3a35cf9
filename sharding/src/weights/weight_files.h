#pragma once

#include <map>
#include <string>

#include "sharding/src/checkpoint/safetensors.h"

namespace lockstep::detail {

/// The names that Hugging Face's libraries give their files.
inline constexpr std::string_view kModelWeights = "model.safetensors";
inline constexpr std::string_view kAdapterWeights = "adapter_model.safetensors";

/// The tensors of a safetensors file, of the files that an index lists, or of a folder with either.
class WeightFiles {
 public:
  struct Source {
    const TensorFile* file;
    const TensorFile::Entry* entry;
  };

  /// Throws `DamagedFile`.
  explicit WeightFiles(const fs::path& path);
  WeightFiles(const WeightFiles&) = delete;
  WeightFiles& operator=(const WeightFiles&) = delete;

  /// The file, or the index.
  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] const std::map<std::string, Source>& tensors() const { return tensors_; }

 private:
  void open_index();

  fs::path path_;
  std::map<std::string, TensorFile> files_;
  std::map<std::string, Source> tensors_;
};

}  // namespace lockstep::detail
