#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include <lockstep/group.h>

namespace torch::nn {
class Module;
}
namespace torch::jit {
struct Module;
}

namespace lockstep {

namespace detail {
class ModuleView;
}

/// The model whose mode a loop sets and restores: pass a module, or `nullptr` if there is none.
struct ModelRef {
  // NOLINTBEGIN(google-explicit-constructor): a model stands for a reference to it.
  ModelRef(torch::nn::Module& model) : module(&model) {}
  ModelRef(torch::jit::Module& model) : script(&model) {}
  ModelRef(std::nullptr_t /*none*/) {}
  // NOLINTEND(google-explicit-constructor)
  /// Not part of the API: a model of another language.
  explicit ModelRef(std::shared_ptr<const detail::ModuleView> model) : view(std::move(model)) {}

  torch::nn::Module* module = nullptr;
  torch::jit::Module* script = nullptr;
  std::shared_ptr<const detail::ModuleView> view;
};

struct EvaluateOptions {
  /// No forward pass gets more rows. Ranks may differ in it.
  std::int64_t max_rows = 256;
  /// One bar for all ranks, on standard error.
  bool show_progress = true;
  /// Is told about twice a second how many samples all ranks have done.
  std::function<void(std::int64_t done)> on_progress{};
  /// Lets a rank that has finished take over samples from one that is well behind. Without it, each
  /// rank has one run of the samples, of equal length.
  bool balance = true;
  /// First compares the ranks' parameters and buffers, and throws if they differ.
  bool check_replicas = true;
  /// For a `forward` that makes collective calls. The ranks then call it equally often: a rank that
  /// has finished repeats sample 0, and does not consume it. There is no balancing and no retry.
  bool keep_step = false;
};

/// How a loop went on this rank.
struct LoopResult {
  /// The rows of the largest forward pass that succeeded.
  std::int64_t largest_forward_rows = 0;
  /// How often memory ran out, and the limit on rows was halved.
  std::int64_t retries = 0;
};

namespace detail {
using RowVisitor = std::function<void(const at::Tensor& rows)>;
LOCKSTEP_API LoopResult evaluate_rows(const ModelRef& model, std::int64_t num_samples,
                                      const Group& group, const EvaluateOptions& options,
                                      const RowVisitor& forward, const RowVisitor& consume,
                                      CallSite site);
}  // namespace detail

/// Collective. Calls `consume(rows, forward(rows))` over this rank's share of the samples 0 to
/// `num_samples - 1`, so that each is consumed once in the group. `rows` is a 1-D int64 tensor on
/// the CPU, and never empty. `forward` may return any movable type.
///
/// Both run without gradients and with the model in evaluation mode; each module's own mode is
/// restored afterwards. Neither may make a collective call, but see `keep_step`. If `forward` runs
/// out of memory, or leaves a GPU too little for a metric's update, it is called again with half
/// the rows, so it must have no effects but its result. Any other exception on one rank, or one row
/// that does not fit, is thrown as an `Error` on all. So is a model that was traced in training
/// mode.
template <class Forward, class Consume>
LoopResult evaluate(const ModelRef& model, std::int64_t num_samples, const Group& group,
                    const EvaluateOptions& options, Forward forward, Consume consume,
                    CallSite site = {}) {
  std::optional<std::decay_t<std::invoke_result_t<Forward&, const at::Tensor&>>> output;
  return detail::evaluate_rows(
      model, num_samples, group, options,
      [&](const at::Tensor& rows) {
        output.reset();
        output.emplace(forward(rows));
      },
      [&](const at::Tensor& rows) {
        consume(rows, std::move(*output));
        output.reset();
      },
      std::move(site));
}

}  // namespace lockstep
