#include "comm/src/collectives/group_impl.h"

#include <algorithm>
#include <iterator>

#include "comm/src/collectives/connect.h"
#include "comm/src/util/hash.h"

namespace lockstep::detail {

GroupImpl::GroupImpl(std::shared_ptr<Job> job, GroupId id, MpiComm comm, std::vector<int> members)
    : job_(std::move(job)),
      comm_(std::move(comm)),
      members_(std::move(members)),
      waiter_(job_->timeouts, *job_->hang_detector, job_->device_failure, id, members_,
              comm_.rank()),
      host_link_(connect_hosts(comm_, node_index(), job_->platform->may_share_memory(), waiter_)),
      checker_(host_link_, waiter_, members_) {}

GroupImpl::~GroupImpl() {
  close();
}

std::shared_ptr<GroupImpl> GroupImpl::enlist(const std::shared_ptr<Job>& job, GroupId id,
                                             MpiComm comm, std::vector<int> members) {
  auto group = std::make_shared<GroupImpl>(job, id, std::move(comm), std::move(members));
  std::erase_if(job->groups, [](const auto& known) { return known.expired(); });
  job->groups.push_back(group);
  return group;
}

std::shared_ptr<GroupImpl> GroupImpl::create(const std::shared_ptr<Job>& job, GroupId id,
                                             MpiComm comm, std::vector<int> members) {
  auto group = enlist(job, id, std::move(comm), std::move(members));
  // Made now, so that one machine's ranks can ask for their node without the others.
  std::vector<int> neighbours;
  std::ranges::copy_if(group->members_, std::back_inserter(neighbours),
                       [&](int member) { return job->node_of[member] == group->node_index(); });
  if (neighbours != group->members_) {
    const GroupId node_id = group->next_child(neighbours.front());
    group->node_ =
        enlist(job, node_id, group->comm_.split(group->node_index()), std::move(neighbours));
  }
  return group;
}

GroupId GroupImpl::next_child(int first_member) {
  return hash_combine(hash_combine(waiter_.group(), ++children_), first_member);
}

void GroupImpl::enter(const CollectiveCall& call) {
  worker_.drain();
  waiter_.enter(call);
}

CheckHeader GroupImpl::check(CollectiveCall& call, std::span<const std::byte> payload) {
  enter(call);
  if (job_->device_failure.has_occurred()) {
    call.error = job_->device_failure.reason();
    call.header.flags |= CheckHeader::broken;
  }
  return checker_.reach(call, payload);
}

std::shared_ptr<GroupImpl> GroupImpl::node() {
  return node_ ? node_ : shared_from_this();
}

std::shared_ptr<GroupImpl> GroupImpl::split(int color) {
  const std::vector<int> colors = comm_.all_gather(color);
  std::vector<int> alike;
  for (int rank = 0; rank < size(); ++rank) {
    if (colors[rank] == color) alike.push_back(members_[rank]);
  }
  // MPI refuses negative colours, so the first member names the group.
  MpiComm part = comm_.split(alike.front());
  const GroupId id = next_child(alike.front());
  return create(job_, id, std::move(part), std::move(alike));
}

std::shared_ptr<GroupImpl> GroupImpl::split_every(int n) {
  if (n == size()) return shared_from_this();
  std::shared_ptr<GroupImpl>& run = runs_[n];
  if (!run) run = split(rank() / n);
  return run;
}

std::shared_ptr<GroupImpl> GroupImpl::duplicate() {
  auto copy = enlist(job_, next_child(members_.front()), comm_.split(0), members_);
  copy->device_link_ = nullptr;
  return copy;
}

bool GroupImpl::may_link(c10::Device device) const {
  return job_->wants_device_link && device == job_->device && size() > 1 && device_link_ != nullptr;
}

C10dBackend* GroupImpl::device_link() {
  if (!device_link_.has_value()) device_link_ = connect_devices(*this);
  return *device_link_;
}

bool GroupImpl::link_sends_correctly(std::optional<int> root) {
  if (!sends_.contains(root)) sends_[root] = sends_correctly(*this, **device_link_, root);
  return sends_.at(root);
}

void GroupImpl::close() {
  waiter_.close();
  worker_.drain();
  handlers_.clear();
}

}  // namespace lockstep::detail
