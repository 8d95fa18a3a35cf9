// Which pixels lie in a polygon, by COCO's convention: corners are rounded to a grid five times as
// fine as the pixels, sides are digital lines on it, and a pixel is inside if an odd number of
// sides cross the middle of its column above it.

#include <algorithm>
#include <cmath>
#include <ranges>

#include <fmt/format.h>

#include "comm/internal/errors.h"
#include "metrics/src/coco/masks.h"

namespace lockstep {
namespace detail {
namespace {

constexpr std::string_view kFromPolygons = "Mask::from_polygons";
constexpr std::int64_t kFineness = 5;
/// The middle of pixel `i` lies just after the fine position `i * kFineness + kMiddle`.
constexpr std::int64_t kMiddle = 2;
constexpr double kFarthestCorner = 1e8;

struct FinePoint {
  std::int64_t x;
  std::int64_t y;
};

/// Unlike `lround` for negative numbers, and as pycocotools has it.
std::int64_t to_grid(double position) {
  return static_cast<std::int64_t>(position + 0.5);  // NOLINT(bugprone-incorrect-roundings)
}

/// The first of `count` pixels whose middle is after a fine position, or `count`.
std::int64_t pixel_after(std::int64_t position, std::int64_t count) {
  return std::clamp<std::int64_t>((position - kMiddle + kFineness - 1) / kFineness, 0, count);
}

/// The position along the shorter axis of a line, after some steps along its longer one.
struct DigitalLine {
  DigitalLine(std::int64_t from, std::int64_t to, std::int64_t steps)
      : start(static_cast<double>(from)),
        slope(static_cast<double>(to - from) / static_cast<double>(steps)) {}

  [[nodiscard]] std::int64_t at(std::int64_t step) const {
    return to_grid(start + slope * static_cast<double>(step));
  }

  double start;
  double slope;
};

/// Adds an edge for each column whose middle the side crosses.
void add_crossings(FinePoint from, FinePoint to, std::int64_t height, std::int64_t width,
                   Edges& crossings) {
  const std::int64_t first = pixel_after(std::min(from.x, to.x), width);
  const std::int64_t last = pixel_after(std::max(from.x, to.x), width);
  if (first == last) return;
  const bool is_steep = std::abs(to.y - from.y) > std::abs(to.x - from.x);
  if (is_steep ? from.y > to.y : from.x > to.x) std::swap(from, to);
  const DigitalLine line = is_steep ? DigitalLine(from.x, to.x, to.y - from.y)
                                    : DigitalLine(from.y, to.y, to.x - from.x);

  // The upper of the two grid points that it passes on either side of the middle.
  const auto row_at = [&](std::int64_t middle) {
    if (!is_steep) return std::min(line.at(middle - from.x), line.at(middle + 1 - from.x));
    const auto steps = std::views::iota(0, static_cast<int>(to.y - from.y));
    const auto is_before = [&](int step) { return (line.at(step) <= middle) == (from.x < to.x); };
    return from.y + *std::ranges::partition_point(steps, is_before) - 1;
  };
  for (std::int64_t column = first; column < last; ++column) {
    const std::int64_t row = pixel_after(row_at(column * kFineness + kMiddle), height);
    crossings.push_back(static_cast<std::uint32_t>(column * height + row));
  }
}

std::vector<FinePoint> corners_of(const std::vector<double>& polygon) {
  const auto bad = std::ranges::find_if_not(
      polygon, [](double number) { return std::abs(number) <= kFarthestCorner; });
  if (bad != polygon.end() || polygon.size() % 2 != 0) {
    throw_locally(kFromPolygons,
                  fmt::format("expected a polygon as pairs of x and y, each within {} pixels, got "
                              "{}. Correct it.",
                              kFarthestCorner,
                              bad != polygon.end() ? fmt::to_string(*bad)
                                                   : fmt::format("{} numbers", polygon.size())));
  }
  std::vector<FinePoint> corners(polygon.size() / 2);
  for (std::size_t i = 0; i < corners.size(); ++i)
    corners[i] = {to_grid(kFineness * polygon[2 * i]), to_grid(kFineness * polygon[2 * i + 1])};
  return corners;
}

}  // namespace
}  // namespace detail

Mask Mask::from_polygons(const std::vector<std::vector<double>>& polygons, std::int64_t height,
                         std::int64_t width) {
  using namespace detail;
  require_mask_size(kFromPolygons, height, width);
  if (polygons.size() > 2 &&
      std::ranges::all_of(polygons, [](auto& each) { return each.size() == 2; })) {
    throw_locally(kFromPolygons,
                  "expected each polygon as x, y, x, y, ..., got a list of points. Flatten it.");
  }
  std::vector<std::pair<std::uint32_t, std::uint32_t>> runs;
  for (const std::vector<double>& polygon : polygons) {
    const std::vector<FinePoint> corners = corners_of(polygon);
    Edges crossings;
    for (std::size_t i = 0; i < corners.size(); ++i)
      add_crossings(corners[i], corners[(i + 1) % corners.size()], height, width, crossings);
    // Crossings come in long ascending and descending stretches, which suit a merge sort.
    std::ranges::stable_sort(crossings);
    const auto earlier = std::ssize(runs);
    for (std::size_t i = 0; i < crossings.size(); i += 2) {
      if (crossings[i] < crossings[i + 1]) runs.emplace_back(crossings[i], crossings[i + 1]);
    }
    std::ranges::inplace_merge(runs, runs.begin() + earlier);
  }

  Edges edges;
  edges.reserve(2 * runs.size());
  for (const auto& [start, end] : runs) {
    if (!edges.empty() && start <= edges.back()) {
      edges.back() = std::max(edges.back(), end);
    } else {
      edges.insert(edges.end(), {start, end});
    }
  }
  return {std::move(edges), height, width};
}

}  // namespace lockstep
