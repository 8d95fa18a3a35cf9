#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <ATen/core/Tensor.h>

#include "comm/internal/group.h"
#include "sync_bn/src/kernels.h"

namespace lockstep::detail {

/// A tensor that a layer refers to without keeping it alive.
class WeakTensor {
 public:
  explicit WeakTensor(const at::Tensor& tensor = {}) : impl_(tensor.getIntrusivePtr()) {}
  /// Undefined if the tensor is gone, or never was.
  [[nodiscard]] at::Tensor lock() const { return at::Tensor(impl_.lock()); }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> impl_;
};

/// A batch-norm layer's tensors. Any may be undefined.
struct NormTensors {
  at::Tensor weight;
  at::Tensor running_mean;
  at::Tensor running_var;
  at::Tensor num_batches_tracked;

  /// The tensor that tells this layer from others when `aten::batch_norm` runs.
  [[nodiscard]] const at::Tensor& key() const {
    return running_mean.defined() ? running_mean : weight;
  }
};

/// Gives a layer's current tensors; nothing once its module is gone.
using TensorReader = std::function<std::optional<NormTensors>()>;

/// One pass of the whole group's batch through a layer.
struct Batch {
  /// Undefined if `count` is 0.
  Statistics statistics{};
  /// Values per channel.
  std::int64_t count = 0;
  /// Pairs a backward with its forward, for a layer that is used several times.
  std::uint32_t number = 0;
  /// What its statistics and sums are sent as: float, or double.
  at::ScalarType dtype = at::kFloat;
  /// This rank's rows are not among its values.
  bool is_filler = false;
};

/// The communication of one synchronised layer: its two collectives, and the same two on behalf of
/// a rank that has no data.
class NormLayer {
 public:
  /// `id` names the layer among those of `group`, alike on every rank. The layer's name is the
  /// label of `site`.
  static std::shared_ptr<NormLayer> create(CheckedGroup& group, std::uint32_t id, CallSite site,
                                           std::int64_t channels, const NormTensors& tensors,
                                           TensorReader read = {});

  NormLayer(CheckedGroup& group, std::uint32_t id, CallSite site, std::int64_t channels,
            const NormTensors& tensors, TensorReader read);

  /// Switches to tensors that have replaced the layer's: these, or those that its module has now.
  void use(const NormTensors& tensors);
  void refresh();
  /// As `NormTensors::key`.
  [[nodiscard]] at::Tensor key() const;

  /// Collective. Merges the ranks' statistics of `input`, and updates the running ones.
  Batch merge_statistics(const at::Tensor& input, const NormSettings& settings);

  /// Collective. Adds up the ranks' `sums`, which are [2, channels] in the batch's dtype.
  void merge_gradient_sums(const at::Tensor& sums, const Batch& batch, std::string problem = {});

  [[nodiscard]] CheckedGroup& group() const { return *group_; }
  /// Whether the model that it belongs to is gone.
  [[nodiscard]] bool is_orphan() const {
    return has_key_ && !key().defined() && !(read_ && read_());
  }

 private:
  [[nodiscard]] at::Tensor zeros(at::IntArrayRef shape, at::ScalarType dtype) const;
  [[nodiscard]] std::string problem_with(const at::Tensor& input) const;
  /// A rank that joins has no `settings` of its own.
  Batch exchange(const at::Tensor& row, std::int64_t count, std::optional<NormSettings> settings,
                 std::string problem = {});
  void join(std::uint32_t argument, bool has_failed);

  std::shared_ptr<CheckedGroup> group_;
  std::uint32_t id_;
  CallSite site_;
  std::int64_t channels_;
  bool has_key_;
  TensorReader read_;
  WeakTensor weight_;
  WeakTensor running_mean_;
  WeakTensor running_var_;
  WeakTensor num_batches_tracked_;
  std::uint32_t batches_ = 0;
  /// The last batch that this rank had rows in.
  std::uint32_t last_own_batch_ = 0;
};

}  // namespace lockstep::detail
