#include "comm/src/diagnostics/hang_detector.h"

#include <algorithm>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "comm/src/ordering/worker.h"
#include "comm/src/util/text.h"

namespace lockstep::detail {

using namespace std::chrono_literals;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Wait, group, call, is_check, blocks_rank, is_final, is_overdue,
                                   seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankReport, checks, waits)

struct RollCall::Question {
  static constexpr int kSubject = 0;
  std::string overview;
  std::string deadlock;
  std::set<std::pair<GroupId, std::uint64_t>> hopeless_checks;
  /// The ranks whose last calls are wanted.
  std::vector<int> missing;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Question, overview, deadlock, hopeless_checks, missing)
};

struct RollCall::Answer {
  static constexpr int kSubject = 1;
  RankReport report;
  std::map<int, std::string> sightings;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Answer, report, sightings)
};

namespace {

constexpr auto kMailInterval = 20ms;
constexpr auto kQuestionInterval = 250ms;
/// A rank that was waiting counts as missing after this long without an answer.
constexpr auto kAnswerTime = 700ms;
/// Ranks that start to wait together do not start to ask together.
constexpr auto kHeadStart = 10ms;
constexpr std::size_t kMostRetired = 64;
constexpr std::size_t kMostMissingLines = 4;

template <class Message>
void post(Mailbox& mailbox, int rank, const Message& message) {
  mailbox.send(rank, Message::kSubject, nlohmann::json::to_msgpack(message));
}

}  // namespace

RollCall::Attendance::Attendance(RollCall& roll, Wait wait, std::span<const int> members,
                                 std::string previous_call)
    : roll_(roll),
      wait_(std::move(wait)),
      members_(members),
      previous_call_(std::move(previous_call)) {
  const std::scoped_lock lock(roll_.mutex_);
  roll_.attending_.push_back(this);
}

RollCall::Attendance::~Attendance() {
  const std::scoped_lock lock(roll_.mutex_);
  roll_.attending_.remove(this);
  if (!roll_.attending_.empty()) return;
  roll_.is_asking_ = false;
  roll_.overview_.clear();
  roll_.reports_.clear();
  roll_.sightings_.clear();
  roll_.next_warning_seconds_ = 0;
}

std::string RollCall::Attendance::keep_up(Clock::duration waited, bool is_overdue) {
  const std::scoped_lock lock(roll_.mutex_);
  wait_.seconds = std::chrono::duration<double>(waited).count();
  wait_.is_overdue = is_overdue;
  if (Clock::now() >= roll_.next_mail_) {
    roll_.next_mail_ = Clock::now() + kMailInterval;
    roll_.read_mail();
    roll_.ask_if_due(*this, waited);
  }
  if (roll_.deadlock_.empty() || !wait_.is_check) return {};
  const std::uint64_t check = std::ranges::find(roll_.tallies_, wait_.group, &Tally::group)->checks;
  return roll_.hopeless_checks_.contains({wait_.group, check}) ? roll_.deadlock_ : "";
}

std::string RollCall::Attendance::overview() const {
  const std::scoped_lock lock(roll_.mutex_);
  return roll_.overview_;
}

RollCall::RollCall(const MpiComm& ranks, const MpiComm& machine)
    : rank_(ranks.rank()), size_(ranks.size()), whereabouts_(ranks, machine), mailbox_(ranks) {}

RollCall::Tally& RollCall::enrol(GroupId group) {
  const std::scoped_lock lock(mutex_);
  return tallies_.emplace_back(group);
}

void RollCall::retire(Tally& tally) {
  const std::scoped_lock lock(mutex_);
  tally.is_retired = true;
  if (std::cmp_greater(std::ranges::count_if(tallies_, &Tally::is_retired), kMostRetired)) {
    tallies_.erase(std::ranges::find_if(tallies_, &Tally::is_retired));
  }
}

RankReport RollCall::own_report() const {
  // First, since a background task that is over by now has raised its tally by now.
  const bool has_background_work = Worker::any_busy();
  RankReport report;
  for (const Tally& tally : tallies_) report.checks[tally.group] = tally.checks;
  for (const Attendance* attendance : attending_) {
    report.waits.push_back(attendance->wait_);
    if (has_background_work) report.waits.back().blocks_rank = false;
  }
  return report;
}

void RollCall::read_mail() {
  while (const std::optional<Mailbox::Letter> letter = mailbox_.receive()) {
    const auto message = nlohmann::json::from_msgpack(letter->bytes);
    if (letter->subject == Question::kSubject) {
      answer(letter->sender, message.get<Question>());
      continue;
    }
    auto [report, sightings] = message.get<Answer>();
    unanswered_.erase(letter->sender);
    if (!is_asking_) continue;
    reports_[letter->sender] = std::move(report);
    for (auto& [rank, call] : sightings) sightings_[rank] = std::move(call);
  }
}

void RollCall::answer(int asker, const Question& question) {
  Answer reply{.report = own_report(), .sightings = {}};
  for (const int rank : question.missing) {
    if (const auto call = whereabouts_.last_call_of(rank)) reply.sightings[rank] = *call;
  }
  post(mailbox_, asker, reply);
  if (!question.deadlock.empty()) {
    deadlock_ = question.deadlock;
    hopeless_checks_ = question.hopeless_checks;
  }
  // Of two ranks that ask, the higher gives way.
  if (is_asking_ && rank_ < asker) return;
  is_asking_ = false;
  reports_.clear();
  next_question_ = Clock::now() + 3 * kQuestionInterval;
  overview_ = question.overview;
}

void RollCall::ask_if_due(const Attendance& asker, Clock::duration waited) {
  const auto place = std::ranges::find(asker.members_, rank_) - asker.members_.begin();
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
    reports_[rank_] = own_report();
    if (const RankReports stuck = hopeless(reports_); !stuck.empty()) {
      question.deadlock = deadlock_ = explain_deadlock(stuck, reports_);
      for (const auto& [rank, report] : stuck) {
        for (const Wait& wait : report.waits) {
          hopeless_checks_.emplace(wait.group, report.checks.at(wait.group));
        }
      }
      question.hopeless_checks = hopeless_checks_;
    }
    question.missing = missing_for(asker);
    overview_ = describe_waits(reports_, reports_) + describe_missing(asker, question.missing);
    question.missing.resize(std::min(question.missing.size(), kMostMissingLines));
    warn_if_due();
  }
  question.overview = overview_;
  for (int rank = 0; rank < size_; ++rank) {
    // One open question is enough for a rank that is busy: it will answer when it next waits.
    if (rank != rank_ && unanswered_.emplace(rank, Clock::now()).second)
      post(mailbox_, rank, question);
  }
}

std::vector<int> RollCall::missing_for(const Attendance& asker) const {
  const bool in_one_group = std::ranges::all_of(reports_, [&](const auto& entry) {
    return std::ranges::all_of(entry.second.waits,
                               [&](const Wait& wait) { return wait.group == asker.wait_.group; });
  });
  std::vector<int> missing;
  for (int rank = 0; rank < size_; ++rank) {
    const bool matters = !in_one_group || std::ranges::binary_search(asker.members_, rank);
    if (matters && !reports_.contains(rank)) missing.push_back(rank);
  }
  return missing;
}

std::string RollCall::describe_missing(const Attendance& asker, std::vector<int> ranks) const {
  std::string text;
  for (std::size_t line = 0; line < kMostMissingLines && !ranks.empty(); ++line) {
    const int rank = ranks.front();
    ranks.erase(ranks.begin());
    std::string seen = whereabouts_.last_call_of(rank).value_or("");
    if (seen.empty() && sightings_.contains(rank)) seen = sightings_.at(rank);
    if (seen.empty() && std::ranges::binary_search(asker.members_, rank))
      seen = asker.previous_call_;
    text += fmt::format("  rank {}, on {}, is missing{}\n", rank, whereabouts_.host_of(rank),
                        seen.empty() ? "" : "; it was last seen in " + seen);
  }
  return ranks.empty() ? text : text + fmt::format("  also missing: {}\n", describe_ranks(ranks));
}

void RollCall::warn_if_due() {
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
                  "lockstep::LongWait.",
                  longest, overview_));
}

}  // namespace lockstep::detail
