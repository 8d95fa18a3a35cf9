#include "sharding/src/loss/reductions.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/mse_loss.h>
#include <ATen/ops/nll_loss_nd.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/generated/Functions.h>

namespace lockstep::detail {
namespace {

namespace nodes = torch::autograd::generated;

/// A loss function's first operand may be the one without a gradient.
const Edge& operand_of(const Node& node) {
  return *std::ranges::find_if(node.next_edges(), &Edge::is_valid);
}

Reduction over_elements(const Node& node, bool is_mean) {
  at::DimVector shape = shape_of(operand_of(node));
  const auto count = static_cast<double>(c10::multiply_integers(shape));
  return {is_mean, std::move(shape), {count}};
}

template <class Loss>
const Loss* as_reduced(const Node& node) {
  const auto* loss = dynamic_cast<const Loss*>(&node);
  return loss != nullptr && loss->reduction != at::Reduction::None ? loss : nullptr;
}

template <class Loss>
std::optional<Reduction> over_targets(const Node& node) {
  const Loss* loss = as_reduced<Loss>(node);
  if (loss == nullptr) return std::nullopt;
  return Reduction{loss->reduction == at::Reduction::Mean, shape_of(operand_of(node)),
                   Amount::of(loss->total_weight_.unpack()), [loss] {
                     return at::nll_loss_nd_symint(loss->self_.unpack(), loss->target_.unpack(),
                                                   loss->weight_.unpack(), loss->reduction,
                                                   loss->ignore_index);
                   }};
}

template <class Loss>
std::optional<Reduction> elementwise(const Node& node) {
  const Loss* loss = as_reduced<Loss>(node);
  if (loss == nullptr) return std::nullopt;
  Reduction found = over_elements(node, loss->reduction == at::Reduction::Mean);
  if constexpr (std::is_same_v<Loss, nodes::MseLossBackward0>) {
    found.evaluate = [loss] {
      return at::mse_loss(loss->self_.unpack(), loss->target_.unpack(), loss->reduction);
    };
  }
  return found;
}

/// Every row has as many elements, so these count as well as rows do.
constexpr std::array kLossFunctions{over_targets<nodes::NllLossBackward0>,
                                    over_targets<nodes::NllLoss2DBackward0>,
                                    elementwise<nodes::MseLossBackward0>,
                                    elementwise<nodes::BinaryCrossEntropyWithLogitsBackward0>,
                                    elementwise<nodes::BinaryCrossEntropyBackward0>,
                                    elementwise<nodes::SmoothL1LossBackward0>,
                                    elementwise<nodes::HuberLossBackward0>,
                                    elementwise<nodes::SoftMarginLossBackward0>,
                                    elementwise<nodes::MultiMarginLossBackward0>,
                                    elementwise<nodes::MultilabelMarginLossBackward0>};

const Node& skip_views(const Edge& edge) {
  const Node& node = *edge.function;
  return keeps_magnitudes(operator_of(node)) ? skip_views(node.next_edge(0)) : node;
}

/// Whether a logarithm enters `node` through at most `depth` products and differences.
bool has_logarithm(const Node& node, int depth) {
  const std::string name = operator_of(node);
  if (name == "LogSoftmax" || name == "Log") return true;
  return depth > 0 && (name == "Mul" || name == "Sub") &&
         std::ranges::any_of(node.next_edges(), [&](const Edge& next) {
           return next.is_valid() && has_logarithm(skip_views(next), depth - 1);
         });
}

}  // namespace

Amount Amount::of(const at::Tensor& tensor) {
  return tensor.is_cpu() ? Amount{tensor.item<double>()} : Amount{0, tensor.detach().reshape({})};
}

at::Tensor Amount::as_double_on(at::Device device) const {
  const at::TensorOptions doubles = at::device(device).dtype(at::kDouble);
  return on_device.defined() ? on_device.to(doubles) : at::scalar_tensor(on_host, doubles);
}

std::optional<Reduction> reduction_of(const Node& node) {
  const std::string name = operator_of(node);
  if (name == "Mean" || name == "Sum") return over_elements(node, name == "Mean");
  for (const auto read : kLossFunctions) {
    if (std::optional<Reduction> found = read(node)) return found;
  }
  return std::nullopt;
}

at::Tensor count_unmasked(const Node& node) {
  if (const auto* loss = dynamic_cast<const nodes::NllLossBackward0*>(&node))
    return loss->total_weight_.unpack();
  if (const auto* loss = dynamic_cast<const nodes::NllLoss2DBackward0*>(&node))
    return loss->total_weight_.unpack();
  const Node& masked = skip_views(operand_of(node));
  const bool is_first = !masked.next_edges().empty() && masked.next_edge(0).is_valid();
  if (const auto* product = dynamic_cast<const nodes::MulBackward0*>(&masked)) {
    if (is_first && product->next_edge(1).is_valid()) return {};
    const at::Tensor mask = (is_first ? product->other_ : product->self_).unpack();
    return mask.dim() > 0 ? mask.sum(at::kDouble) : at::Tensor();
  }
  if (const auto* filled = dynamic_cast<const nodes::MaskedFillBackward0*>(&masked))
    return filled->mask_.unpack().logical_not().sum();
  if (const auto* scattered = dynamic_cast<const nodes::MaskedScatterBackward0*>(&masked);
      scattered != nullptr && !is_first) {
    return scattered->mask_.unpack().sum();
  }
  if (const auto* choice = dynamic_cast<const nodes::WhereBackward0*>(&masked)) {
    const at::Tensor condition = choice->condition_.unpack();
    return (is_first ? condition : condition.logical_not()).sum();
  }
  if (const auto* loss = dynamic_cast<const nodes::NllLossBackward0*>(&masked))
    return loss->target_.unpack().ne(loss->ignore_index.expect_int()).sum();
  const std::string name = operator_of(masked);
  if (name != "Index" && name != "MaskedSelect") return {};
  return at::scalar_tensor(c10::multiply_integers(shape_of(operand_of(node))), at::kLong);
}

InnerFactors inner_factors_of(const Node& node) {
  InnerFactors found;
  for (const Node* inner = &skip_views(operand_of(node));;
       inner = &skip_views(operand_of(*inner))) {
    if (std::ranges::count_if(inner->next_edges(), &Edge::is_valid) != 1) return found;
    const bool is_first = inner->next_edge(0).is_valid();
    if (const auto* product = dynamic_cast<const nodes::MulBackward0*>(inner)) {
      found.multipliers.push_back((is_first ? product->other_ : product->self_).unpack());
    } else if (const auto* scaled = dynamic_cast<const nodes::MulBackward1*>(inner)) {
      found.multipliers.push_back(at::scalar_tensor(scaled->other, at::kDouble));
    } else if (const auto* divided = dynamic_cast<const nodes::DivBackward1*>(inner)) {
      found.divisors.push_back(at::scalar_tensor(divided->other, at::kDouble));
    } else if (const auto* quotient = dynamic_cast<const nodes::DivBackward0*>(inner);
               quotient != nullptr && is_first) {
      found.divisors.push_back(quotient->other_.unpack());
    } else {
      return found;
    }
  }
}

bool is_mean_over_distributions(const Node& node, double divisor, bool is_by_aten) {
  const Node& summed = skip_views(operand_of(node));
  const at::DimVector shape = shape_of(operand_of(node));
  if (shape.size() < 2 || !has_logarithm(summed, 2)) return false;
  const auto is_difference = [](const Edge& edge) {
    return edge.is_valid() && operator_of(*edge.function) == "Sub";
  };
  if (is_difference(operand_of(node)) || std::ranges::any_of(summed.next_edges(), is_difference))
    return divisor == static_cast<double>(shape[0]);
  return is_by_aten && divisor * static_cast<double>(shape[1]) ==
                           static_cast<double>(c10::multiply_integers(shape));
}

}  // namespace lockstep::detail
