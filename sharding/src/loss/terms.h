#pragma once

#include <memory>
#include <vector>

#include <lockstep/error.h>

#include "sharding/src/loss/reductions.h"

// Reading a loss. A loss is taken as a sum of *terms* with constant factors, which is found by
// walking its graph from the root through sums, casts and factors. A term is a mean over the batch,
// a sum over it, or a function of the parameters alone. The gradient of one process is the sum of
// the ranks' gradients once each mean is scaled by this rank's *share* of its *count*, which is the
// number that the mean divides by. A term that cannot be read for certain is refused.

namespace lockstep::detail {

/// The constants between a loss and one of its terms.
struct Factors {
  /// The product of the plain numbers, with the signs and the divisors.
  double product = 1;
  c10::SmallVector<double, 2> multipliers{};
  c10::SmallVector<at::Tensor, 1> tensors{};
  /// Of the divisors and the whole multipliers, which could come from this rank's rows.
  std::uint64_t hash = 0;
};

struct LossTerm {
  enum class Kind { mean, sum, of_parameters };

  Kind kind;
  /// The term's gradient leaves `parent` by its edge `slot`. The whole loss has no parent.
  Node* parent;
  std::size_t slot;
  Factors factors;
  /// Null for a term of the parameters.
  const Node* node = nullptr;
  Reduction reduction{};
  /// Where the mean is a masked sum over a tensor: that tensor, and what the mask leaves.
  at::Tensor divisor{};
  at::Tensor unmasked{};
  /// The numbers that a term of the parameters is multiplied by within itself.
  c10::SmallVector<double, 2> inner_multipliers{};
};

inline constexpr std::string_view kGatherRemedy =
    "If it needs the whole batch at once, gather the model's outputs with "
    "the differentiable all_gather_ragged, compute it from all of them, and pass the weight 1. ";

/// A loss that is not certain to be a sum of terms.
class UnreadableLoss : public Error {
 public:
  explicit UnreadableLoss(std::string_view found, std::string_view other_remedy = {});

  /// What the loss has in place of a term, as in "a sum over the number 4".
  [[nodiscard]] std::string found() const { return *found_; }

 private:
  std::shared_ptr<const std::string> found_;
};

/// The terms of a loss, which must outlive this object. A constant has none.
class LossTerms {
 public:
  LossTerms() = default;
  /// Throws for a loss that it cannot read. Does not wait for the device. A sum over a number is a
  /// mean if that is among `counts`, such as the batch's rows.
  LossTerms(const at::Tensor& loss, std::span<const NamedTensor> parameters,
            std::vector<double> counts = {});

  [[nodiscard]] const std::vector<LossTerm>& all() const { return terms_; }
  [[nodiscard]] int count(LossTerm::Kind kind) const;
  [[nodiscard]] bool has_count_on_device() const;

  /// Ranks whose means belong together have the same.
  [[nodiscard]] std::uint64_t hash_of_means() const;
  /// The same for every loss that one line of a program computes.
  [[nodiscard]] std::uint64_t hash_of_form() const;

 private:
  struct Path;

  void visit(const Edge& edge, Node* parent, std::size_t slot, const Path& path);
  /// Returns whether `node` is a sum, a cast or a constant factor.
  bool visit_operands(Node& node, const Path& path);
  void add(LossTerm term, const Path& path);

  std::span<const NamedTensor> parameters_;
  std::vector<double> counts_;
  std::vector<LossTerm> terms_;
  int depth_ = 0;
};

/// Whether a mean's factor may equal its count. If it is that count, the mean is really a sum.
enum class Multipliers { checked, trusted };

/// The checks that are slow or wait for the device, and so run once for each form of loss. Throws
/// if a term is not what it seemed.
void verify_terms(const LossTerms& terms, std::span<const NamedTensor> parameters,
                  Multipliers treatment, const at::Tensor& targets = {});

/// Of the factors that the ranks must agree on, and that `LossTerms` could not read without waiting
/// for the device; 0 if there are none. Factors that agree in one batch may differ in the next.
[[nodiscard]] std::uint64_t hash_of_tensor_factors(const LossTerms& terms);

}  // namespace lockstep::detail
