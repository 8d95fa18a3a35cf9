#pragma once

#include <map>
#include <string>
#include <vector>

#include "sharding/src/checkpoint/safetensors.h"

namespace lockstep::detail {

/// Why `entry` cannot be the values of `target`; empty if it can.
std::string misfit_of(const NamedTensor& target, const TensorFile::Entry& entry, bool may_convert);

/// Stored tensors that have been checked against a model, but not yet given to it.
class StagedWeights {
 public:
  /// Takes an entry that fits. Returns a problem if a tensor that is tied to `target` has got other
  /// values, unless these are to `replace` them. An offloaded target is only compared.
  std::string add(const NamedTensor& target, const TensorFile& file, const TensorFile::Entry& entry,
                  bool replace = false);

  /// Equal on ranks that will give the same tensors the same bytes of the same files.
  [[nodiscard]] std::uint64_t identity() const;
  /// Reads the tensors one by one, and returns the checksum of each.
  [[nodiscard]] std::vector<std::uint64_t> checksums() const;
  [[nodiscard]] const NamedTensor& target(std::size_t index) const { return pairs_[index].target; }

  /// Reads in place, so ties, strides and an optimizer's references hold. Throws only if the disk
  /// fails, or a file is cut short meanwhile.
  void commit() const;

 private:
  struct Pair {
    NamedTensor target;
    StoredTensor source;

    [[nodiscard]] at::Tensor read() const { return source.read().to(target.tensor.scalar_type()); }
  };

  std::vector<Pair> pairs_;
  std::map<const c10::TensorImpl*, std::size_t> places_;
};

}  // namespace lockstep::detail
