#include "sharding/src/checkpoint/staged_weights.h"

#include <ATen/core/functional.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include "comm/internal/hash.h"
#include "sharding/src/offload/frozen_storage.h"
#include "sharding/src/tensors/checksum.h"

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
  const Pair pair{target, file.open(entry)};
  if (is_offloaded(target.tensor)) {
    if (has_values(target.tensor, pair.read())) return {};
    throw Error(
        fmt::format("expected the values that '{}' was offloaded with, since those are read-only, "
                    "got others in '{}'. Pass that file to offload as its `weights`.",
                    target.name, file.path().string()));
  }
  const auto [place, is_new] = places_.emplace(target.tensor.unsafeGetTensorImpl(), pairs_.size());
  if (is_new) pairs_.push_back(pair);
  Pair& known = pairs_[place->second];
  if (replace) known.source = pair.source;
  if (is_new || replace || memory_of(known.read()) == memory_of(pair.read())) return {};
  return fmt::format("'{}' and '{}' are tied in the model, but differ", known.target.name,
                     target.name);
}

std::uint64_t StagedWeights::identity() const {
  std::uint64_t hash = 0;
  for (const auto& [target, source] : pairs_) {
    hash =
        hash_combine(hash, std::hash<std::string>{}(target.name + describe_tensor(target.tensor)));
    hash = hash_combine(hash_combine(hash, source.file->identity()), source.start);
  }
  return hash;
}

std::vector<std::uint64_t> StagedWeights::checksums() const {
  return c10::fmap(pairs_, [](const Pair& pair) { return Checksum::of(pair.read()).value(); });
}

void StagedWeights::commit() const {
  const c10::NoGradGuard no_grad;
  try {
    for (const auto& [target, source] : pairs_) source.read_into(target.tensor);
  } catch (const DamagedFile& error) {
    throw Error(
        fmt::format("{} The model has only some of its values now. Check the disk, and load again.",
                    error.what()));
  }
}

}  // namespace lockstep::detail
