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

void score_soon(MetricState& state, const at::Tensor& first, const at::Tensor& second,
                int least_dims, const Scorer& score) {
  if (is_filler() || second.numel() == 0) return;
  // The replays of a CUDA graph repeat its kernels, but would not advance the backlog.
  if (is_capturing(first.device()) || is_capturing(second.device()))
    return score(state, first, second);
  const bool may_wait =
      second.dim() >= least_dims && !at::areAnyTensorSubclassLike({first, second});
  const std::int64_t room = may_wait ? std::min(rows_to_keep(first), rows_to_keep(second)) : 0;
  if (!may_wait || second.size(0) * kLeastBatchesInBacklog > room) {
    score_backlog(state);
    return score(state, first, second);
  }
  Backlog& backlog = MetricAccess::impl(state).backlog;
  if (!has_room(backlog.first, backlog.rows, first) ||
      !has_room(backlog.second, backlog.rows, second)) {
    score_backlog(state);
    backlog = {score, make_room(room, first), make_room(room, second)};
  }
  copy_rows(backlog.first, backlog.rows, first);
  copy_rows(backlog.second, backlog.rows, second);
  backlog.rows += second.size(0);
}

void score_backlog(const MetricState& state) {
  const auto [score, first, second, rows] = std::exchange(MetricAccess::impl(state).backlog, {});
  if (rows == 0) return;
  std::optional<FillerMark> real_rows;
  if (is_filler()) real_rows.emplace(false);
  // What the metric has seen stays the same, so the state counts as unchanged.
  auto& unchanged = const_cast<MetricState&>(state);
  try {
    score(unchanged, first.narrow(0, 0, rows), second.narrow(0, 0, rows));
  } catch (const std::exception& error) {
    set_error(unchanged, "earlier batches could not be scored: " + summary_of(error));
    throw;
  }
}

}  // namespace lockstep::detail
