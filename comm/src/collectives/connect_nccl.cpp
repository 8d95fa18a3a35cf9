#include <future>

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/internal/errors.h"
#include "comm/internal/text.h"
#include "comm/src/backends/c10d/c10d_backend.h"
#include "comm/src/backends/c10d/relayed_store.h"
#include "comm/src/backends/run_detached.h"
#include "comm/src/collectives/connect.h"
#include "comm/src/collectives/group_impl.h"

namespace lockstep::detail {
namespace {

using std::chrono::milliseconds;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

/// NCCL takes some tens of seconds to start on a large job.
constexpr milliseconds kLongestStart = std::chrono::minutes(2);
constexpr milliseconds kRoundInterval(2);

/// One rank's part in starting a back end and testing it.
class Attempt {
 public:
  explicit Attempt(const Bootstrap& ranks) : store(c10::make_intrusive<RelayedStore>(ranks)) {}

  /// Returns what went wrong; empty on success.
  std::string run(c10::Device device, const Bootstrap& ranks) {
    try {
      // A kernel that spins here must not hold up the program's own stream.
      const c10::StreamGuard aside(stream_from_pool(device));
      const BackendPtr connected = current_platform()->connect(store, device, ranks);
      if (!keep(connected)) connected->abort();
      // Some links fail only from 512 KiB up.
      for (const std::int64_t count : {256, 1 << 20}) {
        if (is_cancelled_ || !sums_correctly(*connected, count, device))
          return "delivered wrong data";
      }
      return {};
    } catch (const std::exception& error) {
      return fmt::format("failed ({})", summary_of(error));
    }
  }

  /// Takes the back end, if it has connected by now. No more is tried on it.
  BackendPtr finish() {
    const std::scoped_lock lock(mutex_);
    is_cancelled_ = true;
    return std::move(backend_);
  }

  const c10::intrusive_ptr<RelayedStore> store;

 private:
  bool keep(const BackendPtr& connected) {
    const std::scoped_lock lock(mutex_);
    backend_ = connected;
    return !is_cancelled_;
  }

  static bool sums_correctly(c10d::Backend& backend, std::int64_t count, at::Device device) {
    std::vector data{known_values(backend.getRank() + 1, count).to(device)};
    c10d::AllreduceOptions on_this_stream;
    on_this_stream.asyncOp = false;
    backend.allreduce(data, on_this_stream);
    return is_sum_of_known_values(data.front(), backend.getSize());
  }

  std::mutex mutex_;
  BackendPtr backend_;
  std::atomic<bool> is_cancelled_ = false;
};

/// Collective. The ranks compare their progress until all have succeeded or one has failed, since
/// the peers of a rank that fails would wait for it in NCCL.
bool succeeds_everywhere(GroupImpl& group, RelayedStore& store,
                         const std::shared_future<std::string>& fault) {
  const CollectiveCall call{.operation = "the first use of NCCL",
                            .site = group.waiter().call().site};
  const milliseconds limit = std::min(group.job().diagnostics.timeouts.timeout / 2, kLongestStart);
  Stopwatch stopwatch;
  while (true) {
    const bool has_ended = fault.wait_for(kRoundInterval) == std::future_status::ready;
    const bool has_failed = has_ended && !fault.get().empty();
    if (has_failed)
      notify(fmt::format("rank {}: NCCL's first exchange {}.", group.world_rank(), fault.get()));
    store.poll();

    CollectiveCall round = call;
    if (!has_ended) round.header.first_rank = group.rank();
    round.header.set(CheckHeader::any, has_failed);
    if (!has_ended && stopwatch.read() > limit) {
      round.set_error(fmt::format(
          "the GPUs did not exchange data within {:g} s. Run `lockstep doctor`, which finds "
          "settings that work and stores them, or set LOCKSTEP_LINK=staging to do without NCCL.",
          seconds_in(limit)));
      round.header.flags |= CheckHeader::broken;
    }
    const CheckHeader outcome = group.check(round);
    if (outcome.has(CheckHeader::any)) return false;
    if (outcome.first_rank == CheckHeader::kNone) return true;
  }
}

void cancel(Attempt& attempt, const std::shared_future<std::string>& fault, c10::Device device) {
  const BackendPtr backend = attempt.finish();
  if (!backend) return;
  run_detached(device, [backend, fault] {
    backend->abort();
    fault.wait();
  }).wait_for(kLongestAbort);
}

/// Collective. The communicator of an earlier group of these ranks, if all have done with it.
std::shared_ptr<C10dBackend> take_over(GroupImpl& group) {
  auto unused = std::dynamic_pointer_cast<C10dBackend>(group.queue().find_unused(group.members()));
  CollectiveCall call{.operation = "the first use of NCCL", .site = group.waiter().call().site};
  call.header.set(CheckHeader::any, unused == nullptr);
  if (unused) call.header.set_fingerprint(unused->ranks().id());
  return group.check(call).has(CheckHeader::any | CheckHeader::fingerprints_differ) ? nullptr
                                                                                    : unused;
}

/// Overwrites environment variables for as long as the result lives.
[[nodiscard]] auto export_for_now(const Settings& settings) {
  Settings displaced;
  for (const auto& [name, value] : settings) {
    if (const char* before = std::getenv(name.c_str())) displaced[name] = before;
  }
  export_settings(settings, /*overwrite=*/true);
  return c10::make_scope_exit([=] {
    for (const auto& [name, value] : settings) {
      if (!displaced.contains(name)) unsetenv(name.c_str());
    }
    export_settings(displaced, /*overwrite=*/true);
  });
}

/// Collective. Null if NCCL does not work.
std::shared_ptr<C10dBackend> start_nccl(GroupImpl& group) {
  Job& job = group.job();
  // By default c10d's watchdog kills the process on an error. With these, which its constructor
  // reads, it only records the error and leaves the rest to ours. See watchdog.h. They are
  // set only meanwhile, so the program's own "nccl" groups keep their watchdog.
  const auto watchdog = export_for_now({{"TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"},
                                        {"TORCH_NCCL_ENABLE_MONITORING", "0"},
                                        {"TORCH_NCCL_RETHROW_CUDA_ERRORS", "0"},
                                        {"TORCH_NCCL_DUMP_ON_TIMEOUT", "0"},
                                        {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0"}});
  const auto sockets = export_for_now(job.nccl_start);
  const auto attempt = std::make_shared<Attempt>(group.bootstrap());
  const std::shared_future<std::string> fault =
      run_detached(job.device, [attempt, device = job.device, ranks = group.bootstrap()] {
        return attempt->run(device, ranks);
      });

  const auto clean_up = c10::make_scope_exit([&] { cancel(*attempt, fault, job.device); });
  if (succeeds_everywhere(group, *attempt->store, fault)) {
    auto nccl = std::make_shared<C10dBackend>(attempt->finish(), group.bootstrap());
    job.add_backend(nccl);
    return nccl;
  }
  if (group.rank() == 0) {
    notify(
        "GPU tensors will be staged through host memory, which is correct but may be slower. Run "
        "`lockstep doctor` to look for a faster link.");
  }
  return nullptr;
}

}  // namespace

std::shared_ptr<DeviceBackend> connect_nccl(GroupImpl& group) {
  std::shared_ptr<C10dBackend> nccl = take_over(group);
  if (!nccl) nccl = start_nccl(group);
  if (nccl) nccl->serve(group.bootstrap(), group.keeps_half);
  return nccl;
}

bool sends_correctly(GroupImpl& group, DeviceBackend& nccl, std::optional<int> root) {
  const at::Device device = group.job().device;
  const at::Tensor everyone = at::arange(1, group.size() + 1, at::kLong);
  const at::Tensor sent = at::full_like(everyone, group.rank() + 1).to(device);
  const at::Tensor received = at::zeros_like(sent);
  const auto run = [&](const std::function<void()>& enqueue) {
    group.queue().launch(nccl, group.waiter().call(), 0, enqueue).wait();
  };
  bool is_right = false;
  if (root) {
    // To the root and back again.
    const at::Tensor parts = root == group.rank() ? at::zeros_like(sent) : at::Tensor();
    run([&] { nccl.gather(parts, sent[0], *root); });
    run([&] { nccl.scatter(received[0], parts, *root); });
    is_right = received[0].item<std::int64_t>() == group.rank() + 1;
  } else {
    run([&] { nccl.all_to_all(received, sent); });
    is_right = received.cpu().equal(everyone);
  }

  CollectiveCall verdict{.operation = "the first use of NCCL", .site = group.waiter().call().site};
  verdict.header.count = is_right ? 0 : 1;
  if (group.check(verdict).count == 0) return true;
  if (group.rank() == 0) {
    notify(
        "NCCL's sends between GPUs delivered wrong data, so gather, scatter and all_to_all will be "
        "staged through host memory. Run `lockstep doctor` to look for a link that works.");
  }
  return false;
}

}  // namespace lockstep::detail
