#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>

#include <c10/core/Event.h>

#include <lockstep/call_site.h>

#include "comm/internal/launcher/profile_summary.h"
#include "comm/internal/owner_process.h"
#include "comm/src/util/polling.h"

namespace lockstep::detail {

class Timeline;

/// This process's, from when something has asked for it. It is never destroyed.
inline std::atomic<Timeline*> timeline = nullptr;

/// Puts its lifetime on the timeline, if there is one.
class Span {
 public:
  /// The first four are time that the program loses, so they count only on its own threads.
  enum Kind {
    loading,
    fetching,
    waiting,
    blocked,
    transfer_on_host,
    transfer_on_device,
    end_of_step
  };

  /// `amount` is a transfer's bytes, a fetch's tokens, or a step's weight.
  Span(Kind kind, std::string_view name, const CallSite* site = nullptr, double amount = 0) {
    if (timeline.load(std::memory_order_acquire) != nullptr) begin(kind, name, site, amount);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (record_ != nullptr) end();
  }

  /// What the timeline keeps of a span until it has read the moments.
  struct Record;

 private:
  void begin(Kind kind, std::string_view name, const CallSite* site, double amount) noexcept;
  void end() noexcept;

  Record* record_ = nullptr;
};

/// A moment on the host, or on the device's current stream.
struct Moment {
  std::chrono::steady_clock::time_point on_host{};
  std::optional<c10::Event> on_device{};
};

/// A span as the profile shows it.
struct Interval {
  Span::Kind kind;
  std::string name;
  std::optional<CallSite> site;
  double amount;
  /// In seconds from the timeline's origin, once the span's moments have been read.
  double begin = 0;
  double end = 0;
};

struct Span::Record {
  Interval interval;
  Moment begin;
  std::optional<Moment> end{};
};

/// Measures where a rank's time goes, in bounded memory. With a GPU, a span is the time between two
/// events on the current stream, which are read once the GPU has passed them.
class Timeline {
 public:
  using Clock = std::chrono::steady_clock;

  /// Returns this process's, which it starts if there is none. That waits for the device once.
  static Timeline& start(c10::Device device, Clock::time_point origin = Clock::now());

  /// After the first end that `is_explicit`, an optimizer's step no longer counts as an end.
  void end_step(double weight, bool is_explicit);

  [[nodiscard]] std::int64_t steps_ended() const { return steps_ended_; }
  /// Reads the events that the GPU has passed. The next two give only what has been read, so that
  /// they need no CUDA at the exit.
  void catch_up();
  [[nodiscard]] RankTimes times() const;
  /// The newest ones, in the order of their beginnings. Those of the program never overlap.
  [[nodiscard]] std::deque<Interval> intervals() const;

 private:
  friend class Span;

  Timeline(c10::Device device, Clock::time_point origin);

  [[nodiscard]] Moment now(Span::Kind kind) const;
  [[nodiscard]] double seconds_at(const Moment& moment) const;
  /// Need the mutex.
  void read_passed();
  void account(Interval interval);

  c10::Device device_;
  Clock::time_point origin_;
  OwnerProcess process_;
  std::atomic<bool> has_explicit_steps_ = false;
  std::atomic<std::int64_t> steps_ended_ = 0;

  mutable std::mutex mutex_;
  std::deque<Span::Record> pending_;
  /// An event whose time is known.
  Moment anchor_;
  double anchor_seconds_ = 0;
  double start_ = 0;
  double step_start_ = 0;
  /// Up to here, the program's time has been accounted for.
  double accounted_ = 0;
  StepTimes whole_;
  StepTimes current_;
  std::deque<StepTimes> steps_;
  std::deque<Interval> intervals_;
};

}  // namespace lockstep::detail
