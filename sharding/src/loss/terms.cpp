#include "sharding/src/loss/terms.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include <ATen/ops/where.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/generated/Functions.h>

namespace lockstep::detail {
namespace {

namespace nodes = torch::autograd::generated;
using Kind = LossTerm::Kind;

/// Python passes a plain number to an operator as a tensor.
bool is_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

void note_number(Factors& factors, double number) {
  factors.hash = hash_combine(factors.hash, std::bit_cast<std::uint64_t>(number));
}

template <class Operator>
std::optional<double> alpha_of(const Node& node) {
  const auto* found = dynamic_cast<const Operator*>(&node);
  return found != nullptr ? std::optional(found->alpha.toDouble()) : std::nullopt;
}

bool reduces_one_number(const Node& node, const Reduction& reduction) {
  if (reduction.shape.empty()) return true;
  if (operator_of(node) != "Mean") return false;
  const Node& operand = *node.next_edge(0).function;
  return operator_of(operand) == "Expand" && shape_of(operand.next_edge(0)).empty();
}

std::uint64_t hash_of_node(const LossTerm& term) {
  return term.node != nullptr ? std::hash<std::string>{}(term.node->name()) : 0;
}

}  // namespace

UnreadableLoss::UnreadableLoss(std::string_view found, std::string_view other_remedy)
    : Error(fmt::format(
          "expected a loss that adds up means or sums over the batch, got {}. {}If the whole loss "
          "is "
          "one mean of values that each depend on one row alone, pass the number of its rows or "
          "tokens: backward(loss, weight).",
          found, other_remedy)),
      found_(std::make_shared<std::string>(found)) {}

/// What the walk has passed on its way down.
struct LossTerms::Path {
  Factors factors{};
  /// The last division. Over a sum it may make a mean, so it is not among the factors yet.
  std::optional<double> number_divisor{};
  at::Tensor tensor_divisor{};
  bool is_divided_by_aten = false;

  [[nodiscard]] Path signed_by(double sign) const {
    Path next = *this;
    next.factors.product *= sign;
    return next;
  }

  [[nodiscard]] Path times(double number) const {
    Path next = signed_by(number);
    next.factors.multipliers.push_back(std::abs(number));
    // A fraction may be each rank's own random draw, as in mixup.
    if (number > 1 && number == std::floor(number)) note_number(next.factors, number);
    return next;
  }

  [[nodiscard]] Path times(const at::Tensor& factor) const {
    if (is_number(factor)) return times(factor.item<double>());
    if (!factor.is_floating_point())
      throw UnreadableLoss("one that is multiplied by a tensor of integers");
    Path next = *this;
    next.factors.tensors.push_back(factor);
    return next;
  }

  /// Takes the last divisor for a constant.
  [[nodiscard]] Path settled() const {
    if (tensor_divisor.defined()) {
      throw UnreadableLoss("a division by a tensor, of something other than a masked sum",
                           "Write a masked mean as (x * mask).sum() / mask.sum(). ");
    }
    Path next{factors};
    next.factors.product /= number_divisor.value_or(1);
    if (number_divisor) note_number(next.factors, *number_divisor);
    return next;
  }

  [[nodiscard]] Path over(double number, bool is_by_aten) const {
    return {settled().factors, number, {}, is_by_aten};
  }

  [[nodiscard]] Path over(const at::Tensor& divisor) const {
    if (is_number(divisor)) return over(divisor.item<double>(), /*is_by_aten=*/false);
    return {settled().factors, std::nullopt, divisor};
  }
};

LossTerms::LossTerms(const at::Tensor& loss, std::span<const NamedTensor> parameters,
                     std::vector<double> counts)
    : parameters_(parameters), counts_(std::move(counts)) {
  if (loss.requires_grad()) visit(torch::autograd::impl::gradient_edge(loss), nullptr, 0, {});
  // A rank without targets may return 0 * logits.mean(), to keep its graph.
  if (std::ranges::all_of(terms_, [](const LossTerm& term) { return term.factors.product == 0; }))
    terms_.clear();
}

void LossTerms::visit(const Edge& edge, Node* parent, std::size_t slot, const Path& path) {
  if (!edge.is_valid()) return;
  // The walk recurses, and would overflow the stack at about twice this depth.
  constexpr int kMostDepth = 5000;
  if (++depth_ > kMostDepth)
    throw UnreadableLoss(fmt::format("one that adds up more than {} terms", kMostDepth));
  const auto leave = c10::make_scope_exit([this] { --depth_; });
  Node& node = *edge.function;
  std::optional<Reduction> reduction = reduction_of(node);
  if (reduction && reduces_one_number(node, *reduction) && node.num_outputs() == 1 &&
      !find_row_mixing(node.next_edge(0), parameters_).empty()) {
    // As in loss.mean(), of a loss that is one number already.
    return visit(node.next_edge(0), &node, 0, path);
  }
  if (reduction && reduction->is_mean)
    return add({Kind::mean, parent, slot, {}, &node, *std::move(reduction)}, path.settled());
  if (path.factors.product == 0 && (reduction || node.next_edges().empty())) return;

  const auto known = std::ssize(terms_);
  if (!reduction && visit_operands(node, path)) {
    const auto found = terms_.begin() + known;
    if (found == terms_.end() || !std::all_of(found, terms_.end(), [](const LossTerm& term) {
          return term.kind == Kind::of_parameters;
        })) {
      return;
    }
    // One term stands for them all, since the model may use a part of this subgraph too.
    LossTerm whole{Kind::of_parameters, parent, slot, {}};
    for (const LossTerm& part : std::span(found, terms_.end())) {
      whole.inner_multipliers.append(part.factors.multipliers);
      whole.inner_multipliers.append(part.inner_multipliers);
    }
    terms_.erase(found, terms_.end());
    return add(std::move(whole), path.settled());
  }

  const Source source = source_of(edge, parameters_);
  if (source == Source::parameters)
    return add({Kind::of_parameters, parent, slot, {}}, path.settled());
  // A leaf outside the model, such as zeros(requires_grad=True), gives the model no gradient.
  if (node.next_edges().empty() || path.factors.product == 0) return;
  if (!reduction)
    throw UnreadableLoss(fmt::format("one that ends in {}", node.name()), kGatherRemedy);

  LossTerm term{Kind::mean, parent, slot, {}, &node, *std::move(reduction)};
  if (path.tensor_divisor.defined()) {
    term.divisor = path.tensor_divisor;
    term.unmasked = count_unmasked(node);
    if (!term.unmasked.defined()) {
      throw UnreadableLoss(
          "a sum without a mask over a tensor, which may or may not count its rows",
          "Take its mean(), or write it as (x * mask).sum() / mask.sum(). ");
    }
    // A program may clamp the divisor of an empty sum to 1.
    term.reduction.count = Amount::of(at::where(term.unmasked.eq(0), 0, term.divisor));
  } else if (path.number_divisor) {
    // A program may clamp the divisor of an empty sum to 1.
    const double count =
        term.reduction.count.on_host == 0 && *path.number_divisor == 1 ? 0 : *path.number_divisor;
    if (std::ranges::count(counts_, count) == 0 &&
        !is_mean_over_distributions(node, *path.number_divisor, path.is_divided_by_aten)) {
      throw UnreadableLoss(
          fmt::format("a sum over the number {}, which may or may not count its rows",
                      *path.number_divisor),
          "Take its mean(), or for a constant divisor call backward_sum(loss). ");
    }
    term.reduction.count = {count};
  } else if (source == Source::batch || operator_of(node).starts_with("NllLoss")) {
    term.kind = Kind::sum;
  } else {
    throw UnreadableLoss(
        "a sum that may be over the batch or over the parameters",
        "Call backward_sum(loss) for the first, and take a mean() for the second. ");
  }
  add(std::move(term), {path.factors});
}

bool LossTerms::visit_operands(Node& node, const Path& path) {
  const auto follow = [&](std::size_t slot, const Path& next) {
    visit(node.next_edge(slot), &node, slot, next);
    return true;
  };
  const auto follow_both = [&](double first, double second) {
    follow(0, path.signed_by(first));
    return node.num_outputs() < 2 || follow(1, path.signed_by(second));
  };
  const std::string name = operator_of(node);
  if (keeps_magnitudes(name)) return follow(0, path.signed_by(name == "Neg" ? -1 : 1));
  if (name == "Add") return follow_both(1, alpha_of<nodes::AddBackward0>(node).value_or(1));
  if (name == "Sub") return follow_both(1, -alpha_of<nodes::SubBackward0>(node).value_or(1));
  if (name == "Rsub") return follow_both(-alpha_of<nodes::RsubBackward1>(node).value_or(1), 1);
  if (const auto* product = dynamic_cast<const nodes::MulBackward1*>(&node))
    return follow(0, path.times(product->other.toDouble()));
  if (const auto* quotient = dynamic_cast<const nodes::DivBackward1*>(&node))
    return follow(0, path.over(quotient->other.toDouble(), /*is_by_aten=*/true));
  if (const auto* product = dynamic_cast<const nodes::MulBackward0*>(&node)) {
    if (!node.next_edge(1).is_valid()) return follow(0, path.times(product->other_.unpack()));
    if (!node.next_edge(0).is_valid()) return follow(1, path.times(product->self_.unpack()));
  }
  const auto* quotient = dynamic_cast<const nodes::DivBackward0*>(&node);
  return quotient != nullptr && !node.next_edge(1).is_valid() &&
         follow(0, path.over(quotient->other_.unpack()));
}

void LossTerms::add(LossTerm term, const Path& path) {
  term.factors = path.factors;
  // A part of the graph that the loss uses twice must be scaled once.
  for (LossTerm& known : terms_) {
    if (known.parent != term.parent || known.slot != term.slot) continue;
    known.factors.product += term.factors.product;
    return;
  }
  terms_.push_back(std::move(term));
}

int LossTerms::count(Kind kind) const {
  return static_cast<int>(std::ranges::count(terms_, kind, &LossTerm::kind));
}

bool LossTerms::has_count_on_device() const {
  return std::ranges::any_of(terms_, [](const LossTerm& term) {
    return term.kind == Kind::mean && term.reduction.count.on_device.defined();
  });
}

std::uint64_t LossTerms::hash_of_means() const {
  std::uint64_t hash = 0;
  for (const LossTerm& term : terms_) {
    if (term.kind == Kind::mean) hash = hash_combine(hash, hash_of_node(term) + term.factors.hash);
  }
  return hash;
}

std::uint64_t LossTerms::hash_of_form() const {
  std::uint64_t hash = 0;
  for (const LossTerm& term : terms_) {
    const Factors& factors = term.factors;
    hash = hash_combine(hash, hash_of_node(term) + static_cast<std::uint64_t>(term.kind));
    hash = hash_combine(hash, factors.multipliers.size() << 8 | factors.tensors.size());
    if (term.node == nullptr) continue;
    for (const Edge& operand : term.node->next_edges())
      hash = hash_combine(hash, hash_of_operators(operand));
  }
  return hash;
}

}  // namespace lockstep::detail
