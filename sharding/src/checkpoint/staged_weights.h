#pragma once

#include <map>
#include <string>
#include <vector>

#include "sharding/src/checkpoint/safetensors.h"

namespace lockstep::detail {

/// Why `entry` cannot be the values of `target`; empty if it can.
std::string misfit_of(const NamedTensor& target, const TensorFile::Entry& entry, bool may_convert);

/// Values that have been read and checked, but not yet given to the model.
class StagedWeights {
 public:
  /// Reads an entry that fits. Returns a problem if a tensor that is tied to `target` has got other
  /// values, unless these are to `replace` them. An offloaded target is only compared.
  std::string add(const NamedTensor& target, const TensorFile& file, const TensorFile::Entry& entry,
                  bool replace = false);

  /// What was added, by the model's names.
  [[nodiscard]] const std::vector<NamedTensor>& values() const { return values_; }
  /// Copies in place, so ties, strides and an optimizer's references hold.
  void commit() const;

 private:
  std::vector<NamedTensor> values_;
  /// The model's tensor for each of the values.
  std::vector<at::Tensor> targets_;
  std::map<const c10::TensorImpl*, std::size_t> places_;
};

}  // namespace lockstep::detail
