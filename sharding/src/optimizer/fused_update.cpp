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
struct Batch {
  /// The first has the packed parts, and each of the others one large part.
  std::vector<Run> runs{1};
  std::int64_t cost = 0;
};

void update_batch(const UpdateRule& rule, const Hyperparameters& options,
                  const UpdateRule::InitialState& needed, std::int64_t step, const Batch& batch) {
  Operands operands{.step = step};
  // The vectors that the rule changes, and where to write them back.
  std::vector<std::pair<at::Tensor, std::vector<Segment>>> borrowed;
  for (const Run& run : batch.runs) {
    if (run.empty()) continue;
    const auto borrow_state = [&](const auto& tensor_of) {
      std::vector<Segment> segments = segments_of(run, tensor_of, /*is_whole=*/false);
      const at::Tensor vector = pack(segments);
      return borrowed.emplace_back(vector, std::move(segments)).first;
    };
    std::vector<Segment> own = segments_of(run, std::mem_fn(&OwnPart::weights), /*is_whole=*/true);
    at::Tensor weights = pack(own);
    if (run.front()->state->master.defined()) {
      const at::Tensor master =
          borrow_state([](const OwnPart& part) -> auto& { return part.state->master; });
      // A weight that no longer is its master's rounding was set by the user, and that must hold.
      weights =
          master.copy_(at::where(master.to(weights.scalar_type()).eq(weights), master, weights));
    }
    borrowed.emplace_back(weights, std::move(own));
    operands.weights.push_back(operand_of(weights));
    operands.gradients.push_back(
        operand_of(pack(segments_of(run, std::mem_fn(&OwnPart::gradient), /*is_whole=*/true))
                       .to(weights.scalar_type())));
    for (const auto& [name, start] : needed) {
      operands.state[name].push_back(operand_of(borrow_state(
          [&](const OwnPart& part) -> auto& { return part.state->moments.tensors.at(name); })));
    }
  }
  rule.apply(options, operands);
  for (const auto& [vector, segments] : borrowed)
    unpack(vector.to(segments.front().tensor->scalar_type()), segments);
  if (!rule.counts_steps) return;
  for (const Run& run : batch.runs) {
    for (const OwnPart* part : run) part->state->moments.step = step;
  }
}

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
    const Limits limits = part.weights.is_cpu() ? kCpuLimits : kGpuLimits;
    const bool is_packed = part.range.size() < limits.in_place || part.state->master.defined();
    const std::int64_t cost = part.range.size() * (is_packed ? kPackedCost : 1);
    Batch& batch = batches[{part.weights.scalar_type(), step}];
    if (batch.cost > 0 && batch.cost + cost > limits.batch)
      update_batch(rule, options, needed, step, std::exchange(batch, {}));
    batch.cost += cost;
    (is_packed ? batch.runs.front() : batch.runs.emplace_back()).push_back(&part);
  }
  for (const auto& [kind, rest] : batches) update_batch(rule, options, needed, kind.second, rest);
}

}  // namespace lockstep::detail
