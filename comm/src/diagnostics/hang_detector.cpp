#include "comm/src/diagnostics/hang_detector.h"

#include <algorithm>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "comm/internal/text.h"
#include "comm/src/util/polling.h"

namespace lockstep {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Error::Details, kind, ranks, cause)
}

namespace lockstep::detail {

using namespace std::chrono_literals;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Wait, group, call, is_check, blocks_rank, is_final, is_overdue,
                                   seconds, peer)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankReport, checks, waits)

struct HangDetector::Question {
  std::string overview;
  Error::Details deadlock;
  std::set<std::pair<GroupId, std::uint64_t>> deadlocked_checks;
  /// The ranks whose last calls are wanted.
  std::vector<int> missing;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Question, overview, deadlock, deadlocked_checks, missing)
};

struct HangDetector::Answer {
  RankReport report;
  std::map<int, std::string> reported_calls;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Answer, report, reported_calls)
};

namespace {

constexpr auto kReadInterval = 20ms;
constexpr auto kQuestionInterval = 250ms;
/// A rank that was waiting counts as missing after this long without an answer.
constexpr auto kAnswerTime = 700ms;
/// Ranks that start to wait together do not start to ask together.
constexpr auto kHeadStart = 10ms;
constexpr auto kTimeForLauncher = 2s;
constexpr std::size_t kMostRemoved = 64;
constexpr std::size_t kMostMissingLines = 4;

void post(const Bootstrap& ranks, int rank, const nlohmann::json& message) {
  std::string bytes;
  nlohmann::json::to_msgpack(message, bytes);
  ranks.send(rank, std::move(bytes));
}

}  // namespace

HangDetector::ActiveWait::ActiveWait(HangDetector& detector, Wait wait,
                                     std::span<const int> members, std::string previous_call)
    : detector_(detector),
      wait_(std::move(wait)),
      members_(members),
      previous_call_(std::move(previous_call)) {
  const std::scoped_lock lock(detector_.mutex_);
  detector_.active_waits_.push_back(this);
}

HangDetector::ActiveWait::~ActiveWait() {
  const std::scoped_lock lock(detector_.mutex_);
  detector_.active_waits_.remove(this);
  if (!detector_.active_waits_.empty()) return;
  detector_.is_asking_ = false;
  detector_.overview_.clear();
  detector_.reports_.clear();
  detector_.reported_calls_.clear();
  detector_.next_warning_seconds_ = 0;
}

std::optional<Error::Details> HangDetector::ActiveWait::poll(Duration waited, bool is_overdue) {
  const std::scoped_lock lock(detector_.mutex_);
  wait_.seconds = seconds_in(waited);
  wait_.is_overdue = is_overdue;
  if (Clock::now() >= detector_.next_read_) {
    detector_.next_read_ = Clock::now() + kReadInterval;
    detector_.read_messages();
    detector_.ask_if_due(*this, waited);
  }
  if (waited >= next_look_) {
    // Only on the second look, since most launchers end the job at once, and know the cause.
    next_look_ = waited + kTimeForLauncher;
    const std::optional<int> ended = detector_.last_calls_.find_ended(
        detector_.ranks_end_apart ? members_ : std::span<const int>());
    if (std::exchange(has_seen_end_, ended.has_value()) && ended) {
      return Error::Details{
          .kind = Error::Kind::early_exit,
          .ranks = {*ended},
          .cause =
              fmt::format("rank {}, on {}, has ended while rank {} waits in {}; it was last seen "
                          "in {}. Its own output, or its exit status, says why.",
                          *ended, detector_.last_calls_.host_of(*ended), detector_.ranks_.rank(),
                          wait_.call, *detector_.last_calls_.last_call_of(*ended))};
    }
  }
  if (detector_.deadlocked_checks_.empty() || !wait_.is_check) return {};
  const std::uint64_t check =
      std::ranges::find(detector_.counters_, wait_.group, &CheckCounter::group)->checks;
  if (!detector_.deadlocked_checks_.contains({wait_.group, check})) return {};
  return detector_.deadlock_;
}

std::string HangDetector::ActiveWait::overview() const {
  const std::scoped_lock lock(detector_.mutex_);
  return detector_.overview_;
}

HangDetector::HangDetector(const Bootstrap& ranks, const Bootstrap& machine)
    : last_calls_(ranks, machine), ranks_(ranks.subgroup("hangs", [](int) { return true; })) {}

HangDetector::CheckCounter& HangDetector::add_group(GroupId group) {
  const std::scoped_lock lock(mutex_);
  return counters_.emplace_back(group);
}

void HangDetector::remove_group(CheckCounter& counter) {
  const std::scoped_lock lock(mutex_);
  counter.is_removed = true;
  if (std::cmp_greater(std::ranges::count_if(counters_, &CheckCounter::is_removed), kMostRemoved)) {
    counters_.erase(std::ranges::find_if(counters_, &CheckCounter::is_removed));
  }
}

RankReport HangDetector::own_report() const {
  // First, since a background task that is over by now has raised its counter by now.
  const auto others_may_call = has_other_threads.load();
  const bool has_background_work =
      (others_may_call != nullptr && others_may_call()) || runnable_threads > 1;
  RankReport report;
  for (const CheckCounter& counter : counters_) report.checks[counter.group] = counter.checks;
  for (const ActiveWait* active_wait : active_waits_) {
    report.waits.push_back(active_wait->wait_);
    if (has_background_work) report.waits.back().blocks_rank = false;
  }
  return report;
}

void HangDetector::read_messages() {
  while (const std::optional<Mailbox::Message> received = ranks_.receive()) {
    const auto message = nlohmann::json::from_msgpack(received->bytes);
    if (message.contains("overview")) {
      answer(received->sender, message.get<Question>());
      continue;
    }
    auto [report, reported_calls] = message.get<Answer>();
    unanswered_.erase(received->sender);
    if (!is_asking_) continue;
    reports_[received->sender] = std::move(report);
    for (auto& [rank, call] : reported_calls) reported_calls_[rank] = std::move(call);
  }
}

void HangDetector::answer(int asker, const Question& question) {
  Answer reply{.report = own_report(), .reported_calls = {}};
  for (const int rank : question.missing) {
    if (const auto call = last_calls_.last_call_of(rank)) reply.reported_calls[rank] = *call;
  }
  post(ranks_, asker, reply);
  if (!question.deadlocked_checks.empty()) {
    deadlock_ = question.deadlock;
    deadlocked_checks_ = question.deadlocked_checks;
  }
  // Of two ranks that ask, the higher gives way.
  if (is_asking_ && ranks_.rank() < asker) return;
  is_asking_ = false;
  reports_.clear();
  next_question_ = Clock::now() + 3 * kQuestionInterval;
  overview_ = question.overview;
}

void HangDetector::ask_if_due(const ActiveWait& asker, Duration waited) {
  const auto place = std::ranges::find(asker.members_, ranks_.rank()) - asker.members_.begin();
  const Clock::duration turn = place * kHeadStart;
  if (waited < kQuestionInterval + turn ||
      Clock::now() < next_question_ + (is_asking_ ? 0s : turn)) {
    return;
  }
  next_question_ = Clock::now() + kQuestionInterval;

  Question question;
  if (std::exchange(is_asking_, true)) {
    for (const auto& [rank, asked] : unanswered_) {
      if (Clock::now() - asked > kAnswerTime) reports_.erase(rank);
    }
    reports_[ranks_.rank()] = own_report();
    if (const RankReports stuck = deadlocked(reports_); !stuck.empty()) {
      question.deadlock = deadlock_ = explain_deadlock(stuck, reports_);
      for (const auto& [rank, report] : stuck) {
        for (const Wait& wait : report.waits) {
          deadlocked_checks_.emplace(wait.group, report.checks.at(wait.group));
        }
      }
      question.deadlocked_checks = deadlocked_checks_;
    }
    question.missing = missing_for(asker);
    overview_ = describe_waits(reports_, reports_) + describe_missing(asker, question.missing);
    question.missing.resize(std::min(question.missing.size(), kMostMissingLines));
    warn_if_due();
  }
  question.overview = overview_;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    // One open question is enough for a rank that is busy: it will answer when it next waits.
    if (rank != ranks_.rank() && unanswered_.emplace(rank, Clock::now()).second)
      post(ranks_, rank, question);
  }
}

std::vector<int> HangDetector::missing_for(const ActiveWait& asker) const {
  const bool in_one_group = std::ranges::all_of(reports_, [&](const auto& entry) {
    return std::ranges::all_of(entry.second.waits,
                               [&](const Wait& wait) { return wait.group == asker.wait_.group; });
  });
  std::vector<int> missing;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    const bool matters = !in_one_group || std::ranges::binary_search(asker.members_, rank);
    if (matters && !reports_.contains(rank)) missing.push_back(rank);
  }
  return missing;
}

std::string HangDetector::describe_missing(const ActiveWait& asker, std::vector<int> ranks) const {
  std::string text;
  for (std::size_t line = 0; line < kMostMissingLines && !ranks.empty(); ++line) {
    const int rank = ranks.front();
    ranks.erase(ranks.begin());
    std::string seen = last_calls_.last_call_of(rank).value_or("");
    if (seen.empty() && reported_calls_.contains(rank)) seen = reported_calls_.at(rank);
    if (seen.empty() && std::ranges::binary_search(asker.members_, rank))
      seen = asker.previous_call_;
    text += fmt::format("  rank {}, on {}, is missing{}\n", rank, last_calls_.host_of(rank),
                        seen.empty() ? "" : "; it was last seen in " + seen);
  }
  return ranks.empty() ? text : text + fmt::format("  also missing: {}\n", describe_ranks(ranks));
}

void HangDetector::warn_if_due() {
  double longest = 0;
  for (const auto& [rank, report] : reports_) {
    for (const Wait& wait : report.waits) {
      if (wait.is_overdue) longest = std::max(longest, wait.seconds);
    }
  }
  if (longest <= next_warning_seconds_) return;
  next_warning_seconds_ = 4 * longest;
  notify(
      fmt::format("still waiting after {:.0f} s:\n{}If that is to be expected, declare it with "
                  "a LongWait.",
                  longest, overview_));
}

}  // namespace lockstep::detail
