#include <chrono>

#include "comm/src/backends/c10d/c10d_backend.h"
#include "comm/src/collectives/arguments.h"
#include "comm/src/collectives/collectives.h"
#include "comm/src/collectives/route.h"

namespace lockstep::detail {
namespace {

/// Runs `task` in the background, and `finish` in the first wait. The group lives until then.
Work in_background(GroupImpl& group, std::function<void()> task, std::function<void()> finish) {
  const std::shared_future<void> done = group.worker().submit(std::move(task));
  return {
      .is_ready =
          [done] { return done.wait_for(std::chrono::seconds(0)) == std::future_status::ready; },
      .wait =
          [done, finish = std::move(finish), alive = group.shared_from_this()]() mutable {
            done.get();
            if (finish) std::exchange(finish, nullptr)();
          },
  };
}

std::function<void()> deferred_write_back(const at::Tensor& tensor, const at::Tensor& data) {
  return [tensor, data] {
    const BelowAutograd guard;
    write_back(tensor, data);
  };
}

}  // namespace

Work start_all_reduce(GroupImpl& group, CollectiveCall call, const at::Tensor& tensor) {
  const BelowAutograd guard;
  if (!take_in_place(call, tensor, group.size()) || group.size() == 1) {
    // There is nothing to move, but the check has to take its turn.
    return in_background(group, [&group, call]() mutable { group.check(call); }, nullptr);
  }

  // The device link must be used from this thread, so that call is agreed here and now.
  const bool agreed = group.may_link(tensor.device()) && tensor.numel() > 0;
  if (agreed) {
    Route::propose(group, call, tensor.device());
    call.header.flags |= CheckHeader::detached;
  }
  const Route route = agreed ? Route(group, group.check(call), tensor.device())
                             : Route::by_host(group, tensor.device());
  const at::Tensor data = route.input(tensor, /*may_defer=*/true);
  std::function<void()> finish = deferred_write_back(tensor, data);

  if (route.link() != nullptr) {
    return route.link()->start_all_reduce(data, *call.op, std::move(finish));
  }
  const auto task = [&group, call, data, agreed, staged = mark_stream(tensor.device())] {
    const BelowAutograd on_worker;
    if (staged) {
      use_on_this_thread(staged->device());
      staged->synchronize();
    }
    if (agreed) {
      group.host().all_reduce(data, *call.op);
    } else {
      all_reduce(group, call, data);
    }
  };
  return in_background(group, task, std::move(finish));
}

}  // namespace lockstep::detail
