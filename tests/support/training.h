#pragma once

#include <functional>
#include <vector>

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/module.h>

#include "tests/support/ranks.h"

// Pieces of the tests that compare training on ranks with training in one process.

namespace lockstep::testing {

inline at::TensorOptions doubles() {
  return at::dtype(at::kDouble).device(device());
}

/// A trainable number.
inline at::Tensor parameter(double value) {
  return at::full({}, value, doubles()).requires_grad_();
}

inline ::testing::AssertionResult has_gradient(const at::Tensor& leaf, double expected) {
  return same(leaf.grad(), at::full(leaf.sizes(), expected, leaf.scalar_type()), 1e-12);
}

/// Whether two models have the same parameters and buffers, element by element.
inline ::testing::AssertionResult same_state(const torch::nn::Module& actual,
                                             const torch::nn::Module& expected, double tolerance) {
  for (const auto& [own, wanted] :
       {std::pair(actual.named_parameters(), expected.named_parameters()),
        std::pair(actual.named_buffers(), expected.named_buffers())}) {
    for (const auto& item : wanted) {
      if (auto result = same(own[item.key()], item.value(), tolerance); !result) {
        return result << ", in " << item.key();
      }
    }
  }
  return ::testing::AssertionSuccess();
}

/// Whether two lists of leaves have the same gradients, or lack the same ones.
inline ::testing::AssertionResult same_gradients(const std::vector<at::Tensor>& actual,
                                                 const std::vector<at::Tensor>& expected,
                                                 double tolerance) {
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (auto result = same(actual[i].grad(), expected[i].grad(), tolerance); !result) {
      return result << ", in gradient " << i;
    }
  }
  return ::testing::AssertionSuccess();
}

/// The identity, which calls `action` when backward passes it.
inline at::Tensor on_backward(const at::Tensor& tensor, std::function<void()> action) {
  at::Tensor marked = tensor.clone();
  marked.register_hook([action = std::move(action)](const at::Tensor& /*gradient*/) { action(); });
  return marked;
}

/// Activation checkpointing: runs `segment` without a graph, and again within backward.
class Recomputed : public torch::autograd::Function<Recomputed> {
 public:
  struct Segment : torch::CustomClassHolder {
    std::function<at::Tensor(const at::Tensor&)> run;
  };

  static at::Tensor of(std::function<at::Tensor(const at::Tensor&)> run, const at::Tensor& input) {
    const auto segment = c10::make_intrusive<Segment>();
    segment->run = std::move(run);
    return apply(input, segment);
  }

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const c10::intrusive_ptr<Segment>& segment) {
    context->save_for_backward({input});
    context->saved_data["segment"] = c10::IValue::make_capsule(segment);
    return segment->run(input);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const at::AutoGradMode with_graph(true);
    const at::Tensor input = context->get_saved_variables()[0].detach().requires_grad_();
    static_cast<Segment&>(*context->saved_data["segment"].toCapsule())
        .run(input)
        .backward(gradients[0]);
    return {input.grad(), {}};
  }
};

}  // namespace lockstep::testing
