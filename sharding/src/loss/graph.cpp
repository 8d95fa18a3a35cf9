#include "sharding/src/loss/graph.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>

namespace lockstep::detail {
namespace {

namespace nodes = torch::autograd::generated;
using Names = std::set<std::string_view, std::less<>>;

const Names kSameMagnitudes{"Alias",   "Clone",  "Expand",    "Neg",        "ReshapeAlias",
                            "Squeeze", "ToCopy", "Unsqueeze", "UnsafeView", "View"};
const Names kLayers{"Addmm",         "Addmv",          "Baddbmm",  "Bmm",
                    "Cdist",         "Convolution",    "CudnnRnn", "Embedding",
                    "EuclideanDist", "MkldnnRnnLayer", "Mm",       "Mv"};
const Names kPairwise{"Cdist", "EuclideanDist", "Mm"};
const Names kArithmetic{"Add", "Div", "Mul", "Sub"};
const Names kReductions{"Amax",      "Amin", "LinalgVectorNorm",
                        "Logsumexp", "Max",  "Mean",
                        "Median",    "Min",  "Norm",
                        "Prod",      "Std",  "Sum",
                        "Var"};
/// These take no tensor that their node could hide, as the indices of a lookup are hidden.
const Names kPlainFunctions{"Abs",     "Cat",      "Clamp", "ClampMin", "Exp",  "Log",
                            "Log1p",   "Mm",       "Pow",   "Relu",     "Rsub", "Select",
                            "Sigmoid", "Softplus", "Sqrt",  "Stack",    "T",    "Transpose"};

/// Below a differentiable collective, the graph stands for the other ranks' rows too.
bool is_differentiable_call(const Node& node) {
  return node.name().find("lockstep::differentiable") != std::string::npos;
}

bool is_parameter(const Node& node, std::span<const NamedTensor> parameters) {
  const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(&node);
  return leaf != nullptr && std::ranges::any_of(parameters, [&](const NamedTensor& each) {
           return each.tensor.is_same(leaf->variable);
         });
}

/// Whether the operand without a gradient of an arithmetic operator is a single number.
bool has_scalar_operand(const Edge& edge) {
  if (shape_of(edge).empty()) return true;
  const auto* product = dynamic_cast<const nodes::MulBackward0*>(edge.function.get());
  return product != nullptr && product->next_edge(0).is_valid() &&
         product->other_.unpack().dim() == 0;
}

template <class Reduction>
bool reduces_first_dimension(const Node& node) {
  const auto* reduction = dynamic_cast<const Reduction*>(&node);
  if (reduction == nullptr || !reduction->dim.list) return false;
  const auto rank = std::ssize(shape_of(node.next_edge(0)));
  return std::ranges::any_of(*reduction->dim.list, [&](auto d) { return d == 0 || d == -rank; });
}

template <class Selection>
bool selects_in_first_dimension(const Node& node) {
  const auto* selection = dynamic_cast<const Selection*>(&node);
  return selection != nullptr &&
         (selection->dim == 0 || selection->dim == -std::ssize(shape_of(node.next_edge(0))));
}

bool drops_rows(const Edge& edge, std::string_view name) {
  const Node& node = *edge.function;
  const bool reduces = kReductions.contains(name) || name.find("Loss") != std::string::npos ||
                       name.starts_with("BinaryCrossEntropy");
  return (reduces && shape_of(edge).empty()) ||
         reduces_first_dimension<nodes::SumBackward1>(node) ||
         reduces_first_dimension<nodes::MeanBackward1>(node) ||
         reduces_first_dimension<nodes::VarBackward0>(node) ||
         reduces_first_dimension<nodes::StdBackward0>(node) ||
         selects_in_first_dimension<nodes::SelectBackward0>(node) ||
         selects_in_first_dimension<nodes::TopkBackward0>(node) ||
         selects_in_first_dimension<nodes::SortBackward0>(node) ||
         selects_in_first_dimension<nodes::SortBackward1>(node) ||
         (name == "Slice" && shape_of(edge).front() < shape_of(node.next_edge(0)).front()) ||
         selects_in_first_dimension<nodes::UnbindBackward0>(node);
}

}  // namespace

std::string operator_of(const Node& node) {
  std::string name = node.name();
  return name.erase(std::min(name.rfind("Backward"), name.size()));
}

at::DimVector shape_of(const Edge& edge) {
  const c10::SymIntArrayRef shape =
      edge.function->input_metadata(edge.input_nr).shape_as_dim_vector();
  return at::DimVector(C10_AS_INTARRAYREF_SLOW(shape));
}

bool keeps_magnitudes(std::string_view name) {
  return kSameMagnitudes.contains(name);
}

Source source_of(const Edge& edge, std::span<const NamedTensor> parameters) {
  Source source = Source::parameters;
  std::unordered_set<const Node*> seen;
  // Each edge, and whether a layer lies above it.
  for (std::vector open{std::pair(&edge, false)}; !open.empty();) {
    const auto [current, has_layer_above] = open.back();
    open.pop_back();
    const Node& node = *current->function;
    if (!seen.insert(&node).second || is_parameter(node, parameters)) continue;
    const std::string name = operator_of(node);
    if (name == "Embedding") return Source::batch;
    const bool is_arithmetic = kArithmetic.contains(name);
    if (!is_arithmetic && !keeps_magnitudes(name) && !kReductions.contains(name) &&
        !kPlainFunctions.contains(name)) {
      source = Source::unknown;
    }
    if (is_differentiable_call(node)) continue;
    const bool feeds_layer = has_layer_above || kLayers.contains(name);
    for (const Edge& next : node.next_edges()) {
      if (next.is_valid()) {
        open.emplace_back(&next, feeds_layer);
      } else if (feeds_layer && !is_arithmetic) {
        return Source::batch;
      } else if (!is_arithmetic || !has_scalar_operand(*current)) {
        source = Source::unknown;
      }
    }
  }
  return source;
}

std::string find_row_mixing(const Edge& edge, std::span<const NamedTensor> parameters) {
  const auto is_of_batch = [&](const Edge& operand) {
    return operand.is_valid() && source_of(operand, parameters) == Source::batch;
  };
  std::unordered_set<const Node*> seen;
  for (std::vector open{&edge}; !open.empty();) {
    const Edge& current = *open.back();
    open.pop_back();
    if (!current.is_valid() || !seen.insert(current.function.get()).second) continue;
    const Node& node = *current.function;
    std::string name = operator_of(node);
    if (kPairwise.contains(name) && std::ranges::all_of(node.next_edges(), is_of_batch))
      return name;
    if (kLayers.contains(name) || is_differentiable_call(node)) continue;
    if (drops_rows(current, name) && source_of(current, parameters) != Source::parameters)
      return name;
    for (const Edge& next : node.next_edges()) open.push_back(&next);
  }
  return {};
}

}  // namespace lockstep::detail
