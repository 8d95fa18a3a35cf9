#include "sharding/src/checkpoint/staged_weights.h"

#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include "sharding/src/offload/frozen_storage.h"

namespace lockstep::detail {

std::string misfit_of(const NamedTensor& target, const TensorFile::Entry& entry, bool may_convert) {
  const at::ScalarType dtype = target.tensor.scalar_type();
  const bool converts = may_convert && at::isComplexType(entry.dtype) == at::isComplexType(dtype);
  if (target.tensor.sizes() == at::IntArrayRef(entry.shape) && (entry.dtype == dtype || converts))
    return {};
  return fmt::format("expected '{}' to be {}, as in the model, got {}", target.name,
                     describe(dtype, target.tensor.sizes()), describe(entry.dtype, entry.shape));
}

std::string StagedWeights::add(const NamedTensor& target, const TensorFile& file,
                               const TensorFile::Entry& entry, bool replace) {
  const at::Tensor values = file.read(entry).to(target.tensor.scalar_type());
  if (is_offloaded(target.tensor)) {
    if (has_values(target.tensor, values)) return {};
    throw Error(
        fmt::format("expected the values that '{}' was offloaded with, since those are read-only, "
                    "got others in '{}'. Pass that file to offload as its `weights`.",
                    target.name, file.path().string()));
  }
  const auto [place, is_new] = places_.emplace(target.tensor.unsafeGetTensorImpl(), values_.size());
  if (is_new) {
    values_.push_back({target.name, values});
    targets_.push_back(target.tensor);
  }
  NamedTensor& known = values_[place->second];
  if (replace) known.tensor = values;
  if (is_new || replace || memory_of(known.tensor) == memory_of(values)) return {};
  return fmt::format("'{}' and '{}' are tied in the model, but differ", known.name, target.name);
}

void StagedWeights::commit() const {
  const c10::NoGradGuard no_grad;
  for (std::size_t i = 0; i < targets_.size(); ++i) targets_[i].copy_(values_[i].tensor);
}

}  // namespace lockstep::detail
