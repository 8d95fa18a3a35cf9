#include <fmt/format.h>

#include "comm/src/backends/host_copy/staging_backend.h"
#include "comm/src/collectives/connect.h"
#include "comm/src/collectives/group_impl.h"
#include "comm/src/collectives/known_values.h"
#include "comm/src/util/errors.h"
#include "comm/src/util/text.h"

namespace lockstep::detail {
namespace {

/// Collective. Runs a part of staging's first exchange, and returns whether it threw on no rank.
bool passes_everywhere(GroupImpl& group, const std::function<void()>& part) {
  CollectiveCall verdict{.operation = "the first use of staging",
                         .site = group.waiter().call().site};
  try {
    part();
  } catch (const CommunicationError&) {
    throw;
  } catch (const std::exception& error) {
    notify(fmt::format(
        "rank {}: staging's first exchange failed ({}), so GPU tensors take a slower way.",
        group.world_rank(), summary_of(error)));
    verdict.header.set(CheckHeader::any);
  }
  return !group.check(verdict).has(CheckHeader::any);
}

}  // namespace

std::shared_ptr<DeviceBackend> connect_staging(GroupImpl& group) {
  Job& job = group.job();
  const auto memory = SharedMemory::create(group.bootstrap(), Pipeline::kShareBytes);
  std::shared_ptr<DeviceBackend> staging;
  at::Tensor data;
  const auto open = [&] {
    staging =
        std::make_shared<StagingBackend>(memory, group.bootstrap(), job.device, *job.platform);
    data = known_values(group.rank() + 1, 1 << 17).to(job.device);
  };
  const auto test = [&] {
    job.add_backend(staging);
    job.queue.launch(*staging, group.waiter().call(), 0, [&] { staging->sum(data); }).wait();
    if (!is_sum_of_known_values(data, group.size())) throw Error("it delivered wrong data");
  };
  const bool works = memory && passes_everywhere(group, open) && passes_everywhere(group, test);
  return works ? staging : nullptr;
}

}  // namespace lockstep::detail
