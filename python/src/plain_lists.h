#pragma once

#include <pybind11/pytypes.h>

#include <string>
#include <string_view>

// A long list of numbers, text, or small records of those would take a node of the core's tree for
// each leaf. It travels as one string from `marshal` instead, which runs no code as it reads.

namespace lockstep::python {

/// Whether a list is long, holds only built-in values that a gather accepts, at most `depth` levels
/// deep, and has no dict or tuple among its items that differs in form from the first item.
bool is_worth_packing(pybind11::handle list, std::size_t depth);

std::string pack_list(pybind11::handle list);

/// Puts the items of a packed list in the place of the last of `items`.
void replace_last_item(const pybind11::list& items, std::string_view packed);

}  // namespace lockstep::python
