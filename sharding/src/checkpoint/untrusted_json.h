#pragma once

#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string_view>

#include <nlohmann/json.hpp>

#include "sharding/src/checkpoint/disk.h"

// For JSON from a file.

namespace lockstep::detail {

/// The parser would take memory for each level, and has no limit of its own.
inline void require_shallow(std::string_view text) {
  constexpr int kMostLevels = 32;
  int level = 0;
  bool is_quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      is_quoted = !is_quoted;
    } else if (is_quoted) {
      if (text[i] == '\\') ++i;
    } else if (text[i] == ']' || text[i] == '}') {
      --level;
    } else if ((text[i] == '[' || text[i] == '{') && ++level > kMostLevels) {
      throw std::invalid_argument("expected JSON nested at most " + std::to_string(kMostLevels) +
                                  " deep, got more");
    }
  }
}

/// Runs `interpret` on what `text` holds. If that is not as it expects, `file` is damaged.
template <class Interpret>
auto interpret_json(const fs::path& file, std::string_view text, Interpret interpret) {
  try {
    require_shallow(text);
    return interpret(nlohmann::json::parse(text));
  } catch (const nlohmann::json::exception& error) {
    std::string_view words = error.what();
    words = words.substr(0, words.find("; last read"));
    throw DamagedFile(file, words.substr(words.find("] ") + 2));
  } catch (const std::invalid_argument& error) {
    throw DamagedFile(file, error.what());
  }
}

/// A whole number from 0 to `most`. The library's own conversion would wrap or truncate.
inline std::int64_t count_in(const nlohmann::json& value,
                             std::int64_t most = std::numeric_limits<std::int64_t>::max()) {
  if (!value.is_number_unsigned() ||
      value.get<std::uint64_t>() > static_cast<std::uint64_t>(most)) {
    throw std::invalid_argument("expected a whole number from 0 to " + std::to_string(most) +
                                ", got " + (value.is_number() ? value.dump() : value.type_name()));
  }
  return value.get<std::int64_t>();
}

inline const nlohmann::json::array_t& array_in(const nlohmann::json& value) {
  return value.get_ref<const nlohmann::json::array_t&>();
}

inline const nlohmann::json::object_t& object_in(const nlohmann::json& value) {
  return value.get_ref<const nlohmann::json::object_t&>();
}

}  // namespace lockstep::detail
