#pragma once

#include <functional>
#include <map>

#include "sharding/src/checkpoint/manifest.h"
#include "sharding/src/checkpoint/safetensors.h"

namespace lockstep::detail {

/// Makes a change that has been prepared so that only a failing disk can stop it.
using Commit = std::function<void()>;

/// What one rank is about to write to its file.
struct RankContents {
  std::vector<NamedTensor> tensors{};
  std::vector<JoinedTensor> joined{};
};

/// The files of the ranks that saved. A header is read only when its file is needed.
class RankFiles {
 public:
  RankFiles(fs::path checkpoint, const Manifest& manifest)
      : checkpoint_(std::move(checkpoint)), size_(static_cast<int>(manifest.rank_files.size())) {}

  [[nodiscard]] const fs::path& checkpoint() const { return checkpoint_; }
  [[nodiscard]] int size() const { return size_; }
  const TensorFile& operator[](int rank) {
    if (!files_.contains(rank)) files_.emplace(rank, checkpoint_ / Manifest::rank_file(rank));
    return files_.at(rank);
  }

 private:
  fs::path checkpoint_;
  int size_;
  std::map<int, TensorFile> files_;
};

}  // namespace lockstep::detail
