#include <algorithm>
#include <cmath>
#include <ostream>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <lockstep/report.h>

#include "comm/internal/errors.h"
#include "comm/internal/text.h"

namespace lockstep {
namespace {

using Json = nlohmann::ordered_json;
using Cell = std::variant<std::int64_t, double>;
using Grid = std::vector<std::vector<std::string>>;

std::string text_of(const Cell& cell) {
  if (const auto* count = std::get_if<std::int64_t>(&cell)) return std::to_string(*count);
  const double score = std::get<double>(cell);
  if (std::isnan(score)) return "undefined";
  const bool is_extreme = score != 0 && (std::abs(score) < 1e-3 || std::abs(score) >= 1e9);
  return is_extreme ? fmt::format("{:.4e}", score) : fmt::format("{:.4f}", score);
}

/// A breakdown with more rows leaves out those without data, which over a vocabulary are most.
constexpr std::size_t kMostEmptyRows = 200;

bool has_data(const Cell& cell) {
  return std::visit([](auto number) { return number != 0 && !std::isnan(number); }, cell);
}

/// The first column is aligned left, and the others right.
std::string align(Grid rows) {
  if (rows.empty()) return {};
  for (auto& row : rows) std::ranges::transform(row, row.begin(), detail::printable);
  std::vector<std::size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const auto& row : rows) {
    text += fmt::format("{:<{}}", row[0], widths[0]);
    for (std::size_t i = 1; i < row.size(); ++i) text += fmt::format("  {:>{}}", row[i], widths[i]);
    text += '\n';
  }
  return text;
}

/// Skips the search for an equal key, which would make a wide confusion matrix cubic.
void append(Json::object_t& object, const std::string& name, const Cell& cell) {
  object.emplace_back(name, std::visit([](auto number) { return Json(number); }, cell));
}

}  // namespace

Report& Report::add(std::string name, double score) {
  numbers_.emplace_back(std::move(name), score);
  return *this;
}

Report& Report::set_rows(std::string heading, std::vector<std::string> labels) {
  heading_ = std::move(heading);
  labels_ = std::move(labels);
  columns_.clear();
  return *this;
}

Report& Report::add_column(std::string name, const std::vector<double>& scores) {
  return add_cells(std::move(name), {scores.begin(), scores.end()});
}

Report& Report::add_column(std::string name, const std::vector<std::int64_t>& counts) {
  return add_cells(std::move(name), {counts.begin(), counts.end()});
}

Report& Report::add_cells(std::string name, std::vector<Cell> cells) {
  if (cells.size() != labels_.size()) {
    detail::throw_locally("Report::add_column",
                          fmt::format("expected {} values for '{}', got {}. Call set_rows first, "
                                      "and pass one value for each row.",
                                      labels_.size(), name, cells.size()));
  }
  columns_.emplace_back(std::move(name), std::move(cells));
  return *this;
}

double Report::operator[](std::string_view name) const {
  std::vector<std::string_view> names;
  for (const auto& [known, cell] : numbers_) {
    if (known == name)
      return std::visit([](auto value) { return static_cast<double>(value); }, cell);
    names.emplace_back(known);
  }
  detail::throw_locally("Report", fmt::format("the report has no '{}'. Ask for one of: {}.", name,
                                              fmt::join(names, ", ")));
}

std::string Report::table() const {
  Grid numbers;
  for (const auto& [name, cell] : numbers_) numbers.push_back({name, text_of(cell)});
  if (labels_.empty()) return align(numbers);

  Grid breakdown{{heading_}};
  for (const auto& [name, cells] : columns_) breakdown.front().push_back(name);
  for (std::size_t i = 0; i < labels_.size(); ++i) {
    const auto is_filled = [i](const auto& column) { return has_data(column.second[i]); };
    if (labels_.size() > kMostEmptyRows && std::ranges::none_of(columns_, is_filled)) continue;
    breakdown.push_back({labels_[i]});
    for (const auto& [name, cells] : columns_) breakdown.back().push_back(text_of(cells[i]));
  }
  const std::size_t left_out = labels_.size() + 1 - breakdown.size();
  return align(numbers) + (numbers.empty() ? "" : "\n") + align(breakdown) +
         (left_out > 0 ? fmt::format("and {} more, all 0 or undefined\n", left_out) : "");
}

std::string Report::json() const {
  Json::object_t object;
  for (const auto& [name, cell] : numbers_) append(object, name, cell);
  if (!heading_.empty()) {
    Json::array_t rows;
    for (std::size_t i = 0; i < labels_.size(); ++i) {
      Json::object_t row;
      row.emplace_back(heading_, labels_[i]);
      for (const auto& [name, cells] : columns_) append(row, name, cells[i]);
      rows.emplace_back(std::move(row));
    }
    object.emplace_back("per_" + heading_, std::move(rows));
  }
  return Json(std::move(object)).dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::ostream& operator<<(std::ostream& stream, const Report& report) {
  return stream << report.table();
}

}  // namespace lockstep
