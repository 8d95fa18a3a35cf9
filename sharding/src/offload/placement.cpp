#include "sharding/src/offload/placement.h"

#include <algorithm>
#include <map>
#include <utility>

namespace lockstep::detail {
namespace {

/// The largest module that has a number, such as "model.layers.7"; else the largest weight.
std::int64_t largest_layer(std::span<const WeightSize> weights) {
  std::map<std::string, std::int64_t> layers;
  std::int64_t largest = 0;
  for (const auto& [name, bytes] : weights) {
    for (std::size_t begin = 0, dot = 0; (dot = name.find('.', begin)) != name.npos;
         begin = dot + 1) {
      if (name.find_first_not_of("0123456789", begin) != dot) continue;
      largest = std::max(largest, layers[name.substr(0, dot)] += aligned_for_kernels(bytes));
      break;
    }
  }
  return layers.size() > 1 ? largest : std::ranges::max(weights, {}, &WeightSize::bytes).bytes;
}

}  // namespace

Placement place_weights(std::span<const WeightSize> weights, std::int64_t budget) {
  Placement placement{.offsets = std::vector<std::int64_t>(weights.size(), -1)};
  std::int64_t& used = placement.window_begin;
  const auto bytes_of = [&](std::size_t i) {
    return placement.offsets[i] < 0 ? aligned_for_kernels(weights[i].bytes) : 0;
  };
  const auto bytes_if = [&](const auto& is_chosen) {
    std::int64_t total = 0;
    for (std::size_t i = 0; i < weights.size(); ++i) total += is_chosen(i) ? bytes_of(i) : 0;
    return total;
  };
  const auto keep = [&](std::size_t i) {
    placement.offsets[i] = std::exchange(used, used + bytes_of(i));
  };
  /// Keeps all of the chosen weights or none, and returns which it was.
  const auto keep_beside = [&](std::int64_t window, const auto& is_chosen) {
    if (used + bytes_if(is_chosen) + window > budget) return false;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (bytes_of(i) > 0 && is_chosen(i)) keep(i);
    }
    return true;
  };
  const auto any = [](std::size_t /*i*/) { return true; };
  if (keep_beside(0, any)) {
    placement.window_end = used;
    return placement;
  }

  // A recomputed layer stays for its backward, while the next layer arrives.
  const std::int64_t layer = largest_layer(weights);
  std::int64_t window = 2 * layer;
  // A weight beyond a layer's size, such as an embedding, would drain the window.
  if (!keep_beside(window, [&](std::size_t i) { return weights[i].bytes > layer; }))
    window = std::max(window, std::ranges::max(weights, {}, &WeightSize::bytes).bytes + layer);
  // A copy of a bias or a norm's scale costs a launch, and saves next to no memory.
  keep_beside(window, [&](std::size_t i) { return weights[i].bytes * 256 < layer; });

  // Evenly spaced, so that the link is never idle through a long run of resident weights.
  const double share =
      static_cast<double>(budget - window - used) / static_cast<double>(bytes_if(any));
  double credit = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const auto bytes = static_cast<double>(bytes_of(i));
    credit += share * bytes;
    if (bytes == 0 || credit < bytes) continue;
    credit -= bytes;
    keep(i);
  }
  placement.window_end = budget;
  return placement;
}

}  // namespace lockstep::detail
