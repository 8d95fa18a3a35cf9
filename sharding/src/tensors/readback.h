#pragma once

#include <memory>

#include <ATen/ops/empty.h>

#include "comm/internal/streams.h"

namespace lockstep::detail {

/// An asynchronous copy of a tensor to the host.
class Readback {
 public:
  explicit Readback(const at::Tensor& tensor)
      : values_(at::empty(tensor.sizes(),
                          at::dtype(tensor.scalar_type()).pinned_memory(!tensor.is_cpu()))
                    .copy_(tensor, /*non_blocking=*/true)),
        copied_(mark_stream(tensor.device())) {}

  [[nodiscard]] bool is_ready() const { return !copied_ || copied_->query(); }

  /// Waits for the device, unless they are ready.
  [[nodiscard]] const at::Tensor& values() const {
    if (!is_ready()) copied_->synchronize();
    return values_;
  }

 private:
  at::Tensor values_;
  std::shared_ptr<c10::Event> copied_;
};

}  // namespace lockstep::detail
