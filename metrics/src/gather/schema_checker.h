#pragma once

#include <vector>

#include "metrics/src/gather/path.h"

namespace lockstep::detail {

/// A value and the world rank that it came from.
struct Part {
  Value* value;
  int rank;
};

/// Whether two values are of one type, as far as their tops show. Only in a language without static
/// types can they be otherwise.
bool is_same_type(const Value& first, const Value& other);

/// Throws `Error` unless both maps have the same keys.
void require_same_keys(Part first, Part other, const Path& path);

/// Compares sibling values, such as records, and throws `Error` for one whose map keys or dtypes
/// are not those seen before. Empty values pass, and so does anything in a vector.
class SchemaChecker {
 public:
  void require(Part part, const Path& path);

 private:
  /// The first value with content at this place.
  Part first_{nullptr, 0};
  std::vector<SchemaChecker> children_;
};

}  // namespace lockstep::detail
