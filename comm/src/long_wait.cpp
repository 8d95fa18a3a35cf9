#include <lockstep/long_wait.h>

#include "comm/src/collectives/group_impl.h"

namespace lockstep {
namespace {

auto& declared_limit(const Group& group) {
  return detail::GroupAccess::state(group).job().diagnostics.timeouts.declared;
}

}  // namespace

LongWait::LongWait(const Group& group, std::chrono::milliseconds limit)
    : group_(group), outer_limit_(declared_limit(group)) {
  declared_limit(group) = std::max(limit, outer_limit_);
}

LongWait::~LongWait() {
  declared_limit(group_) = outer_limit_;
}

}  // namespace lockstep
