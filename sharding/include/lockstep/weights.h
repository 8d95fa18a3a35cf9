#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/data_parallel.h>

namespace lockstep {

struct LoadWeightsOptions {
  /// Names that start with one of these, in the model or in the file, are left out: `{"head."}`.
  std::vector<std::string> ignore{};
  /// Replaces the start of names in the file: `{{"bert.", "encoder."}}`. The longest match counts.
  std::map<std::string, std::string> rename{};
  /// Which of a peft model's adapters an adapter's file is for.
  std::string adapter = "default";
};

struct SaveWeightsOptions {
  /// Saves only the names that start with this, and without it: `"backbone."`.
  std::string prefix{};
  /// A file to copy beside the weights, as config.json or adapter_config.json.
  std::filesystem::path config{};
  /// Saves a LoRA adapter alone, as peft does. It needs a `config`, or else `lora_alpha`, from
  /// which and the model one is made.
  bool adapter_only = false;
  std::optional<double> lora_alpha{};
  std::string adapter = "default";
};

/// Collective. Copies safetensors into a model's parameters and buffers, by name, converting types
/// as `load_state_dict` does in Python. `file` may also be the index of several files, or a folder
/// from `save_pretrained`, an adapter's too. One of a tied tensor's names is enough.
///
/// What Python's loaders take as harmless is loaded with a note: a prefix, wrappers' names, a head
/// outside the prefix, and buffers such as `position_ids`. For any other difference, for a damaged
/// file, or if the ranks read different values from one path, it throws on every rank and changes
/// nothing.
LOCKSTEP_API void load_weights(const std::filesystem::path& file, const torch::nn::Module& model,
                               const Group& group, const LoadWeightsOptions& options = {},
                               CallSite site = {});
LOCKSTEP_API void load_weights(const std::filesystem::path& file, const torch::jit::Module& model,
                               const Group& group, const LoadWeightsOptions& options = {},
                               CallSite site = {});

/// Collective. Writes rank 0's parameters and buffers to a file that ends in ".safetensors", or to
/// any other path as a folder that `from_pretrained` or peft reads. Each file appears whole, in
/// place of the one before.
LOCKSTEP_API void save_weights(const std::filesystem::path& path, const torch::nn::Module& model,
                               const Group& group, const SaveWeightsOptions& options = {},
                               CallSite site = {});
LOCKSTEP_API void save_weights(const std::filesystem::path& path, const torch::jit::Module& model,
                               const Group& group, const SaveWeightsOptions& options = {},
                               CallSite site = {});

}  // namespace lockstep
