#include "comm/internal/launcher/profile_summary.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>

#include <fmt/format.h>

#include "comm/internal/text.h"

namespace lockstep::detail {
namespace {

/// A loss of less than this part of a step is not worth a remedy.
constexpr double kNotable = 0.15;
/// A rank stands out if it has this part of the blame. Steps need not be alike, as with two
/// optimizers.
constexpr double kUsually = 0.75;

/// One step's times on each rank.
using Step = std::vector<StepTimes>;

std::vector<Step> common_steps(const std::vector<RankTimes>& ranks) {
  std::map<double, Step> by_number;
  for (const RankTimes& rank : ranks) {
    for (auto step = rank.begin() + 1; step != rank.end(); ++step)
      by_number[step->number].push_back(*step);
  }
  std::vector<Step> steps;
  for (auto& [number, step] : by_number) {
    if (step.size() == ranks.size()) steps.push_back(std::move(step));
  }
  return steps;
}

/// The last rank to arrive waits for no other, so the least time that any was blocked is that of
/// the communication, and what the others have beyond it is waiting. Returns each rank's blame: the
/// others' waiting in the steps in which it was the last.
std::vector<double> take_means(const std::vector<Step>& steps, Profile& profile) {
  std::vector<double> blame(profile.ranks.size());
  const double weight = 1 / static_cast<double>(steps.size());
  double bytes = 0;
  double transferring = 0;
  for (const Step& step : steps) {
    const double communication = std::ranges::min(step, {}, &StepTimes::blocked).blocked;
    for (std::size_t rank = 0; rank < step.size(); ++rank) {
      const StepTimes& own = step[rank];
      RankProfile& mean = profile.ranks[rank];
      mean.compute += weight * std::max(own.busy() - own.loading - own.fetching, 0.0);
      mean.loading += weight * own.loading;
      mean.fetching += weight * own.fetching;
      mean.waiting += weight * (own.waiting + own.blocked - communication);
      mean.communication += weight * communication;
      profile.step_seconds += weight * own.seconds / static_cast<double>(step.size());
    }
    const auto held_up = [](const StepTimes& own) { return own.waiting + own.blocked; };
    const auto last = std::ranges::min_element(step, {}, held_up);
    profile.ranks[last - step.begin()].arrives_last += weight;
    blame[last - step.begin()] += held_up(std::ranges::max(step, {}, held_up)) - held_up(*last);
    const StepTimes fastest = std::ranges::min(step, {}, &StepTimes::transferring);
    bytes += fastest.bytes;
    transferring += fastest.transferring;
  }
  profile.bytes_per_second = transferring > 0 ? bytes / transferring : 0;
  return blame;
}

std::string duration(double seconds) {
  return seconds < 1 ? fmt::format("{:.3g} ms", std::min(seconds * 1e3, 999.0))
                     : fmt::format("{:.2f} s", seconds);
}

/// The candidates for the bottleneck, with the seconds that each costs a step.
class Diagnosis {
 public:
  Diagnosis(const Profile& profile, std::vector<double> blame, double tokens)
      : profile_(profile),
        tokens_(tokens),
        blame_(std::move(blame)),
        last_(static_cast<int>(std::ranges::max_element(blame_) - blame_.begin())),
        late_(profile.ranks[last_]),
        least_waiting_(std::ranges::min(profile.ranks, {}, &RankProfile::waiting).waiting),
        lead_(std::ranges::max(profile.ranks, {}, &RankProfile::waiting).waiting - late_.waiting),
        least_loading_(std::ranges::min(profile.ranks, {}, &RankProfile::loading).loading) {}

  /// Those that the others usually wait for, if that takes notably long.
  [[nodiscard]] std::vector<int> slow_ranks() const {
    if (!is_notable(lead_)) return {};
    if (is_to_blame({last_})) return {last_};
    std::vector<int> slow;
    for (int rank = 0; rank < std::ssize(profile_.ranks); ++rank) {
      if (profile_.ranks[rank].waiting < late_.waiting + lead_ / 2) slow.push_back(rank);
    }
    return is_to_blame(slow) ? slow : std::vector<int>();
  }

  [[nodiscard]] Bottleneck bottleneck() const {
    const bool is_loading = late_.loading - least_loading_ > lead_ / 2;
    const std::array<std::pair<double, Bottleneck>, 5> losses{
        {{slow_ranks().empty() ? 0 : lead_,
          is_loading ? Bottleneck::loader : Bottleneck::slow_rank},
         {least_loading_, Bottleneck::loader},
         {late_.communication, Bottleneck::link},
         {least_waiting_, Bottleneck::uneven_steps},
         {late_.fetching, Bottleneck::weights}}};
    const auto [seconds, cause] = std::ranges::max(losses);
    return is_notable(seconds) ? cause : Bottleneck::none;
  }

  [[nodiscard]] std::string advice() const {
    switch (bottleneck()) {
      case Bottleneck::slow_rank:
        return fmt::format(
            "{}. Give it fewer rows, with Sampler's `shares` or `balance`, or take its other work "
            "from it.",
            lateness());
      case Bottleneck::loader:
        return fmt::format("{}. Give the loader more workers, or prepare the data ahead.",
                           !slow_ranks().empty() && lead_ > least_loading_
                               ? lateness() + ", since it waits for its data"
                               : "Waiting for data takes " + part_of_step(least_loading_));
      case Bottleneck::link:
        return link_advice();
      case Bottleneck::uneven_steps:
        return fmt::format(
            "Each rank waits for others for at least {}, but not for the same one. Make the ranks' "
            "batches alike, as with Sampler's `lengths`, and stop other work on the machine.",
            part_of_step(least_waiting_));
      case Bottleneck::weights:
        return weights_advice();
      case Bottleneck::none:
        break;
    }
    return fmt::format("Nothing stands out: compute takes {}.", part_of_step(late_.compute));
  }

 private:
  [[nodiscard]] bool is_notable(double seconds) const {
    return seconds > kNotable * profile_.step_seconds;
  }

  [[nodiscard]] bool is_to_blame(const std::vector<int>& ranks) const {
    double theirs = 0;
    for (const int rank : ranks) theirs += blame_[rank];
    return theirs >= kUsually * std::reduce(blame_.begin(), blame_.end());
  }

  [[nodiscard]] double part_as_last(const std::vector<int>& ranks) const {
    double part = 0;
    for (const int rank : ranks) part += profile_.ranks[rank].arrives_last;
    return part;
  }

  [[nodiscard]] std::string part_of_step(double seconds) const {
    return fmt::format("{:.0f}% of {}", 100 * seconds / profile_.step_seconds,
                       profile_.steps > 0 ? "a step" : "the run");
  }

  [[nodiscard]] std::string lateness() const {
    const std::vector<int> slow = slow_ranks();
    if (profile_.steps == 0)
      return fmt::format("The others wait {} for rank {}", duration(lead_), last_);
    return fmt::format(
        "{} arrives last in {:.0f}% of steps, by {}",
        slow.size() == 1 ? fmt::format("Rank {}", slow.front()) : "One of " + describe_ranks(slow),
        100 * part_as_last(slow), duration(lead_));
  }

  [[nodiscard]] std::string link_advice() const {
    const std::string fact =
        fmt::format("Communication takes {} at {:.2g} GB/s", part_of_step(late_.communication),
                    profile_.bytes_per_second / 1e9);
    if (profile_.steps == 0) return fact + ". Send less, or overlap it by asynchronous calls.";
    const double pass = std::max(profile_.step_seconds - late_.communication, 0.0);
    const auto efficiency = [&](int passes) {
      return passes * pass / (passes * pass + late_.communication);
    };
    int passes = 2;
    while (passes < 64 && efficiency(passes) < 1 - kNotable) passes *= 2;
    return fmt::format(
        "{}; accumulating {} passes would make {} ranks {:.1f}× one. On GPUs, `lockstep doctor` "
        "may find a faster link.",
        fact, passes, profile_.ranks.size(),
        efficiency(passes) * static_cast<double>(profile_.ranks.size()));
  }

  /// The copies take as long for any number of tokens, and compute grows with the tokens.
  [[nodiscard]] std::string weights_advice() const {
    const double factor = 1 + late_.fetching / std::max(late_.compute, 1e-9);
    return fmt::format(
        "Waiting for offloaded weights takes {}, {}. Passes of {} would hide that; so would a "
        "larger max_device_bytes.",
        duration(late_.fetching), part_of_step(late_.fetching),
        tokens_ > 0 ? fmt::format("about {:.0f} tokens on each rank, in place of {:.0f},",
                                  factor * tokens_, tokens_)
                    : fmt::format("{:.1f} times the tokens", factor));
  }

  const Profile& profile_;
  double tokens_;
  std::vector<double> blame_;
  /// The rank with the most blame, and by how much.
  int last_;
  const RankProfile& late_;
  double least_waiting_;
  double lead_;
  double least_loading_;
};

std::string table_of(const Profile& profile) {
  std::string text = profile.steps > 0 ? fmt::format("The mean of {} steps", profile.steps)
                                       : std::string("The whole run");
  text += fmt::format(" takes {}.\n", duration(profile.step_seconds));
  constexpr std::string_view kRow = "{:>4}{:>11}{:>11}{:>11}{:>15}{}\n";
  const bool offloads = std::ranges::max(profile.ranks, {}, &RankProfile::fetching).fetching > 0;
  const auto if_offloads = [&](std::string_view cell) {
    return offloads ? fmt::format("{:>11}", cell) : "";
  };
  text += fmt::format(kRow, "rank", "compute", "loading", "waiting", "communication",
                      if_offloads("fetching"));
  const auto cell = [&](double seconds) {
    return profile.step_seconds < 10 ? fmt::format("{:.2f} ms", seconds * 1e3)
                                     : fmt::format("{:.1f} s", seconds);
  };
  int number = 0;
  for (const RankProfile& rank : profile.ranks) {
    text += fmt::format(kRow, number++, cell(rank.compute), cell(rank.loading), cell(rank.waiting),
                        cell(rank.communication), if_offloads(cell(rank.fetching)));
  }
  return text + profile.advice + '\n';
}

}  // namespace

Profile summarize(const std::vector<RankTimes>& ranks) {
  std::vector<Step> steps = common_steps(ranks);
  Profile profile;
  profile.steps = std::ssize(steps);
  profile.ranks.resize(ranks.size());
  if (steps.empty()) {
    steps.emplace_back();
    for (const RankTimes& rank : ranks) steps.front().push_back(rank.front());
  }
  double tokens = 0;
  for (const Step& step : steps) tokens += step.front().tokens / static_cast<double>(steps.size());
  const Diagnosis diagnosis(profile, take_means(steps, profile), tokens);
  if (const std::vector slow = diagnosis.slow_ranks(); slow.size() == 1)
    profile.slowest_rank = slow.front();
  profile.bottleneck = diagnosis.bottleneck();
  profile.advice = diagnosis.advice();
  profile.table = table_of(profile);
  return profile;
}

std::string_view name_of(Bottleneck bottleneck) {
  constexpr std::array kNames{"none", "slow_rank", "loader", "link", "uneven_steps", "weights"};
  return kNames.at(static_cast<std::size_t>(bottleneck));
}

}  // namespace lockstep::detail
