#include "sharding/src/weights/offload_model.h"

#include <algorithm>

#include <ATen/core/functional.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <fmt/format.h>

#include <lockstep/long_wait.h>

#include "comm/internal/consensus.h"
#include "sharding/src/offload/frozen_storage.h"
#include "sharding/src/offload/streaming.h"
#include "sharding/src/weights/differences.h"
#include "sharding/src/weights/names.h"
#include "sharding/src/weights/weight_store.h"

namespace lockstep::detail {
namespace {

StoredWeight plan_weight(const NamedTensor& each, std::vector<WeightFiles::Source> sources,
                         const OffloadOptions& options) {
  const auto& [name, tensor] = each;
  // peft keeps adapters in float32 on a model of half precision.
  const bool casts = options.dtype && tensor.is_floating_point() && !adapted_module(name);
  at::ScalarType dtype = casts ? *options.dtype : tensor.scalar_type();
  if (casts && options.in_float32.contains(name)) dtype = at::kFloat;
  return {name, tensor, at::empty_like(tensor, at::device(at::kMeta).dtype(dtype)),
          std::move(sources)};
}

/// Whether a parameter goes into the store. Otherwise it stays ordinary.
bool is_to_store(const StoredWeight& weight, const OffloadOptions& options) {
  const auto& [name, tensor, layout, sources] = weight;
  const bool has_values = tensor.numel() > 0 && (!tensor.is_meta() || !sources.empty());
  // A program may switch to a frozen adapter, and train that.
  return !tensor.requires_grad() && has_values && !options.exclude.contains(name) &&
         !adapted_module(name);
}

/// What the ranks must have in common.
std::string describe_frozen(const StoredWeight& weight) {
  return fmt::format("the frozen parameter '{}' of {}{}", weight.name,
                     describe_tensor(weight.layout), weight.sources.empty() ? "" : " from a file");
}

void require_room(CollectiveCall& call, const std::vector<StoredWeight>& frozen,
                  const OffloadOptions& options) {
  if (frozen.empty()) return;
  if (store_bytes(frozen) > options.free_host_bytes) {
    call.set_error(fmt::format(
        "expected {:.2f} GB of free host memory for the frozen weights, got {:.2f} GB. Free "
        "some, raise the container's limit, or pass a smaller `dtype`. A model that is built on "
        "the meta device, with `weights`, needs no second copy while it is loaded.",
        static_cast<double>(store_bytes(frozen)) / 1e9,
        static_cast<double>(options.free_host_bytes) / 1e9));
  }
  const auto bytes_of = [](const StoredWeight& weight) {
    return static_cast<std::int64_t>(weight.layout.nbytes());
  };
  const StoredWeight& largest = *std::ranges::max_element(frozen, {}, bytes_of);
  if (options.max_device_bytes.value_or(bytes_of(largest)) < bytes_of(largest)) {
    call.set_error(fmt::format(
        "expected a max_device_bytes of at least {}, which '{}' takes, got {}. Raise it.",
        bytes_of(largest), largest.name, options.max_device_bytes.value_or(0)));
  }
}

at::Tensor values_of(const StoredWeight& weight) {
  if (weight.sources.empty()) return weight.tensor.to(weight.layout.scalar_type());
  const auto [file, entry] = weight.sources.front();
  return at::empty_like(weight.layout, at::device(at::kCPU)).copy_(file->read(*entry));
}

}  // namespace

std::vector<at::Tensor> offload_model(const ModelView& model, CheckedGroup& group,
                                      const OffloadOptions& options,
                                      const LoadWeightsOptions& naming, CallSite site) {
  const c10::InferenceMode ordinary_tensors(false);
  const c10::NoGradGuard no_grad;
  CollectiveCall call{.operation = "offload", .site = std::move(site)};
  std::optional<WeightFiles> files;
  std::map<const c10::TensorImpl*, std::vector<WeightFiles::Source>> sources;
  require_fitting_files(group, call, [&]() -> std::string {
    if (!options.weights) return {};
    const Matching matching = match_names(model, files.emplace(*options.weights), naming);
    if (matching.count_differences() > 0 || !matching.misfits().empty())
      return explain_differences(model, *files, naming, matching, matching.misfits());
    for (const Matching::Pair& pair : matching.pairs)
      sources[pair.target.tensor.unsafeGetTensorImpl()].push_back(files->tensors().at(pair.source));
    return {};
  });

  std::vector<StoredWeight> frozen;
  std::vector<StoredWeight> others;
  call.attempt([&] {
    const std::vector<NamedTensor> tensors = model.tensors();
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& tensor = tensors[i].tensor;
      if (is_offloaded(tensor)) continue;
      StoredWeight weight = plan_weight(tensors[i], sources[tensor.unsafeGetTensorImpl()], options);
      const bool is_parameter = i < model.parameters.size();
      (is_parameter && is_to_store(weight, options) ? frozen : others).push_back(std::move(weight));
    }
  });
  require_room(call, frozen, options);
  require_same(group, call, c10::fmap(frozen, describe_frozen),
               "Build, freeze and offload the model alike on every rank.");

  // A slow disk may take many minutes.
  const LongWait patience(group.handle(), std::chrono::hours(2));
  std::vector<at::Tensor> values;
  call.attempt([&] { std::ranges::transform(others, std::back_inserter(values), values_of); });
  group.check(call);
  std::vector<at::Tensor> stored = fill_store(group, call, frozen);

  for (std::size_t i = 0; i < values.size(); ++i) repoint(others[i].tensor, values[i]);
  for (std::size_t i = 0; i < stored.size(); ++i)
    repoint(frozen[i].tensor, std::exchange(stored[i], frozen[i].tensor));
  return stored;
}

}  // namespace lockstep::detail
