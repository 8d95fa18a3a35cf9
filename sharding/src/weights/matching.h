#pragma once

#include <string>
#include <vector>

#include <lockstep/weights.h>

#include "sharding/src/weights/weight_files.h"

namespace lockstep::detail {

/// Which of a file's tensors goes into which of a model's.
struct Matching {
  struct Pair {
    NamedTensor target;
    std::string source;
    /// Why the values do not fit; empty if they do.
    std::string misfit;
  };

  std::vector<Pair> pairs{};
  /// The names in the model that get no values, and those in the file that go nowhere, as far as
  /// that is not harmless.
  std::vector<std::string> missing{};
  std::vector<std::string> leftover{};
  /// What was done about the harmless differences, a sentence each.
  std::vector<std::string> notes{};

  [[nodiscard]] std::size_t count_differences() const { return missing.size() + leftover.size(); }
  /// Those of the pairs that have one.
  [[nodiscard]] std::vector<std::string> misfits() const;
};

/// By the names as they are if that leaves no difference, and else by the closest mapping of them.
Matching match_names(const ModelView& model, const WeightFiles& files,
                     const LoadWeightsOptions& options);

}  // namespace lockstep::detail
