#include <algorithm>

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <lockstep/sampler.h>

#include "comm/internal/consensus.h"
#include "comm/internal/errors.h"
#include "sharding/src/sampler/sampler_notes.h"
#include "sharding/src/sampler/sampler_plan.h"

namespace lockstep {

Sampler::Sampler(std::int64_t num_samples, const Group& group, const SamplerOptions& options,
                 CallSite site) {
  detail::CheckedGroup& ranks = detail::CheckedGroup::of(group);
  detail::CollectiveCall call{.operation = "Sampler", .site = std::move(site)};
  call.require_at_least("num_samples", num_samples, 0);
  call.require_at_least("global_batch_size", options.global_batch_size, 1);
  call.require_at_least("min_rows_per_rank", options.min_rows_per_rank, 1);
  std::unique_ptr<const detail::SampleOrder> order;
  std::unique_ptr<detail::Shares> shares;
  call.attempt([&] {
    order = std::make_unique<detail::SampleOrder>(num_samples, options);
    shares = std::make_unique<detail::Shares>(ranks, num_samples, options);
  });
  if (!shares) ranks.check(call);
  const auto summarize = [](std::string_view name, std::uint64_t hash) {
    return hash == 0 ? fmt::format("no {}", name)
                     : fmt::format("{} with the checksum {:x}", name, hash);
  };
  detail::require_same(
      ranks, call,
      {fmt::format("{} samples", num_samples),
       fmt::format("global_batch_size {}", options.global_batch_size),
       options.shuffle ? fmt::format("a shuffle with seed {}", options.seed) : "no shuffle",
       summarize("weights", order->weights_hash()), summarize("lengths", order->lengths_hash()),
       fmt::format("seed {}", order->is_random() ? options.seed : 0),
       fmt::format("drop_last {}", options.drop_last),
       fmt::format("min_rows_per_rank {}", options.min_rows_per_rank),
       fmt::format("the shares [{}]", fmt::join(options.shares, ", ")),
       fmt::format("max_rows_per_rank [{}]", fmt::join(options.max_rows_per_rank, ", "))},
      "Give every rank the whole data set's size and the same options, seed included.");
  plan_ = std::make_shared<const detail::SamplerPlan>(
      detail::SamplerPlan{num_samples, options, std::move(order), std::move(shares)});
}

std::int64_t Sampler::num_batches() const {
  return plan_->num_batches();
}

Sampler::Epoch Sampler::epoch(std::int64_t number, std::int64_t first_batch) const {
  if (first_batch < 0 || first_batch > num_batches()) {
    detail::throw_locally("Sampler::epoch",
                          fmt::format("expected a first batch from 0 to "
                                      "{}, got {}. Count it from the start of the epoch.",
                                      num_batches(), first_batch));
  }
  if (plan_->order->is_random()) {
    detail::SamplerNotes::of_process().note_epoch(
        {detail::hash_combine(plan_->options.seed, plan_->num_samples), number});
  }
  return {plan_, number, first_batch};
}

void Sampler::balance(CallSite site) const {
  plan_->shares->balance(std::move(site));
}

std::vector<std::int64_t> Sampler::rows_per_rank() const {
  return plan_->shares->rows_per_rank();
}

Sampler::Epoch::Epoch(std::shared_ptr<const detail::SamplerPlan> plan, std::int64_t number,
                      std::int64_t first_batch)
    : plan_(std::move(plan)), number_(number), first_batch_(first_batch) {}

std::int64_t Sampler::Epoch::size() const {
  return plan_->num_batches() - first_batch_;
}

at::Tensor Sampler::Epoch::operator[](std::int64_t index) const {
  const Share own = share(index);
  if (own.is_filler) detail::SamplerNotes::of_process().note_share(/*is_empty=*/true);
  return own.is_filler ? at::empty({0}, at::kLong) : own.rows;
}

Sampler::Epoch::Share Sampler::Epoch::share(std::int64_t index) const {
  if (index < 0 || index >= size()) {
    detail::throw_locally("Sampler::Epoch", fmt::format("expected a batch below {}, got "
                                                        "{}. Go on to the next epoch.",
                                                        size(), index));
  }
  const SamplerOptions& options = plan_->options;
  const std::int64_t start = (first_batch_ + index) * options.global_batch_size;
  const detail::Shares::Part part =
      plan_->shares->own_part({number_, first_batch_ + index},
                              std::min(options.global_batch_size, plan_->num_samples - start));

  const std::int64_t count = part.is_filler && !options.fillers ? 0 : part.count;
  detail::SamplerNotes::of_process().note_share(count == 0);
  // The dispatcher would take longer than the shuffle of a small batch.
  at::Tensor rows = at::detail::empty_cpu({count}, at::kLong);
  plan_->order->fill(number_, start + part.first, std::span(rows.data_ptr<std::int64_t>(), count));
  return {rows, part.is_filler && options.fillers, part.is_even};
}

}  // namespace lockstep
