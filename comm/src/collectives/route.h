#pragma once

#include "comm/internal/profiling.h"
#include "comm/internal/tensors.h"
#include "comm/src/backends/chunked_backend.h"
#include "comm/src/collectives/group_impl.h"
#include "comm/src/diagnostics/timeline.h"

namespace lockstep::detail {

/// Lasts as long as a collective call.
class CallScope : BelowAutograd, ProfilerRange {
 public:
  explicit CallScope(const CollectiveCall& call) : ProfilerRange(call.operation) {}
};

/// The way that one checked call takes: the device link if every rank can use it, and else the
/// host.
class Route : public Places {
 public:
  /// Before the check. Notes in `call` whether this rank's tensor, on `device`, could take the
  /// link.
  static void propose(GroupImpl& group, CollectiveCall& call, at::Device device);

  /// Collective. `outcome` is the check's merged header.
  Route(GroupImpl& group, const CheckHeader& outcome, at::Device device);

  /// Collective. For a call that NCCL makes of sends: between `root` and each rank, or without one
  /// between all pairs.
  static Route point_to_point(GroupImpl& group, const CheckHeader& outcome, at::Device device,
                              std::optional<int> root);
  /// The first for a gather to all ranks, and the second for one to a `root`.
  static Route of_gather(GroupImpl& group, const CheckHeader& outcome, at::Device device,
                         std::optional<int> root) {
    return root ? point_to_point(group, outcome, device, root) : Route(group, outcome, device);
  }

  /// Calls one of the back end's collectives. Later work on the current stream sees its result.
  template <class Method, class... Arguments>
  void run(Method collective, const Arguments&... arguments) const {
    const std::int64_t bytes = size_of(arguments...);
    if (link_ == nullptr)
      return run_on_host(bytes, [&] { (group_.host().*collective)(arguments...); });
    DeviceBackend& backend = link_->for_size(bytes);
    group_.queue()
        .launch(backend, call_, bytes, [&] { (backend.*collective)(arguments...); })
        .wait();
  }

  /// Moves plain tensors between their own places, as `ChunkedBackend::move` does; the one `sent`
  /// goes to `root` alone if that is set. Returns false, on every rank, if the back end cannot.
  [[nodiscard]] bool try_move(at::TensorList received, at::TensorList sent, std::int64_t longest,
                              std::optional<int> root = {}) const;
  /// Whether a rank's input of a gather may be its own place in the result. MPI does not allow it.
  [[nodiscard]] bool gathers_in_place() const { return link_ != nullptr || chunked() != nullptr; }

  /// Null on a route through the host.
  [[nodiscard]] const DeviceLink* link() const { return link_; }

 private:
  /// The same on every rank: the size of a call's one tensor, or of its parts together.
  template <class... Rest>
  [[nodiscard]] static std::int64_t size_of(const at::Tensor& data, const Rest&... /*rest*/) {
    return static_cast<std::int64_t>(data.nbytes());
  }
  template <class... Rest>
  [[nodiscard]] std::int64_t size_of(const at::Tensor& one, const at::Tensor& other,
                                     const Rest&... /*rest*/) const {
    if (one.defined() && other.defined()) return std::max(size_of(one), size_of(other));
    return size_of(one.defined() ? one : other) * group_.size();
  }

  void run_on_host(std::int64_t bytes, c10::function_ref<void()> transfer) const;
  void take(const DeviceLink& link);
  /// Null unless the route leads through such a back end.
  [[nodiscard]] ChunkedBackend* chunked() const;

  GroupImpl& group_;
  const DeviceLink* link_ = nullptr;
  Waiter::Call call_;
};

}  // namespace lockstep::detail
