#include "sharding/src/sampler/shares.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/ranges.h>

#include "comm/internal/consensus.h"
#include "comm/internal/profiling.h"

namespace lockstep::detail {
namespace {

/// Only the last few of the steps between two splits are measured, since loaders have fetched the
/// first ones' batches by the earlier split.
constexpr std::int64_t kStepsBetweenSplits = 24;
constexpr std::int64_t kMeasuredSteps = 9;

template <class Number>
std::vector<Number> one_for_each_rank(std::string_view name, const std::vector<Number>& given,
                                      int ranks, Number otherwise) {
  if (given.empty()) return std::vector(ranks, otherwise);
  const auto is_positive = [](Number number) { return number > 0 && std::isfinite(number); };
  if (std::ssize(given) == ranks && std::ranges::all_of(given, is_positive)) return given;
  throw Error(fmt::format(
      "expected a positive number for each of the {} ranks as {}, got [{}]. Correct them.", ranks,
      name, fmt::join(given, ", ")));
}

/// Of the newest steps, the one that kept this rank busy for the median time; all zeros if too few
/// have been measured.
StepTimes typical_step(RankTimes times) {
  if (std::ssize(times) <= kMeasuredSteps) return {};
  const std::span newest = std::span(times).last(kMeasuredSteps);
  std::ranges::sort(newest, {}, &StepTimes::busy);
  return newest[kMeasuredSteps / 2];
}

}  // namespace

Shares::Shares(CheckedGroup& group, std::int64_t num_samples, const SamplerOptions& options)
    : group_(group.shared_from_this()),
      whole_batch_(std::min(options.global_batch_size, num_samples)),
      least_rows_(options.min_rows_per_rank),
      most_rows_(one_for_each_rank<std::int64_t>("max_rows_per_rank", options.max_rows_per_rank,
                                                 group.size(), INT64_MAX)) {
  std::int64_t left = whole_batch_;
  for (const std::int64_t most : most_rows_) left -= std::min(left, most);
  if (left > 0 || std::ranges::min(most_rows_) < least_rows_) {
    throw Error(
        fmt::format("expected max_rows_per_rank with room for a batch of {}, and for {} on each "
                    "rank, got [{}]. "
                    "Raise them, or lower global_batch_size and accumulate.",
                    whole_batch_, least_rows_, fmt::join(most_rows_, ", ")));
  }
  const std::vector shares = one_for_each_rank("shares", options.shares, group.size(), 1.0);
  splits_[first_unused_] = {shares, deal(whole_batch_, shares)};
}

std::vector<std::int64_t> Shares::deal(std::int64_t rows, const std::vector<double>& shares) const {
  std::vector<int> ranks(shares.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::vector<int> by_share = ranks;
  std::ranges::stable_sort(by_share, std::greater(), [&](int rank) { return shares[rank]; });
  std::vector<std::int64_t> counts(ranks.size());
  std::int64_t left = rows;
  for (const int rank : by_share) {
    if (left >= least_rows_ || left == rows) left -= counts[rank] = std::min(left, least_rows_);
  }
  // The next rows go to the rank that would be done with them first. No rank can get too many from
  // a portion this small. One without any is used only once the others are full.
  while (left > 0) {
    const std::int64_t portion = std::max<std::int64_t>(left / std::ssize(ranks) / 2, 1);
    const int next = std::ranges::min(ranks, {}, [&](int rank) {
      return std::tuple(counts[rank] == most_rows_[rank], counts[rank] == 0,
                        static_cast<double>(counts[rank] + portion) / shares[rank]);
    });
    const std::int64_t given = std::min(portion, most_rows_[next] - counts[next]);
    counts[next] += given;
    left -= given;
  }
  return counts;
}

Shares::Part Shares::own_part(Position batch, std::int64_t rows) {
  const std::scoped_lock lock(mutex_);
  first_unused_ = std::max(first_unused_, {batch.first, batch.second + 1});
  const Split& split = std::prev(splits_.upper_bound(batch))->second;
  const std::vector counts = rows == whole_batch_ ? split.rows : deal(rows, split.shares);
  const auto own = counts.begin() + group_->rank();
  if (*own == 0) return {0, std::min(rows, least_rows_), /*is_filler=*/true, /*is_even=*/false};
  return {std::reduce(counts.begin(), own), *own, /*is_filler=*/false,
          std::ranges::count(counts, *own) == group_->size()};
}

std::vector<std::int64_t> Shares::rows_per_rank() {
  const std::scoped_lock lock(mutex_);
  return splits_.rbegin()->second.rows;
}

void Shares::balance(CallSite site) {
  CollectiveCall call{.operation = "Sampler::balance", .site = std::move(site)};
  const std::int64_t step = count_profiled_steps(group_->device());
  if (!split_at_step_) split_at_step_ = step;
  call.header.set(CheckHeader::any, step - *split_at_step_ < kStepsBetweenSplits);
  if (group_->check(call).has(CheckHeader::any)) return;
  split_at_step_ = step;

  // Until the new split is in place, so that no thread is given a batch by the old one.
  const std::scoped_lock lock(mutex_);
  struct Report {
    StepTimes step;
    std::int64_t epoch;
    std::int64_t batch;
  } own{typical_step(profiled_times(group_->device())), first_unused_.first, first_unused_.second};
  const std::vector reports = gather_records(*group_, call, own);
  // The weights tell what work was measured, even if that was dealt by an earlier split.
  const bool has_weights =
      std::ranges::all_of(reports, [](const Report& rank) { return rank.step.weight > 0; });
  std::vector<double> speeds;
  for (const Report& rank : reports) {
    if (rank.step.busy() <= 0) return;
    const std::int64_t rows =
        std::max<std::int64_t>(splits_.rbegin()->second.rows[speeds.size()], 1);
    speeds.push_back((has_weights ? rank.step.weight : static_cast<double>(rows)) /
                     rank.step.busy());
    first_unused_ = std::max(first_unused_, {rank.epoch, rank.batch});
  }
  if (std::vector rows = deal(whole_batch_, speeds); rows != splits_.rbegin()->second.rows)
    splits_[first_unused_] = {std::move(speeds), std::move(rows)};
}

}  // namespace lockstep::detail
