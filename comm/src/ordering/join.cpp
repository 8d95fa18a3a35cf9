#include "comm/src/ordering/join.h"

#include <algorithm>
#include <array>

#include "comm/internal/errors.h"

namespace lockstep::detail {
namespace {

bool has_handlers(HostGroup* group) {
  auto& handlers = group->handlers;
  while (!handlers.empty() && !handlers.begin()->second.is_alive())
    handlers.erase(handlers.begin());
  return !handlers.empty();
}

void join_call(HostGroup& group, const CheckHeader& announcement, const CollectiveCall& self) {
  CollectiveCall own{.operation = self.operation, .site = self.site};
  group.checker().throw_if_failed(announcement, own);
  if (announcement.join_tag.handler == kBuiltInHandler)
    return group.join_built_in(announcement.join_tag.argument, !self.error.empty());
  const auto handler = group.handlers.find(announcement.join_tag.handler);
  if (handler != group.handlers.end() && handler->second.is_alive())
    return handler->second.join(announcement.join_tag.argument, !self.error.empty());
  // Reporting what this rank is doing makes the mismatch known to all.
  own.header.join_tag.handler = ~announcement.join_tag.handler;
  group.check(own);
}

}  // namespace

void JoinRegistry::add(const std::shared_ptr<HostGroup>& group, std::uint32_t id,
                       JoinHandler handler) {
  group->handlers[id] = std::move(handler);
  if (std::ranges::count(groups_, group) == 0) groups_.push_back(group);
}

std::vector<HostGroup*> JoinRegistry::within(const HostGroup& group) const {
  std::vector<HostGroup*> found;
  for (const auto& each : groups_) {
    if (std::ranges::includes(group.members(), each->members())) found.push_back(each.get());
  }
  return found;
}

void JoinRegistry::join(HostGroup& group, CollectiveCall& self,
                        std::function<void()> when_clear) const {
  std::vector<HostGroup*> open = within(group);
  if (std::ranges::find(open, &group) == open.end()) open.push_back(&group);

  while (true) {
    if (when_clear && std::ranges::none_of(open, has_handlers))
      std::exchange(when_clear, nullptr)();
    if (open.empty()) return;
    for (HostGroup* each : open) {
      each->enter(self);
      each->checker().listen();
    }
    auto heard = open.end();
    std::optional<CheckHeader> header;
    group.waiter().wait(
        open == std::vector{&group} ? Waiter::For::check : Waiter::For::any_check,
        [&] {
          heard = std::ranges::find_if(
              open, [&](HostGroup* each) { return (header = each->checker().poll()).has_value(); });
          return heard != open.end();
        },
        [&] { return group.control().absent(); });

    if (!header->has(CheckHeader::calling)) {
      // All ranks of that group are listening, so the group has no more calls to come.
      open.erase(heard);
      continue;
    }
    try {
      join_call(**heard, *header, self);
    } catch (const Error& error) {
      if (*heard == &group) throw;
      self.set_error(summary_of(error));
    }
  }
}

void JoinRegistry::prune(HostGroup& group) {
  // A fixed number will do, since the program makes at most one new group for each `prune`.
  std::array<GroupId, 16> unused{};
  std::size_t count = 0;
  for (HostGroup* each : within(group)) {
    if (count < unused.size() && !has_handlers(each)) unused[count++] = each->bootstrap().id();
  }
  const auto everyones = group.bootstrap().all_gather(unused);
  std::erase_if(groups_, [&](const std::shared_ptr<HostGroup>& each) {
    const GroupId id = each->bootstrap().id();
    const auto lists_it = [id](const auto& ids) { return std::ranges::count(ids, id) > 0; };
    return id != 0 && std::ranges::count_if(everyones, lists_it) == each->size();
  });
}

int JoinRegistry::count_within(const HostGroup& group) const {
  return static_cast<int>(std::ranges::count_if(within(group), has_handlers));
}

}  // namespace lockstep::detail
