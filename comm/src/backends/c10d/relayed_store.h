#pragma once

#include <mutex>

#include <nlohmann/json.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

namespace lockstep::detail {

/// The store through which a back end's ranks learn NCCL's id. Each rank has its own, and the host
/// link carries what one sets to the others, so it needs no port and no host name.
class RelayedStore final : public c10d::HashStore {
 public:
  using Bytes = std::vector<std::uint8_t>;

  void set(const std::string& key, const Bytes& value) override {
    HashStore::set(key, value);
    const std::scoped_lock lock(mutex_);
    changes_[key] = value;
  }

  /// What this rank has set since the last time; empty if nothing.
  Bytes take_changes() {
    const std::scoped_lock lock(mutex_);
    return changes_.empty() ? Bytes() : nlohmann::json::to_msgpack(std::exchange(changes_, {}));
  }

  void apply(const Bytes& changes) {
    if (changes.empty()) return;
    for (const auto& [key, value] : nlohmann::json::from_msgpack(changes).get<Entries>())
      HashStore::set(key, value);
  }

 private:
  using Entries = std::map<std::string, Bytes>;

  std::mutex mutex_;
  Entries changes_;
};

}  // namespace lockstep::detail
