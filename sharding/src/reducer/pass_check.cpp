#include "sharding/src/reducer/pass_check.h"

#include <fmt/format.h>

#include "comm/internal/consensus.h"

namespace lockstep::detail {

void require_matching_passes(CheckedGroup& group, CollectiveCall call, const PassTotals& all,
                             const SamplerNotes::Notes& own, bool is_last) {
  const bool is_mixed = all.with_weight > 0 && all.without_weight > 0;
  const bool compares_epochs = all.took_epoch == group.size() && group.size() > 1;
  const bool may_be_shifted =
      all.passed_empty_share > 0 && all.more_passes > 0 && all.expects_layer_calls > 0;
  if (!is_mixed && !compares_epochs && !may_be_shifted) return;

  if (is_mixed) call.set_error(std::string(kMixedWeights));
  if (compares_epochs) {
    const SamplerNotes::Taken first = gather_records(group, call, *own.epoch).front();
    if (first.sampler == own.epoch->sampler && first.epoch != own.epoch->epoch) {
      call.set_error(fmt::format(
          "expected the sampler's epoch {}, as on the first rank, got {}, so the ranks' rows are "
          "not those of one batch. Pass the same number to epoch() on every rank.",
          first.epoch, own.epoch->epoch));
    }
  }
  if (may_be_shifted && own.passed_empty_share && is_last) {
    call.set_error(
        "this rank has left out a pass for which it had no rows, so its next one met the other "
        "ranks' earlier pass in batch norm. Give the Sampler the option `fillers`, and make "
        "every pass on every rank.");
  }
  group.check(call);
}

}  // namespace lockstep::detail
