#include <c10/core/StreamGuard.h>
#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/internal/text.h"
#include "comm/src/backends/host_copy/staging_backend.h"
#include "comm/src/collectives/connect.h"
#include "comm/src/collectives/group_impl.h"

namespace lockstep::detail {
namespace {

/// Collective. Runs a part of staging's first exchange, and returns whether it threw on no rank.
bool passes_everywhere(GroupImpl& group, const std::function<void()>& part) {
  CollectiveCall verdict{.operation = "the first use of staging",
                         .site = group.waiter().call().site};
  try {
    part();
  } catch (const std::exception& error) {
    notify(fmt::format(
        "rank {}: staging's first exchange failed ({}), so GPU tensors take a slower way.",
        group.world_rank(), summary_of(error)));
    verdict.header.set(CheckHeader::any);
  }
  return !group.check(verdict).has(CheckHeader::any);
}

/// It has a short deadline, and not the watchdog's, since the group can still do without staging.
void test_first_sum(DeviceBackend& staging, const at::Tensor& data, Duration limit) {
  const c10::StreamGuard aside(stream_from_pool(data.device()));
  staging.sum(data);
  const std::shared_ptr<c10::Event> end = mark_stream(data.device());
  poll_until([&] { return end->query(); },
             [&](Duration waited) {
               if (waited < limit) return;
               staging.close(/*together=*/false);
               staging.release();
               throw Error(fmt::format("it did not end within {:g} s", seconds_in(limit)));
             });
  if (!is_sum_of_known_values(data, staging.ranks().size())) throw Error("it delivered wrong data");
}

}  // namespace

std::shared_ptr<DeviceBackend> connect_staging(GroupImpl& group) {
  Job& job = group.job();
  const auto memory = SharedMemory::create(group.bootstrap(), Pipeline::kShareBytes);
  std::shared_ptr<DeviceBackend> staging;
  at::Tensor data;
  const auto open = [&] {
    staging = make_staging_backend(memory, group.bootstrap(), job.device);
    data = known_values(group.rank() + 1, 1 << 17).to(job.device);
  };
  const auto test = [&] {
    const Duration timeout = job.diagnostics.timeouts.timeout;
    test_first_sum(*staging, data, std::min<Duration>(timeout / 2, std::chrono::seconds(20)));
  };
  if (!memory || !passes_everywhere(group, open) || !passes_everywhere(group, test)) return nullptr;
  job.add_backend(staging);
  return staging;
}

}  // namespace lockstep::detail
