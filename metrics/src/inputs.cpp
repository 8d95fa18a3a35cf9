#include "metrics/src/inputs.h"

#include <cmath>

#include <ATen/ops/empty.h>
#include <ATen/ops/ones_like.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/internal/collective_call.h"
#include "comm/internal/errors.h"
#include "metrics/src/row_scores.h"

namespace lockstep::detail {
namespace {

void require_labels(MetricState& state, const at::Tensor& labels) {
  require_real(state, labels, "labels");
  if (!labels.is_floating_point()) return;
  state.refuse(fmt::format(
      "expected integer labels, got {}. Pass the predictions first, and convert the labels to "
      "class indices of int64.",
      describe_tensor(labels)));
}

/// Cuts all the tensors alike, along the leading dimensions that they share, until `scores` has at
/// most `limit` elements or one row. It does not reshape first, which would copy strided tensors.
void visit_tiles(std::int64_t limit, const auto& visit, const at::Tensor& scores,
                 const auto&... others) {
  if (scores.numel() == 0) return;
  if (scores.dim() == 1 || scores.numel() <= limit)
    return visit(scores.detach().reshape({-1, scores.size(-1)}), others...);
  const std::int64_t length = scores.size(0);
  const std::int64_t step = std::max<std::int64_t>(limit / (scores.numel() / length), 1);
  for (std::int64_t start = 0; start < length; start += step) {
    const auto cut = [&](const at::Tensor& whole) {
      return step == 1 ? whole.select(0, start) : whole.slice(0, start, start + step);
    };
    visit_tiles(limit, visit, cut(scores), cut(others)...);
  }
}

}  // namespace

std::string describe_option(std::optional<std::int64_t> option) {
  return option ? std::to_string(*option) : "none";
}

void require_option(std::string_view metric, std::string_view option, std::int64_t value,
                    std::int64_t least, std::int64_t most) {
  if (value >= least && value <= most) return;
  throw_locally(metric, fmt::format("expected {} from {} to {}, got {}. Set it in the options.",
                                    option, least, most, value));
}

void require_real(MetricState& state, const at::Tensor& tensor, std::string_view name) {
  if (CollectiveCall check{.operation = {}, .site = {}}; !take_input(check, tensor, 1)) {
    state.refuse(fmt::format("for the {}, {}", name, check.error));
  }
  if (tensor.is_complex()) {
    state.refuse(fmt::format("expected real {}, got {}. Pass their abs() or real part.", name,
                             describe_tensor(tensor)));
  }
}

void require_predictions(MetricState& state, const at::Tensor& predictions,
                         const at::Tensor& labels, std::int64_t num_classes, int class_dim) {
  require_labels(state, labels);
  require_real(state, predictions, "predictions");
  at::DimVector scores_shape(labels.sizes());
  const bool is_last = class_dim < 0 || labels.dim() == 0;
  scores_shape.insert(is_last ? scores_shape.end() : scores_shape.begin() + class_dim, num_classes);
  const at::IntArrayRef expected =
      predictions.is_floating_point() ? at::IntArrayRef(scores_shape) : labels.sizes();
  if (predictions.sizes() == expected) return;
  state.refuse(fmt::format(
      "expected floating-point scores [{}] or integer predictions [{}] for the labels {}, got {}. "
      "Check the number of classes and the order of the dimensions.",
      fmt::join(scores_shape, ", "), fmt::join(labels.sizes(), ", "), describe_tensor(labels),
      describe_tensor(predictions)));
}

std::int64_t require_scores(MetricState& state, const at::Tensor& scores,
                            const at::Tensor& labels) {
  require_labels(state, labels);
  require_real(state, scores, "scores");
  if (scores.is_floating_point() && scores.dim() == labels.dim() + 1 && scores.size(-1) > 1 &&
      scores.sizes().slice(0, labels.dim()) == labels.sizes()) {
    return scores.size(-1);
  }
  state.refuse(fmt::format(
      "expected floating-point scores in the shape of the labels {}, and a last dimension of two "
      "or more classes, got {}. Move the classes last.",
      describe_tensor(labels), describe_tensor(scores)));
}

void require_one_for_each_class(MetricState& state, const at::Tensor& predictions,
                                const at::Tensor& labels, std::int64_t num_classes) {
  require_real(state, predictions, "predictions");
  require_real(state, labels, "labels");
  if (predictions.sizes() == labels.sizes() && labels.dim() > 0 && labels.size(-1) == num_classes)
    return;
  state.refuse(fmt::format(
      "expected predictions and labels of one shape, with the {} classes last, got {} and {}. "
      "Give each sample a label of 0 or 1 for each class.",
      num_classes, describe_tensor(predictions), describe_tensor(labels)));
}

at::Tensor send_to(at::Device device, at::ScalarType dtype, const at::Tensor& tensor) {
  return send_to(device, tensor.detach()).to(dtype);
}

at::Tensor not_ignored(const at::Tensor& labels, std::optional<std::int64_t> ignore_index) {
  return ignore_index ? labels.ne(*ignore_index) : at::ones_like(labels, at::kBool);
}

Labels take_labels(MetricState& state, const at::Tensor& labels, at::Device device,
                   std::int64_t num_classes, std::optional<std::int64_t> ignore_index) {
  const at::Tensor given = send_to(device, at::kLong, labels);
  if (given.is_cpu() && given.numel() > 0) {
    // The host can see in one pass that all labels count, as they usually do.
    const auto [least, most] = given.aminmax();
    const auto first = least.item<std::int64_t>();
    const auto last = most.item<std::int64_t>();
    const bool may_ignore = ignore_index && first <= *ignore_index && *ignore_index <= last;
    if (first >= 0 && last < num_classes && !may_ignore)
      return {given.contiguous(), at::empty(given.sizes(), at::kBool).fill_(true)};
  }
  const at::Tensor wanted = not_ignored(given, ignore_index);
  const at::Tensor counts = given.ge(0).logical_and_(given.lt(num_classes)).logical_and_(wanted);
  state.flag(wanted.logical_xor(counts), given,
             fmt::format("labels from 0 to {}{}", num_classes - 1,
                         ignore_index ? fmt::format(" or the ignore_index {}", *ignore_index) : ""),
             "Correct the labels, the number of classes or the ignore_index.");
  return {given.mul(counts), counts};
}

Labels take_flags(MetricState& state, const at::Tensor& labels, at::Device device,
                  std::optional<std::int64_t> ignore_index) {
  if (labels.is_floating_point()) {
    state.flag(labels.frac().ne(0), labels, "labels of 0 or 1", "Round soft labels.");
  }
  return take_labels(state, labels, device, 2, ignore_index);
}

at::Tensor take_predictions(MetricState& state, const at::Tensor& predictions, const Labels& labels,
                            std::int64_t num_classes, int class_dim) {
  if (predictions.is_floating_point()) {
    const RowScores rows = score_rows(
        predictions.dim() > 1 ? predictions.movedim(class_dim, -1) : predictions, labels);
    flag_nan_scores(state, rows.best, labels.counts);
    return rows.best_class;
  }
  const at::Tensor given = predictions.to(at::kLong);
  at::Tensor classes = given.clamp(0, num_classes - 1);
  state.flag(classes.ne(given).logical_and_(labels.counts), given,
             fmt::format("predictions from 0 to {}", num_classes - 1),
             "Correct the predictions or the number of classes.");
  return classes;
}

bool may_be_non_finite(const at::Tensor& values) {
  // ATen cannot add up floats of one byte.
  return !values.is_cpu() || values.element_size() == 1 ||
         !std::isfinite(values.detach().sum().item<double>());
}

void flag_nan_scores(MetricState& state, const at::Tensor& scores, const at::Tensor& counts) {
  if (!may_be_non_finite(scores)) return;
  state.flag(scores.isnan().logical_and_(counts), scores, "scores that are numbers",
             "Look for a model that has diverged, or an overflow in half precision.");
}

std::int64_t tile_elements(const at::Tensor& scores) {
  // No temporaries of a tile take more than 16 bytes an element, for scores in double twice that.
  return scores.is_cpu() ? 1 << 19 : kGpuScratchBytes / (scores.element_size() > 4 ? 32 : 16);
}

void for_each_tile(const at::Tensor& scores, const Labels& labels, const TileVisitor& visit) {
  visit_tiles(
      tile_elements(scores),
      [&](const at::Tensor& rows, const at::Tensor& classes, const at::Tensor& counts) {
        visit(rows, {classes.reshape(-1), counts.reshape(-1)});
      },
      scores, labels.classes, labels.counts);
}

void for_each_row_tile(const at::Tensor& one, const at::Tensor& other,
                       const std::function<void(const at::Tensor&, const at::Tensor&)>& visit) {
  // Here the labels are as many as the scores, and have temporaries too.
  visit_tiles(
      tile_elements(one) / 4,
      [&](const at::Tensor& rows, const at::Tensor& others) {
        visit(rows, others.detach().reshape(rows.sizes()));
      },
      one, other);
}

at::Tensor tensor_of(std::span<const double> values) {
  at::Tensor tensor = at::empty({std::ssize(values)}, at::kDouble);
  std::ranges::copy(values, tensor.data_ptr<double>());
  return tensor;
}

}  // namespace lockstep::detail
