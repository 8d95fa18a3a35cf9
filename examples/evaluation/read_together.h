#pragma once

#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/gather.h>

#include "examples/evaluation/input_file.h"

namespace examples {

/// Collective. What `read` returns, or nothing if it found a fault on any rank. The first such
/// fault is printed once.
template <class Read>
auto read_together(const lockstep::Group& group, Read read) {
  std::optional<decltype(read())> input;
  std::vector<std::string> faults;
  try {
    input = read();
  } catch (const InputError& error) {
    faults.emplace_back(error.what());
  }
  faults = lockstep::gather_concatenated(group, faults);
  if (faults.empty()) return input;
  if (group.rank() == 0) std::cerr << faults.front() << '\n';
  input.reset();
  return input;
}

}  // namespace examples
