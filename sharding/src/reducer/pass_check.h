#pragma once

#include <ATen/ops/empty.h>

#include "sharding/src/loss/term_shares.h"
#include "sharding/src/sampler/sampler_notes.h"

// The check that the ranks make before a backward pass, and what it finds wrong with a program.

namespace lockstep::detail {

/// What the ranks add up. All but `excess_weight` and `terms` count ranks.
struct PassTotals {
  double excess_weight = 0;
  double with_weight = 0;
  double without_weight = 0;
  double more_passes = 0;
  double expects_layer_calls = 0;
  double changed = 0;
  double weight_on_device = 0;
  double lacks_checksum = 0;
  double took_epoch = 0;
  double passed_empty_share = 0;
  TermTotals terms{};
};

/// Collective. Adds up a record of doubles in place, and returns the merged header.
template <class Record>
CheckHeader sum_over_ranks(CheckedGroup& group, const CollectiveCall& call, Record& record) {
  const at::Tensor tensor = at::empty({sizeof(Record)}, at::kByte).view(at::kDouble);
  Record& shared = *static_cast<Record*>(tensor.data_ptr()) = record;
  const CheckHeader outcome = all_reduce(group, call.with_op(Reduce::sum), tensor);
  record = shared;
  return outcome;
}

inline constexpr std::string_view kMixedWeights =
    "expected a weight with every loss of a step or with none, got both kinds. Pass it in every "
    "call of the step on every rank, or in none.";

/// Collective. Throws on every rank if their passes do not belong together. `own` are this rank's
/// notes, and `is_last` says whether its pass ends its step.
void require_matching_passes(CheckedGroup& group, CollectiveCall call, const PassTotals& all,
                             const SamplerNotes::Notes& own, bool is_last);

}  // namespace lockstep::detail
