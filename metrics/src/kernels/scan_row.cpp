#include "metrics/src/kernels/scan_row.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <type_traits>

// Highway compiles this file once for each instruction set, and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "metrics/src/kernels/scan_row.cpp"
#include <hwy/foreach_target.h>
// clang-format off
#include <hwy/highway.h>
#include <hwy/cache_control.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace lockstep::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::CappedTag<float, 16>;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

/// A row is read in blocks that stay in the L1 cache for all the passes over them.
constexpr std::int64_t kBlock = 1024;
/// Blocks are padded to a multiple of this, which is two of the widest vectors.
constexpr std::int64_t kPadding = 32;

/// Some scores as floats, followed by -infinity up to `padded`.
struct Block {
  const float* scores;
  std::int64_t length;
  std::int64_t padded;
  /// Where the row goes on.
  const char* upcoming;

  /// Prefetches a part of the next block.
  void prefetch(std::int64_t index) const { hwy::Prefetch(upcoming + index * sizeof(float)); }
};

template <class T, class FloatTag>
auto load_as_floats(FloatTag tag, const T* from) {
  const auto floats = hn::PromoteTo(tag, hn::LoadU(hn::Rebind<T, FloatTag>(), from));
  if constexpr (std::is_same_v<T, hwy::float16_t>) {
    // Without an instruction for it, Highway reads infinity and NaN as numbers from 2^16 up.
    const auto is_special = hn::Ge(hn::Abs(floats), hn::Set(tag, 0x1p16F));
    return hn::Or(floats, hn::IfThenElseZero(is_special, hn::Set(tag, kInfinity)));
  } else {
    return floats;
  }
}

template <class T>
void widen(const T* from, float* to, std::int64_t length) {
  const Tag tag;
  const hn::CappedTag<float, 1> one;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(tag));
  std::int64_t i = 0;
  for (; i + lanes <= length; i += lanes) hn::StoreU(load_as_floats(tag, from + i), tag, to + i);
  for (; i < length; ++i) hn::StoreU(load_as_floats(one, from + i), one, to + i);
}

class RowReader {
 public:
  RowReader(const void* row, Element element) : row_(row), element_(element) {}

  /// Valid until the next call.
  Block read(std::int64_t start, std::int64_t length) {
    const std::int64_t padded = (length + kPadding - 1) / kPadding * kPadding;
    const char* upcoming =
        static_cast<const char*>(row_) + (start + length) * (element_ == Element::float32 ? 4 : 2);
    if (element_ == Element::float32) {
      const float* scores = static_cast<const float*>(row_) + start;
      if (padded == length) return {scores, length, padded, upcoming};
      std::copy_n(scores, length, scratch_.data());
    } else if (element_ == Element::float16) {
      widen(static_cast<const hwy::float16_t*>(row_) + start, scratch_.data(), length);
    } else {
      widen(static_cast<const hwy::bfloat16_t*>(row_) + start, scratch_.data(), length);
    }
    std::fill(scratch_.data() + length, scratch_.data() + padded, -kInfinity);
    return {scratch_.data(), length, padded, upcoming};
  }

 private:
  const void* row_;
  Element element_;
  std::array<float, kBlock> scratch_;
};

/// NaN if any score is.
float largest(const Block& block) {
  const Tag tag;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(tag));
  auto even = hn::Set(tag, -kInfinity);
  auto odd = even;
  auto has_nan = hn::FirstN(tag, 0);
  for (std::int64_t i = 0; i < block.padded; i += 2 * lanes) {
    block.prefetch(i);
    block.prefetch(i + lanes);
    const auto first = hn::LoadU(tag, block.scores + i);
    const auto second = hn::LoadU(tag, block.scores + i + lanes);
    even = hn::Max(even, first);
    odd = hn::Max(odd, second);
    has_nan = hn::Or(has_nan, hn::Or(hn::IsNaN(first), hn::IsNaN(second)));
  }
  return hn::AllFalse(tag, has_nan) ? hn::GetLane(hn::MaxOfLanes(tag, hn::Max(even, odd))) : kNan;
}

/// `label` is counted from the block's start, and may lie outside it.
std::int64_t count_rivals(const Block& block, std::int64_t label, float own) {
  const float* scores = block.scores;
  const std::int64_t after = std::clamp<std::int64_t>(label + 1, 0, block.length);
  int count = 0;
  for (std::int64_t i = 0; i < after; ++i) count += scores[i] > own ? 1 : 0;
  for (std::int64_t i = after; i < block.length; ++i) count += scores[i] >= own ? 1 : 0;
  return count;
}

/// e^x to float's precision, for x from -80 to 0. Highway's `Exp` covers all of x, at twice the
/// cost.
hn::Vec<Tag> exp_of_nonpositive(hn::Vec<Tag> x) {
  const Tag tag;
  // e^x = 2^n * 2^f. Adding this rounds to a whole n, and leaves its biased exponent in the low
  // bits.
  const auto rounder = hn::Set(tag, 0x1.8p23F + 127);
  const auto log2_e = hn::Set(tag, std::numbers::log2e_v<float>);
  const auto rounded = hn::MulAdd(x, log2_e, rounder);
  const auto f = hn::MulSub(x, log2_e, hn::Sub(rounded, rounder));

  constexpr auto kTaylor = [] {
    std::array<double, 7> terms{1};
    for (int k = 1; k < 7; ++k) terms[k] = terms[k - 1] * std::numbers::ln2 / k;
    return terms;
  }();
  auto power = hn::Set(tag, static_cast<float>(kTaylor[6]));
  for (int k = 5; k >= 0; --k)
    power = hn::MulAdd(power, f, hn::Set(tag, static_cast<float>(kTaylor[k])));
  const auto exponent = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToSigned<Tag>(), rounded));
  return hn::Mul(power, hn::BitCast(tag, exponent));
}

/// Σ exp(score - shift).
float sum_exponentials(const Block& block, float shift) {
  const Tag tag;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(tag));
  // Below this, a term is nothing beside the largest one's 1, and would be a slow subnormal.
  const auto floor = hn::Set(tag, -80.0F);
  auto sum = hn::Zero(tag);
  for (std::int64_t i = 0; i < block.padded; i += lanes) {
    block.prefetch(i);
    const auto shifted = hn::Sub(hn::LoadU(tag, block.scores + i), hn::Set(tag, shift));
    sum = hn::Add(sum, exp_of_nonpositive(hn::Max(shifted, floor)));
  }
  return hn::GetLane(hn::SumOfLanes(tag, sum));
}

}  // namespace

RowAnswers scan(const void* row, Element element, std::int64_t length, std::int64_t label,
                RowQuestions questions) {
  RowReader reader(row, element);
  const auto block_at = [&](std::int64_t start) {
    return reader.read(start, std::min(kBlock, length - start));
  };
  const float own = questions.rivals || questions.likelihood ? *reader.read(label, 1).scores : 0;

  RowAnswers answers{.best = -kInfinity};
  std::int64_t best_start = 0;
  // Σ exp(score - answers.best), over the blocks so far.
  double sum = 0;
  for (std::int64_t start = 0; start < length; start += kBlock) {
    const Block block = block_at(start);
    const float most = largest(block);
    if (std::isnan(most)) return {.best = kNan, .log_likelihood = kNan};
    if (most > answers.best) {
      if (sum > 0) sum *= std::exp(static_cast<double>(answers.best) - most);
      answers.best = most;
      best_start = start;
    }
    if (questions.rivals) answers.rivals += count_rivals(block, label - start, own);
    if (questions.likelihood && std::isfinite(answers.best)) {
      sum += sum_exponentials(block, answers.best);
    }
  }

  const Block block = block_at(best_start);
  answers.best_class =
      best_start +
      (std::find(block.scores, block.scores + block.length, answers.best) - block.scores);
  if (questions.likelihood) {
    answers.log_likelihood =
        std::isfinite(answers.best)
            ? static_cast<float>(static_cast<double>(own) - answers.best - std::log(sum))
            : kNan;
  }
  return answers;
}

}  // namespace lockstep::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::detail {

HWY_EXPORT(scan);

RowAnswers scan_row(const void* row, Element element, std::int64_t length, std::int64_t label,
                    RowQuestions questions) {
  // A few classes are compared sooner than they are padded to whole vectors.
  constexpr std::int64_t kFewClasses = 32;
  if (length < kFewClasses && element == Element::float32 && !questions.rivals &&
      !questions.likelihood) {
    const auto* const scores = static_cast<const float*>(row);
    float best = scores[0];
    bool has_nan = false;
    for (std::int64_t i = 0; i < length; ++i) {
      best = std::max(best, scores[i]);
      has_nan |= std::isnan(scores[i]);
    }
    std::uint32_t ties = 0;
    for (std::int64_t i = 0; i < length; ++i) ties |= (scores[i] == best ? 1U : 0U) << i;
    if (!has_nan) return {.best_class = std::countr_zero(ties), .best = best};
  }
  return HWY_DYNAMIC_DISPATCH(scan)(row, element, length, label, questions);
}

}  // namespace lockstep::detail
#endif
