#pragma once

#include <mutex>
#include <vector>

#include "comm/internal/streams.h"
#include "comm/internal/tensors.h"

namespace lockstep::detail {

/// Keeps tensors of the current stream, the lender, alive while a borrowing stream works on them.
/// `record_stream` would withhold their memory until the device has caught up, which costs memory
/// whenever the host runs ahead.
class Loan {
 public:
  Loan(const std::vector<at::Tensor>& tensors, c10::Stream borrower)
      : lender_(current_stream(borrower.device())), borrower_(borrower) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.defined() && tensor.has_storage() && tensor.device() == borrower.device() &&
          !tensor.key_set().has(kGuardedKey))
        storages_.push_back(tensor.storage());
    }
  }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  /// A loan that has not ended falls back on `record_stream`.
  ~Loan() {
    const c10::impl::VirtualGuardImpl device(borrower_.device_type());
    for (const c10::Storage& storage : storages_)
      device.recordDataPtrOnStream(storage.data_ptr(), borrower_);
  }

  /// Call this once the current stream has been queued behind the borrower's work.
  void end() {
    if (current_stream(lender_.device()) == lender_) release();
  }
  /// Call this once the borrower's work has ended.
  void release() {
    std::vector<c10::Storage> freed_after_the_lock;
    const std::scoped_lock lock(mutex_);
    storages_.swap(freed_after_the_lock);
  }
  [[nodiscard]] bool is_open() {
    const std::scoped_lock lock(mutex_);
    return !storages_.empty();
  }

 private:
  c10::Stream lender_;
  c10::Stream borrower_;
  std::mutex mutex_;
  std::vector<c10::Storage> storages_;
};

}  // namespace lockstep::detail
