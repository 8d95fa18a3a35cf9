#pragma once

#include <span>
#include <string>
#include <vector>

#include "sharding/src/checkpoint/safetensors.h"

namespace lockstep::detail {

/// Every parameter and buffer under each of its names, as in Python's `state_dict`.
std::vector<NamedTensor> state_of(const Replica& model);

/// Values that have been read and checked, but not yet given to the model.
class StagedWeights {
 public:
  enum class Types { must_match, are_converted };

  /// Throws, naming the tensor, unless the file and the model have the same ones.
  StagedWeights(const TensorFile& file, const Replica& model, Types types,
                std::span<const std::string> ignored = {});

  /// Takes one tensor from another file instead.
  void replace(const NamedTensor& target, const TensorFile& file, const TensorFile::Entry& entry);

  /// Copies in place, so ties, strides and an optimizer's references hold.
  void commit() const;

 private:
  struct Assignment {
    NamedTensor target;
    at::Tensor values;
  };

  [[nodiscard]] at::Tensor read(const NamedTensor& target, const TensorFile& file,
                                const TensorFile::Entry& entry) const;

  Types types_;
  std::map<const c10::TensorImpl*, Assignment> assignments_;
};

}  // namespace lockstep::detail
