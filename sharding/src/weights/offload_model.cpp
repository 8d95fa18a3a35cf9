#include "sharding/src/weights/offload_model.h"

#include <algorithm>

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

/// What becomes of each of a model's tensors.
class OffloadPlan {
 public:
  OffloadPlan(const ModelView& model, const OffloadOptions& options)
      : model_(model), options_(options) {}

  /// Returns how the model and the files differ; empty if they fit.
  std::string match_files(const fs::path& path, const LoadWeightsOptions& naming) {
    const WeightFiles& files = files_.emplace(path);
    const Matching matching = match_names(model_, files, naming);
    if (matching.count_differences() > 0 || !matching.misfits().empty())
      return explain_differences(model_, files, naming, matching, matching.misfits());
    for (const Matching::Pair& pair : matching.pairs)
      sources_[pair.target.tensor.unsafeGetTensorImpl()].push_back(files.tensors().at(pair.source));
    return {};
  }

  void sort_tensors() {
    for (const NamedTensor& parameter : model_.parameters)
      add(parameter, !parameter.tensor.requires_grad());
    for (const NamedTensor& buffer : model_.buffers) add(buffer, /*is_frozen=*/false);
  }

  /// What the ranks must have in common.
  [[nodiscard]] std::vector<std::string> describe() const {
    std::vector<std::string> lines;
    lines.reserve(frozen.size());
    for (const StoredWeight& weight : frozen) {
      lines.push_back(fmt::format("the frozen parameter '{}' of {}{}", weight.name,
                                  describe_tensor(weight.layout),
                                  weight.sources.empty() ? "" : " from a file"));
    }
    return lines;
  }

  void require_room(CollectiveCall& call) const {
    if (frozen.empty()) return;
    if (store_bytes(frozen) > options_.free_host_bytes) {
      call.set_error(fmt::format(
          "expected {:.2f} GB of free host memory for the frozen weights, got {:.2f} GB. Free "
          "some, raise the container's limit, or pass a smaller `dtype`. A model that is built on "
          "the meta device, with `weights`, needs no second copy while it is loaded.",
          static_cast<double>(store_bytes(frozen)) / 1e9,
          static_cast<double>(options_.free_host_bytes) / 1e9));
    }
    const auto bytes_of = [](const StoredWeight& weight) {
      return static_cast<std::int64_t>(weight.layout.nbytes());
    };
    const StoredWeight& largest = *std::ranges::max_element(frozen, {}, bytes_of);
    if (options_.max_device_bytes.value_or(bytes_of(largest)) < bytes_of(largest)) {
      call.set_error(fmt::format(
          "expected a max_device_bytes of at least {}, which '{}' takes, got {}. Raise it.",
          bytes_of(largest), largest.name, options_.max_device_bytes.value_or(0)));
    }
  }

  std::vector<StoredWeight> frozen;
  /// The tensors that stay ordinary.
  std::vector<StoredWeight> others;

 private:
  void add(const NamedTensor& each, bool is_frozen) {
    const auto& [name, tensor] = each;
    if (is_offloaded(tensor)) return;
    // peft keeps adapters in float32 on a model of half precision.
    const bool casts = options_.dtype && tensor.is_floating_point() && !adapted_module(name);
    at::ScalarType dtype = casts ? *options_.dtype : tensor.scalar_type();
    if (casts && options_.in_float32.contains(name)) dtype = at::kFloat;
    StoredWeight weight{name, tensor, at::empty_like(tensor, at::device(at::kMeta).dtype(dtype)),
                        sources_[tensor.unsafeGetTensorImpl()]};
    const bool has_values = tensor.numel() > 0 && (!tensor.is_meta() || !weight.sources.empty());
    // A program may switch to a frozen adapter, and train that.
    const bool is_stored =
        is_frozen && has_values && !options_.exclude.contains(name) && !adapted_module(name);
    (is_stored ? frozen : others).push_back(std::move(weight));
  }

  const ModelView& model_;
  const OffloadOptions& options_;
  std::optional<WeightFiles> files_;
  std::map<const c10::TensorImpl*, std::vector<WeightFiles::Source>> sources_;
};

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
  OffloadPlan plan(model, options);
  require_fitting_files(group, call, [&] {
    return options.weights ? plan.match_files(*options.weights, naming) : "";
  });
  call.attempt([&] { plan.sort_tensors(); });
  plan.require_room(call);
  require_same(group, call, plan.describe(),
               "Build, freeze and offload the model alike on every rank.");

  // A slow disk may take many minutes.
  const LongWait patience(group.handle(), std::chrono::hours(2));
  std::vector<at::Tensor> values;
  call.attempt([&] { std::ranges::transform(plan.others, std::back_inserter(values), values_of); });
  group.check(call);
  std::vector<at::Tensor> stored = fill_store(group, call, plan.frozen);

  for (std::size_t i = 0; i < values.size(); ++i) repoint(plan.others[i].tensor, values[i]);
  for (std::size_t i = 0; i < stored.size(); ++i)
    repoint(plan.frozen[i].tensor, std::exchange(stored[i], plan.frozen[i].tensor));
  return stored;
}

}  // namespace lockstep::detail
