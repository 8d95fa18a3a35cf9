#include "sharding/src/checkpoint/random_state.h"

#include <mutex>

#include <ATen/Context.h>
#include <fmt/format.h>

#include "comm/internal/consensus.h"
#include "sharding/src/tensors/checksum.h"

namespace lockstep::detail {
namespace {

std::vector<std::pair<std::string, at::Generator>> generators_for(at::Device device) {
  std::vector generators{std::pair<std::string, at::Generator>(
      "random/cpu", at::globalContext().defaultGenerator(at::kCPU))};
  if (device.is_cuda())
    generators.emplace_back("random/cuda", at::globalContext().defaultGenerator(device));
  return generators;
}

}  // namespace

void add_random_states(RankContents& contents, at::Device device) {
  for (auto& [key, generator] : generators_for(device)) {
    const std::scoped_lock lock(generator.mutex());
    contents.tensors.push_back({key, generator.get_state()});
  }
}

bool are_seeded_alike(CheckedGroup& group, const CollectiveCall& call) {
  return have_same_hash(group, call,
                        scramble(at::globalContext().defaultGenerator(at::kCPU).current_seed()));
}

Commit stage_random_states(RankFiles& files, const CheckedGroup& group, bool seeded_alike) {
  const bool is_new = group.rank() >= files.size();
  const TensorFile& file = files[is_new ? 0 : group.rank()];
  std::vector<std::pair<at::Generator, at::Tensor>> states;
  for (const auto& [key, generator] : generators_for(group.device())) {
    const TensorFile::Entry* entry = file.find(key);
    if (entry == nullptr) continue;
    const at::Tensor state = file.read(*entry);
    const auto was_shared = [&] {
      const TensorFile::Entry* second = files[1].find(key);
      return second != nullptr && memory_of(files[1].read(*second)) == memory_of(state);
    };
    try {
      at::Generator trial = generator.clone();
      trial.set_state(state);
      if (is_new && !(files.size() == 1 ? seeded_alike : was_shared())) {
        // From the saved state, so that the next restart does not repeat these draws.
        trial.set_current_seed(
            hash_combine(checksums_of(std::array{NamedTensor{key, state}}).front(), group.rank()));
      }
      states.emplace_back(generator, trial.get_state());
    } catch (const c10::Error&) {
      // The file is intact, and the weights in it are worth more than a repeatable dropout mask.
      notify(
          fmt::format("this LibTorch cannot use '{}' of '{}', so random draws will differ from the "
                      "saved run's.",
                      key, file.path().string()));
    }
  }
  return [states]() mutable {
    for (auto& [generator, state] : states) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
  };
}

}  // namespace lockstep::detail
