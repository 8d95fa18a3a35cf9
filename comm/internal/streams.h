#pragma once

#include <memory>

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace lockstep::detail {

/// The model of a GPU, such as "NVIDIA GeForce RTX 4090".
std::string device_name(c10::Device device);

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

inline c10::Stream stream_from_pool(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

/// For a new thread. One that touches CUDA from the default device opens a context on that one too.
inline void use_on_this_thread(c10::Device device) {
  c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
}

}  // namespace lockstep::detail
