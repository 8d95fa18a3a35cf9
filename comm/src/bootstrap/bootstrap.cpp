#include "comm/src/bootstrap/bootstrap.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <numeric>

#include "comm/internal/hash.h"

namespace lockstep::detail {

struct Bootstrap::Shared {
  /// Sorts what has arrived by its group, whose id ends each message.
  void collect() {
    while (auto message = mailbox ? mailbox->receive() : std::nullopt) {
      GroupId id = 0;
      const std::size_t length = message->bytes.size() - sizeof(id);
      std::memcpy(&id, message->bytes.data() + length, sizeof(id));
      message->bytes.resize(length);
      arrived.emplace(std::pair(id, message->sender), std::move(message->bytes));
    }
  }

  std::mutex mutex;
  std::unique_ptr<Mailbox> mailbox;
  Deadline deadline;
  std::multimap<std::pair<GroupId, int>, std::string> arrived;
};

Bootstrap::Bootstrap(int rank, int size, std::unique_ptr<Mailbox> mailbox)
    : shared_(std::make_shared<Shared>()), members_(size), rank_(rank) {
  shared_->mailbox = std::move(mailbox);
  std::iota(members_.begin(), members_.end(), 0);
}

void Bootstrap::set_deadline(Deadline deadline) const {
  shared_->deadline = std::move(deadline);
}

void Bootstrap::close() const {
  if (shared_->mailbox) shared_->mailbox->close();
}

Bootstrap Bootstrap::subgroup(std::string_view name,
                              const std::function<bool(int)>& is_member) const {
  Bootstrap part = *this;
  part.id_ = hash_combine(id_, std::hash<std::string_view>{}(name));
  part.members_.clear();
  for (int rank = 0; rank < size(); ++rank) {
    if (!is_member(rank)) continue;
    if (rank == rank_) part.rank_ = part.size();
    part.members_.push_back(members_[rank]);
    part.id_ = hash_combine(part.id_, rank);
  }
  return part;
}

void Bootstrap::send(int rank, std::string bytes) const {
  bytes.append(reinterpret_cast<const char*>(&id_), sizeof(id_));
  const std::scoped_lock lock(shared_->mutex);
  shared_->mailbox->send(members_[rank], std::move(bytes));
}

std::optional<Mailbox::Message> Bootstrap::receive(std::optional<int> rank) const {
  const std::scoped_lock lock(shared_->mutex);
  shared_->collect();
  const auto found = shared_->arrived.lower_bound({id_, members_[rank.value_or(0)]});
  if (found == shared_->arrived.end()) return std::nullopt;
  const auto [id, sender] = found->first;
  if (id != id_ || (rank && sender != members_[*rank])) return std::nullopt;
  return Mailbox::Message{sender, std::move(shared_->arrived.extract(found).mapped())};
}

bool Bootstrap::is_sending(int rank) const {
  const std::scoped_lock lock(shared_->mutex);
  shared_->collect();
  return shared_->mailbox->is_sending(members_[rank]);
}

void Bootstrap::all_gather_bytes(char* values, std::size_t width) const {
  // Bruck's algorithm: each round doubles the run of ranks, from this one on, that are known.
  for (int known = 1; known < size(); known *= 2) {
    const int target = (rank_ - known + size()) % size();
    send(target, {values, std::min(known, size() - known) * width});
    std::optional<Mailbox::Message> message;
    poll_until(
        [&] {
          if (!message) message = receive((rank_ + known) % size());
          return message && !is_sending(target);
        },
        shared_->deadline);
    message->bytes.copy(values + known * width, message->bytes.size());
  }
  std::rotate(values, values + (size() - rank_) * width, values + size() * width);
}

}  // namespace lockstep::detail
