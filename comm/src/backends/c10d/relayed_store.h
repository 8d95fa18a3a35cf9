#pragma once

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "comm/src/bootstrap/bootstrap.h"

namespace lockstep::detail {

/// The store through which a back end's ranks learn NCCL's id. Each rank has its own, and sends
/// what it sets to the others, so it needs no port and no host name.
class RelayedStore final : public c10d::HashStore {
 public:
  explicit RelayedStore(const Bootstrap& ranks)
      : ranks_(ranks.subgroup("store", [](int /*rank*/) { return true; })) {}

  void set(const std::string& key, const std::vector<std::uint8_t>& value) override {
    HashStore::set(key, value);
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      if (rank != ranks_.rank())
        ranks_.send(rank, key + '\0' + std::string(value.begin(), value.end()));
    }
  }

  /// Takes in what the other ranks have set.
  void poll() {
    while (const auto message = ranks_.receive()) {
      const auto end = std::ranges::find(message->bytes, '\0');
      HashStore::set({message->bytes.begin(), end},
                     std::vector<std::uint8_t>(end + 1, message->bytes.end()));
    }
  }

 private:
  Bootstrap ranks_;
};

}  // namespace lockstep::detail
