#include "sharding/src/checkpoint/model_state.h"

#include <algorithm>
#include <set>

#include <c10/core/GradMode.h>
#include <fmt/format.h>

namespace lockstep::detail {
namespace {

std::string_view remedy_for(StagedWeights::Types types) {
  return types == StagedWeights::Types::must_match
             ? "Build the model that was saved, or start a new run from these weights with "
               "load_weights."
             : "Build the model that the file is for, or list the name in `.ignore`.";
}

}  // namespace

std::vector<NamedTensor> state_of(const Replica& model) {
  std::vector<NamedTensor> state = model.parameters;
  state.insert(state.end(), model.buffers.begin(), model.buffers.end());
  state.insert(state.end(), model.aliases.begin(), model.aliases.end());
  return state;
}

StagedWeights::StagedWeights(const TensorFile& file, const Replica& model, Types types,
                             std::span<const std::string> ignored)
    : types_(types) {
  const auto is_ignored = [&](const std::string& name) {
    return std::ranges::any_of(ignored,
                               [&](const std::string& start) { return name.starts_with(start); });
  };
  std::vector<NamedTensor> wanted = state_of(model);
  std::erase_if(wanted, [&](const NamedTensor& target) { return is_ignored(target.name); });

  std::set<std::string_view> names;
  for (const NamedTensor& target : wanted) {
    names.insert(target.name);
    const TensorFile::Entry* entry = file.find(target.name);
    if (entry == nullptr) continue;
    const at::Tensor values = read(target, file, *entry);
    const auto [known, is_new] =
        assignments_.emplace(target.tensor.unsafeGetTensorImpl(), Assignment{target, values});
    if (!is_new && memory_of(known->second.values) != memory_of(values)) {
      throw Error(fmt::format("'{}' and '{}' are tied in the model, but differ in '{}'. {}",
                              known->second.target.name, target.name, file.path().string(),
                              remedy_for(types)));
    }
  }
  for (const auto& [name, tensor] : wanted) {
    if (assignments_.contains(tensor.unsafeGetTensorImpl())) continue;
    throw Error(fmt::format("the model has '{}', which '{}' lacks. {}", name, file.path().string(),
                            remedy_for(types)));
  }
  for (const auto& [name, entry] : file.entries()) {
    if (names.contains(name) || is_ignored(name)) continue;
    throw Error(fmt::format("'{}' has '{}', which the model lacks. {}", file.path().string(),
                            quotable(name), remedy_for(types)));
  }
}

at::Tensor StagedWeights::read(const NamedTensor& target, const TensorFile& file,
                               const TensorFile::Entry& entry) const {
  const at::ScalarType dtype = target.tensor.scalar_type();
  const bool converts =
      types_ == Types::are_converted && at::isComplexType(entry.dtype) == at::isComplexType(dtype);
  if (target.tensor.sizes() != at::IntArrayRef(entry.shape) ||
      (entry.dtype != dtype && !converts)) {
    throw Error(fmt::format("expected '{}' to be {}, as in the model, got {} in '{}'. {}",
                            target.name, describe(dtype, target.tensor.sizes()),
                            describe(entry.dtype, entry.shape), file.path().string(),
                            remedy_for(types_)));
  }
  return file.read(entry).to(dtype);
}

void StagedWeights::replace(const NamedTensor& target, const TensorFile& file,
                            const TensorFile::Entry& entry) {
  assignments_.at(target.tensor.unsafeGetTensorImpl()).values = read(target, file, entry);
}

void StagedWeights::commit() const {
  const c10::NoGradGuard no_grad;
  for (const auto& [key, assignment] : assignments_)
    assignment.target.tensor.copy_(assignment.values);
}

}  // namespace lockstep::detail
