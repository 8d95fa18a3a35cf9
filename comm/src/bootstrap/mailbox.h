#pragma once

#include <optional>
#include <string>

namespace lockstep::detail {

/// Carries messages between the ranks of a job, in order for each pair. It is what differs between
/// the ways to start a job. Nothing here blocks, since the other rank may be frozen or gone.
class Mailbox {
 public:
  struct Message {
    int sender;
    std::string bytes;
  };

  virtual ~Mailbox() = default;
  virtual void send(int rank, std::string bytes) = 0;
  /// The next message that has arrived in full. Also makes progress on those that were sent.
  virtual std::optional<Message> receive() = 0;
  /// Whether a message to `rank` needs more calls of `receive` to arrive.
  [[nodiscard]] virtual bool is_sending(int rank) const = 0;
  /// At the end of the job: stops what runs in the background.
  virtual void close() {}
};

}  // namespace lockstep::detail
