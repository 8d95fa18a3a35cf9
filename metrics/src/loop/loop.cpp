#include "metrics/src/loop/loop.h"

#include <algorithm>
#include <chrono>
#include <new>

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <lockstep/progress_bar.h>

#include "comm/internal/consensus.h"
#include "comm/internal/errors.h"
#include "metrics/src/inputs.h"
#include "sharding/src/reducer/drift.h"

namespace lockstep::detail {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// The time between two checks, in which ranks exchange their progress and any error.
constexpr auto kCheckInterval = std::chrono::milliseconds(500);

bool is_out_of_memory(const std::exception& error) {
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
      dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    return true;
  }
  // The CPU allocator has no type for it, TorchScript loses the type of any, and cuDNN passes over
  // the engines whose workspace does not fit.
  const std::string_view text = error.what();
  return std::ranges::any_of(
      std::array{"DefaultCPUAllocator", "out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED",
                 "MemoryError", "unable to find an engine",
                 "Unable to find a valid cuDNN algorithm"},
      [&](const char* words) { return text.find(words) != std::string_view::npos; });
}

/// The samples that a rank has yet to do, and its samples a second so far.
struct RankBacklog {
  std::int64_t next;
  std::int64_t end;
  double speed;

  [[nodiscard]] double seconds() const {
    return speed > 0 ? static_cast<double>(end - next) / speed : 0;
  }
};

/// Gives each rank that has finished the end of the longest backlog, so that both finish together.
void share_out(std::span<RankBacklog> ranks) {
  for (RankBacklog& taker : ranks) {
    if (taker.next < taker.end) continue;
    RankBacklog& giver = *std::ranges::max_element(ranks, {}, &RankBacklog::seconds);
    // Ranks of equal speed keep their shares, and so round alike in every run.
    if (giver.seconds() < Seconds(kCheckInterval).count()) return;
    const double part = taker.speed / (taker.speed + giver.speed);
    taker.end = giver.end;
    giver.end -= static_cast<std::int64_t>(part * static_cast<double>(giver.end - giver.next));
    taker.next = giver.end;
  }
}

/// This rank's range of samples.
class Share {
 public:
  Share(const CheckedGroup& group, const Loop& loop)
      : loop_(loop), device_(group.device()), limit_(loop.options.max_rows) {
    const auto start_of = [&](std::int64_t rank) {
      return rank * (loop.num_samples / group.size()) +
             std::min(rank, loop.num_samples % group.size());
    };
    next_ = start_of(group.rank());
    end_ = start_of(group.rank() + 1);
  }

  [[nodiscard]] bool is_finished() const { return next_ == end_; }
  [[nodiscard]] std::int64_t done() const { return done_; }
  [[nodiscard]] const LoopResult& report() const { return report_; }

  /// Consumes a batch, or lowers the limit.
  void advance() {
    const std::int64_t count = std::min(limit_, end_ - next_);
    const std::int64_t pass_rows = count * std::min(loop_.draws, limit_ / count);
    const at::Tensor rows = at::arange(next_, next_ + count, at::kLong);
    try {
      loop_.forward(rows, limit_);
      // `consume` has effects and cannot be repeated, so see now that its metrics will fit.
      if (!device_.is_cpu() && pass_rows > 1)
        std::ignore = at::empty({kGpuScratchBytes}, at::device(device_).dtype(at::kByte));
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error)) throw;
      if (loop_.options.keep_step) {
        throw Error(fmt::format(
            "memory ran out on {} rows ({}), and the ranks have to keep step. Lower max_rows.",
            count, summary_of(error)));
      }
      if (pass_rows == 1) {
        throw Error(
            fmt::format("sample {} does not fit in memory even on its own ({}). Use a smaller "
                        "input or model, or half precision.",
                        next_, summary_of(error)));
      }
      limit_ = pass_rows / 2;
      ++report_.retries;
      return;
    }
    consume(rows);
    report_.largest_forward_rows = std::max(report_.largest_forward_rows, pass_rows);
    next_ += count;
    done_ += count;
  }

  /// One call of `forward`, whether or not this rank has samples left.
  void keep_step() {
    if (!is_finished()) return advance();
    const FillerMark counts_for_nothing(true);
    loop_.forward(at::arange(1, at::kLong), limit_);
  }

  /// Collective. `busy` is the time that this rank has worked so far.
  void rebalance(CheckedGroup& group, const CollectiveCall& call, Seconds busy) {
    const double speed = done_ > 0 ? static_cast<double>(done_) / busy.count() : 0;
    std::vector ranks = gather_records(group, call, RankBacklog{next_, end_, speed});
    share_out(ranks);
    next_ = ranks[group.rank()].next;
    end_ = ranks[group.rank()].end;
  }

 private:
  void consume(const at::Tensor& rows) const {
    try {
      loop_.consume(rows);
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error)) throw;
      throw Error(fmt::format(
          "memory ran out in `consume`, on {} rows ({}). Lower max_rows, or move its large "
          "temporaries into `forward`, which is tried again with fewer rows.",
          rows.numel(), summary_of(error)));
    }
  }

  const Loop& loop_;
  at::Device device_;
  std::int64_t limit_;
  std::int64_t done_ = 0;
  std::int64_t next_;
  std::int64_t end_;
  LoopResult report_;
};

}  // namespace

LoopResult run_loop(CheckedGroup& group, CollectiveCall call, const ModeGuard& modes,
                    const Loop& loop) {
  const EvaluateOptions& options = loop.options;
  modes.check_trace(group, call);
  call.require_at_least("num_samples", loop.num_samples, 0);
  call.require_at_least("max_rows", options.max_rows, 1);
  call.require_at_least("draws", loop.draws, 1);
  require_same(group, call,
               {fmt::format("{} samples", loop.num_samples), fmt::format("{} draws", loop.draws),
                fmt::format("balance {}", options.balance),
                fmt::format("check_replicas {}", options.check_replicas),
                fmt::format("keep_step {}", options.keep_step)},
               "Give every rank the size of the whole data set, and the same options.");
  if (options.check_replicas) require_one_model(group, call, modes.model());

  const c10::NoGradGuard no_grad;
  Share share(group, loop);
  ProgressBar bar("evaluating", loop.num_samples, options.show_progress && group.rank() == 0);
  // The first check comes after one batch, so that a mistake shows on all ranks at once.
  auto next_check = Clock::now();
  Seconds busy{};
  for (std::int64_t done = 0; done < loop.num_samples; next_check = Clock::now() + kCheckInterval) {
    const auto start = Clock::now();
    call.attempt([&] {
      if (options.keep_step) return share.keep_step();
      while (!share.is_finished()) {
        share.advance();
        if (Clock::now() >= next_check) break;
      }
    });
    busy += Clock::now() - start;
    call.header = {.count = share.done()};
    call.header.set(CheckHeader::any, options.balance && !options.keep_step && share.is_finished());
    const CheckHeader outcome = group.check(call);
    done = outcome.count;
    if (outcome.has(CheckHeader::any) && done < loop.num_samples)
      share.rebalance(group, call, busy);
    bar.show(done);
    if (options.on_progress) call.attempt([&] { options.on_progress(done); });
  }
  // For what the last `on_progress` threw.
  group.check(call);
  return share.report();
}

LoopResult evaluate_rows(const ModelRef& model, std::int64_t num_samples, const Group& group,
                         const EvaluateOptions& options, const RowVisitor& forward,
                         const RowVisitor& consume, CallSite site) {
  return run_loop(
      CheckedGroup::of(group), {.operation = "evaluate", .site = std::move(site)},
      ModeGuard(model, ModeGuard::Mode::evaluation),
      {.num_samples = num_samples,
       .options = options,
       .forward = [&](const at::Tensor& rows, std::int64_t /*limit*/) { forward(rows); },
       .consume = consume});
}

}  // namespace lockstep::detail
