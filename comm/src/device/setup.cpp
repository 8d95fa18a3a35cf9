#include "comm/src/device/setup.h"

#include <cstdlib>

namespace lockstep::detail {

void set_up_devices(Communicator& world, Signature /*call*/, const WorldOptions& /*options*/) {
  Job& job = world.job();
  const int count = static_cast<int>(job.platform->device_uuids().size());
  if (count == 0) return;
  job.device = job.platform->activate(world.node()->rank() % count);
  const char* link = std::getenv("LOCKSTEP_LINK");
  job.wants_device_link = link == nullptr || std::string_view(link) != "staging";
}

}  // namespace lockstep::detail
