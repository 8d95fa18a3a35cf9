#pragma once

#include "comm/src/backends/device_backend.h"

namespace lockstep::detail {

/// How a group's device tensors travel without the host. With neither back end, they cannot.
struct DeviceLink {
  std::shared_ptr<DeviceBackend> nccl{};
  std::shared_ptr<DeviceBackend> staging{};
  /// The size from which staging is the faster of the two.
  std::int64_t staging_from = 0;

  [[nodiscard]] bool exists() const { return nccl || staging; }
  [[nodiscard]] DeviceBackend& for_size(std::int64_t bytes) const {
    return staging && (!nccl || bytes >= staging_from) ? *staging : *nccl;
  }
};

}  // namespace lockstep::detail
