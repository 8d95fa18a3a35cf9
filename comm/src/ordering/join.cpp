#include "comm/src/ordering/join.h"

#include <algorithm>
#include <vector>

#include "comm/src/collectives/group_impl.h"
#include "comm/src/util/text.h"

namespace lockstep::detail {
namespace {

std::vector<Communicator*> followed_within(const Communicator& group) {
  std::vector<Communicator*> found;
  for (const auto& candidate : group.job().followed) {
    if (std::ranges::includes(group.members(), candidate->members())) {
      found.push_back(candidate.get());
    }
  }
  return found;
}

bool has_handlers(Communicator* group) {
  Handlers& handlers = group->handlers();
  while (!handlers.empty() && !handlers.begin()->second.is_alive())
    handlers.erase(handlers.begin());
  return !handlers.empty();
}

void join(Communicator& group, const Ballot& announcement, const Signature& self) {
  Signature own{.operation = self.operation, .site = self.site};
  group.agreement().throw_if_failed(announcement, own);
  const auto handler = group.handlers().find(announcement.cue >> 32);
  const auto argument = static_cast<std::uint32_t>(announcement.cue);
  if (handler != group.handlers().end() && handler->second.is_alive())
    return handler->second.join(argument, !self.problem.empty());
  // Own up to what this rank is doing, which makes the mismatch known to all.
  own.ballot.cue = ~announcement.cue;
  group.agree(own);
}

}  // namespace

void add_handler(Communicator& group, std::uint32_t id, Handler handler) {
  group.handlers()[id] = std::move(handler);
  auto& followed = group.job().followed;
  if (std::ranges::find(followed, group.shared_from_this()) == followed.end()) {
    followed.push_back(group.shared_from_this());
  }
}

void follow(Communicator& group, Signature& self, std::function<void()> when_clear) {
  std::vector<Communicator*> open = followed_within(group);
  if (std::ranges::find(open, &group) == open.end()) open.push_back(&group);

  while (true) {
    if (when_clear && std::ranges::none_of(open, has_handlers))
      std::exchange(when_clear, nullptr)();
    if (open.empty()) return;
    for (Communicator* each : open) {
      each->enter(self);
      each->agreement().listen();
    }
    auto heard = open.end();
    std::optional<Ballot> ballot;
    group.watch().wait(
        open == std::vector{&group} ? Watch::For::check : Watch::For::any_check,
        [&] {
          heard = std::ranges::find_if(open, [&](Communicator* each) {
            return (ballot = each->agreement().poll()).has_value();
          });
          return heard != open.end();
        },
        [&] { return group.rendezvous().absent(); });

    if (!ballot->has(Ballot::calling)) {
      // Its ranks all wait for the rest of `group`, so it has no more calls to come.
      open.erase(heard);
      continue;
    }
    try {
      join(**heard, *ballot, self);
    } catch (const Error& error) {
      if (*heard == &group) throw;
      self.object(std::string(cause_of(error)));
    }
  }
}

int count_followed(Communicator& group) {
  return static_cast<int>(std::ranges::count_if(followed_within(group), has_handlers));
}

}  // namespace lockstep::detail
