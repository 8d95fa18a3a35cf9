#include "sharding/src/checkpoint/staged_weights.h"

#include <c10/core/GradMode.h>
#include <fmt/format.h>

namespace lockstep::detail {

std::vector<NamedTensor> state_of(const ModelView& model) {
  std::vector<NamedTensor> state = model.parameters;
  state.insert(state.end(), model.buffers.begin(), model.buffers.end());
  state.insert(state.end(), model.aliases.begin(), model.aliases.end());
  return state;
}

std::string StagedWeights::misfit(const NamedTensor& target, const TensorFile::Entry& entry) const {
  const at::ScalarType dtype = target.tensor.scalar_type();
  const bool converts =
      types_ == Types::are_converted && at::isComplexType(entry.dtype) == at::isComplexType(dtype);
  if (target.tensor.sizes() == at::IntArrayRef(entry.shape) && (entry.dtype == dtype || converts))
    return {};
  return fmt::format("expected '{}' to be {}, as in the model, got {}", target.name,
                     describe(dtype, target.tensor.sizes()), describe(entry.dtype, entry.shape));
}

std::string StagedWeights::add(const NamedTensor& target, const TensorFile& file,
                               const TensorFile::Entry& entry, bool replace) {
  const at::Tensor values = file.read(entry).to(target.tensor.scalar_type());
  const auto [place, is_new] =
      places_.emplace(target.tensor.unsafeGetTensorImpl(), assignments_.size());
  if (is_new) assignments_.push_back({target, values});
  Assignment& known = assignments_[place->second];
  if (replace) known.values = values;
  if (is_new || replace || memory_of(known.values) == memory_of(values)) return {};
  return fmt::format("'{}' and '{}' are tied in the model, but differ", known.target.name,
                     target.name);
}

std::vector<NamedTensor> StagedWeights::values() const {
  std::vector<NamedTensor> named;
  named.reserve(assignments_.size());
  for (const auto& [target, values] : assignments_) named.push_back({target.name, values});
  return named;
}

void StagedWeights::commit() const {
  const c10::NoGradGuard no_grad;
  for (const auto& [target, values] : assignments_) target.tensor.copy_(values);
}

}  // namespace lockstep::detail
