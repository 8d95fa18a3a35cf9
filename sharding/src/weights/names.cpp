#include "sharding/src/weights/names.h"

#include <algorithm>
#include <array>
#include <vector>

#include <c10/util/StringUtil.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

namespace lockstep::detail {
namespace {

bool ends_with_parts(std::string_view name, std::string_view ending) {
  return name == ending || (name.ends_with(ending) && name[name.size() - ending.size() - 1] == '.');
}

}  // namespace

bool has_part(std::string_view name, std::string_view part) {
  return std::ranges::count(c10::split(name, '.'), part) > 0;
}

std::optional<std::string_view> adapted_module(std::string_view name) {
  for (const std::string_view part : c10::split(name, '.')) {
    if (part.starts_with("lora_")) return name.substr(0, part.data() - name.data());
  }
  return std::nullopt;
}

bool is_of_another_adapter(std::string_view name, std::string_view adapter) {
  const std::vector<std::string_view> rest =
      c10::split(name.substr(adapted_module(name)->size()), '.');
  return rest.size() > 1 && rest[1] != adapter && rest[1] != "weight" && rest[1] != "bias";
}

std::string plain_name(std::string_view name, std::string_view adapter) {
  constexpr std::array<std::string_view, 7> kWrappers{"module",
                                                      "_orig_mod",
                                                      "_checkpoint_wrapped_module",
                                                      "_fsdp_wrapped_module",
                                                      "base_layer",
                                                      "original_module",
                                                      "modules_to_save"};
  std::vector<std::string_view> kept;
  std::string_view previous;
  for (const std::string_view part : c10::split(name, '.')) {
    const bool is_adapters = previous.starts_with("lora_") || previous == "modules_to_save";
    if (previous == "LayerNorm" && (part == "gamma" || part == "beta")) {
      kept.emplace_back(part == "gamma" ? "weight" : "bias");
    } else if (std::ranges::count(kWrappers, part) == 0 && !(is_adapters && part == adapter)) {
      kept.push_back(part);
    }
    previous = part;
  }
  std::string plain = fmt::to_string(fmt::join(kept, "."));
  // peft's files have this one without the name of its parameter.
  if (plain.ends_with("lora_magnitude_vector.weight")) plain.resize(plain.rfind('.'));
  return plain.starts_with(kPeftPrefix) ? plain.substr(kPeftPrefix.size()) : plain;
}

bool is_derived_buffer(std::string_view name) {
  return std::ranges::any_of(
      std::array{"position_ids", "token_type_ids", "attn.bias", "attention.bias", "masked_bias",
                 "causal_mask", "inv_freq", "num_batches_tracked"},
      [&](const char* ending) { return ends_with_parts(name, ending); });
}

bool is_optional_weight(std::string_view name) {
  return has_part(name, "pooler") || has_part(name, "seq_relationship") ||
         ends_with_parts(name, "EncDecAttention.relative_attention_bias.weight");
}

}  // namespace lockstep::detail
