#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "comm/src/bootstrap/mailbox.h"
#include "comm/src/util/polling.h"

namespace lockstep::detail {

/// Names a group alike on all its ranks.
using GroupId = std::uint64_t;

/// Some of a job's ranks, with the small exchanges that set up faster ways among them. Copies refer
/// to the same ranks, and each subgroup's messages are its own.
class Bootstrap {
 public:
  /// Is given the length of a long wait so far, and throws to end it.
  using Deadline = std::function<void(Duration)>;

  /// All the ranks of a job. A world of one needs no mailbox.
  explicit Bootstrap(int rank = 0, int size = 1, std::unique_ptr<Mailbox> mailbox = nullptr);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  /// The world ranks, ascending.
  [[nodiscard]] const std::vector<int>& members() const { return members_; }
  [[nodiscard]] int world_rank() const { return members_[rank_]; }
  [[nodiscard]] GroupId id() const { return id_; }

  /// For the exchanges of this whole job.
  void set_deadline(Deadline deadline) const;
  /// At the end of this whole job.
  void close() const;

  /// The ranks for which `is_member(rank)` holds, this one among them. Does not communicate. `name`
  /// tells apart subgroups of the same ranks.
  [[nodiscard]] Bootstrap subgroup(std::string_view name,
                                   const std::function<bool(int)>& is_member) const;

  /// Does not wait.
  void send(int rank, std::string bytes) const;
  /// The oldest message from `rank`, or without one from any, with the sender's world rank.
  [[nodiscard]] std::optional<Mailbox::Message> receive(std::optional<int> rank = {}) const;
  [[nodiscard]] bool is_sending(int rank) const;

  /// Collective.
  template <class T>
    requires std::is_trivially_copyable_v<T>
  [[nodiscard]] std::vector<T> all_gather(const T& value) const {
    std::vector<T> values(size(), value);
    all_gather_bytes(reinterpret_cast<char*>(values.data()), sizeof(T));
    return values;
  }

 private:
  struct Shared;

  /// Every place in `values` starts as this rank's.
  void all_gather_bytes(char* values, std::size_t width) const;

  std::shared_ptr<Shared> shared_;
  GroupId id_ = 0;
  std::vector<int> members_;
  int rank_;
};

}  // namespace lockstep::detail
