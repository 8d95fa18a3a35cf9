#pragma once

#include <memory>
#include <type_traits>
#include <vector>

#include <ATen/core/Tensor.h>

#include <lockstep/export.h>

namespace lockstep {

namespace detail {
struct PendingState;
}

/// A call that is under way. Leave its tensors alone until `wait` has returned. Without `wait`, the
/// exchange goes on while its group lives, and what it writes is unspecified.
class LOCKSTEP_API Pending {
 public:
  /// Whether the exchange has ended, in success or failure. `wait` is still needed.
  [[nodiscard]] bool is_ready() const;

  /// Makes the result visible, or throws what the blocking call would have thrown. It waits for the
  /// other ranks to make the call. For work between GPUs it then orders the current CUDA
  /// stream, and does not wait for the GPU.
  void wait();

 protected:
  /// As `wait`, with the call's results.
  [[nodiscard]] std::vector<at::Tensor> wait_for_results();

 private:
  friend struct detail::PendingState;
  explicit Pending(std::shared_ptr<detail::PendingState> state);

  std::shared_ptr<detail::PendingState> state_;
};

/// The same for a call that returns a tensor, or a vector of them.
template <class Result>
class PendingResult : public Pending {
 public:
  /// Waits, and returns what the blocking call would have.
  [[nodiscard]] Result get() {
    if constexpr (std::is_same_v<Result, at::Tensor>) {
      return wait_for_results().front();
    } else {
      return wait_for_results();
    }
  }

 private:
  friend struct detail::PendingState;
  explicit PendingResult(Pending pending) : Pending(std::move(pending)) {}
};

using PendingTensor = PendingResult<at::Tensor>;
using PendingTensors = PendingResult<std::vector<at::Tensor>>;

}  // namespace lockstep
