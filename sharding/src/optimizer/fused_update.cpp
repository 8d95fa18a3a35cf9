#include "sharding/src/optimizer/fused_update.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/where.h>

#include "comm/internal/tensors.h"
#include "sharding/src/tensors/segments.h"

namespace lockstep::detail {
namespace {

/// In elements.
struct Limits {
  /// A smaller part costs less to copy than to pass to an operator on its own.
  std::int64_t in_place;
  /// Bounds the temporaries of one batch. A CPU's should stay in its cache.
  std::int64_t batch;
};
constexpr Limits kCpuLimits{1 << 12, 1 << 18};
constexpr Limits kGpuLimits{1 << 16, 1 << 25};
/// A packed part needs a copy of each of its operands.
constexpr std::int64_t kPackedCost = 4;

/// Parts whose operands are passed as one vector each.
using Run = std::vector<const OwnPart*>;

template <class TensorOf>
std::vector<Segment> segments_of(const Run& run, TensorOf tensor_of, bool is_whole) {
  std::vector<Segment> segments;
  segments.reserve(run.size());
  for (const OwnPart* part : run)
    segments.push_back({&tensor_of(*part), is_whole ? part->range : Range{0, part->range.size()}});
  return segments;
}

/// PyTorch's optimizers take a complex number for two real ones.
at::Tensor operand_of(const at::Tensor& vector) {
  return vector.is_complex() ? at::view_as_real(vector) : vector;
}

/// Parts of one dtype that are at the same step, for one application of the rule.
class Batch {
 public:
  Batch(const UpdateRule& rule, const Hyperparameters& options,
        const UpdateRule::InitialState& state, std::int64_t step)
      : rule_(rule), options_(options), state_(state), step_(step) {}

  void add(const OwnPart& part) {
    const Limits limits = part.weights.is_cpu() ? kCpuLimits : kGpuLimits;
    const bool is_packed = part.range.size() < limits.in_place || part.state->master.defined();
    const std::int64_t cost = part.range.size() * (is_packed ? kPackedCost : 1);
    if (cost_ + cost > limits.batch) flush();
    cost_ += cost;
    (is_packed ? runs_.front() : runs_.emplace_back()).push_back(&part);
  }

  void flush() {
    if (cost_ == 0) return;
    Operands operands{.step = step_};
    for (const Run& run : runs_) {
      if (!run.empty()) load(run, operands);
    }
    rule_.apply(options_, operands);
    for (const auto& [vector, segments] : loaded_)
      unpack(vector.to(segments.front().tensor->scalar_type()), segments);
    for (const Run& run : runs_) {
      for (const OwnPart* part : run) {
        if (rule_.counts_steps) part->state->moments.step = step_;
      }
    }
    loaded_.clear();
    runs_.assign(1, {});
    cost_ = 0;
  }

 private:
  /// Packs segments that the rule changes.
  at::Tensor borrow(std::vector<Segment> segments) {
    at::Tensor vector = pack(segments);
    loaded_.emplace_back(vector, std::move(segments));
    return vector;
  }

  void load(const Run& run, Operands& operands) {
    std::vector<Segment> own = segments_of(run, std::mem_fn(&OwnPart::weights), /*is_whole=*/true);
    at::Tensor weights = pack(own);
    if (run.front()->state->master.defined()) {
      const auto master_of = [](const OwnPart& part) -> auto& { return part.state->master; };
      const at::Tensor master = borrow(segments_of(run, master_of, /*is_whole=*/false));
      // A weight that no longer is its master's rounding was set by the user, and that must hold.
      weights =
          master.copy_(at::where(master.to(weights.scalar_type()).eq(weights), master, weights));
    }
    loaded_.emplace_back(weights, std::move(own));
    operands.weights.push_back(operand_of(weights));
    operands.gradients.push_back(
        operand_of(pack(segments_of(run, std::mem_fn(&OwnPart::gradient), /*is_whole=*/true))
                       .to(weights.scalar_type())));
    for (const auto& [name, start] : state_) {
      const auto state_of = [&](const OwnPart& part) -> auto& {
        return part.state->moments.tensors.at(name);
      };
      operands.state[name].push_back(
          operand_of(borrow(segments_of(run, state_of, /*is_whole=*/false))));
    }
  }

  const UpdateRule& rule_;
  const Hyperparameters& options_;
  const UpdateRule::InitialState& state_;
  std::int64_t step_;
  /// The first has the packed parts, and each of the others one large part.
  std::vector<Run> runs_{1};
  std::int64_t cost_ = 0;
  /// The vectors to write back, and where to.
  std::vector<std::pair<at::Tensor, std::vector<Segment>>> loaded_;
};

/// Makes the state that a part lacks, and converts the rest if the parameter was converted.
void complete_state(const OwnPart& part, const UpdateRule::InitialState& needed) {
  const at::ScalarType exact = accumulation_type(part.weights.scalar_type());
  const auto complete = [&](at::Tensor& tensor, double start) {
    if (!tensor.defined()) {
      tensor = at::empty({part.range.size()}, part.weights.options().dtype(exact));
      operand_of(tensor).fill_(start);
    } else if (tensor.scalar_type() != exact || tensor.device() != part.weights.device()) {
      tensor = tensor.to(part.weights.device(), exact);
    }
  };
  for (const auto& [name, start] : needed) complete(part.state->moments.tensors[name], start);
  exact != part.weights.scalar_type() ? complete(part.state->master, 0)
                                      : part.state->master.reset();
}

}  // namespace

void update_parts(const UpdateRule& rule, const Hyperparameters& options,
                  const Hyperparameters& defaults, std::span<const OwnPart> parts) {
  const BelowAutograd guard;
  const UpdateRule::InitialState needed = rule.initial_state(options, defaults);
  std::map<std::pair<at::ScalarType, std::int64_t>, Batch> batches;
  for (const OwnPart& part : parts) {
    const Moments& moments = part.state->moments;
    const std::int64_t step = moments.step.value_or(moments.tensors.empty() ? 0 : 1) + 1;
    complete_state(part, needed);
    batches.try_emplace({part.weights.scalar_type(), step}, rule, options, needed, step)
        .first->second.add(part);
  }
  for (auto& [kind, rest] : batches) rest.flush();
}

}  // namespace lockstep::detail
