#pragma once

#include <array>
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

}  // namespace lockstep::detail
