#include "comm/src/ordering/join.h"

#include <algorithm>
#include <vector>

#include "comm/src/collectives/group_impl.h"
#include "comm/src/util/text.h"

namespace lockstep::detail {
namespace {

std::vector<GroupImpl*> joinable_within(const GroupImpl& group) {
  std::vector<GroupImpl*> found;
  for (const auto& candidate : group.job().joinable) {
    if (std::ranges::includes(group.members(), candidate->members())) {
      found.push_back(candidate.get());
    }
  }
  return found;
}

bool has_handlers(GroupImpl* group) {
  Handlers& handlers = group->handlers();
  while (!handlers.empty() && !handlers.begin()->second.is_alive())
    handlers.erase(handlers.begin());
  return !handlers.empty();
}

void join(GroupImpl& group, const CheckHeader& announcement, const CollectiveCall& self) {
  CollectiveCall own{.operation = self.operation, .site = self.site};
  group.checker().throw_if_failed(announcement, own);
  const auto handler = group.handlers().find(announcement.join_tag >> 32);
  const auto argument = static_cast<std::uint32_t>(announcement.join_tag);
  if (handler != group.handlers().end() && handler->second.is_alive())
    return handler->second.join(argument, !self.error.empty());
  // Own up to what this rank is doing, which makes the mismatch known to all.
  own.header.join_tag = ~announcement.join_tag;
  group.check(own);
}

}  // namespace

void add_handler(GroupImpl& group, std::uint32_t id, Handler handler) {
  group.handlers()[id] = std::move(handler);
  auto& joinable = group.job().joinable;
  if (std::ranges::find(joinable, group.shared_from_this()) == joinable.end()) {
    joinable.push_back(group.shared_from_this());
  }
}

void join_until_done(GroupImpl& group, CollectiveCall& self, std::function<void()> when_clear) {
  std::vector<GroupImpl*> open = joinable_within(group);
  if (std::ranges::find(open, &group) == open.end()) open.push_back(&group);

  while (true) {
    if (when_clear && std::ranges::none_of(open, has_handlers))
      std::exchange(when_clear, nullptr)();
    if (open.empty()) return;
    for (GroupImpl* each : open) {
      each->enter(self);
      each->checker().listen();
    }
    auto heard = open.end();
    std::optional<CheckHeader> header;
    group.waiter().wait(
        open == std::vector{&group} ? Waiter::For::check : Waiter::For::any_check,
        [&] {
          heard = std::ranges::find_if(
              open, [&](GroupImpl* each) { return (header = each->checker().poll()).has_value(); });
          return heard != open.end();
        },
        [&] { return group.control().absent(); });

    if (!header->has(CheckHeader::calling)) {
      // Its ranks all wait for the rest of `group`, so it has no more calls to come.
      open.erase(heard);
      continue;
    }
    try {
      join(**heard, *header, self);
    } catch (const Error& error) {
      if (*heard == &group) throw;
      self.set_error(std::string(cause_of(error)));
    }
  }
}

int count_joinable(GroupImpl& group) {
  return static_cast<int>(std::ranges::count_if(joinable_within(group), has_handlers));
}

}  // namespace lockstep::detail
