#pragma once

#include <charconv>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "comm/internal/text.h"
#include "launch/src/score/coco_json.h"

namespace lockstep::score {

/// Numbers also come quoted or as booleans, and integers as 42.0. All are finite.
template <class Number>
std::optional<Number> number_of(const Token& token) {
  if constexpr (std::is_floating_point_v<Number>) {
    if (token.real) return token.real;
  }
  const auto parse = [&](auto& number) {
    const std::string_view text = token.text;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    return error == std::errc() && end == text.data() + text.size() && std::isfinite(number);
  };
  if (Number number{}; parse(number)) return number;
  if (token.is_string) return std::nullopt;
  constexpr double kLargestExact = 0x1p53;
  if (double real = 0; parse(real) && std::trunc(real) == real && std::abs(real) < kLargestExact)
    return static_cast<Number>(real);
  if (token.text == "true" || token.text == "false") return token.text == "true" ? 1 : 0;
  return std::nullopt;
}

/// Reads the values of one entry as what they have to be, or throws `InputError`.
struct EntryValues {
  const CocoFile& file;
  Place place;

  [[noreturn]] void fail(std::string_view expected, std::string_view got) const {
    file.fail(place, fmt::format("expected {}, got {}.", expected, got));
  }

  [[noreturn]] void fail(std::string_view expected, const Token& got) const {
    const std::string text = detail::quotable(got.text);
    if (got.is_string) fail(expected, '"' + text + '"');
    if (text == "NaN" || text.ends_with("Infinity")) {
      file.fail_to_parse(
          &got.text.front(),
          fmt::format("in {}[{}], expected {}, got {}", place.list, place.index, expected, text),
          "Remove that entry, and look for a model that has diverged.");
    }
    fail(expected, text.empty()  ? "none"
                   : text == "[" ? "a list"
                   : text == "{" ? "an object"
                                 : text);
  }

  template <class Number>
  [[nodiscard]] Number number(const Token& token, std::string_view name) const {
    if (const auto found = number_of<Number>(token)) return *found;
    fail(fmt::format("{} as \"{}\"", std::is_integral_v<Number> ? "an integer" : "a number", name),
         token);
  }

  template <class Number>
  [[nodiscard]] std::vector<Number> numbers(const std::vector<Token>& tokens,
                                            std::string_view name) const {
    std::vector<Number> numbers;
    numbers.reserve(tokens.size());
    for (const Token& token : tokens) numbers.push_back(number<Number>(token, name));
    return numbers;
  }
};

}  // namespace lockstep::score
