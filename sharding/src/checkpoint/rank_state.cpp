#include "sharding/src/checkpoint/rank_state.h"

#include <mutex>

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <fmt/format.h>

#include "comm/src/collectives.h"
#include "comm/src/text.h"

namespace lockstep::detail {
namespace {

constexpr std::string_view kInteger = "value/integer/";
constexpr std::string_view kReal = "value/real/";
constexpr std::string_view kText = "value/text/";
constexpr std::string_view kTensor = "value/tensor/";

std::vector<std::pair<std::string, at::Generator>> generators_for(at::Device device) {
  std::vector generators{std::pair<std::string, at::Generator>(
      "random/cpu", at::globalContext().defaultGenerator(at::kCPU))};
  if (device.is_cuda())
    generators.emplace_back("random/cuda", at::globalContext().defaultGenerator(device));
  return generators;
}

std::string buffer_key(const NamedTensor& buffer) {
  return "buffer/" + buffer.name;
}

}  // namespace

void add_values(std::vector<NamedTensor>& tensors, const Progress& progress) {
  for (const auto& item : progress.values) {
    const auto add = [&](std::string_view kind, at::Tensor tensor) {
      tensors.push_back({std::string(kind) + item.first, std::move(tensor)});
    };
    if (const auto* integer = std::get_if<std::int64_t>(&item.second)) {
      add(kInteger, at::scalar_tensor(*integer, at::kLong));
    } else if (const auto* real = std::get_if<double>(&item.second)) {
      add(kReal, at::scalar_tensor(*real, at::kDouble));
    } else if (const auto* text = std::get_if<std::string>(&item.second)) {
      add(kText, tensor_of_text(*text));
    } else if (const auto& tensor = std::get<at::Tensor>(item.second); tensor.defined()) {
      add(kTensor, tensor);
    } else {
      throw Error(fmt::format(
          "expected a tensor for the value '{}', got an undefined one. Leave it out.", item.first));
    }
  }
}

void read_values(const TensorFile& file, Progress& progress) {
  for (const auto& [key, entry] : file.entries()) {
    if (!key.starts_with("value/")) continue;
    if (key.starts_with(kInteger) && entry.dtype == at::kLong && entry.numel == 1) {
      progress.values[key.substr(kInteger.size())] = file.read(entry).item<std::int64_t>();
    } else if (key.starts_with(kReal) && entry.dtype == at::kDouble && entry.numel == 1) {
      progress.values[key.substr(kReal.size())] = file.read(entry).item<double>();
    } else if (key.starts_with(kText) && entry.dtype == at::kByte) {
      progress.values[key.substr(kText.size())] = std::string(memory_of(file.read(entry)));
    } else if (key.starts_with(kTensor)) {
      progress.values[key.substr(kTensor.size())] = file.read(entry);
    } else {
      throw DamagedFile(file.path(),
                        fmt::format("'{}' cannot be {}", key, describe(entry.dtype, entry.shape)));
    }
  }
}

void add_random_states(std::vector<NamedTensor>& tensors, at::Device device) {
  for (auto& [key, generator] : generators_for(device)) {
    const std::scoped_lock lock(generator.mutex());
    tensors.push_back({key, generator.get_state()});
  }
}

Commit stage_random_states(const TensorFile& file, at::Device device) {
  std::vector<std::pair<at::Generator, at::Tensor>> states;
  for (const auto& [key, generator] : generators_for(device)) {
    const TensorFile::Entry* entry = file.find(key);
    if (entry == nullptr) continue;
    const at::Tensor state = file.read(*entry);
    try {
      generator.clone().set_state(state);
      states.emplace_back(generator, state);
    } catch (const c10::Error&) {
      // The file is sound, and the weights in it are worth more than a repeatable dropout mask.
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

void add_own_buffers(std::vector<NamedTensor>& tensors, const Replica& model, Communicator& group,
                     const Signature& call) {
  Signature comparison = call;
  const at::Tensor own = at::empty({std::ssize(model.buffers)}, at::kLong);
  comparison.attempt([&] {
    std::ranges::transform(
        model.buffers, own.data_ptr<std::int64_t>(), [](const NamedTensor& buffer) {
          return static_cast<std::int64_t>(
              std::hash<std::string_view>{}(memory_of(buffer.tensor.cpu().contiguous())));
        });
  });
  const at::Tensor first = own.clone();
  comparison.root = 0;
  broadcast(group, std::move(comparison), first);
  for (std::size_t i = 0; i < model.buffers.size(); ++i) {
    if (own.const_data_ptr<std::int64_t>()[i] == first.const_data_ptr<std::int64_t>()[i]) continue;
    tensors.push_back({buffer_key(model.buffers[i]), model.buffers[i].tensor});
  }
}

void stage_own_buffers(const TensorFile& file, const Replica& model, StagedWeights& weights) {
  for (const NamedTensor& buffer : model.buffers) {
    if (const TensorFile::Entry* entry = file.find(buffer_key(buffer)))
      weights.replace(buffer, file, *entry);
  }
}

}  // namespace lockstep::detail
