#include "sync_bn/src/normalize.h"

#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "comm/src/transport/reduction.h"

// The passes over the input are LibTorch's own batch-norm kernels, given the group's statistics. So
// they are as fast as plain batch norm on every device, and keep its memory formats.

namespace lockstep::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// What a forward pass leaves for its backward.
struct Memo final : torch::CustomClassHolder {
  std::shared_ptr<NormLayer> layer;
  double momentum = 0;
  double eps = 0;
  Batch batch;
  bool has_bias = false;
  /// Set if backward will communicate; the token tells `BackwardOrder` that it has yet to.
  bool wants_input_gradient = false;
  std::shared_ptr<void> token;
};

/// scale * (input - mean) / sqrt(variance + eps) + shift, in one pass.
at::Tensor affine(const at::Tensor& input, const Memo& memo, const at::Tensor& scale,
                  const at::Tensor& shift) {
  const auto fit = [wide = accumulation_type(input.scalar_type())](const at::Tensor& values) {
    return values.defined() ? values.to(wide) : values;
  };
  return std::get<0>(at::native_batch_norm(input, fit(scale), fit(shift), fit(memo.batch.mean),
                                           fit(memo.batch.variance), /*training=*/false, 0,
                                           memo.eps));
}

/// This rank's Σ dy·x̂ and Σ dy for each channel, which are its weight's and its bias's gradients.
at::Tensor local_sums(const at::Tensor& dy, const at::Tensor& input, const Memo& memo) {
  if (input.numel() == 0) return at::zeros({2, input.size(1)}, input.options().dtype(at::kDouble));
  const at::ScalarType wide = accumulation_type(input.scalar_type());
  const at::Tensor mean = memo.batch.mean.to(wide);
  const auto [unused, of_weight, of_bias] =
      at::native_batch_norm_backward(dy, input, at::ones_like(mean), {}, {}, mean,
                                     memo.batch.variance.add(memo.eps).rsqrt_().to(wide),
                                     /*train=*/true, memo.eps, {false, true, true});
  return at::stack({of_weight, of_bias}).to(at::kDouble);
}

/// gain * (dy - mean(dy) - x̂ * mean(dy·x̂)), with the means over the whole group.
at::Tensor input_gradient(const at::Tensor& dy, const at::Tensor& input, const at::Tensor& weight,
                          const at::Tensor& sums, const Memo& memo) {
  if (input.numel() == 0) return dy;
  at::Tensor gain = memo.batch.variance.add(memo.eps).rsqrt_();
  if (weight.defined()) gain.mul_(weight);
  const at::Tensor terms = sums.mul(gain).div_(-memo.batch.count);
  at::DimVector per_channel(input.dim(), 1);
  per_channel[1] = -1;
  return affine(input, memo, terms[0], terms[1])
      .addcmul_(dy, gain.to(accumulation_type(input.scalar_type())).view(per_channel));
}

struct SynchronizedNorm : torch::autograd::Function<SynchronizedNorm> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias,
                            const c10::intrusive_ptr<Memo>& memo) {
    memo->batch = memo->layer->merge_statistics(input, memo->momentum);
    context->save_for_backward({input, weight.value_or(at::Tensor())});
    context->saved_data["memo"] = c10::IValue::make_capsule(memo);
    if (input.numel() == 0) return input.clone();
    return affine(input, *memo, weight.value_or(at::Tensor()), bias.value_or(at::Tensor()));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    Memo& memo = static_cast<Memo&>(*context->saved_data["memo"].toCapsule());
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& dy = gradients[0];
    const at::Tensor& input = saved[0];
    const at::Tensor& weight = saved[1];
    const bool builds_graph = at::GradMode::is_enabled();
    const at::NoGradGuard no_grad;

    const at::Tensor own = local_sums(dy, input, memo);
    at::Tensor of_input;
    if (memo.wants_input_gradient) {
      const at::Tensor sums = own.clone();
      // A graph that is kept will come here again.
      if (!torch::autograd::get_current_graph_task_keep_graph()) memo.token.reset();
      memo.layer->merge_gradient_sums(
          sums, memo.batch.number,
          builds_graph
              ? "a gradient of a gradient (create_graph) cannot pass a synchronised layer. "
                "Use another normalisation there, such as group norm."
              : "");
      of_input = input_gradient(dy, input, weight, sums, memo);
    }
    // Autograd converts these to the parameters' type, and `DataParallel` adds up the ranks'.
    return {of_input,
            weight.defined() ? own[0] : at::Tensor(),
            memo.has_bias ? own[1] : at::Tensor(),
            {}};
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
  memo->momentum = momentum;
  memo->eps = eps;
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
