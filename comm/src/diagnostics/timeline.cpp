#include "comm/src/diagnostics/timeline.h"

#include <unistd.h>

#include <ATen/record_function.h>

#include "comm/internal/profiling.h"
#include "comm/internal/streams.h"

namespace lockstep::detail {
namespace {

constexpr std::size_t kMostSteps = 10'000;
constexpr std::size_t kMostIntervals = 50'000;
/// More than a GPU's queue holds. Only a span that does not end can hold up this many.
constexpr std::size_t kMostPending = 10'000;
/// CUDA gives the time between events as a float, which is too coarse for long ones.
constexpr double kLongestAnchoring = 1;
/// Its name differs between LibTorch's releases.
constexpr c10::EventFlag kWithTiming{1};

/// PyTorch marks a loader's wait and an optimizer's step for its profiler, in any script.
struct Observation : at::ObserverContext {
  std::optional<Span> loading;
};

bool is_optimizer_step(const at::RecordFunction& range) {
  return std::string_view(range.name()).starts_with("Optimizer.step#");
}

/// One optimizer may wrap another.
thread_local int optimizer_depth = 0;

std::unique_ptr<at::ObserverContext> on_range_begin(const at::RecordFunction& range) {
  if (is_optimizer_step(range)) ++optimizer_depth;
  // Another thread that loads does so ahead of time.
  if (!std::string_view(range.name()).starts_with("enumerate(DataLoader)") || gettid() != getpid())
    return nullptr;
  auto observation = std::make_unique<Observation>();
  observation->loading.emplace(Span::loading, "the next batch");
  return observation;
}

void on_range_end(const at::RecordFunction& range, at::ObserverContext* context) {
  if (context != nullptr) static_cast<Observation*>(context)->loading.reset();
  if (is_optimizer_step(range) && --optimizer_depth == 0)
    timeline.load()->end_step(/*weight=*/0, /*is_explicit=*/false);
}

bool has_passed(const Moment& moment) {
  return !moment.on_device || moment.on_device->query();
}

template <class Item>
void keep_newest(std::deque<Item>& items, Item item, std::size_t most) {
  if (items.size() == most) items.pop_front();
  items.push_back(std::move(item));
}

}  // namespace

// Where the GPU has failed, the program's own next use of it is to say so.
// NOLINTBEGIN(bugprone-empty-catch)

void Span::begin(Kind kind, std::string_view name, const CallSite* site, double amount) noexcept {
  Timeline& line = *timeline;
  if ((kind <= blocked && is_background_thread) || !line.process_.is_this_one()) return;
  const std::scoped_lock lock(line.mutex_);
  if (line.pending_.size() >= (kind == end_of_step ? 2 : 1) * kMostPending) return;
  try {
    record_ = &line.pending_.emplace_back(
        Interval{kind, std::string(name), site != nullptr ? std::optional(*site) : std::nullopt,
                 amount},
        line.now(kind));
  } catch (const c10::Error&) {
  }
}

void Span::end() noexcept {
  Timeline& line = *timeline;
  try {
    const std::scoped_lock lock(line.mutex_);
    record_->end = line.now(record_->interval.kind);
  } catch (const c10::Error&) {
  }
  line.catch_up();
}

void Timeline::catch_up() {
  try {
    const std::scoped_lock lock(mutex_);
    read_passed();
  } catch (const c10::Error&) {
  }
}

// NOLINTEND(bugprone-empty-catch)

Timeline& Timeline::start(c10::Device device, Clock::time_point origin) {
  static Timeline* const only = [&] {
    timeline = new Timeline(device, origin);
    at::addGlobalCallback(at::RecordFunctionCallback(on_range_begin, on_range_end)
                              .scopes({at::RecordScope::USER_SCOPE}));
    return timeline.load();
  }();
  return *only;
}

Timeline::Timeline(c10::Device device, Clock::time_point origin)
    : device_(device), origin_(origin), anchor_(now(Span::end_of_step)) {
  if (anchor_.on_device) anchor_.on_device->synchronize();
  anchor_seconds_ = start_ = step_start_ = accounted_ = seconds_in(Clock::now() - origin_);
}

Moment Timeline::now(Span::Kind kind) const {
  Moment moment{Clock::now()};
  if (!device_.is_cpu() && kind != Span::transfer_on_host) {
    moment.on_device.emplace(device_.type(), kWithTiming).record(current_stream(device_));
  }
  return moment;
}

double Timeline::seconds_at(const Moment& moment) const {
  if (!moment.on_device) return seconds_in(moment.on_host - origin_);
  return anchor_seconds_ + anchor_.on_device->elapsedTime(*moment.on_device) / 1e3;
}

void Timeline::end_step(double weight, bool is_explicit) {
  if (has_explicit_steps_ && !is_explicit) return;
  if (is_explicit) has_explicit_steps_ = true;
  const Span span(Span::end_of_step, "step", nullptr, weight);
  ++steps_ended_;
}

void Timeline::read_passed() {
  for (; !pending_.empty(); pending_.pop_front()) {
    Span::Record& span = pending_.front();
    if (!span.end || !has_passed(*span.end) || !has_passed(span.begin)) return;
    const double begin = span.interval.begin = seconds_at(span.begin);
    span.interval.end = seconds_at(*span.end);
    account(std::move(span.interval));
    if (span.begin.on_device && begin > anchor_seconds_ + kLongestAnchoring) {
      anchor_ = std::move(span.begin);
      anchor_seconds_ = begin;
    }
  }
}

void Timeline::account(Interval interval) {
  const auto add = [&](double StepTimes::* part, double amount) {
    whole_.*part += amount;
    current_.*part += amount;
  };
  if (interval.kind == Span::end_of_step) {
    interval.end = accounted_ = std::max(accounted_, interval.end);
    interval.begin = std::exchange(step_start_, interval.end);
    current_.seconds = interval.end - interval.begin;
    current_.weight = interval.amount;
    if (current_.number > 0) keep_newest(steps_, current_, kMostSteps);
    current_ = {.number = current_.number + 1};
  } else if (interval.kind > Span::blocked) {
    add(&StepTimes::transferring, interval.end - interval.begin);
    add(&StepTimes::bytes, interval.amount);
  } else {
    // Of these spans, only a fetch has an amount.
    current_.tokens = std::max(current_.tokens, interval.amount);
    whole_.tokens = std::max(whole_.tokens, interval.amount);
    interval.begin = std::max(interval.begin, accounted_);
    if (interval.end <= interval.begin) return;
    accounted_ = interval.end;
    constexpr std::array kParts{&StepTimes::loading, &StepTimes::fetching, &StepTimes::waiting,
                                &StepTimes::blocked};
    add(kParts.at(interval.kind), interval.end - interval.begin);
  }
  keep_newest(intervals_, std::move(interval), kMostIntervals);
}

RankTimes Timeline::times() const {
  const std::scoped_lock lock(mutex_);
  RankTimes times{whole_};
  times.front().seconds = seconds_in(Clock::now() - origin_) - start_;
  times.insert(times.end(), steps_.begin(), steps_.end());
  return times;
}

std::deque<Interval> Timeline::intervals() const {
  const std::scoped_lock lock(mutex_);
  return intervals_;
}

void profile_fetch(std::int64_t tokens, const std::function<void()>& fetch) {
  const Span span(Span::fetching, "a weight", nullptr, static_cast<double>(tokens));
  fetch();
}

void end_profiled_step(double weight) {
  if (Timeline* const measured = timeline) measured->end_step(weight, /*is_explicit=*/true);
}

std::int64_t count_profiled_steps(c10::Device device) {
  return Timeline::start(device).steps_ended();
}

RankTimes profiled_times(c10::Device device) {
  return Timeline::start(device).times();
}

}  // namespace lockstep::detail
