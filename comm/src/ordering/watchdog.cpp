#include "comm/src/ordering/watchdog.h"

#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/internal/graph_capture.h"
#include "comm/src/diagnostics/fatal_error.h"

namespace lockstep::detail {
namespace {

constexpr std::chrono::milliseconds kPollInterval(10);
/// How long the program has to come into a call that throws the failure.
constexpr std::chrono::seconds kTimeToThrow(2);

}  // namespace

std::shared_ptr<Watchdog::Entry> Watchdog::Calls::oldest() {
  const std::scoped_lock lock(mutex);
  return entries.empty() ? nullptr : entries.front();
}

void Watchdog::Calls::drop_ended() {
  for (std::unique_lock lock(mutex); !entries.empty(); entries.pop_front()) {
    const std::shared_ptr<c10::Event> end = entries.front()->end;
    lock.unlock();
    if (!end || !end->query()) return;
    lock.lock();
  }
}

Watchdog::Watchdog(Diagnostics& job, const BackendSet& backends)
    : job_(job),
      backends_(backends),
      querying_(run_detached(backends.device(),
                             [calls = calls_] {
                               ignore_other_threads_captures();
                               for (; calls->is_watched; std::this_thread::sleep_for(kPollInterval))
                                 calls->drop_ended();
                             })),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

Watchdog::~Watchdog() {
  thread_ = {};
  calls_->is_watched = false;
  querying_.wait_for(kLongestAbort);
  // The thread that queries may yet be the last owner, and a back end must not end on it.
  const std::scoped_lock lock(calls_->mutex);
  for (const auto& entry : calls_->entries) entry->backend.reset();
}

std::shared_ptr<c10::Event> Watchdog::track(
    const DeviceBackend& backend, const Waiter::Call& call,
    const std::function<std::shared_ptr<c10::Event>()>& launch) {
  const auto entry = std::make_shared<Entry>(
      Entry{backend.shared_from_this(), call, job_.timeouts.limit(), job_.timeouts.overdue()});
  std::unique_lock lock(calls_->mutex);
  calls_->entries.push_back(entry);
  lock.unlock();
  std::shared_ptr<c10::Event> end = launch();
  lock.lock();
  entry->end = end;
  return end;
}

void Watchdog::wait_until_idle() {
  while (calls_->oldest() && !job_.device_failure.has_occurred())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  check_health();
}

void Watchdog::check_health() {
  if (const auto failed = backends_.failed())
    job_.device_failure.set(
        failed->describe_failure("it has lost another rank, or the way to it."));
}

void Watchdog::run(const std::stop_token& stop) {
  use_on_this_thread(backends_.device());
  ignore_other_threads_captures();
  while (!stop.stop_requested() && !job_.device_failure.has_occurred()) {
    std::this_thread::sleep_for(kPollInterval);
    try {
      if (querying_.wait_for(Duration::zero()) == std::future_status::ready) querying_.get();
      check_deadline(calls_->oldest());
      check_health();
    } catch (const std::exception& error) {
      job_.device_failure.set(
          fmt::format("the GPU failed: {}\nRun `lockstep doctor` to test it.", summary_of(error)));
    }
  }
  if (job_.device_failure.has_occurred()) handle_failure(stop);
  active_wait_.reset();
}

void Watchdog::check_deadline(const std::shared_ptr<Entry>& entry) {
  if (std::exchange(awaited_, entry) != entry) {
    awaited_for_ = {};
    active_wait_.reset();
  }
  if (!entry) return;
  // The host runs ahead, so a `LongWait` may end before the work that it was meant for.
  entry->limit = std::max(entry->limit, job_.timeouts.limit());
  entry->overdue = std::max(entry->overdue, job_.timeouts.overdue());
  const Duration waited = awaited_for_.read();
  // A busy device is some way behind in every step, which is no reason to ask the other ranks.
  if (waited < std::min(entry->overdue, entry->limit / 2) / 2) return;

  if (!active_wait_) {
    active_wait_.emplace(job_.hang_detector,
                         Wait{.group = entry->backend->ranks().id(),
                              .call = entry->call.describe() + ", on the GPU"},
                         entry->backend->ranks().members(), entry->call.describe());
  }
  std::ignore = active_wait_->poll(waited, waited >= entry->overdue);
  if (waited < entry->limit) return;
  job_.device_failure.set(fmt::format(
      "{} timed out: waited {:g} s for {} to end on the GPU.\n{}If no rank is missing, test the "
      "GPUs' link with `lockstep doctor`. To allow more time, use {}.",
      entry->backend->name(), seconds_in(entry->limit), entry->call.describe(),
      active_wait_->overview(), job_.timeouts.remedy));
}

void Watchdog::handle_failure(const std::stop_token& stop) {
  const DeviceFailure& failure = job_.device_failure;
  Stopwatch since_failure;
  while (!failure.was_thrown()) {
    if (stop.stop_requested()) return;
    if (since_failure.read() >= kTimeToThrow) {
      exit_with_error(
          CommunicationError(fmt::format("rank {}: {}", process_rank, failure.reason())));
    }
    // The other ranks would otherwise report this one as missing.
    if (active_wait_) std::ignore = active_wait_->poll(awaited_for_.read(), false);
    std::this_thread::sleep_for(kPollInterval);
  }
  backends_.abort();
}

}  // namespace lockstep::detail
