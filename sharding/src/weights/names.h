#pragma once

#include <optional>
#include <string>
#include <string_view>

// What PyTorch's wrappers, transformers and peft do to the names of tensors.

namespace lockstep::detail {

/// What peft puts before every name.
inline constexpr std::string_view kPeftPrefix = "base_model.model.";

/// Whether `part` is all that stands between two dots or ends of the name.
bool has_part(std::string_view name, std::string_view part);

/// The module that a LoRA tensor adapts, with its dot; unset for any other tensor.
std::optional<std::string_view> adapted_module(std::string_view name);

/// For a LoRA tensor: "lora_A.other.weight" is, and "lora_A.weight" is of any adapter.
bool is_of_another_adapter(std::string_view name, std::string_view adapter);

/// The name without what wrappers add, without that of `adapter`, and in today's spelling.
std::string plain_name(std::string_view name, std::string_view adapter);

/// A buffer that a model computes for itself, and that some releases save and others do not.
bool is_derived_buffer(std::string_view name);

/// A weight that published files have, and that most models made from them have no use for.
bool is_optional_weight(std::string_view name);

}  // namespace lockstep::detail
