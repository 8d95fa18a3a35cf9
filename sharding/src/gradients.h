#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "sharding/src/buckets.h"
#include "sharding/src/claims.h"
#include "sharding/src/gradient_hook.h"
#include "sharding/src/replica.h"
#include "sharding/src/usage.h"

namespace lockstep::detail {

/// Takes the trainable parameters' gradients from autograd into buckets during a step, and gives
/// the parameters the sums at its end. It is built anew when the parameters change.
class Gradients {
 public:
  /// Collective.
  Gradients(Communicator& group, const Signature& call, const Replica& replica,
            const Claims& claims, const DataParallelOptions& options);
  Gradients(const Gradients&) = delete;
  Gradients& operator=(const Gradients&) = delete;

  /// The first parameter that was frozen, unfrozen, moved or reshaped since; null if none was.
  [[nodiscard]] const NamedTensor* first_change(const Replica& replica) const;

  /// Sets aside the gradients that the parameters have.
  void begin_step();

  /// Runs backward. If `worthless`, the gradients count as zeros, whatever they are.
  void run_pass(const at::Tensor& loss, double seed, bool is_last, bool worthless);

  /// Starts the first `count` buckets; if `clear`, also the later ones as they fill.
  void release(int count, bool clear);

  /// How many buckets have left as they filled, which other ranks' need not have yet.
  [[nodiscard]] int count_sent_freely() const { return clear_ ? buckets_.count_sent() : 0; }

  /// Collective. Completes the sums, and returns them in large pieces.
  std::vector<at::Tensor> finish_sums(const Signature& call, std::span<const Usage> merged);

  /// Collective. Gives each parameter what was set aside, plus its sum if `keep_sums`.
  void end_step(const Signature& call, std::span<const Usage> merged, bool keep_sums);

  /// Gives each parameter what was set aside, after an error.
  void abandon_step();

  [[nodiscard]] Buckets& buckets() { return buckets_; }
  [[nodiscard]] std::span<const NamedTensor> parameters() const { return trainable_; }
  [[nodiscard]] std::span<const Usage> usage() const { return usage_; }

 private:
  struct Form {
    explicit Form(const at::Tensor& parameter);
    bool operator==(const Form&) const = default;

    bool trainable;
    at::ScalarType dtype;
    at::Device device;
    at::DimVector shape;
    at::DimVector strides;
  };
  struct Pass {
    bool is_last;
    bool worthless;
    std::vector<int> arrivals;
    int arrival_count = 0;
  };
  struct Extra {
    at::Tensor set_aside;
    at::Tensor late;
    /// Autograd added to `grad()` outside a step, on this rank alone.
    bool touched = false;
    /// It did so in the pass of another `DataParallel`.
    bool crossed = false;
    /// The version that `grad()` has if the next plain backward adds to the last one's gradient.
    std::int64_t next_plain_version = 0;
    /// The version of `grad()` at the end of the last step.
    std::int64_t version = 0;
  };

  void on_gradient(int slot);
  void on_plain_gradient(int slot);
  /// Collective. Reduces a tensor that some ranks lack.
  at::Tensor reduce_apart(Signature call, int slot, const at::Tensor& own, Reduce op);

  Communicator& group_;
  std::vector<Form> forms_;
  std::vector<NamedTensor> trainable_;
  Buckets buckets_;
  std::vector<Buckets::Place> next_order_;
  std::vector<Usage> usage_;
  std::vector<Extra> extras_;
  std::optional<Pass> pass_;
  bool clear_ = false;
  bool has_warned_of_plain_ = false;
  std::vector<GradientHook> hooks_;
};

}  // namespace lockstep::detail
