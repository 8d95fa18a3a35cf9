#include "sharding/src/sampler/sample_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

#include "comm/internal/collective_call.h"
#include "sharding/src/sampler/permutation.h"

namespace lockstep::detail {
namespace {

constexpr std::int64_t kBatchesInWindow = 50;

std::vector<double> one_for_each_sample(std::string_view name, const at::Tensor& given,
                                        std::int64_t num_samples) {
  if (!given.defined()) return {};
  if (given.dim() != 1 || given.numel() != num_samples || given.is_complex()) {
    throw Error(
        fmt::format("expected {} of the shape [{}], got {}. Pass one number for each sample "
                    "of the whole data set.",
                    name, num_samples, describe_tensor(given)));
  }
  const at::Tensor host = given.detach().to(at::kCPU, at::kDouble).contiguous();
  std::vector<double> values(host.const_data_ptr<double>(),
                             host.const_data_ptr<double>() + num_samples);
  const auto bad =
      std::ranges::find_if(values, [](double value) { return !std::isfinite(value) || value < 0; });
  if (bad == values.end()) return values;
  throw Error(fmt::format("expected finite {} of 0 or more, got {} for sample {}. Correct it.",
                          name, *bad, bad - values.begin()));
}

std::uint64_t hash_of_values(const std::vector<double>& values) {
  std::uint64_t hash = 0;
  for (const double value : values) hash = hash_combine(hash, std::bit_cast<std::uint64_t>(value));
  return hash;
}

}  // namespace

SampleOrder::SampleOrder(std::int64_t num_samples, const SamplerOptions& options)
    : num_samples_(num_samples),
      batch_size_(options.global_batch_size),
      shuffle_(options.shuffle),
      seed_(options.seed),
      running_weights_(one_for_each_sample("weights", options.weights, num_samples)),
      lengths_(one_for_each_sample("lengths", options.lengths, num_samples)) {
  // One by one, so that every platform rounds alike.
  std::partial_sum(running_weights_.begin(), running_weights_.end(), running_weights_.begin());
  if (running_weights_.empty() || std::isnormal(running_weights_.back())) return;
  throw Error(fmt::format("expected weights with a positive, finite sum, got {}. Scale them.",
                          running_weights_.back()));
}

std::uint64_t SampleOrder::weights_hash() const {
  return hash_of_values(running_weights_);
}

std::uint64_t SampleOrder::lengths_hash() const {
  return hash_of_values(lengths_);
}

void SampleOrder::draw(std::uint64_t key, std::int64_t start, std::span<std::int64_t> rows) const {
  if (running_weights_.empty() && shuffle_) return Permutation(num_samples_, key).fill(start, rows);
  if (running_weights_.empty()) return std::iota(rows.begin(), rows.end(), start);
  std::uint64_t position = start;
  for (std::int64_t& row : rows) {
    // In (0, 1], so that no sample of weight 0 is the first to reach it.
    const double fraction = std::ldexp((scramble(key + kGoldenStep * position++) >> 11) + 1, -53);
    row = std::ranges::lower_bound(running_weights_, fraction * running_weights_.back()) -
          running_weights_.begin();
  }
}

SampleOrder::Window SampleOrder::group_by_length(std::uint64_t key, std::int64_t start,
                                                 std::int64_t batches) const {
  std::vector<std::int64_t> sorted(batches * batch_size_);
  draw(key, start, sorted);
  std::ranges::stable_sort(sorted, std::greater(),
                           [this](std::int64_t row) { return lengths_[row]; });
  Window window{key, start};
  std::vector<std::int64_t> order(batches);
  std::iota(order.begin(), order.end(), 0);
  if (shuffle_) Permutation(batches, hash_combine(key, start)).fill(0, order);
  for (const std::int64_t batch : order) {
    const auto first = sorted.begin() + batch * batch_size_;
    window.rows.insert(window.rows.end(), first, first + batch_size_);
  }
  return window;
}

void SampleOrder::fill(std::int64_t epoch, std::int64_t start, std::span<std::int64_t> rows) const {
  const std::uint64_t key = hash_combine(seed_, epoch);
  const std::int64_t whole_batches = num_samples_ / batch_size_;
  const std::int64_t batch = start / batch_size_;
  if (lengths_.empty() || rows.empty() || batch >= whole_batches) return draw(key, start, rows);

  const std::int64_t first_batch = batch - batch % kBatchesInWindow;
  const std::scoped_lock lock(mutex_);
  if (window_.key != key || window_.start != first_batch * batch_size_) {
    window_ = group_by_length(key, first_batch * batch_size_,
                              std::min(kBatchesInWindow, whole_batches - first_batch));
  }
  std::copy_n(window_.rows.begin() + (start - window_.start), rows.size(), rows.begin());
}

}  // namespace lockstep::detail
