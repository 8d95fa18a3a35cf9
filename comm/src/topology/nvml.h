#pragma once

// The few NVML functions that the inventory calls. They are declared here, and looked up at run
// time, so that Lockstep builds without the CUDA Toolkit and runs without a driver. The CUDA
// build's tests hold these declarations against nvml.h.

namespace lockstep::detail::nvml {

using Device = struct DeviceHandle*;

struct Memory {
  unsigned long long total;
  unsigned long long free;
  unsigned long long used;
};

inline constexpr int kSuccess = 0;
inline constexpr unsigned kTextSize = 96;
/// Enough for a mask of 1,024 cores.
inline constexpr unsigned kMaskWords = 16;
inline constexpr int kBrandTesla = 2;
inline constexpr int kBrandNvidia = 14;
inline constexpr int kCanRead = 0;
inline constexpr int kHasNvlink = 2;
inline constexpr int kP2pOk = 0;

}  // namespace lockstep::detail::nvml
