#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <vector>

#include <lockstep/filler.h>
#include <lockstep/group.h>

namespace lockstep {

namespace detail {
class Run;
struct SamplerPlan;
}  // namespace detail

struct SamplerOptions {
  /// The rows of one step, over all ranks. It need not divide evenly among them.
  std::int64_t global_batch_size = 0;
  bool shuffle = false;
  std::uint64_t seed = 0;
  /// Leaves out an epoch's last global batch if it is short.
  bool drop_last = false;
  /// A batch is spread over fewer ranks rather than give one less than this, so that with 2, three
  /// rows on two ranks go as 3 + 0. A global batch that is smaller still goes whole to rank 0.
  std::int64_t min_rows_per_rank = 1;
  /// One number for each sample. An epoch is then `num_samples` draws with replacement, by `seed`,
  /// in which a sample's chance is in proportion to its weight.
  at::Tensor weights{};
  /// One number for each sample. Samples of similar length then share a batch, which spares
  /// padding: each run of 50 global batches is sorted and cut anew, and with `shuffle` its batches
  /// are shuffled. A short last batch stays as it is.
  at::Tensor lengths{};
  /// One positive number for each rank, in proportion to which a batch is split: `{2, 1}` suits a
  /// second card of half the speed. The default is equal shares. See also `Sampler::balance`.
  std::vector<double> shares{};
  /// For each rank, the most rows of a batch that it may get, whatever its share.
  std::vector<std::int64_t> max_rows_per_rank{};
  /// In a loop over an epoch, a rank without rows gets a filler in place of an empty batch: see
  /// `is_filler`. The batch counts as one until the loop goes on, so do not fetch ahead.
  bool fillers = false;
};

/// Distributes the sample indices of each epoch: without `weights`, every sample once, none padded
/// or repeated.
///
/// The global batches depend on the seed and the epoch alone, not on the number of ranks, the
/// platform or the release. Every rank gets the same number of batches, some of which may be empty.
/// The order is computed on demand, so memory grows with the number of samples only by 8 bytes each
/// for `weights` and for `lengths`.
class LOCKSTEP_API Sampler {
 public:
  /// This rank's share of each batch of one epoch: 1-D int64 tensors on the CPU. It must outlive
  /// its iterators.
  class LOCKSTEP_API Epoch {
   public:
    class Iterator {
     public:
      using value_type = at::Tensor;
      using difference_type = std::ptrdiff_t;

      Iterator() = default;
      at::Tensor operator*() const {
        Share share = epoch_->share(index_);
        mark_->set(share.is_filler);
        return std::move(share.rows);
      }
      Iterator& operator++() {
        ++index_;
        return *this;
      }
      Iterator operator++(int) { return {epoch_, index_++, mark_}; }
      bool operator==(const Iterator& other) const { return index_ == other.index_; }

     private:
      friend class Epoch;
      Iterator(const Epoch* epoch, std::int64_t index, std::shared_ptr<FillerMark> mark)
          : epoch_(epoch), index_(index), mark_(std::move(mark)) {}

      const Epoch* epoch_ = nullptr;
      std::int64_t index_ = 0;
      std::shared_ptr<FillerMark> mark_;
    };

    /// What a loop gets in one step.
    struct Share {
      at::Tensor rows;
      bool is_filler = false;
      /// All ranks have as many rows.
      bool is_even = true;
    };

    /// The number of batches, counted from the one that this range starts at.
    [[nodiscard]] std::int64_t size() const;
    /// This rank's own rows, and never a filler.
    [[nodiscard]] at::Tensor operator[](std::int64_t index) const;
    /// For a loader that fetches ahead, and so holds a `FillerMark` of its own.
    [[nodiscard]] Share share(std::int64_t index) const;
    [[nodiscard]] Iterator begin() const { return {this, 0, std::make_shared<FillerMark>(false)}; }
    [[nodiscard]] Iterator end() const { return {this, size(), nullptr}; }

   private:
    friend class Sampler;
    Epoch(std::shared_ptr<const detail::SamplerPlan> plan, std::int64_t number,
          std::int64_t first_batch);

    std::shared_ptr<const detail::SamplerPlan> plan_;
    std::int64_t number_;
    std::int64_t first_batch_;
  };

  /// Collective: checks that all ranks pass the same count and options. Of the other calls, only
  /// `balance` communicates.
  Sampler(std::int64_t num_samples, const Group& group, const SamplerOptions& options,
          CallSite site = {});

  /// The number of batches in each epoch.
  [[nodiscard]] std::int64_t num_batches() const;

  /// The batches of an epoch from `first_batch` on, which may be 0 to `num_batches()`.
  [[nodiscard]] Epoch epoch(std::int64_t number, std::int64_t first_batch = 0) const;

  /// Collective. Sets the shares from each rank's measured speed, for the batches that no rank has
  /// been given yet; the global batches stay the same. Call it after each step, or every so often.
  /// The first call starts to measure, and a change comes at most every 24 steps.
  void balance(CallSite site = {}) const;

  /// How many rows of a whole batch each rank gets from now on.
  [[nodiscard]] std::vector<std::int64_t> rows_per_rank() const;

 private:
  friend class detail::Run;

  std::shared_ptr<const detail::SamplerPlan> plan_;
};

}  // namespace lockstep
