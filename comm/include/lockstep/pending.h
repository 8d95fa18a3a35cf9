#pragma once

#include <memory>

#include <lockstep/export.h>

namespace lockstep {

namespace detail {
struct PendingState;
}

/// A collective that is under way. Leave its tensor alone until `wait` has returned. Without
/// `wait`, the exchange goes on, and the tensor is unspecified.
class LOCKSTEP_API Pending {
 public:
  /// Whether the exchange has ended, in success or failure. `wait` is still needed.
  [[nodiscard]] bool is_ready() const;

  /// Makes the result visible, or throws what the blocking call would have thrown. For a tensor
  /// that NCCL carries, this orders the current CUDA stream and does not block the host.
  void wait();

 private:
  friend class Group;
  explicit Pending(std::shared_ptr<detail::PendingState> state);

  std::shared_ptr<detail::PendingState> state_;
};

}  // namespace lockstep
