#include "comm/src/device/connect.h"

#include <unistd.h>

#include <array>
#include <future>
#include <thread>

#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "comm/src/communicator.h"
#include "comm/src/device/device_link.h"
#include "comm/src/text.h"

namespace lockstep::detail {
namespace {

using std::chrono::milliseconds;

/// NCCL takes some tens of seconds to start on a large job.
constexpr milliseconds kLongestStart = std::chrono::minutes(2);

/// Where the ranks' back ends find each other.
struct StoreAddress {
  std::array<char, 256> host{"localhost"};
  /// Zero if the store could not be opened.
  std::uint16_t port = 0;
};

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

struct Attempt {
  BackendPtr backend;
  /// Empty on success.
  std::string fault;
};

/// Collective. The first rank opens the store, on a port that the system picks.
c10::intrusive_ptr<c10d::Store> open_store(Communicator& group, StoreAddress& address) {
  c10::intrusive_ptr<c10d::TCPStore> server;
  if (group.rank() == 0) {
    if (group.node()->size() < group.size())
      gethostname(address.host.data(), address.host.size() - 1);
    try {
      server = c10::make_intrusive<c10d::TCPStore>(
          address.host.data(),
          c10d::TCPStoreOptions{.port = 0, .isServer = true, .waitWorkers = false});
      address.port = server->getPort();
    } catch (const c10::Error& error) {
      notify(fmt::format("could not open a store for NCCL: {}", cause_of(error)));
    }
  }
  const at::Tensor view = at::from_blob(&address, {sizeof(address)}, at::kByte);
  const at::Tensor bytes = view.clone();
  group.host().broadcast(bytes, 0);
  view.copy_(bytes);
  return server;
}

/// Some links fail only from 512 KiB up, and some deliver zeros, so no value here is zero.
bool sums_correctly(c10d::Backend& backend, at::Device device) {
  const int ranks = backend.getSize();
  for (const std::int64_t count : {256, 1 << 20}) {
    const at::Tensor pattern = at::arange(count, at::kLong).add_(count);
    std::vector<at::Tensor> data{pattern.mul(backend.getRank() + 1).to(device)};
    backend.allreduce(data)->wait();
    if (!data.front().cpu().equal(pattern.mul(ranks * (ranks + 1L) / 2))) return false;
  }
  // Sending to a single peer has connections of its own, which NCCL also makes at their first use.
  const at::Tensor everyone = at::arange(1, ranks + 1, at::kLong);
  at::Tensor sent = at::full({ranks}, backend.getRank() + 1, everyone.options()).to(device);
  at::Tensor received = at::zeros_like(sent);
  std::vector<std::int64_t> equal_parts;
  backend.alltoall_base(received, sent, equal_parts, equal_parts)->wait();
  return received.cpu().equal(everyone);
}

Attempt try_link(Platform& platform, c10::intrusive_ptr<c10d::Store> store,
                 const StoreAddress& address, const BackendSpec& spec,
                 std::promise<BackendPtr>& connected) {
  Attempt attempt;
  try {
    if (address.port == 0) return {nullptr, "had no store to start from"};
    const c10::DeviceGuard on_device(spec.device);
    if (!store) {
      store = c10::make_intrusive<c10d::TCPStore>(
          address.host.data(), c10d::TCPStoreOptions{.port = address.port, .waitWorkers = false});
    }
    attempt.backend = platform.connect(store, spec);
    connected.set_value(attempt.backend);
    if (!sums_correctly(*attempt.backend, spec.device)) attempt.fault = "delivered wrong data";
  } catch (const std::exception& error) {
    attempt.fault = fmt::format("failed ({})", cause_of(error));
  }
  return attempt;
}

}  // namespace

DeviceLink* connect_devices(Communicator& group) {
  Job& job = group.job();
  StoreAddress address;
  const auto store = open_store(group, address);
  const BackendSpec spec{job.device, group.rank(), group.members(), job.patience.timeout};

  // NCCL's start blocks out of sight of any watchdog, so it gets a thread that can be left behind.
  const auto connected = std::make_shared<std::promise<BackendPtr>>();
  std::packaged_task<Attempt()> task([platform = job.platform, store, address, spec, connected] {
    return try_link(*platform, store, address, spec, *connected);
  });
  std::future<Attempt> future = task.get_future();
  std::thread(std::move(task)).detach();
  const milliseconds deadline = std::min(job.patience.timeout / 2, kLongestStart);
  const bool hung = future.wait_for(deadline) != std::future_status::ready;
  const Attempt attempt = hung ? Attempt{} : future.get();
  if (!attempt.fault.empty()) {
    notify(fmt::format("rank {}: NCCL's first exchange {}.", group.world_rank(), attempt.fault));
  }

  Signature verdict{.operation = "the first use of NCCL", .site = group.watch().site().where};
  verdict.ballot.total = attempt.fault.empty() ? 0 : 1;
  if (hung) {
    // A spinning kernel would hold up the rank's stream. Aborting it may hang too.
    std::thread([connected] { connected->get_future().get()->abort(); }).detach();
    verdict.object(fmt::format(
        "the GPUs did not exchange data within {:g} s. Run `lockstep doctor`, which finds settings "
        "that work and stores them, or set LOCKSTEP_LINK=staging to do without NCCL.",
        std::chrono::duration<double>(deadline).count()));
    verdict.ballot.flags |= Ballot::broken;
  }
  if (group.agree(verdict).total == 0) {
    return job.links.add(
        std::make_shared<DeviceLink>(attempt.backend, group.world_rank(), job.links));
  }

  if (attempt.backend) attempt.backend->abort();
  if (group.rank() == 0) {
    notify(
        "GPU tensors will be staged through host memory, which is correct but slower. Run "
        "`lockstep doctor` to look for a faster link.");
  }
  return nullptr;
}

}  // namespace lockstep::detail
