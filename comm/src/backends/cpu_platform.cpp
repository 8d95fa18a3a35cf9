#include "comm/internal/graph_capture.h"
#include "comm/src/backends/platform.h"

namespace lockstep::detail {

bool is_capturing(c10::Device /*device*/) {
  return false;
}

void ignore_other_threads_captures() {}

Platform*& current_platform() {
  static Platform* platform = new Platform;
  return platform;
}

}  // namespace lockstep::detail
