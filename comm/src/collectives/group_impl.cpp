#include "comm/src/collectives/group_impl.h"

namespace lockstep::detail {
namespace {

std::shared_ptr<GroupImpl> add_group(const std::shared_ptr<Job>& job, Bootstrap ranks,
                                     const HostNetwork& network) {
  // A forked child would wait for threads that it does not have.
  std::shared_ptr<GroupImpl> group(new GroupImpl(job, std::move(ranks), network),
                                   [process = OwnerProcess()](GroupImpl* own) {
                                     if (process.is_this_one()) delete own;
                                   });
  const std::scoped_lock lock(job->groups_mutex);
  std::erase_if(job->groups, [](const auto& known) { return known.expired(); });
  job->groups.push_back(group);
  return group;
}

}  // namespace

CheckedGroup& CheckedGroup::of(const Group& group) {
  return GroupAccess::state(group);
}

Group CheckedGroup::handle() {
  return GroupAccess::wrap(GroupImpl::behind(*this).share());
}

std::shared_ptr<GroupImpl> GroupImpl::create(const std::shared_ptr<Job>& job, Bootstrap ranks) {
  auto group = add_group(job, std::move(ranks), job->network);
  // Made now, so that one machine's ranks can ask for their node without the others.
  Bootstrap node = job->network.node_part(group->bootstrap(), "node");
  if (node.size() < group->size()) group->node_ = add_group(job, std::move(node), job->network);
  return group;
}

Bootstrap GroupImpl::next_child(const std::function<bool(int)>& is_member) {
  return bootstrap().subgroup(std::to_string(++children_), is_member);
}

std::shared_ptr<GroupImpl> GroupImpl::split(int color) {
  job_->joins.prune(*this);
  const std::vector<int> colors = bootstrap().all_gather(color);
  return create(job_, next_child([&](int rank) { return colors[rank] == color; }));
}

std::shared_ptr<GroupImpl> GroupImpl::split_every(int n) {
  if (n == size()) return share();
  std::shared_ptr<GroupImpl>& run = runs_[n];
  if (!run) run = split(rank() / n);
  return run;
}

std::shared_ptr<GroupImpl> GroupImpl::subgroup(const std::vector<int>& ranks) {
  const auto is_member = [&](int rank) { return std::ranges::binary_search(ranks, rank); };
  job_->joins.prune(*this);
  Bootstrap members = next_child(is_member);
  return is_member(rank()) ? create(job_, std::move(members)) : nullptr;
}

std::shared_ptr<GroupImpl> GroupImpl::new_group(std::string_view name,
                                                const std::vector<int>& ranks,
                                                CollectiveCall call) {
  const auto is_member = [&](int rank) { return std::ranges::binary_search(ranks, rank); };
  // Over the bootstrap's messages at first, so that a rank that does not come is named.
  auto group = add_group(job_, bootstrap().subgroup(name, is_member), {});
  group->reconnect(call, job_->network);
  return group;
}

GroupImpl& GroupImpl::pair(int sender, int receiver) {
  std::shared_ptr<GroupImpl>& both = pairs_[{sender, receiver}];
  if (both) return *both;
  const auto is_member = [&](int rank) { return rank == sender || rank == receiver; };
  both = add_group(job_, bootstrap().subgroup("from " + std::to_string(sender), is_member), {});
  both->waiter().set_peer(members()[rank() == sender ? receiver : sender]);
  both->waiter().set_timeout(waiter().timeout());
  return *both;
}

std::shared_ptr<CheckedGroup> GroupImpl::duplicate() {
  auto copy = add_group(job_, next_child([](int /*rank*/) { return true; }), job_->network);
  copy->lacks_link_ = true;
  return copy;
}

std::function<void()> GroupImpl::start_in_background(std::function<void()> task) {
  const Work work = worker().submit([task = std::move(task)] { return task(), Work::Result{}; });
  return [work] { work.wait(); };
}

bool GroupImpl::is_on_one_node() const {
  const std::vector<int>& node_of = job_->network.node_of;
  return std::ranges::all_of(members(),
                             [&](int rank) { return node_of[rank] == node_of[world_rank()]; });
}

const DeviceLink& GroupImpl::link() {
  if (link_) return *link_;
  DeviceLink link{.staging_from = job_->staging_from.value_or(0)};
  if (job_->uses_nccl) link.nccl = connect_nccl(*this);
  if (is_on_one_node() && (!link.nccl || job_->staging_from)) link.staging = connect_staging(*this);
  lacks_link_ = !link.exists();
  return link_.emplace(std::move(link));
}

const DeviceLink& GroupImpl::link_for_sends(std::optional<int> root) {
  if (links_for_sends_.contains(root)) return links_for_sends_.at(root);
  DeviceLink sends = link();
  if (sends.nccl && !sends_correctly(*this, *sends.nccl, root)) {
    sends.nccl = nullptr;
    if (!sends.staging && is_on_one_node()) {
      sends.staging = link_->staging = connect_staging(*this);
      link_->staging_from = INT64_MAX;
    }
  }
  return links_for_sends_[root] = std::move(sends);
}

}  // namespace lockstep::detail
