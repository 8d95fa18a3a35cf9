#include "sync_bn/src/normalize.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

namespace lockstep::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// What a forward pass leaves for its backward.
struct SavedPass final : torch::CustomClassHolder {
  std::shared_ptr<NormLayer> layer;
  NormSettings settings;
  Batch batch;
  bool has_bias = false;
  /// Set if backward will communicate; until then, the token counts it as an expected call.
  bool wants_input_gradient = false;
  std::shared_ptr<void> token;
};

GradientSums own_sums(const at::Tensor& dy, const at::Tensor& input, const at::Tensor& weight,
                      const Batch& batch) {
  if (input.numel() > 0 && !batch.is_filler) {
    return NormKernels::of(input.device(), batch.count)
        .sum_gradient(dy, input, weight, batch.statistics);
  }
  const at::Tensor zeros = at::zeros({3, input.size(1)}, input.options().dtype(batch.dtype));
  return {zeros[0], zeros[1], weight.defined() ? zeros[2] : at::Tensor()};
}

struct SynchronizedNorm : torch::autograd::Function<SynchronizedNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias,
                            const c10::intrusive_ptr<SavedPass>& pass) {
    pass->batch = pass->layer->merge_statistics(input, pass->settings);
    context->save_for_backward({input, weight.value_or(at::Tensor())});
    context->saved_data["pass"] = c10::IValue::make_capsule(pass);
    if (input.numel() == 0 || pass->batch.count == 0) return input.clone();
    return NormKernels::of(input.device(), pass->batch.count)
        .normalize(input, weight.value_or(at::Tensor()), bias.value_or(at::Tensor()),
                   pass->batch.statistics);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    SavedPass& pass = static_cast<SavedPass&>(*context->saved_data["pass"].toCapsule());
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& dy = gradients[0];
    const at::Tensor& input = saved[0];
    const at::Tensor& weight = saved[1];
    const bool builds_graph = at::GradMode::is_enabled();
    const at::NoGradGuard no_grad;

    const Batch& batch = pass.batch;
    const GradientSums own = own_sums(dy, input, weight, batch);
    at::Tensor of_input;
    if (pass.wants_input_gradient) {
      const at::Tensor sums = at::stack({own.dy, own.dy_centred}).to(batch.dtype);
      // A graph that is kept will come here again.
      if (!torch::autograd::get_current_graph_task_keep_graph()) pass.token.reset();
      pass.layer->merge_gradient_sums(
          sums, batch,
          builds_graph
              ? "a gradient of a gradient (create_graph) cannot pass a synchronised layer. "
                "Use another normalisation there, such as group norm."
              : "");
      of_input = input.numel() == 0 || batch.is_filler
                     ? dy
                     : NormKernels::of(input.device(), batch.count)
                           .input_gradient(dy, input, weight, batch.statistics, sums, batch.count);
    }
    // Autograd converts these to the parameters' type, and `DataParallel` adds up the ranks'.
    return {of_input, own.of_weight, pass.has_bias ? own.dy : at::Tensor(), {}};
  }
};

std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

}  // namespace

at::Tensor normalize(const std::shared_ptr<NormLayer>& layer, const at::Tensor& input,
                     const at::Tensor& weight, const at::Tensor& bias, NormSettings settings) {
  const auto pass = c10::make_intrusive<SavedPass>();
  pass->layer = layer;
  pass->settings = settings;
  pass->has_bias = bias.defined();
  pass->wants_input_gradient = at::GradMode::is_enabled() && input.requires_grad();

  ExpectedCalls& expected = layer->group().expected_calls();
  if (layer->group().size() > 1) {
    if (pass->wants_input_gradient) pass->token = expected.expect_one();
    // Activation checkpointing runs without a graph, or else with hooks on what the graph saves.
    if (!at::GradMode::is_enabled() || at::SavedTensorDefaultHooks::get_hooks())
      expected.expect_any_number();
  }
  return SynchronizedNorm::apply(input, if_defined(weight), if_defined(bias), pass);
}

}  // namespace lockstep::detail
