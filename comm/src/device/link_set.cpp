#include "comm/src/device/link_set.h"

#include <utility>

#include "comm/src/device/device_link.h"

namespace lockstep::detail {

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

void LinkSet::close(bool together) {
  const std::scoped_lock lock(mutex_);
  order_stream_ = nullptr;
  for (const auto& link : links_) link->close(together);
}

}  // namespace lockstep::detail
