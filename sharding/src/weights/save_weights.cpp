#include <algorithm>
#include <set>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "sharding/src/reducer/drift.h"
#include "sharding/src/weights/names.h"
#include "sharding/src/weights/weight_files.h"
#include "sharding/src/weights/weights.h"

namespace lockstep {
namespace {

using namespace detail;

/// With its dot.
std::string module_of(const std::string& name) {
  return name.substr(0, name.rfind('.') + 1);
}

/// By peft's names: the LoRA tensors, and all of each other module that is trained.
std::vector<NamedTensor> adapter_among(const std::vector<NamedTensor>& tensors,
                                       const std::string& adapter) {
  std::set<std::string> trained;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.requires_grad() && !adapted_module(name)) trained.insert(module_of(name));
  }
  std::vector<NamedTensor> chosen;
  for (const auto& [name, tensor] : tensors) {
    const std::string plain = plain_name(name, adapter);
    const bool is_chosen = adapted_module(name) ? !is_of_another_adapter(name, adapter)
                           : has_part(name, "modules_to_save") ? has_part(name, adapter)
                                                               : trained.contains(module_of(name));
    if (is_chosen) chosen.push_back({fmt::format("{}{}", kPeftPrefix, plain), tensor});
  }
  if (std::ranges::any_of(
          chosen, [](const NamedTensor& each) { return adapted_module(each.name).has_value(); }))
    return chosen;
  throw Error(
      fmt::format("expected LoRA layers of the adapter '{}', with names such as 'lora_A.weight', "
                  "got none. Save without `adapter_only`, or set `adapter`.",
                  adapter));
}

std::string describe_adapter(const std::vector<NamedTensor>& tensors, double alpha) {
  std::map<std::string, std::int64_t> ranks;
  std::set<std::string> whole_modules;
  bool is_dora = false;
  for (const auto& [key, tensor] : tensors) {
    const std::string name = key.substr(kPeftPrefix.size());
    const auto adapted = adapted_module(name);
    std::string module = adapted ? std::string(*adapted) : module_of(name);
    if (module.empty()) {
      throw Error(
          fmt::format("expected '{}' to be in a module, since peft saves only those. Freeze "
                      "it, or save without `adapter_only`.",
                      name));
    }
    module.pop_back();
    if (!adapted) whole_modules.insert(module);
    if (has_part(name, "lora_A") || has_part(name, "lora_embedding_A"))
      ranks[module] = tensor.size(0);
    is_dora = is_dora || has_part(name, "lora_magnitude_vector");
  }
  if (ranks.empty())
    throw Error("expected a 'lora_A' in each LoRA layer, got none. Pass a `config`.");
  nlohmann::json config{{"peft_type", "LORA"},
                        {"r", ranks.begin()->second},
                        {"lora_alpha", alpha},
                        {"use_dora", is_dora},
                        {"rank_pattern", nlohmann::json::object()}};
  for (const auto& [module, rank] : ranks) {
    if (whole_modules.contains(module)) {
      throw Error(
          fmt::format("expected '{}' to be frozen under its LoRA layer, got it trainable. "
                      "Freeze it, or save without `adapter_only`.",
                      module));
    }
    config["target_modules"].push_back(module);
    if (rank != ranks.begin()->second) config["rank_pattern"][module] = rank;
  }
  if (!whole_modules.empty()) config["modules_to_save"] = whole_modules;
  return config.dump(2) + '\n';
}

/// In the order in which `write_tensors` takes them.
std::vector<NamedTensor> choose_tensors(const ModelView& model, const SaveWeightsOptions& options) {
  std::vector<NamedTensor> tensors;
  for (const auto& [name, tensor] : model.state()) {
    if (name.starts_with(options.prefix))
      tensors.push_back({name.substr(options.prefix.size()), tensor});
  }
  if (tensors.empty()) {
    throw Error(
        fmt::format("expected tensors whose names start with '{}', got none. Correct `prefix`.",
                    options.prefix));
  }
  if (options.adapter_only) tensors = adapter_among(tensors, options.adapter);
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const NamedTensor& each) { return each.tensor.element_size(); });
  return tensors;
}

void write_weights(const fs::path& path, const std::vector<NamedTensor>& tensors,
                   const SaveWeightsOptions& options, const GatherWhole& gather) {
  if (options.lora_alpha.has_value() != (options.adapter_only && options.config.empty())) {
    throw Error(
        "expected `adapter_only` with one of `config` and `lora_alpha`, since peft needs the "
        "adapter's scale, and `lora_alpha` with nothing else. Correct the options.");
  }
  std::string config;
  if (options.lora_alpha) config = describe_adapter(tensors, *options.lora_alpha);
  if (!options.config.empty()) {
    const ExistingFile file(options.config);
    config = file.read(0, file.size());
  }

  const fs::path file = path.extension() == ".safetensors"
                            ? path
                            : path / (options.adapter_only ? kAdapterWeights : kModelWeights);
  write_tensors(file, tensors, {}, /*replaces=*/true, gather);
  if (config.empty()) return;
  replace_file(file.parent_path() / (options.adapter_only ? "adapter_config.json" : "config.json"),
               config);
}

}  // namespace

void detail::save_weights(const fs::path& path, const ModelView& model, const Group& ranks,
                          const SaveWeightsOptions& options, CallSite site,
                          const GatherWhole& gather) {
  CheckedGroup& group = CheckedGroup::of(ranks);
  CollectiveCall call{.operation = "save_weights", .site = std::move(site)};
  // If the link has failed, the weights may be wrong: the next check must know of it.
  group.synchronize();
  if (path.empty()) call.set_error("expected a file or a folder, got an empty path. Name one.");
  std::vector<NamedTensor> tensors;
  call.attempt([&] { tensors = choose_tensors(model, options); });
  const std::vector<NamedTensor> replicated = comparable(model.parameters);
  resolve_drift_to_save(group, call, replicated, find_drifted(group, call, replicated));
  group.check(call);

  std::size_t gathered = 0;
  const auto gather_next = [&](const at::Tensor& tensor) {
    ++gathered;
    return gather ? gather(tensor) : tensor;
  };
  if (group.rank() == 0) call.attempt([&] { write_weights(path, tensors, options, gather_next); });
  // On the other ranks, and on rank 0 if it could not write.
  while (gathered < tensors.size()) gather_next(tensors[gathered].tensor);
  group.check(call);
}

void save_weights(const std::filesystem::path& path, const torch::nn::Module& model,
                  const Group& group, const SaveWeightsOptions& options, CallSite site) {
  detail::save_weights(path, ModelView::of(model), group, options, std::move(site));
}

void save_weights(const std::filesystem::path& path, const torch::jit::Module& model,
                  const Group& group, const SaveWeightsOptions& options, CallSite site) {
  detail::save_weights(path, ModelView::of(model), group, options, std::move(site));
}

}  // namespace lockstep
