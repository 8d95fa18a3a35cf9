#pragma once

#include <map>
#include <optional>
#include <set>

#include <lockstep/group.h>

#include "comm/src/collectives/connect.h"
#include "comm/src/collectives/job.h"

namespace lockstep::detail {

/// Comes before `HostGroup` among the bases, so that the job outlives that.
struct JobOwner {
  std::shared_ptr<Job> job_;
};

/// The state behind a `Group`: a `HostGroup`, with its device back ends and its subgroups.
class GroupImpl final : private JobOwner, public HostGroup {
 public:
  /// `CheckedGroup` has no other implementation.
  static GroupImpl& behind(CheckedGroup& group) { return static_cast<GroupImpl&>(group); }

  /// Collective.
  static std::shared_ptr<GroupImpl> create(const std::shared_ptr<Job>& job, Bootstrap ranks);

  GroupImpl(const std::shared_ptr<Job>& job, Bootstrap ranks, const HostNetwork& network)
      : JobOwner{job}, HostGroup(std::move(ranks), job->diagnostics, network) {}
  ~GroupImpl() override { close(); }

  [[nodiscard]] std::shared_ptr<GroupImpl> share() { return {shared_from_this(), this}; }
  [[nodiscard]] Job& job() const { return *job_; }
  [[nodiscard]] at::Device device() const override { return job_->device; }
  [[nodiscard]] WorkQueue& queue() const { return job_->queue; }

  [[nodiscard]] std::shared_ptr<GroupImpl> node() { return node_ ? node_ : share(); }
  /// Collective, after a checked call.
  [[nodiscard]] std::shared_ptr<GroupImpl> split(int color);
  /// As `split(rank() / n)`, made once for each `n`.
  [[nodiscard]] std::shared_ptr<GroupImpl> split_every(int n);
  /// Collective, after a checked call. Null on a rank that is not among `ranks`, which are
  /// ascending.
  [[nodiscard]] std::shared_ptr<GroupImpl> subgroup(const std::vector<int>& ranks);
  /// Collective among `ranks` alone, which are ascending and meet in `call`. Each such group needs
  /// a `name` of its own. The new group has no `node`.
  [[nodiscard]] std::shared_ptr<GroupImpl> new_group(std::string_view name,
                                                     const std::vector<int>& ranks,
                                                     CollectiveCall call);
  /// The two ranks, for the messages from one to the other. Does not communicate: it starts with
  /// the bootstrap's messages, since the other rank may not have come to it yet.
  [[nodiscard]] GroupImpl& pair(int sender, int receiver);
  [[nodiscard]] std::shared_ptr<CheckedGroup> duplicate() override;
  std::function<void()> start_in_background(std::function<void()> task) override;

  /// Whether a tensor on `device` may take the device link, as far as this rank knows.
  [[nodiscard]] bool may_use_gpu_link(c10::Device device) const {
    return !device.is_cpu() && device == job_->device && size() > 1 && !lacks_link_ &&
           (job_->uses_nccl || is_on_one_node());
  }
  /// Collective on first use, after a checked call. It has only what passed its first exchange.
  const DeviceLink& link();
  /// Likewise, for sends to and from `root`, or without one between all pairs.
  const DeviceLink& link_for_sends(std::optional<int> root);

  void add_join_handler(std::uint32_t id, JoinHandler handler) override {
    job_->joins.add(share(), id, std::move(handler));
  }
  /// Joins a differentiable call.
  void join_built_in(std::uint32_t argument, bool has_failed) override;
  void join_calls(CollectiveCall& self, std::function<void()> when_clear) override {
    job_->joins.join(*this, self, std::move(when_clear));
  }
  [[nodiscard]] int count_joinable_groups() const override {
    return job_->joins.count_within(*this);
  }
  void defer(DeferredWork* work) override { queue().defer(work); }
  [[nodiscard]] DeferredWork& deferred() const override { return queue().deferred(); }
  [[nodiscard]] ExpectedCalls& expected_calls() const override { return job_->expected_calls; }
  void synchronize() override { queue().synchronize(); }

  /// For the groups of torch.distributed. See `WireFormat`.
  bool keeps_half = false;

  /// Counts the calls that autograd sees. See differentiable_calls.h.
  std::uint32_t differentiable_calls = 0;
  /// Those in which this rank's tensor needs a gradient that it has yet to get.
  std::set<std::uint32_t> awaiting_gradient;

 private:
  /// The ranks of the next group that is made from this one.
  Bootstrap next_child(const std::function<bool(int)>& is_member);
  [[nodiscard]] bool is_on_one_node() const;

  std::optional<DeviceLink> link_;
  std::atomic<bool> lacks_link_ = false;
  std::map<std::optional<int>, DeviceLink> links_for_sends_;
  /// Null where the group lies within one node.
  std::shared_ptr<GroupImpl> node_;
  std::map<int, std::shared_ptr<GroupImpl>> runs_;
  std::map<std::pair<int, int>, std::shared_ptr<GroupImpl>> pairs_;
  int children_ = 0;
};

/// Converts between the public handle and its state.
struct GroupAccess {
  static Group wrap(std::shared_ptr<GroupImpl> state) { return Group(std::move(state)); }
  static GroupImpl& state(const Group& group) { return *group.impl_; }
};

}  // namespace lockstep::detail
