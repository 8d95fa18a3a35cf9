#include "metrics/src/coco/masks.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "comm/internal/text.h"

namespace lockstep {
namespace detail {
namespace {

constexpr std::string_view kFromRle = "Mask::from_rle";

/// `for_each_run` calls the function that it is given with the length of each run.
Edges edges_of_runs(std::int64_t height, std::int64_t width, std::size_t most_runs,
                    auto for_each_run) {
  require_mask_size(kFromRle, height, width);
  const auto fail = [&](const std::string& got) {
    throw_locally(kFromRle, fmt::format("expected runs that add up to {} x {} pixels, got {}. "
                                        "Check the mask's size, and that its counts are whole.",
                                        height, width, got));
  };
  Edges edges;
  edges.reserve(most_runs + 1);
  std::int64_t place = 0;
  for_each_run([&](std::int64_t length) {
    if (length < 0) fail(fmt::format("a run of {}", length));
    if (length > height * width - place) fail("more");
    toggle(edges, place += length);
  });
  if (place != height * width) fail(fmt::to_string(place));
  if (edges.size() % 2 != 0) toggle(edges, place);
  return edges;
}

/// Takes a signed number from the front of `text`. Each character from '0' on holds five of its
/// bits, the lowest first, and a sixth that says whether more follow.
std::int64_t take_number(std::string_view& text) {
  constexpr int kMostBits = 40;
  std::int64_t number = 0;
  for (int bits = 5; !text.empty() && bits <= kMostBits; bits += 5) {
    const int code = text.front() - '0';
    if (code < 0 || code >= 64) break;
    text.remove_prefix(1);
    number |= std::int64_t{code & 31} << (bits - 5);
    if (code < 32) return number - (std::int64_t{code >> 4} << bits);
  }
  throw_locally(
      kFromRle,
      fmt::format("expected counts as pycocotools encodes them, got {}. Pass all of its "
                  "bytes, decoded as ASCII.",
                  text.empty() ? "text that is cut short" : '\'' + quotable(text) + '\''));
}

}  // namespace

void require_mask_size(std::string_view call, std::int64_t height, std::int64_t width) {
  if (is_mask_size(height, width)) return;
  throw_locally(call, fmt::format("expected an image of 1 to {} pixels, got {} x {}. Give its "
                                  "height and its width.",
                                  UINT32_MAX, height, width));
}

Mask mask_of_pixels(const bool* pixels, std::int64_t height, std::int64_t width) {
  // Pixels are read in rows, and most of a row is as the one above it.
  constexpr std::int64_t kBlock = 32;
  std::vector<std::pair<std::uint32_t, std::uint32_t>> changes;
  const bool* const bottom = pixels + (height - 1) * width;
  for (std::int64_t x = 0; x < width; ++x) {
    if (pixels[x] != (x > 0 && bottom[x - 1])) changes.emplace_back(x, 0);
  }
  for (std::int64_t y = 1; y < height; ++y) {
    const bool* const row = pixels + y * width;
    for (std::int64_t left = 0; left < width; left += kBlock) {
      if (left + kBlock <= width && std::memcmp(row + left, row + left - width, kBlock) == 0)
        continue;
      for (std::int64_t x = left; x < std::min(left + kBlock, width); ++x) {
        if (row[x] != row[x - width]) changes.emplace_back(x, y);
      }
    }
  }

  std::vector<std::size_t> next_in_column(width + 1);
  for (const auto& [x, y] : changes) ++next_in_column[x + 1];
  std::partial_sum(next_in_column.begin(), next_in_column.end(), next_in_column.begin());
  Edges edges(changes.size());
  for (const auto& [x, y] : changes)
    edges[next_in_column[x]++] = static_cast<std::uint32_t>(x * height + y);
  if (edges.size() % 2 != 0) toggle(edges, height * width);
  return MaskAccess::make(std::move(edges), height, width);
}

std::int64_t shared_pixels(const Mask& one, const Mask& other) {
  const Edges& a = MaskAccess::edges(one);
  const Edges& b = MaskAccess::edges(other);
  if (a.empty() || b.empty() || a.back() <= b.front() || b.back() <= a.front()) return 0;
  std::int64_t shared = 0;
  for (std::size_t i = 0, j = 0; i < a.size() && j < b.size();) {
    const std::int64_t end = std::min(a[i + 1], b[j + 1]);
    shared += std::max<std::int64_t>(end - std::max(a[i], b[j]), 0);
    (a[i + 1] == end ? i : j) += 2;
  }
  return shared;
}

}  // namespace detail

Mask::Mask(std::vector<std::uint32_t> edges, std::int64_t height, std::int64_t width)
    : edges_(std::move(edges)), height_(height), width_(width) {
  for (std::size_t i = 0; i < edges_.size(); i += 2) area_ += edges_[i + 1] - edges_[i];
}

Mask Mask::from_rle(std::span<const std::int64_t> counts, std::int64_t height, std::int64_t width) {
  const auto for_each_run = [&](auto add) { std::ranges::for_each(counts, add); };
  return {detail::edges_of_runs(height, width, counts.size(), for_each_run), height, width};
}

Mask Mask::from_rle(std::string_view counts, std::int64_t height, std::int64_t width) {
  const auto for_each_run = [&](auto add) {
    std::int64_t last = 0;
    std::int64_t before_last = 0;
    for (std::size_t run = 0; !counts.empty(); ++run) {
      // From the fourth on, a number is the difference from the run before the last.
      const std::int64_t length = detail::take_number(counts) + (run > 2 ? before_last : 0);
      add(length);
      before_last = std::exchange(last, length);
    }
  };
  return {detail::edges_of_runs(height, width, counts.size(), for_each_run), height, width};
}

std::array<double, 4> Mask::box() const {
  if (edges_.empty()) return {};
  const auto height = static_cast<std::uint32_t>(height_);
  std::uint32_t top = height;
  std::uint32_t bottom = 0;
  for (std::size_t i = 0; i < edges_.size(); i += 2) {
    const std::uint32_t start = edges_[i] % height;
    const std::uint32_t end = start + (edges_[i + 1] - edges_[i]);
    top = std::min(top, end > height ? 0 : start);
    bottom = std::max(bottom, std::min(end, height));
  }
  const std::uint32_t left = edges_.front() / height;
  const std::uint32_t right = (edges_.back() - 1) / height + 1;
  return {1.0 * left, 1.0 * top, 1.0 * (right - left), 1.0 * (bottom - top)};
}

}  // namespace lockstep
