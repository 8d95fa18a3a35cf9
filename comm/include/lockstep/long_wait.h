#pragma once

#include <chrono>

#include <lockstep/export.h>
#include <lockstep/group.h>

namespace lockstep {

/// Declares that ranks may rightly wait for a long time, as when one of them prepares a data set.
///
///     {
///       lockstep::LongWait patience(world, std::chrono::hours(2));
///       if (world.rank() == 0) download();
///       world.barrier();
///     }
///
/// While it lives, this rank's waits, in any group, neither warn nor time out before `limit`. It
/// does not communicate, and never shortens a wait.
class LOCKSTEP_API LongWait {
 public:
  [[nodiscard]] LongWait(const Group& group, std::chrono::milliseconds limit);
  LongWait(const LongWait&) = delete;
  LongWait& operator=(const LongWait&) = delete;
  ~LongWait();

 private:
  Group group_;
  std::chrono::milliseconds outer_limit_;
};

}  // namespace lockstep
