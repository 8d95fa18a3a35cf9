#include <optional>

#include <fmt/format.h>

#include <lockstep/weights.h>

#include "sharding/src/checkpoint/model_state.h"

namespace lockstep {
namespace {

using namespace detail;

void load(const fs::path& file, const Replica& model, const Group& group,
          const LoadWeightsOptions& options, CallSite site) {
  Signature call{.operation = "load_weights", .site = std::move(site)};
  std::optional<StagedWeights> weights;
  call.attempt([&] {
    try {
      weights.emplace(TensorFile(file), model, StagedWeights::Types::are_converted, options.ignore);
    } catch (const DamagedFile& error) {
      call.object(fmt::format("{} Give every rank a whole safetensors file.", error.what()));
    }
  });
  GroupAccess::state(group).agree(call);
  weights->commit();
}

}  // namespace

void load_weights(const std::filesystem::path& file, const torch::nn::Module& model,
                  const Group& group, const LoadWeightsOptions& options, CallSite site) {
  load(file, Replica::of(model), group, options, std::move(site));
}

void load_weights(const std::filesystem::path& file, const torch::jit::Module& model,
                  const Group& group, const LoadWeightsOptions& options, CallSite site) {
  load(file, Replica::of(model), group, options, std::move(site));
}

}  // namespace lockstep
