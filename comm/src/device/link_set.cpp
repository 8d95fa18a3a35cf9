#include "comm/src/device/link_set.h"

#include <chrono>
#include <thread>
#include <utility>

#include <c10/core/impl/VirtualGuardImpl.h>

#include "comm/src/device/device_link.h"

namespace lockstep::detail {

std::shared_ptr<c10::Event> mark_stream(c10::Device device) {
  if (device.is_cpu()) return nullptr;
  auto event = std::make_shared<c10::Event>(device.type());
  event->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  return event;
}

DeviceLink* LinkSet::add(std::shared_ptr<DeviceLink> link) {
  const std::scoped_lock lock(mutex_);
  has_links_ = true;
  return links_.emplace_back(std::move(link)).get();
}

std::string LinkSet::failure() const {
  if (!has_links_) return {};
  const std::scoped_lock lock(mutex_);
  for (const auto& link : links_) {
    if (std::string failure = link->failure(); !failure.empty()) return failure;
  }
  return {};
}

void LinkSet::take_turn(const DeviceLink& link) {
  if (order_stream_ && busy_ != &link) std::exchange(order_stream_, nullptr)();
}

void LinkSet::note_unfinished(const DeviceLink& link, std::function<void()> order_stream) {
  busy_ = &link;
  order_stream_ = std::move(order_stream);
}

void LinkSet::settle(c10::Device device) {
  if (!has_links_ || !failure().empty()) return;
  if (order_stream_) std::exchange(order_stream_, nullptr)();
  const std::shared_ptr<c10::Event> end = mark_stream(device);
  while (!end->query() && failure().empty())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void LinkSet::close(bool together) {
  const std::scoped_lock lock(mutex_);
  order_stream_ = nullptr;
  for (const auto& link : links_) link->close(together);
}

}  // namespace lockstep::detail
