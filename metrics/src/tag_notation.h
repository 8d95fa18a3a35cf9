#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <optional>
#include <string_view>

#include <lockstep/tagging.h>

namespace lockstep::detail {

/// How a scheme is named, and the letters that its tags other than O start with.
struct Notation {
  std::string_view name;
  std::string_view prefixes;
};

constexpr Notation notation_of(std::optional<TagScheme> strict) {
  constexpr std::array<Notation, 6> kSchemes{{{"IOB1", "BI"},
                                              {"IOB2", "BI"},
                                              {"IOE1", "IE"},
                                              {"IOE2", "IE"},
                                              {"IOBES", "BIES"},
                                              {"BILOU", "BILU"}}};
  return strict ? kSchemes.at(static_cast<std::size_t>(*strict)) : Notation{"lenient", "BIESLU"};
}

inline bool is_tag(std::string_view text, std::optional<TagScheme> scheme = {}) {
  const bool has_form = text.size() == 1 || (text.size() > 2 && text[1] == '-');
  return text == "O" || (has_form && notation_of(scheme).prefixes.find(text[0]) != text.npos);
}

/// Whether these are types alone, such as "LOCATION" or "NOUN". Each run of one is an entity.
bool lack_prefixes(const auto& texts) {
  return std::ranges::none_of(
             texts, [](std::string_view text) { return text.size() > 2 && is_tag(text); }) &&
         !std::ranges::all_of(texts, [](std::string_view text) { return is_tag(text); });
}

inline bool is_number(std::string_view text) {
  return !text.empty() && std::isdigit(static_cast<unsigned char>(text.back())) != 0 &&
         text.find_first_not_of("0123456789.e+-") == std::string_view::npos;
}

/// Not a score, a feature or a filler; nor "B_PER", "PER-B" or "LABEL_0", which mean something
/// else.
inline bool may_be_type(std::string_view text) {
  const auto is_marked = [&](std::size_t prefix, std::size_t mark) {
    return is_tag(text.substr(prefix, 1)) && (text[mark] == '_' || text[mark] == '-');
  };
  return !text.empty() && text != "O" && text != "_" && !is_number(text) &&
         text.find('=') == text.npos && !text.starts_with("LABEL_") &&
         (text.size() < 3 || !(is_marked(0, 1) || is_marked(text.size() - 1, text.size() - 2)));
}

}  // namespace lockstep::detail
