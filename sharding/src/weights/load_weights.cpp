#include <ATen/core/functional.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "comm/internal/consensus.h"
#include "sharding/src/checkpoint/staged_weights.h"
#include "sharding/src/reducer/drift.h"
#include "sharding/src/tensors/checksum.h"
#include "sharding/src/weights/differences.h"
#include "sharding/src/weights/weights.h"

namespace lockstep {
namespace {

using namespace detail;

/// Returns why the model cannot take the file; empty if it can.
std::string stage_files(const fs::path& path, const ModelView& model,
                        const LoadWeightsOptions& options, StagedWeights& weights,
                        std::string& note) {
  const WeightFiles files(path);
  const Matching matching = match_names(model, files, options);
  std::vector<std::string> misfits = matching.misfits();
  if (misfits.empty() && matching.count_differences() == 0) {
    for (const Matching::Pair& pair : matching.pairs) {
      const auto [file, entry] = files.tensors().at(pair.source);
      misfits.push_back(weights.add(pair.target, *file, *entry));
    }
    std::erase(misfits, "");
  }
  if (!misfits.empty() || matching.count_differences() > 0)
    return explain_differences(model, files, options, matching, misfits);
  if (!matching.notes.empty()) {
    note = fmt::format("loaded {} tensors from '{}'. {}", matching.pairs.size(),
                       files.path().string(), fmt::join(matching.notes, " "));
  }
  return {};
}

/// Collective. The tensors for which this rank's files have other values than rank 0's.
std::vector<NamedTensor> read_otherwise(const StagedWeights& weights, CheckedGroup& group,
                                        CollectiveCall call) {
  // Ranks that have opened the very same files need not read them twice.
  const std::vector identities = gather_records(group, call, weights.identity());
  if (std::ranges::count(identities, identities.front()) == group.size()) return {};
  std::vector<std::uint64_t> checksums;
  call.attempt([&] { checksums = weights.checksums(); });
  return c10::fmap(differing_from_first(group, call, checksums),
                   [&](std::size_t index) { return weights.target(index); });
}

}  // namespace

void detail::load_weights(const fs::path& path, const ModelView& model, const Group& ranks,
                          const LoadWeightsOptions& options, CallSite site) {
  CheckedGroup& group = CheckedGroup::of(ranks);
  CollectiveCall call{.operation = "load_weights", .site = std::move(site)};
  StagedWeights weights;
  std::string note;
  require_fitting_files(group, call,
                        [&] { return stage_files(path, model, options, weights, note); });
  const std::string difference =
      describe_drift(group, "tensor", read_otherwise(weights, group, call));
  if (!have_same_hash(group, call, std::hash<std::string>{}(path.string()))) {
    // The ranks may be an ensemble.
    if (const auto first = first_text(group, call, difference); first && group.rank() == 0) {
      notify(
          fmt::format("rank {}, in {}: {} The ranks read different files. Unless that is meant, "
                      "one is a stale copy; if it is, pass world.split_every(1).",
                      first->rank, call.describe(), first->text));
    }
  } else if (!difference.empty()) {
    call.set_error(fmt::format(
        "{} This rank's '{}' is a stale copy, or another file. Give all ranks the same, or pass "
        "world.split_every(1) if each is to load its own.",
        difference, path.string()));
  }
  group.check(call);
  call.attempt([&] { weights.commit(); });
  group.check(call);
  if (!note.empty() && group.rank() == 0) notify(note);
}

void load_weights(const std::filesystem::path& file, const torch::nn::Module& model,
                  const Group& group, const LoadWeightsOptions& options, CallSite site) {
  detail::load_weights(file, ModelView::of(model), group, options, std::move(site));
}

void load_weights(const std::filesystem::path& file, const torch::jit::Module& model,
                  const Group& group, const LoadWeightsOptions& options, CallSite site) {
  detail::load_weights(file, ModelView::of(model), group, options, std::move(site));
}

}  // namespace lockstep
