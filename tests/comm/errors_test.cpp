// What a front end needs of errors, messages and waits.

#include <ATen/ATen.h>

#include "comm/internal/text.h"
#include "tests/support/ranks.h"

namespace lockstep::testing {
namespace {

Error::Details details_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.details();
  }
  return {.cause = "nothing was thrown"};
}

TEST(Errors, CarryTheirRanksCallAndCause) {
  const Error::Details details = details_of([] {
    world().broadcast(is_last() ? at::Tensor() : at::ones({1}), 0,
                      CallSite::at("scripts/train.py", 7));
  });
  EXPECT_EQ(details.kind, Error::Kind::failure);
  EXPECT_THAT(details.ranks, ElementsAre(ranks() - 1));
  EXPECT_EQ(details.call, "broadcast(root 0) at train.py:7");
  EXPECT_THAT(details.cause, ::testing::StartsWith("expected a tensor"));
  if (ranks() == 1) return;
  EXPECT_EQ(details_of([] { world().barrier(is_last() ? "a" : "b"); }).kind, Error::Kind::mismatch);
}

TEST(Errors, KeepTheTypeOfARanksOwnException) {
  const Error::Details details = details_of([] {
    detail::CollectiveCall call{.operation = "loading", .site = {}};
    if (is_last()) call.attempt([] { throw std::out_of_range("no row 9"); });
    detail::GroupAccess::state(world()).check(call);
  });
  EXPECT_EQ(details.cause, "no row 9");
  EXPECT_EQ(details.type, "std::out_of_range");
  EXPECT_EQ(details.original != nullptr, is_last());
}

TEST(Messages, GoToTheSink) {
  std::string heard;
  const auto before = std::exchange(detail::message_sink(),
                                    [&](std::string_view text, auto /*kind*/) { heard = text; });
  EXPECT_EQ(stderr_of([] { detail::notify("hello"); }), "");
  detail::message_sink() = before;
  EXPECT_EQ(heard, "hello");
}

TEST(Waits, CanBeInterruptedWhichBreaksTheGroup) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  for (const bool is_async : {false, true}) {
    const Group group = world().split(0);
    if (rank() == 0) {
      detail::interrupt_check = [] { throw std::domain_error("Ctrl-C"); };
      EXPECT_EQ(error_of<std::domain_error>(
                    [&] { is_async ? group.barrier_async().wait() : group.barrier(); }),
                "Ctrl-C");
      detail::interrupt_check = nullptr;
      if (!is_async) {
        EXPECT_THAT(error_of<CommunicationError>([&] { group.barrier(); }),
                    HasSubstr("interrupted"));
      }
    }
    // Not in a call of theirs, which would prove a deadlock.
    std::ignore = on_all_ranks(::testing::AssertionSuccess());
  }
}

}  // namespace
}  // namespace lockstep::testing
