#include "metrics/src/backlog.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/InferenceMode.h>

#include "comm/internal/errors.h"
#include "comm/internal/graph_capture.h"
#include "comm/internal/tensors.h"
#include "metrics/src/metric_state_impl.h"

namespace lockstep::detail {
namespace {

constexpr std::int64_t kMostBacklogRows = 2048;
/// A larger batch would save fewer launches than its copy costs.
constexpr std::int64_t kLeastBatchesInBacklog = 4;

/// How many rows like those of `batch` a backlog has room for.
std::int64_t rows_to_keep(const at::Tensor& batch) {
  // The CPU's rows should stay in its cache.
  const std::int64_t bytes = batch.is_cpu() ? 256 << 10 : 4 << 20;
  return std::min(kMostBacklogRows, bytes / (batch.numel() / batch.size(0) * batch.element_size()));
}

bool has_room(const at::Tensor& room, std::int64_t filled, const at::Tensor& batch) {
  return room.defined() && room.dtype() == batch.dtype() && room.device() == batch.device() &&
         room.sizes().slice(1) == batch.sizes().slice(1) && filled + batch.size(0) <= room.size(0);
}

at::Tensor make_room(std::int64_t rows, const at::Tensor& batch) {
  // A tensor made in inference mode could not be filled outside it.
  const c10::InferenceMode ordinary(false);
  at::DimVector shape(batch.sizes());
  shape[0] = rows;
  return at::empty(shape, batch.options());
}

void copy_rows(const at::Tensor& room, std::int64_t filled, const at::Tensor& batch) {
  if (batch.is_cpu() && is_plain(batch)) {
    std::memcpy(static_cast<char*>(room.data_ptr()) + filled * room.stride(0) * room.element_size(),
                batch.const_data_ptr(), batch.nbytes());
  } else {
    const BelowAutograd guard;
    room.narrow(0, filled, batch.size(0)).copy_(batch);
  }
}

}  // namespace

void score_soon(MetricState& state, const at::Tensor& predictions, const at::Tensor& labels,
                int least_dims, const Scorer& score) {
  if (is_filler() || labels.numel() == 0) return;
  // The replays of a CUDA graph repeat its kernels, but would not advance the backlog.
  if (is_capturing(predictions.device()) || is_capturing(labels.device()))
    return score(state, predictions, labels);
  // A GPU's first batch makes the accumulators, which a graph must not make anew in each replay.
  const bool is_first_on_gpu = !(predictions.is_cpu() && labels.is_cpu()) &&
                               !std::exchange(MetricAccess::impl(state).has_used_gpu, true);
  const bool may_wait = !is_first_on_gpu && labels.dim() >= least_dims &&
                        !at::areAnyTensorSubclassLike({predictions, labels});
  const std::int64_t room =
      may_wait ? std::min(rows_to_keep(predictions), rows_to_keep(labels)) : 0;
  if (!may_wait || labels.size(0) * kLeastBatchesInBacklog > room) {
    score_backlog(state);
    return score(state, predictions, labels);
  }
  Backlog& backlog = MetricAccess::impl(state).backlog;
  if (!has_room(backlog.predictions, backlog.rows, predictions) ||
      !has_room(backlog.labels, backlog.rows, labels)) {
    score_backlog(state);
    backlog = {score, make_room(room, predictions), make_room(room, labels)};
  }
  copy_rows(backlog.predictions, backlog.rows, predictions);
  copy_rows(backlog.labels, backlog.rows, labels);
  backlog.rows += labels.size(0);
}

void score_backlog(const MetricState& state) {
  const auto [score, predictions, labels, rows] =
      std::exchange(MetricAccess::impl(state).backlog, {});
  if (rows == 0) return;
  std::optional<FillerMark> real_rows;
  if (is_filler()) real_rows.emplace(false);
  // What the metric has seen stays the same, so the state counts as unchanged.
  auto& unchanged = const_cast<MetricState&>(state);
  try {
    score(unchanged, predictions.narrow(0, 0, rows), labels.narrow(0, 0, rows));
  } catch (const std::exception& error) {
    set_error(unchanged, "earlier batches could not be scored: " + summary_of(error));
    throw;
  }
}

}  // namespace lockstep::detail
