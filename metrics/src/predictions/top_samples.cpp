#include <algorithm>
#include <limits>

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <fmt/format.h>

#include <lockstep/filler.h>
#include <lockstep/top_samples.h>

#include "comm/internal/consensus.h"
#include "comm/internal/errors.h"
#include "metrics/src/inputs.h"
#include "metrics/src/metric_state_impl.h"

namespace lockstep {
namespace {

using namespace detail;

/// Candidates are sorted only once there are 2k, or this many, which amortises the sort.
constexpr std::int64_t kLeastCandidates = 4096;

struct Candidates {
  at::Tensor ids;
  at::Tensor keys;
};

std::string describe_options(const TopSamplesOptions& options) {
  return fmt::format("k {} and smallest {}", options.k, options.smallest);
}

/// NaN sorts first, so it is never dropped unseen.
Candidates best_of(const std::vector<at::Tensor>& ids, const std::vector<at::Tensor>& keys,
                   std::int64_t k) {
  Candidates all{at::cat(ids), at::cat(keys)};
  // Only the host can leave out the hopeless ones first, since their number is not known ahead.
  if (all.keys.is_cpu() && all.keys.numel() > k) {
    const at::Tensor least = std::get<0>(all.keys.topk(k))[k - 1];
    const at::Tensor hopeful = all.keys.lt(least).logical_not_().nonzero().view(-1);
    all = {all.ids.index_select(0, hopeful), all.keys.index_select(0, hopeful)};
  }
  const auto [ascending_ids, by_id] = all.ids.sort();
  const auto [sorted, by_key] =
      all.keys.index_select(0, by_id).sort(/*stable=*/true, 0, /*descending=*/true);
  return {ascending_ids.index_select(0, by_key.slice(0, 0, k)), sorted.slice(0, 0, k).clone()};
}

}  // namespace

TopSamples::TopSamples(const TopSamplesOptions& options) : options_(options) {
  require_option("TopSamples", "k", options.k, 1, std::numeric_limits<std::int32_t>::max());
}

void TopSamples::update(const at::Tensor& ids, const at::Tensor& scores) {
  if (!ids.defined() || !scores.defined() || ids.dim() != 1 || ids.is_floating_point() ||
      scores.sizes() != ids.sizes()) {
    throw_locally("TopSamples::update",
                  fmt::format("expected 1-D integer ids and as many scores, got {} and {}. Reduce "
                              "the scores to one a sample.",
                              describe_tensor(ids), describe_tensor(scores)));
  }
  if (is_filler()) return;
  const at::Device device = keys_.empty() ? scores.device() : keys_.front().device();
  ids_.push_back(send_to(device, at::kLong, ids).clone());
  const at::Tensor keys = send_to(device, at::kDouble, scores).mul(options_.smallest ? -1 : 1);
  // CUDA sorts a NaN whose sign bit is set last.
  keys_.push_back(keys.masked_fill_(keys.isnan(), std::numeric_limits<double>::quiet_NaN()));
  candidates_ += ids.numel();
  if (candidates_ < std::max(2 * options_.k, kLeastCandidates)) return;
  Candidates best = best_of(ids_, keys_, options_.k);
  candidates_ = best.ids.numel();
  ids_ = {std::move(best.ids)};
  keys_ = {std::move(best.keys)};
}

RankedSamples TopSamples::compute(const Group& group, CallSite site) const {
  return merge(group, std::move(site), /*refuses_nan=*/true);
}

RankedSamples TopSamples::merge(const Group& group, CallSite site, bool refuses_nan) const {
  CheckedGroup& ranks = CheckedGroup::of(group);
  CollectiveCall call{.operation = "TopSamples::compute", .site = std::move(site)};
  Candidates best{at::empty({0}, at::kLong), at::empty({0}, at::kDouble)};
  Candidates own = ids_.empty() ? best : best_of(ids_, keys_, options_.k);
  own = {own.ids.cpu(), own.keys.cpu()};
  if (refuses_nan && own.keys.isnan().any().item<bool>()) {
    call.set_error(
        fmt::format("expected scores that are numbers, got NaN for sample {}. Look for a "
                    "model that has diverged.",
                    own.ids[0].item<std::int64_t>()));
  }
  require_same(ranks, call, {describe_options(options_)}, "Pass the same options on every rank.");

  // One rank's list at a time, so that memory does not grow with the number of ranks.
  for (call.root = 0; *call.root < ranks.size(); ++*call.root) {
    const bool is_root = call.root == ranks.rank();
    call.header.count = is_root ? own.ids.numel() : 0;
    const std::int64_t count = ranks.check(call).count;
    const Candidates theirs =
        is_root ? own : Candidates{at::empty({count}, at::kLong), at::empty({count}, at::kDouble)};
    broadcast(ranks, call, theirs.ids);
    broadcast(ranks, call, theirs.keys);
    best = best_of({best.ids, theirs.ids}, {best.keys, theirs.keys}, options_.k);
  }
  const auto ids = elements<std::int64_t>(best.ids);
  const auto scores = elements<double>(best.keys.mul_(options_.smallest ? -1 : 1));
  return {{ids.begin(), ids.end()}, {scores.begin(), scores.end()}};
}

StateDict TopSamples::state_dict(const Group& group) const {
  // A NaN must not keep the run from being saved. It is kept, so `compute` still throws.
  RankedSamples best = merge(group, {}, /*refuses_nan=*/false);
  return {
      {"settings", describe_options(options_)},
      {"ids", at::from_blob(best.ids.data(), {std::ssize(best.ids)}, at::kLong).clone()},
      {"scores", at::from_blob(best.scores.data(), {std::ssize(best.ids)}, at::kDouble).clone()}};
}

void TopSamples::load_state_dict(const StateDict& saved, const Group& group) {
  require_saved_settings("TopSamples", saved, describe_options(options_));
  TopSamples loaded(options_);
  if (group.rank() == 0)
    loaded.update(std::get<at::Tensor>(saved.at("ids")), std::get<at::Tensor>(saved.at("scores")));
  *this = std::move(loaded);
}

}  // namespace lockstep
