#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <lockstep/gather.h>

#include "metrics/src/gather/schema_checker.h"

namespace lockstep::detail {

/// Concatenates the ranks' values as `gather_concatenated` describes, and moves from them. With
/// `ids`, which are each rank's int64 `numbers`, it arranges them as `gather_by_id` does. Throws
/// `Error` if they do not match, or if padding takes their `bytes` over the limit.
Value concatenate(const std::vector<Part>& parts, const std::vector<Part>& ids,
                  const GatherOptions& options, std::int64_t bytes);

/// The `pad_value`, or "unset".
std::string describe_padding(const GatherOptions& options);

/// Why a result of this size is refused.
std::string size_problem(std::int64_t bytes, std::int64_t limit);

}  // namespace lockstep::detail
