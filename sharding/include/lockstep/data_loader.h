#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <ATen/record_function.h>
#include <torch/data/dataloader.h>
#include <torch/data/samplers/base.h>

#include <lockstep/sampler.h>

namespace lockstep {

namespace detail {

/// Feeds an epoch to a `torch::data` loader, without the empty batches, on which it would assert.
class EpochRequests final : public torch::data::samplers::Sampler<> {
 public:
  explicit EpochRequests(lockstep::Sampler::Epoch batches) : batches_(std::move(batches)) {}

  void reset(std::optional<std::size_t> /*new_size*/ = std::nullopt) override { next_ = 0; }

  std::optional<std::vector<std::size_t>> next(std::size_t /*batch_size*/) override {
    while (next_ < batches_.size()) {
      const at::Tensor rows = batches_.share(next_++).rows;
      const auto* first = rows.const_data_ptr<std::int64_t>();
      if (rows.numel() > 0) return std::vector<std::size_t>(first, first + rows.numel());
    }
    return std::nullopt;
  }

  // An epoch is resumed by its number and first batch, so there is nothing to keep.
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  void load(torch::serialize::InputArchive& /*archive*/) override {}

 private:
  lockstep::Sampler::Epoch batches_;
  std::int64_t next_ = 0;
};

}  // namespace detail

/// A `torch::data` loader that is driven by a `Sampler`.
///
///     lockstep::DataLoader loader(dataset.map(Stack<>()), sampler);
///     for (auto& batch : loader.epoch(epoch)) {
///       if (batch) parallel.backward(loss_of(*batch), batch->data.size(0));
///       else parallel.idle();
///     }
template <class Dataset>
class DataLoader {
  using Loader = torch::data::StatelessDataLoader<Dataset, detail::EpochRequests>;

 public:
  /// Empty in a step for which this rank has no rows, unless the sampler has `fillers`.
  using Batch = std::optional<typename Dataset::BatchType>;

  /// The batches of one epoch, to be gone through once. It may be left early.
  class Epoch {
   public:
    class Iterator {
     public:
      using value_type = Batch;
      using difference_type = std::ptrdiff_t;

      explicit Iterator(Epoch& epoch) : epoch_(&epoch) {}
      Batch& operator*() const { return epoch_->current_; }
      Iterator& operator++() {
        epoch_->load(epoch_->index_ + 1);
        return *this;
      }
      void operator++(int) { ++*this; }
      bool operator==(std::default_sentinel_t /*end*/) const {
        return epoch_->index_ == epoch_->size();
      }

     private:
      Epoch* epoch_;
    };

    [[nodiscard]] std::int64_t size() const { return rows_.size(); }
    [[nodiscard]] Iterator begin() {
      load(0);
      return Iterator(*this);
    }
    [[nodiscard]] std::default_sentinel_t end() const { return {}; }

   private:
    friend class DataLoader;
    Epoch(Sampler::Epoch rows, std::unique_ptr<Loader> loader)
        : rows_(std::move(rows)), loader_(std::move(loader)) {}

    void load(std::int64_t index) {
      index_ = index;
      current_.reset();
      mark_.reset();
      if (index == size()) return;
      const Sampler::Epoch::Share share = rows_.share(index);
      if (share.rows.numel() == 0) return;
      mark_ = std::make_unique<FillerMark>(share.is_filler);
      // Under the name by which profilers know the wait for PyTorch's loader.
      RECORD_USER_SCOPE("enumerate(DataLoader)#lockstep::DataLoader");
      if (position_) {
        ++*position_;
      } else {
        position_.emplace(loader_->begin());
      }
      current_.emplace(std::move(**position_));
    }

    Sampler::Epoch rows_;
    std::unique_ptr<Loader> loader_;
    std::optional<torch::data::Iterator<typename Dataset::BatchType>> position_;
    std::int64_t index_ = 0;
    Batch current_;
    std::unique_ptr<FillerMark> mark_;
  };

  /// The sampler decides the batches, so the options' `batch_size`, `drop_last` and
  /// `enforce_ordering` have no effect. The data set is copied for each epoch.
  DataLoader(Dataset dataset, Sampler sampler, torch::data::DataLoaderOptions options = {})
      : dataset_(std::move(dataset)),
        sampler_(std::move(sampler)),
        options_(options.drop_last(false).enforce_ordering(true)) {}

  /// As `Sampler::epoch`.
  [[nodiscard]] Epoch epoch(std::int64_t number, std::int64_t first_batch = 0) const {
    const Sampler::Epoch rows = sampler_.epoch(number, first_batch);
    return {rows, std::make_unique<Loader>(dataset_, detail::EpochRequests(rows), options_)};
  }

 private:
  Dataset dataset_;
  Sampler sampler_;
  torch::data::DataLoaderOptions options_;
};

}  // namespace lockstep
