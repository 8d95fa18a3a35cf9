#include <algorithm>
#include <mutex>
#include <vector>

#include <ATen/Context.h>
#include <fmt/format.h>

#include <lockstep/mc_dropout.h>

#include "comm/internal/text.h"
#include "metrics/src/inputs.h"
#include "metrics/src/loop/loop.h"

namespace lockstep {
namespace {

using namespace detail;

/// Seeds the default generators for as long as it lives.
class RandomStream {
 public:
  RandomStream(at::Device device, std::uint64_t seed) {
    take(at::kCPU, seed);
    if (device.is_cuda()) take(device, seed);
  }
  RandomStream(const RandomStream&) = delete;
  RandomStream& operator=(const RandomStream&) = delete;
  ~RandomStream() {
    for (auto& [generator, before, seeded] : saved_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(before);
    }
  }

  /// Whether a number has been drawn from one of them.
  [[nodiscard]] bool has_advanced() {
    return std::ranges::any_of(saved_, [](Saved& each) {
      const std::scoped_lock lock(each.generator.mutex());
      return !each.generator.get_state().equal(each.seeded);
    });
  }

 private:
  struct Saved {
    at::Generator generator;
    at::Tensor before;
    at::Tensor seeded;
  };

  void take(at::Device device, std::uint64_t seed) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    const at::Tensor before = generator.get_state();
    generator.set_current_seed(seed);
    saved_.push_back({generator, before, generator.get_state()});
  }

  std::vector<Saved> saved_;
};

/// The sums over draws for one batch.
class Fold {
 public:
  /// `draws` is `[draws, rows, classes, ...]`.
  void add(const at::Tensor& draws) {
    // Distances from the first draw, since the squares of raw probabilities would cancel.
    if (count_ == 0) origin_ = draws[0].clone();
    const at::Tensor distances = draws.sub(origin_);
    accumulate(distances_, distances);
    accumulate(squares_, distances.mul(distances));
    accumulate(negative_entropy_, draws.xlogy(draws));
    count_ += draws.size(0);
  }

  [[nodiscard]] Uncertainty finish() const {
    const at::Tensor shift = distances_.div(count_);
    const at::Tensor mean = origin_.add(shift).clamp_min_(0);
    const at::Tensor entropy = mean.xlogy(mean).sum(1).neg_();
    const at::Tensor leaders = std::get<0>(mean.topk(2, 1));
    return {.mean = mean,
            .variance = squares_.div(count_).sub_(shift.square()).clamp_min_(0),
            .entropy = entropy,
            .bald = negative_entropy_.sum(1).div_(count_).add_(entropy),
            .margin = leaders.select(1, 0).sub(leaders.select(1, 1))};
  }

 private:
  static void accumulate(at::Tensor& sum, const at::Tensor& terms) {
    const at::Tensor part = terms.size(0) == 1 ? terms[0] : terms.sum(0);
    sum = sum.defined() ? sum.add_(part) : part;
  }

  std::int64_t count_ = 0;
  at::Tensor origin_;
  at::Tensor distances_;
  at::Tensor squares_;
  at::Tensor negative_entropy_;
};

at::Tensor probabilities_of(const at::Tensor& output, std::int64_t rows, bool are_probabilities) {
  if (!output.defined() || !output.is_floating_point() || output.dim() < 2 ||
      output.size(0) != rows || output.size(1) < 2) {
    throw Error(
        fmt::format("expected forward to return floating-point [{}, classes, ...], got {}. "
                    "Return one row for each index, repeats included, and at least two classes.",
                    rows, describe_tensor(output)));
  }
  const at::ScalarType precision = at::promoteTypes(output.scalar_type(), at::kFloat);
  return are_probabilities ? output.to(precision) : output.softmax(1, precision);
}

}  // namespace

LoopResult mc_dropout(
    const ModelRef& model, std::int64_t num_samples, const Group& group,
    const McDropoutOptions& options,
    const std::function<at::Tensor(const at::Tensor& rows)>& forward,
    const std::function<void(const at::Tensor& rows, const Uncertainty&)>& consume, CallSite site) {
  CheckedGroup& ranks = CheckedGroup::of(group);
  const ModeGuard modes(model, ModeGuard::Mode::dropout);
  RandomStream stream(group.device(),
                      scramble(options.seed) + kGoldenStep * (ranks.world_rank() + 1));

  const CollectiveCall call{.operation = "mc_dropout", .site = std::move(site)};
  const auto require_randomness = [&] {
    if (stream.has_advanced()) return;
    if (const FixedMode* fixed = modes.dropout_fixed_off()) {
      throw Error(
          fmt::format("expected dropout, got that of '{}' fixed in evaluation mode, as a trace "
                      "keeps it for good, so all draws are the same. {}",
                      fixed->module, kTraceForDropout));
    }
    if (ranks.rank() != 0) return;
    advise(fmt::format(
        "in {}: the first batch drew no number from LibTorch's generators, so its draws may all be "
        "the same. Pass the model that has the dropout, and do not freeze it.",
        call.describe()));
  };

  Uncertainty batch;
  bool is_first = true;
  const auto draw_batch = [&](const at::Tensor& rows, std::int64_t limit) {
    batch = {};
    Fold fold;
    for (std::int64_t left = options.draws; left > 0;) {
      const std::int64_t stacked = options.keep_step ? 1 : std::min(left, limit / rows.numel());
      const at::Tensor indices = stacked == 1 ? rows : rows.repeat({stacked});
      fold.add(probabilities_of(forward(indices), indices.numel(), options.probabilities)
                   .unflatten(0, {stacked, rows.numel()}));
      left -= stacked;
    }
    if (std::exchange(is_first, false) && options.draws > 1) require_randomness();
    batch = fold.finish();
  };
  return run_loop(
      ranks, call, modes,
      {.num_samples = num_samples,
       .options = {.max_rows = options.max_rows,
                   .show_progress = options.show_progress,
                   .on_progress = options.on_progress,
                   .balance = false,
                   .check_replicas = options.check_replicas,
                   .keep_step = options.keep_step},
       .draws = options.draws,
       .forward = draw_batch,
       .consume = [&](const at::Tensor& rows) { consume(rows, std::exchange(batch, {})); }});
}

}  // namespace lockstep
