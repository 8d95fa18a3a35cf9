#pragma once

#include <atomic>
#include <deque>
#include <functional>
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

  Span(Kind kind, std::string_view name, const CallSite& site, std::int64_t bytes = 0) {
    if (timeline.load(std::memory_order_acquire) != nullptr) begin(kind, name, &site, bytes);
  }
  Span(Kind kind, std::string_view name) {
    if (timeline.load(std::memory_order_acquire) != nullptr) begin(kind, name, nullptr, 0);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (record_ != nullptr) end();
  }

 private:
  friend class Timeline;
  struct Record;

  void begin(Kind kind, std::string_view name, const CallSite* site, std::int64_t bytes) noexcept;
  void end() noexcept;

  Record* record_ = nullptr;
};

/// A moment on the host, or on the device's current stream.
struct Moment {
  std::chrono::steady_clock::time_point on_host{};
  std::optional<c10::Event> on_device{};
};

struct Span::Record {
  Kind kind;
  std::string name;
  std::optional<CallSite> site;
  std::int64_t bytes;
  Moment begin;
  std::optional<Moment> end{};
  double weight = 0;
  double tokens = 0;
};

/// Measures where a rank's time goes, in bounded memory. With a GPU, a span is the time between two
/// events on the current stream, which are read once the GPU has passed them.
class Timeline {
 public:
  using Clock = std::chrono::steady_clock;

  /// A finished span, in seconds from the origin.
  struct Interval {
    Span::Kind kind;
    std::string name;
    std::optional<CallSite> site;
    std::int64_t bytes;
    double begin;
    double end;
  };

  /// Returns this process's, which it starts if there is none. That waits for the device once.
  static Timeline& start(c10::Device device, Clock::time_point origin = Clock::now());

  /// Once this has been called, an optimizer's step no longer counts as the end of a step.
  void end_step(double weight);
  void end_optimizer_step();
  /// See `profile_fetch`.
  static void time_fetch(std::int64_t tokens, const std::function<void()>& fetch);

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
  void mark_step(double weight);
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
