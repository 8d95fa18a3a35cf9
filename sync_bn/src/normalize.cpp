#include "sync_bn/src/normalize.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

namespace lockstep::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// What a forward pass leaves for its backward.
struct Memo final : torch::CustomClassHolder {
  std::shared_ptr<NormLayer> layer;
  NormSettings settings;
  Batch batch;
  bool has_bias = false;
  /// Set if backward will communicate; the token tells `BackwardOrder` that it has yet to.
  bool wants_input_gradient = false;
  std::shared_ptr<void> token;
};

GradientSums own_sums(const at::Tensor& dy, const at::Tensor& input, const at::Tensor& weight,
                      const Batch& batch) {
  if (input.numel() > 0) {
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
                            const c10::intrusive_ptr<Memo>& memo) {
    memo->batch = memo->layer->merge_statistics(input, memo->settings);
    context->save_for_backward({input, weight.value_or(at::Tensor())});
    context->saved_data["memo"] = c10::IValue::make_capsule(memo);
    if (input.numel() == 0) return input.clone();
    return NormKernels::of(input.device(), memo->batch.count)
        .normalize(input, weight.value_or(at::Tensor()), bias.value_or(at::Tensor()),
                   memo->batch.statistics);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    Memo& memo = static_cast<Memo&>(*context->saved_data["memo"].toCapsule());
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& dy = gradients[0];
    const at::Tensor& input = saved[0];
    const at::Tensor& weight = saved[1];
    const bool builds_graph = at::GradMode::is_enabled();
    const at::NoGradGuard no_grad;

    const Batch& batch = memo.batch;
    const GradientSums own = own_sums(dy, input, weight, batch);
    at::Tensor of_input;
    if (memo.wants_input_gradient) {
      const at::Tensor sums = at::stack({own.dy, own.dy_centred}).to(batch.dtype);
      // A graph that is kept will come here again.
      if (!torch::autograd::get_current_graph_task_keep_graph()) memo.token.reset();
      memo.layer->merge_gradient_sums(
          sums, batch,
          builds_graph
              ? "a gradient of a gradient (create_graph) cannot pass a synchronised layer. "
                "Use another normalisation there, such as group norm."
              : "");
      of_input = input.numel() == 0
                     ? dy
                     : NormKernels::of(input.device(), batch.count)
                           .input_gradient(dy, input, weight, batch.statistics, sums, batch.count);
    }
    // Autograd converts these to the parameters' type, and `DataParallel` adds up the ranks'.
    return {of_input, own.of_weight, memo.has_bias ? own.dy : at::Tensor(), {}};
  }
};

std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

}  // namespace

at::Tensor normalize(const std::shared_ptr<NormLayer>& layer, const at::Tensor& input,
                     const at::Tensor& weight, const at::Tensor& bias, double momentum,
                     double eps) {
  const auto memo = c10::make_intrusive<Memo>();
  memo->layer = layer;
  memo->settings = {momentum, eps};
  memo->has_bias = bias.defined();
  memo->wants_input_gradient = at::GradMode::is_enabled() && input.requires_grad();

  BackwardOrder& order = layer->group().job().backward_order;
  if (layer->group().size() > 1) {
    if (memo->wants_input_gradient) memo->token = order.expect_layer();
    if (!at::GradMode::is_enabled()) order.expect_recomputation();
  }
  return SynchronizedNorm::apply(input, if_defined(weight), if_defined(bias), memo);
}

}  // namespace lockstep::detail
