#include "metrics/src/gather/concatenate.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <fmt/format.h>

#include "comm/internal/collective_call.h"
#include "metrics/src/inputs.h"

namespace lockstep::detail {
namespace {

using Kind = Value::Kind;

std::string describe_size(std::int64_t bytes) {
  constexpr std::array kUnits{"bytes", "KiB", "MiB", "GiB", "TiB"};
  auto size = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return fmt::format("{:.{}f} {}", size, unit == 0 ? 0 : 1, kUnits[unit]);
}

/// An integer must survive exactly. A fraction may be rounded, but not to an integer or infinity.
bool can_hold(at::ScalarType dtype, const at::Scalar& value) {
  try {
    const at::Scalar held = at::scalar_tensor(value, dtype).item();
    if (value.isFloatingPoint() && !held.isIntegral(/*includeBool=*/true)) {
      return std::isfinite(held.toDouble()) == std::isfinite(value.toDouble());
    }
    return held.toComplexDouble() == value.toComplexDouble();
  } catch (const std::exception&) {
    return false;  // LibTorch's own check for overflow.
  }
}

std::int64_t rows_of(const Value& value) {
  if (value.kind == Kind::numbers) return std::ssize(value.bytes) / value.width;
  if (value.kind != Kind::tensor) return std::ssize(value.children);
  if (!value.tensor.defined()) return 0;
  return value.tensor.dim() == 0 ? 1 : value.tensor.size(0);
}

/// But for rounding, which may differ with the batch that a sample was in.
bool are_alike(const at::Tensor& one, const at::Tensor& other) {
  if (!one.defined() || !other.defined()) return one.defined() == other.defined();
  if (one.sizes() != other.sizes() || one.dtype() != other.dtype()) return false;
  if (!one.is_floating_point()) return one.cpu().equal(other.cpu());
  const auto exact = [](const at::Tensor& tensor) { return tensor.cpu().to(at::kDouble); };
  return exact(one).allclose(exact(other), /*rtol=*/1e-2, /*atol=*/1e-4, /*equal_nan=*/true);
}

bool are_alike(const Value& one, const Value& other) {
  return one.bytes == other.bytes && are_alike(one.tensor, other.tensor) &&
         std::ranges::equal(one.children, other.children,
                            [](const Value& a, const Value& b) { return are_alike(a, b); });
}

/// Which of the concatenated rows a result keeps.
struct RowOrder {
  /// The rows to take, counted over all ranks.
  std::vector<std::int64_t> rows;
  /// How many ids each world rank gave.
  std::map<int, std::int64_t> counts;

  /// A row that is left out, and the one that is kept for its id.
  struct Repeat {
    std::int64_t id;
    std::int64_t row;
    std::int64_t kept_row;
  };
  std::vector<Repeat> repeats;
};

/// The first row of each id, in ascending order of id.
RowOrder order_by_id(const std::vector<Part>& ids) {
  RowOrder order;
  std::vector<std::int64_t> all;
  for (const auto [value, rank] : ids) {
    std::vector<std::int64_t> own;
    from_value(*value, own);
    order.counts[rank] = std::ssize(own);
    all.insert(all.end(), own.begin(), own.end());
  }
  const auto id_of = [&](std::int64_t row) { return all[row]; };
  std::vector<std::int64_t> rows(all.size());
  std::iota(rows.begin(), rows.end(), 0);
  std::ranges::stable_sort(rows, {}, id_of);
  for (const std::int64_t row : rows) {
    if (order.rows.empty() || id_of(order.rows.back()) != id_of(row)) {
      order.rows.push_back(row);
    } else {
      order.repeats.push_back({id_of(row), row, order.rows.back()});
    }
  }
  return order;
}

class Concatenator {
 public:
  Concatenator(const std::vector<Part>& ids, const GatherOptions& options, std::int64_t bytes)
      : options_(options), bytes_(bytes) {
    if (!ids.empty()) order_ = order_by_id(ids);
  }

  Value join(std::vector<Part> parts, const Path& path) {
    keep_one_type(parts, path);
    const Value& model = *parts.front().value;
    if (model.kind == Kind::plain) return join_plain(parts, path);
    if (model.kind == Kind::optional || model.kind == Kind::fields || model.kind == Kind::map) {
      return join_members(parts, path);
    }
    const auto is_undefined = [](Part part) { return !part.value->tensor.defined(); };
    if (model.kind == Kind::tensor && std::ranges::all_of(parts, is_undefined)) return model;
    for (const Part& part : parts) require_rows(part, rows_of(*part.value), path);
    if (model.kind == Kind::tensor) return {.kind = Kind::tensor, .tensor = join_rows(parts, path)};
    return model.kind == Kind::list ? join_lists(parts, path) : join_numbers(parts, path);
  }

 private:
  /// Where types may differ, an empty container of any type stands for a rank with nothing.
  void keep_one_type(std::vector<Part>& parts, const Path& path) const {
    const auto is_empty = [](Part part) {
      return part.value->kind >= Kind::list && part.value->children.empty();
    };
    const auto filled = std::ranges::find_if_not(parts, is_empty);
    const Part model =
        filled != parts.end()
            ? *filled
            : *std::ranges::min_element(parts, {}, [](Part part) { return part.value->kind; });
    std::erase_if(parts, [&](Part part) {
      if (is_same_type(*model.value, *part.value)) return false;
      if (!is_empty(part)) {
        throw Error(
            fmt::format("{} is of another type on rank {} than on rank {}, or is a tuple of "
                        "another length. Pass the same "
                        "structure on all ranks, or use gather_by_rank().",
                        path.text(), part.rank, model.rank));
      }
      require_rows(part, 0, path);
      return true;
    });
  }

  void require_rows(Part part, std::int64_t rows, const Path& path) const {
    if (!order_ || rows == order_->counts.at(part.rank)) return;
    throw Error(fmt::format(
        "expected {} to have a row or an item for each of the {} ids of rank {}, got {}. Where a "
        "sample has several rows, gather a list with one record a sample.",
        path.text(), order_->counts.at(part.rank), part.rank, rows));
  }

  /// `row_at` gives a tensor or a `Value`.
  template <class RowAt>
  void compare_repeats(const Path& path, RowAt row_at) const {
    if (!order_ || options_.keep_first) return;
    for (const auto& [id, row, kept_row] : order_->repeats) {
      if (are_alike(row_at(row), row_at(kept_row))) continue;
      throw Error(fmt::format(
          "expected a repeated id to be a sampler's padding, got the id {} twice, with a different "
          "{}. {} of {} rows would be left out. Use ids that are unique over all ranks, or "
          "gather_concatenated. If one sample may give different rows, set `keep_first`.",
          id, path.text(), order_->repeats.size(), order_->rows.size() + order_->repeats.size()));
    }
  }

  static Value join_plain(const std::vector<Part>& parts, const Path& path) {
    for (const Part& part : parts) {
      if (part.value->bytes == parts.front().value->bytes) continue;
      throw Error(fmt::format(
          "{} differs between rank {} and rank {}, and a lone number or string cannot be "
          "concatenated. Put it in a list or a tensor, or use gather_by_rank() to get each "
          "rank's.",
          path.text(), parts.front().rank, part.rank));
    }
    return *parts.front().value;
  }

  Value join_members(const std::vector<Part>& parts, const Path& path) {
    std::vector<Part> filled = parts;
    std::erase_if(filled, [](Part part) { return part.value->children.empty(); });
    if (filled.empty()) return *parts.front().value;
    const Value& model = *filled.front().value;
    for (const Part& part : parts) {
      if (part.value->children.empty()) {
        require_rows(part, 0, path);
      } else if (model.kind == Kind::map) {
        require_same_keys(filled.front(), part, path);
      }
    }
    Value joined{.kind = model.kind, .width = model.width, .bytes = model.bytes};
    for (std::size_t i = 0; i < model.children.size(); ++i) {
      std::vector<Part> members = filled;
      for (Part& member : members) member.value = &member.value->children[i];
      joined.children.push_back(join(std::move(members), path.into(model, i)));
      joined.children.back().key = model.children[i].key;
    }
    return joined;
  }

  [[nodiscard]] Value join_lists(const std::vector<Part>& parts, const Path& path) const {
    SchemaChecker schema;
    std::vector<Value*> items;
    for (const auto [list, rank] : parts) {
      for (std::size_t i = 0; i < list->children.size(); ++i) {
        schema.require({&list->children[i], rank}, path.into(*list, i));
        items.push_back(&list->children[i]);
      }
    }
    compare_repeats(path, [&](std::int64_t row) -> Value& { return *items[row]; });
    Value joined{.kind = Kind::list};
    joined.children.resize(order_ ? order_->rows.size() : items.size());
    for (std::int64_t i = 0; i < std::ssize(joined.children); ++i) {
      joined.children[i] = std::move(*items[order_ ? order_->rows[i] : i]);
    }
    return joined;
  }

  [[nodiscard]] Value join_numbers(const std::vector<Part>& parts, const Path& path) const {
    Value joined{.kind = Kind::numbers, .width = parts.front().value->width};
    for (const Part& part : parts) joined.bytes += part.value->bytes;
    if (!order_) return joined;
    const std::string all = std::exchange(joined.bytes, {});
    compare_repeats(path, [&](std::int64_t row) {
      return Value{.bytes = all.substr(row * joined.width, joined.width)};
    });
    for (const std::int64_t row : order_->rows) {
      joined.bytes.append(all, row * joined.width, joined.width);
    }
    return joined;
  }

  at::Tensor join_rows(std::vector<Part> parts, const Path& path) {
    at::Tensor empty;
    for (const Part& part : parts) {
      at::Tensor& tensor = part.value->tensor;
      if (!tensor.defined()) continue;
      if (tensor.dim() == 0) tensor = tensor.view({1});
      if (!empty.defined() || tensor.dim() > empty.dim()) empty = tensor;
    }
    std::erase_if(parts, [](Part part) { return rows_of(*part.value) == 0; });
    if (parts.empty()) return empty;

    at::Tensor joined = make_room(parts, path);
    // Copies of one sample may have been padded to different sizes.
    at::Tensor unpadded = joined;
    std::int64_t row = 0;
    for (const Part& part : parts) {
      const at::Tensor& tensor = part.value->tensor;
      at::Tensor target = joined.narrow(0, row, tensor.size(0));
      for (int dim = 1; dim < tensor.dim(); ++dim) {
        target = target.narrow(dim, 0, tensor.size(dim));
        if (order_) unpadded = unpadded.slice(dim, 0, tensor.size(dim));
      }
      target.copy_(tensor);
      row += tensor.size(0);
    }
    if (!order_) return joined;
    compare_repeats(path, [&](std::int64_t index) { return unpadded[index]; });
    // A packed buffer is freed with its last view.
    empty.reset();
    for (const Part& part : parts) part.value->tensor.reset();
    const at::Tensor rows = at::from_blob(const_cast<std::int64_t*>(order_->rows.data()),
                                          {std::ssize(order_->rows)}, at::kLong);
    return joined.index_select(0, rows.to(joined.device()));
  }

  /// A tensor that holds all parts, filled with the padding if they need any.
  at::Tensor make_room(const std::vector<Part>& parts, const Path& path) {
    const at::Tensor& first = parts.front().value->tensor;
    at::DimVector shape(first.sizes());
    shape[0] = 0;
    at::Device device = at::kCPU;
    std::int64_t elements = 0;
    for (const auto [value, rank] : parts) {
      const at::Tensor& tensor = value->tensor;
      const bool is_alike = tensor.dtype() == first.dtype() && tensor.dim() == first.dim();
      if (!is_alike || (!options_.pad_value && tensor.sizes().slice(1) != first.sizes().slice(1))) {
        throw Error(fmt::format(
            "{} is {} on rank {}, but {} on rank {}. {}", path.text(), describe_tensor(tensor),
            rank, describe_tensor(first), parts.front().rank,
            is_alike ? "Only the first dimension may differ, unless you set a pad_value."
                     : "Give them the same dtype and number of dimensions."));
      }
      shape[0] += tensor.size(0);
      for (int dim = 1; dim < first.dim(); ++dim)
        shape[dim] = std::max(shape[dim], tensor.size(dim));
      if (!tensor.is_cpu()) device = tensor.device();
      elements += tensor.numel();
    }

    const std::int64_t padding = c10::multiply_integers(shape) - elements;
    if (padding == 0) return at::empty(shape, first.options().device(device));
    if (!can_hold(first.scalar_type(), *options_.pad_value)) {
      throw Error(fmt::format(
          "{} is {}, which cannot hold the pad_value {}. Choose another, or convert the tensor.",
          path.text(), describe_tensor(first), describe_padding(options_)));
    }
    bytes_ += padding * first.element_size();
    if (bytes_ > options_.max_bytes) {
      throw Error(fmt::format("with {} padded to {}, {}", path.text(),
                              describe(first.scalar_type(), shape),
                              size_problem(bytes_, options_.max_bytes)));
    }
    return at::empty(shape, first.options().device(device)).fill_(*options_.pad_value);
  }

  std::optional<RowOrder> order_;
  const GatherOptions& options_;
  std::int64_t bytes_;
};

}  // namespace

Value concatenate(const std::vector<Part>& parts, const std::vector<Part>& ids,
                  const GatherOptions& options, std::int64_t bytes) {
  return Concatenator(ids, options, bytes).join(parts, {});
}

std::string describe_padding(const GatherOptions& options) {
  if (!options.pad_value) return "unset";
  const c10::complex<double> value = options.pad_value->toComplexDouble();
  return value.imag() == 0 ? fmt::to_string(value.real())
                           : fmt::format("{}{:+}i", value.real(), value.imag());
}

std::string size_problem(std::int64_t bytes, std::int64_t limit) {
  return fmt::format(
      "the result would take {}, over the limit of {}. Keep counts in a metric instead, gather "
      "less at a time, or raise max_bytes.",
      describe_size(bytes), describe_size(limit));
}

}  // namespace lockstep::detail
