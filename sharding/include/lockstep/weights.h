#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <lockstep/data_parallel.h>

namespace lockstep {

struct LoadWeightsOptions {
  /// Names that start with one of these, in the model or in the file, are left out: `{"head."}`.
  std::vector<std::string> ignore{};
};

/// Collective. Copies a safetensors file into a model's parameters and buffers, by name, converting
/// types as `load_state_dict` does in Python. One of a tied tensor's names is enough. If the file
/// is damaged, or a name or shape differs, it throws on every rank and changes nothing.
LOCKSTEP_API void load_weights(const std::filesystem::path& file, const torch::nn::Module& model,
                               const Group& group, const LoadWeightsOptions& options = {},
                               CallSite site = {});
LOCKSTEP_API void load_weights(const std::filesystem::path& file, const torch::jit::Module& model,
                               const Group& group, const LoadWeightsOptions& options = {},
                               CallSite site = {});

}  // namespace lockstep
