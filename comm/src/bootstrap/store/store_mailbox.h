#pragma once

#include <functional>
#include <memory>

#include <lockstep/store.h>

#include "comm/src/bootstrap/mailbox.h"

namespace lockstep::detail {

/// Carries messages through a key-value store, from a thread of its own: any call of a store may
/// block for good if its server is frozen. Unlike other mailboxes, it throws if the store fails.
/// `connect` runs on that thread. Jobs with different `prefix`es may share a store, and so may
/// those that follow each other.
std::unique_ptr<Mailbox> make_store_mailbox(std::function<Store()> connect, std::string prefix,
                                            int rank);

}  // namespace lockstep::detail
