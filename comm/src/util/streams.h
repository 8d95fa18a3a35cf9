#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace lockstep::detail {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// Marks the work that is queued on a device's current stream so far. Null for the host.
inline std::shared_ptr<c10::Event> mark_stream(c10::Device device) {
  if (device.is_cpu()) return nullptr;
  auto event = std::make_shared<c10::Event>(device.type());
  event->record(current_stream(device));
  return event;
}

/// Queues the current stream's next work behind what `other` has so far.
inline void wait_for_stream(c10::Stream other) {
  const c10::Stream current = current_stream(other.device());
  if (current == other) return;
  c10::Event event(other.device_type());
  event.record(other);
  event.block(current);
}

/// Keeps a tensor's memory from being reused while `stream` may still work on it.
inline void record_stream(const at::Tensor& tensor, c10::Stream stream) {
  if (!tensor.defined() || !tensor.has_storage() || tensor.device() != stream.device()) return;
  c10::impl::VirtualGuardImpl(stream.device_type())
      .recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

/// Keeps tensors of the current stream while another works on them. `record_stream` would withhold
/// their memory until the device has caught up, which takes more of it when the host runs ahead.
class Loan {
 public:
  Loan(const std::vector<at::Tensor>& tensors, c10::Stream borrower)
      : lender_(current_stream(borrower.device())), borrower_(borrower) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.defined() && tensor.has_storage() && tensor.device() == borrower.device())
        storages_.push_back(tensor.storage());
    }
  }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  /// For a loan that has not ended.
  ~Loan() {
    const c10::impl::VirtualGuardImpl device(borrower_.device_type());
    for (const c10::Storage& storage : storages_)
      device.recordDataPtrOnStream(storage.data_ptr(), borrower_);
  }

  /// Once the current stream has been queued behind the borrower's work.
  void end() {
    if (current_stream(lender_.device()) == lender_) release();
  }
  /// Once the borrower's work has ended.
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

inline c10::Stream stream_from_pool(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

/// For a new thread. One that touches CUDA from the default device opens a context on that one too.
inline void use_on_this_thread(c10::Device device) {
  c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
}

}  // namespace lockstep::detail
