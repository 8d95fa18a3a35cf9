#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include <lockstep/data_parallel.h>

#include "comm/internal/group.h"
#include "comm/internal/text.h"
#include "sharding/src/model/torchscript.h"

namespace lockstep::detail {

/// "'a', 'b' and 3 more".
std::string quote_names(std::span<const NamedTensor> tensors);

/// One rank's copy of a model. A tied tensor appears once, under its first name.
struct ModelView {
  std::vector<NamedTensor> parameters;
  std::vector<NamedTensor> buffers;
  /// The later names of tied tensors.
  std::vector<NamedTensor> aliases;
  /// Gives the model, or null where it cannot be read again. Unset for a list of tensors.
  std::function<ModuleView::Ptr()> source;

  static ModelView of(const ModuleView::Ptr& model);
  static ModelView of(const torch::nn::Module& model) { return of(ModuleView::of(model)); }
  static ModelView of(const torch::jit::Module& model) { return of(ModuleView::of(model)); }
  static ModelView of(const std::vector<at::Tensor>& parameters);

  /// Reads the model's current tensors. TorchScript replaces a buffer when it assigns to one.
  void refresh();

  /// The same for its buffers alone. Returns the name of a parameter that the model has gained
  /// since; empty if it has none.
  [[nodiscard]] std::string refresh_buffers();

  /// Each tensor once: the parameters, and then the buffers.
  [[nodiscard]] std::vector<NamedTensor> tensors() const;
  /// The same, and then the aliases, as in Python's `state_dict`.
  [[nodiscard]] std::vector<NamedTensor> state() const;
  /// The parameters' device; the CPU if there are none.
  [[nodiscard]] at::Device device() const;

  /// Collective. Throws on every rank unless each has the same tensors, in all but their values,
  /// and has its parameters on one device that it may use.
  void require_same_structure(CheckedGroup& group, CollectiveCall call) const;

  /// Collective. Takes rank 0's values, which offloaded weights have already.
  void broadcast(CheckedGroup& group, const CollectiveCall& call) const;
};

}  // namespace lockstep::detail
