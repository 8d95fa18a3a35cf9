#pragma once

#include "comm/src/collectives/group_impl.h"

namespace lockstep::detail {

/// One side of a send. It is a broadcast in a group of the two ranks, one for each direction, and
/// so has the checks, routes and hang detection of any collective.
class Transfer {
 public:
  enum Side { send, recv };

  /// Throws unless `peer` is another rank of `group`, which must outlive the transfer.
  Transfer(GroupImpl& group, Side side, int peer, CallSite site);

  /// By the device link only if that does not put it behind an earlier asynchronous collective.
  void run(const at::Tensor& tensor) const {
    run(tensor, /*may_use_gpu_link=*/!pair_->queue().has_earlier_call());
  }

  /// Never by that link: two ranks that each start a receive and then a send would launch them in
  /// different orders.
  [[nodiscard]] Work start(const at::Tensor& tensor) const;

  /// The parts of that, for a caller with steps of its own. `task` may call the other two.
  [[nodiscard]] Work start(const at::Tensor& tensor, WorkQueue::Task task) const;
  /// Tells the receiver some `numbers` on the host, as a send would without showing in messages.
  void announce(const at::Tensor& numbers) const;
  void run(const at::Tensor& tensor, bool may_use_gpu_link, bool compares_counts = false) const;

  [[nodiscard]] GroupImpl& pair() const { return *pair_; }

 private:
  void connect() const;

  std::string operation_;
  CallSite site_;
  GroupImpl* pair_;
  /// Within the pair.
  int sender_;
};

}  // namespace lockstep::detail
