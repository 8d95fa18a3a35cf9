#pragma once

#include <optional>

#include <lockstep/gather.h>

#include "comm/internal/group.h"

namespace lockstep::detail {

/// `gather_value`, for callers that describe the call themselves.
std::optional<Value> gather_nested(CheckedGroup& group, CollectiveCall call,
                                   Arrangement arrangement, const std::type_info& type,
                                   const Value& value, Value ids, const GatherOptions& options);

}  // namespace lockstep::detail
