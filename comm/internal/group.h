#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <lockstep/group.h>

#include "comm/internal/collective_call.h"
#include "comm/internal/deferred_work.h"

namespace lockstep::detail {

/// Makes a collective call on behalf of an idle rank, which has no data for the call.
struct JoinHandler {
  /// Returns false once the object that the handler serves is gone.
  std::function<bool()> is_alive;
  /// Makes the call that a `JoinTag` announced. A rank that `has_failed` only keeps step.
  std::function<void(std::uint32_t argument, bool has_failed)> join;
};

/// A `Group` as the other components see it. They describe each call themselves, in a
/// `CollectiveCall`, so that a message names their operation and carries their errors.
class CheckedGroup : public std::enable_shared_from_this<CheckedGroup> {
 public:
  static CheckedGroup& of(const Group& group);
  virtual ~CheckedGroup() = default;

  [[nodiscard]] Group handle();
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// The world ranks of the group.
  [[nodiscard]] virtual const std::vector<int>& members() const = 0;
  [[nodiscard]] int world_rank() const { return members()[rank()]; }
  [[nodiscard]] virtual at::Device device() const = 0;

  /// Collective. Compares `call` between the ranks. Returns their merged header, or throws on every
  /// rank. `payload` travels with the check, within the control channel's capacity.
  virtual CheckHeader check(CollectiveCall& call, std::span<const std::byte> payload = {}) = 0;
  [[nodiscard]] virtual std::uint64_t checks_made() = 0;
  [[nodiscard]] virtual int checks_failed() = 0;

  /// Numbers the objects that collective calls create, alike on every rank.
  int next_serial() { return ++serial_; }
  /// Numbers the objects that a rank creates on its own.
  int next_local_serial() { return ++local_serial_; }

  /// Serves the calls whose tag names `id`, which is not 0. Every rank must add the handler.
  virtual void add_join_handler(std::uint32_t id, JoinHandler handler) = 0;
  /// Collective. See `JoinRegistry::join`.
  virtual void join_calls(CollectiveCall& self, std::function<void()> when_clear = nullptr) = 0;
  /// How many groups within this one have calls that `join_calls` could join.
  [[nodiscard]] virtual int count_joinable_groups() const = 0;

  /// These four are about the whole job. See Note [Deferred work]. Null ends the deferral.
  virtual void defer(DeferredWork* work) = 0;
  [[nodiscard]] virtual DeferredWork& deferred() const = 0;
  [[nodiscard]] virtual ExpectedCalls& expected_calls() const = 0;
  /// Waits until the work that has been launched on the GPU link has ended, or has failed.
  virtual void synchronize() = 0;

  /// Collective, after a checked call. The same ranks, with an order of calls of their own and
  /// without a GPU link.
  [[nodiscard]] virtual std::shared_ptr<CheckedGroup> duplicate() = 0;
  /// Runs `task` on the group's worker thread. The result waits for the task, and throws its error.
  virtual std::function<void()> start_in_background(std::function<void()> task) = 0;

 private:
  int serial_ = 0;
  int local_serial_ = 0;
};

// Each collective checks its arguments and the call, and picks a route. `call.op` and `call.root`
// hold the reduction and the root. A gather without a root goes to every rank.

struct Gathered {
  at::Tensor parts;
  CheckHeader outcome;
};

void broadcast(CheckedGroup& ranks, CollectiveCall call, const at::Tensor& tensor);
/// Returns the merged header.
CheckHeader all_reduce(CheckedGroup& ranks, CollectiveCall call, const at::Tensor& tensor);
Gathered gather(CheckedGroup& ranks, CollectiveCall call, const at::Tensor& tensor);
std::vector<at::Tensor> gather_ragged(CheckedGroup& ranks, CollectiveCall call,
                                      const at::Tensor& tensor);

}  // namespace lockstep::detail
