#pragma once

#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "comm/src/backends/backend_set.h"
#include "comm/src/diagnostics/waiter.h"

namespace lockstep::detail {

/// Holds a job's device work to the job's deadline, from a thread of its own, since
/// the program may be blocked on the device. It replaces c10d's timeout, which knows neither
/// `LongWait` nor which rank is missing.
///
/// Cancelled work leaves wrong values behind. So after a failure the back ends are aborted only
/// once the program has been thrown the error. If it makes no call in time, the process is ended.
class Watchdog {
 public:
  /// A call counts as under way from before its launch, since the launch can block too.
  struct Entry {
    std::shared_ptr<const DeviceBackend> backend;
    Waiter::Call call;
    std::chrono::milliseconds limit;
    std::chrono::milliseconds overdue;
    /// Null until the launch has returned.
    std::shared_ptr<c10::Event> end{};
  };

  /// The arguments must outlive the watchdog.
  Watchdog(Diagnostics& job, const BackendSet& backends);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// Runs `launch`, and returns its result: the event at the end of its work.
  std::shared_ptr<c10::Event> track(const DeviceBackend& backend, const Waiter::Call& call,
                                    const std::function<std::shared_ptr<c10::Event>()>& launch);

  /// Returns once all work has ended, or has failed.
  void wait_until_idle();

 private:
  /// The calls under way, oldest first. A separate thread drops the finished calls, since
  /// the query of an event blocks while CUDA waits for the GPU to load a kernel.
  struct Calls {
    std::shared_ptr<Entry> oldest();
    void drop_ended();

    std::mutex mutex;
    std::deque<std::shared_ptr<Entry>> entries;
    std::atomic<bool> is_watched = true;
  };

  void run(const std::stop_token& stop);
  void check_health();
  void check_deadline(const std::shared_ptr<Entry>& entry);
  void handle_failure(const std::stop_token& stop);

  Diagnostics& job_;
  const BackendSet& backends_;
  std::shared_ptr<Calls> calls_ = std::make_shared<Calls>();
  /// The thread that queries the events. It ends early if the GPU reports an error.
  std::shared_future<void> querying_;
  /// The entry that holds up the later entries, and for how long it has done so.
  std::shared_ptr<Entry> awaited_;
  Stopwatch awaited_for_;
  std::optional<HangDetector::ActiveWait> active_wait_;
  /// Last, so that it stops before the rest is destroyed.
  std::jthread thread_;
};

}  // namespace lockstep::detail
