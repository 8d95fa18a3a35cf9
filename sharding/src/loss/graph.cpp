#include "sharding/src/loss/graph.h"

#include <algorithm>
#include <numeric>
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
const Names kRowsFirst{"Addmm", "Convolution", "Mm"};
const Names kRearrangements{"Permute", "ReshapeAlias", "Select",   "Stack",
                            "T",       "Transpose",    "Unsqueeze"};
const Names kPairwise{"Addmm", "Cdist", "EuclideanDist", "Mm"};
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

bool is_first_dimension(const Node& node, std::int64_t dim) {
  return dim == 0 || dim == -std::ssize(shape_of(node.next_edge(0)));
}

std::vector<std::int64_t> as_dimensions(std::int64_t dim) {
  return {dim};
}
std::vector<std::int64_t> as_dimensions(std::vector<std::int64_t> dims) {
  return dims;
}
std::vector<std::int64_t> as_dimensions(const c10::OptionalArray<std::int64_t>& dims) {
  return dims.list.value_or(std::vector<std::int64_t>());
}

/// Whether `node` is one of these operators, and works along its operand's first dimension.
template <class... Operators>
bool works_along_rows(const Node& node) {
  const auto names_first = [&](const auto* found) {
    return found != nullptr && std::ranges::any_of(as_dimensions(found->dim), [&](auto dim) {
             return is_first_dimension(node, dim);
           });
  };
  return (names_first(dynamic_cast<const Operators*>(&node)) || ...);
}

bool drops_rows(const Edge& edge, std::string_view name) {
  using namespace nodes;
  const Node& node = *edge.function;
  const bool reduces = kReductions.contains(name) || name.find("Loss") != std::string::npos ||
                       name.starts_with("BinaryCrossEntropy");
  return (reduces && shape_of(edge).empty()) ||
         (name == "Slice" && shape_of(edge).front() < shape_of(node.next_edge(0)).front()) ||
         works_along_rows<AmaxBackward0, AminBackward0, CumprodBackward0, CumsumBackward0,
                          LinalgVectorNormBackward0, LogcumsumexpBackward0, LogSoftmaxBackward0,
                          LogsumexpBackward0, MaxBackward0, MeanBackward1, MinBackward0,
                          SelectBackward0, SoftmaxBackward0, SortBackward0, SortBackward1,
                          StdBackward0, SumBackward1, TopkBackward0, UnbindBackward0, VarBackward0>(
             node);
}

/// Follows first operands for as long as `goes_on` holds for their edges.
const Edge& skip_while(const Edge& edge, const auto& goes_on) {
  const Edge* current = &edge;
  while (current->function->num_outputs() > 0 && current->function->next_edge(0).is_valid() &&
         goes_on(*current, operator_of(*current->function))) {
    current = &current->function->next_edge(0);
  }
  return *current;
}

/// `einsum("id,jd->ij")` is a product of one pair of matrices, each with a dimension added.
bool is_matrix_of_einsum(const Edge& edge) {
  const Node& node = *skip_while(edge, [](const Edge&, const std::string& name) {
                        return name == "Permute" || (keeps_magnitudes(name) && name != "Unsqueeze");
                      }).function;
  if (operator_of(node) != "Unsqueeze") return false;
  const at::DimVector shape = shape_of(node.next_edge(0));
  return shape.size() == 2 && shape[0] > 1;
}

/// Whether broadcasting turns the rows of `operand` into the columns of a square `result`.
bool spreads_rows(const at::DimVector& result, const Edge& operand) {
  if (result.size() < 2 || result[0] != result[1] || result[0] < 2) return false;
  at::DimVector shape = shape_of(operand);
  shape.insert(shape.begin(), result.size() - shape.size(), 1);
  // The embeddings of a text's positions look the same, if it has as many tokens as there are rows.
  const Edge& source = skip_while(
      operand, [](const Edge&, const std::string& name) { return keeps_magnitudes(name); });
  return shape[0] == 1 && shape[1] == result[1] && operator_of(*source.function) != "Embedding";
}

/// Whether the operator compares each row of the batch with each other row.
bool pairs_rows(const Edge& edge, std::string_view name, const auto& is_of_batch) {
  const std::span operands(edge.function->next_edges());
  // A trained bias marks a layer, whose weight may look like a batch, as under a spectral norm.
  if (name == "Addmm" && operands.front().is_valid()) return false;
  if (kPairwise.contains(name)) return std::ranges::all_of(operands.last(2), is_of_batch);
  if (name == "Bmm") {
    return shape_of(edge).front() == 1 && std::ranges::all_of(operands, is_of_batch) &&
           std::ranges::all_of(operands, is_matrix_of_einsum);
  }
  return (kArithmetic.contains(name) || name == "Expand") &&
         std::ranges::any_of(operands, [&](const Edge& operand) {
           return operand.is_valid() && spreads_rows(shape_of(edge), operand) &&
                  is_of_batch(operand);
         });
}

/// Whether the operator swaps away the first dimension of a layer's output, which has the rows.
bool moves_rows(const Node& node, std::string_view name) {
  const auto* swap = dynamic_cast<const nodes::TransposeBackward0*>(&node);
  const auto* order = dynamic_cast<const nodes::PermuteBackward0*>(&node);
  const bool moves =
      name == "T" ||
      (order != nullptr && !order->dims.empty() && !is_first_dimension(node, order->dims[0])) ||
      (swap != nullptr &&
       is_first_dimension(node, swap->dim0) != is_first_dimension(node, swap->dim1));
  if (!moves || shape_of(node.next_edge(0)).size() < 2) return false;
  // Only these layers are certain to put the rows first. A recurrent one may put the time there.
  const Edge& source = skip_while(node.next_edge(0), [](const Edge&, const std::string& below) {
    return !kLayers.contains(below) && !kRearrangements.contains(below) && !below.ends_with("View");
  });
  return kRowsFirst.contains(operator_of(*source.function));
}

/// Calls `visit` for each operator between `edge` and the model's last layers, until it returns
/// true. It is also told whether a sum or a mean over some dimensions lies above the operator.
void walk_to_layers(const Edge& edge, const auto& visit) {
  std::unordered_set<const Node*> seen;
  for (std::vector open{std::pair(&edge, false)}; !open.empty();) {
    const auto [current, is_reduced] = open.back();
    open.pop_back();
    if (!current->is_valid() || !seen.insert(current->function.get()).second) continue;
    const Node& node = *current->function;
    const std::string name = operator_of(node);
    if (visit(*current, name, is_reduced)) return;
    if (kLayers.contains(name) || is_differentiable_call(node)) continue;
    for (const Edge& next : node.next_edges())
      open.emplace_back(&next, is_reduced || name == "Sum" || name == "Mean");
  }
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
    // The number of copies may be that of the rows.
    if (name == "Expand" && shape_of(*current) != shape_of(node.next_edge(0)))
      source = Source::unknown;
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
  std::string found;
  walk_to_layers(edge, [&](const Edge& current, const std::string& name, bool is_reduced) {
    const bool mixes =
        drops_rows(current, name) || (is_reduced && moves_rows(*current.function, name));
    if (pairs_rows(current, name, is_of_batch) ||
        (mixes && source_of(current, parameters) != Source::parameters)) {
      found = name;
    }
    return !found.empty();
  });
  return found;
}

std::uint64_t hash_of_operators(const Edge& edge) {
  std::unordered_set<std::size_t> names;
  walk_to_layers(edge, [&](const Edge& current, const std::string& /*name*/, bool /*is_reduced*/) {
    const Node& node = *current.function;
    names.insert(typeid(node).hash_code());
    return false;
  });
  return std::reduce(names.begin(), names.end());
}

}  // namespace lockstep::detail
