#pragma once

#include <cstdint>

namespace mock {

/// A device pointer is a host pointer with the device in its upper bits, so that the host faults if
/// it reads one.
inline constexpr int kDeviceShift = 52;

/// -1 for a host pointer.
inline int device_of(const void* pointer) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(pointer) >> kDeviceShift) - 1;
}

/// The host memory behind a pointer.
inline char* backing(const void* pointer) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer) % (1UL << kDeviceShift);
  return reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Gives the host back the pinned memory whose copies it now knows to be done.
void release_pinned_memory();

}  // namespace mock
