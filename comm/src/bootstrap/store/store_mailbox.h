#pragma once

#include <functional>
#include <memory>

#include <lockstep/store.h>

#include "comm/src/bootstrap/mailbox.h"

namespace lockstep::detail {

/// Carries messages through a key-value store, from a thread of its own: any call of a store may
/// block for good if its server is frozen. Unlike other mailboxes, it throws if the store fails.
class StoreMailbox final : public Mailbox {
 public:
  /// `connect` runs on that thread. Jobs with different `prefix`es may share a store, and so may
  /// those that follow each other.
  StoreMailbox(std::function<Store()> connect, std::string prefix, int rank);
  ~StoreMailbox() override { close(); }

  void send(int rank, std::string bytes) override;
  std::optional<Message> receive() override;
  [[nodiscard]] bool is_sending(int rank) const override;
  void close() override;

 private:
  struct Queues;

  std::shared_ptr<Queues> queues_;
};

}  // namespace lockstep::detail
