#include "comm/internal/graph_capture.h"
#include "comm/src/backends/platform.h"

namespace lockstep::detail {

bool is_capturing(c10::Device /*device*/) {
  return false;
}

void ignore_other_threads_captures() {}

std::shared_ptr<Platform> native_platform() {
  return std::make_shared<Platform>();
}

}  // namespace lockstep::detail
