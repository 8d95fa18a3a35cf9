#include "comm/src/backends/platform.h"

namespace lockstep::detail {

std::shared_ptr<Platform> native_platform() {
  return std::make_shared<Platform>();
}

}  // namespace lockstep::detail
