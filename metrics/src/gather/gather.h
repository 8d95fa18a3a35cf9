#pragma once

#include <optional>
#include <string>

#include <lockstep/gather.h>

#include "comm/internal/group.h"

namespace lockstep::detail {

struct GatherRequest {
  Arrangement arrangement;
  /// The name of the type that `value` came from.
  std::string type{};
  const Value& value;
  Value ids{};
};

/// `gather_value`, for callers that describe the call themselves.
std::optional<Value> gather_nested(CheckedGroup& group, CollectiveCall call, GatherRequest request,
                                   const GatherOptions& options);

}  // namespace lockstep::detail
