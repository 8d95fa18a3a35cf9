#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <lockstep/group.h>

#include "comm/src/check/collective_checker.h"
#include "comm/src/collectives/job.h"
#include "comm/src/ordering/join.h"
#include "comm/src/ordering/worker.h"

namespace lockstep::detail {

class C10dBackend;

/// The state behind a `Group`: who is in it, and how they talk.
class GroupImpl : public std::enable_shared_from_this<GroupImpl> {
 public:
  /// Collective. `members` are the ascending world ranks of `comm`.
  static std::shared_ptr<GroupImpl> create(const std::shared_ptr<Job>& job, GroupId id,
                                           MpiComm comm, std::vector<int> members);

  GroupImpl(std::shared_ptr<Job> job, GroupId id, MpiComm comm, std::vector<int> members);
  ~GroupImpl();

  [[nodiscard]] int rank() const { return comm_.rank(); }
  [[nodiscard]] int size() const { return comm_.size(); }
  [[nodiscard]] int world_rank() const { return members_[rank()]; }
  [[nodiscard]] const std::vector<int>& members() const { return members_; }
  [[nodiscard]] Job& job() const { return *job_; }

  /// Waits for earlier asynchronous calls, and refuses `call` if the group is broken or closed.
  void enter(const CollectiveCall& call);

  /// Enters `call` and checks it across the group. Returns the merged ballot, or throws on every
  /// rank. `payload` travels with the check, within the rendezvous's capacity.
  CheckHeader check(CollectiveCall& call, std::span<const std::byte> payload = {});

  [[nodiscard]] std::shared_ptr<GroupImpl> node();
  /// Collective, after an agreed call.
  [[nodiscard]] std::shared_ptr<GroupImpl> split(int color);
  /// As `split(rank() / n)`, made once for each `n`.
  [[nodiscard]] std::shared_ptr<GroupImpl> split_every(int n);
  /// Collective, after an agreed call. The same ranks, with an order of calls of their own and no
  /// device link.
  [[nodiscard]] std::shared_ptr<GroupImpl> duplicate();

  /// Whether a tensor on `device` may travel by the device link, as far as this rank knows.
  [[nodiscard]] bool may_link(c10::Device device) const;
  /// Collective on first use, after an agreed call. Null where the link failed its first exchange.
  C10dBackend* device_link();
  /// Likewise, for the link's sends to and from `root`, or without one between all pairs.
  bool link_sends_correctly(std::optional<int> root);

  /// Numbers the objects that collective calls create, alike on every rank.
  int next_serial() { return ++serial_; }
  /// Numbers the objects that a rank creates on its own.
  int next_local_serial() { return ++local_serial_; }

  /// Stops this group's background work, and makes it refuse later calls.
  void close();

  [[nodiscard]] Backend& host() const { return *host_link_.backend; }
  [[nodiscard]] const ControlChannel& control() const { return *host_link_.control; }
  CollectiveChecker& checker() { return checker_; }
  Waiter& waiter() { return waiter_; }
  Worker& worker() { return worker_; }
  Handlers& handlers() { return handlers_; }

 private:
  [[nodiscard]] int node_index() const { return job_->node_of[world_rank()]; }
  /// Names the next group that is made from this one. Its first member tells it from its siblings.
  GroupId next_child(int first_member);
  static std::shared_ptr<GroupImpl> enlist(const std::shared_ptr<Job>& job, GroupId id,
                                           MpiComm comm, std::vector<int> members);

  std::shared_ptr<Job> job_;
  MpiComm comm_;
  std::vector<int> members_;
  Waiter waiter_;
  HostBackends host_link_;
  CollectiveChecker checker_;
  Handlers handlers_;
  /// Unset until the first use. The job owns the link.
  std::optional<C10dBackend*> device_link_;
  std::map<std::optional<int>, bool> sends_;
  /// Null where the group lies within one node.
  std::shared_ptr<GroupImpl> node_;
  std::map<int, std::shared_ptr<GroupImpl>> runs_;
  int children_ = 0;
  int serial_ = 0;
  int local_serial_ = 0;
  /// Last, so that it stops before what its tasks use is destroyed.
  Worker worker_;
};

/// The door between the public handle and its state.
struct GroupAccess {
  static Group wrap(std::shared_ptr<GroupImpl> state) { return Group(std::move(state)); }
  static GroupImpl& state(const Group& group) { return *group.impl_; }
};

}  // namespace lockstep::detail
