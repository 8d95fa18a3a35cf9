#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <lockstep/export.h>

namespace lockstep {

/// Python's `torch.autocast`, which LibTorch lacks: while it lives, this thread's operators on that
/// kind of device run in `dtype` where that is safe. Put it around the forward pass and the loss,
/// anew in each step. With half, also turn on `DataParallelOptions::loss_scaling`.
class LOCKSTEP_API Autocast {
 public:
  /// `dtype` is bfloat16 or half.
  [[nodiscard]] Autocast(c10::Device device, c10::ScalarType dtype);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  c10::DeviceType device_type_;
  bool was_enabled_;
  c10::ScalarType previous_dtype_;
};

}  // namespace lockstep
