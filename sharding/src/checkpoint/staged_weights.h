#pragma once

#include <map>
#include <string>
#include <vector>

#include "sharding/src/checkpoint/safetensors.h"

namespace lockstep::detail {

/// Every parameter and buffer under each of its names, as in Python's `state_dict`.
std::vector<NamedTensor> state_of(const ModelView& model);

/// Values that have been read and checked, but not yet given to the model.
class StagedWeights {
 public:
  enum class Types { must_match, are_converted };

  explicit StagedWeights(Types types) : types_(types) {}

  /// Why `entry` cannot be the values of `target`; empty if it can.
  [[nodiscard]] std::string misfit(const NamedTensor& target, const TensorFile::Entry& entry) const;
  /// Reads an entry that fits. Returns a problem if a tensor that is tied to `target` has got other
  /// values, unless these are to `replace` them.
  std::string add(const NamedTensor& target, const TensorFile& file, const TensorFile::Entry& entry,
                  bool replace = false);

  /// What was added, by the model's names.
  [[nodiscard]] std::vector<NamedTensor> values() const;
  /// Copies in place, so ties, strides and an optimizer's references hold.
  void commit() const;

 private:
  struct Assignment {
    NamedTensor target;
    at::Tensor values;
  };

  Types types_;
  std::vector<Assignment> assignments_;
  std::map<const c10::TensorImpl*, std::size_t> places_;
};

}  // namespace lockstep::detail
