#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace lockstep {

/// Refers to a key-value store that all ranks of a job reach, and through which they find each
/// other. Make it from a `c10::intrusive_ptr` to any `c10d::Store`, or from another smart pointer
/// to something with those five members. Lockstep uses it from a thread of its own, with keys that
/// start with "lockstep/".
struct Store {
  using Bytes = std::vector<std::uint8_t>;

  template <class Pointer>
    requires requires(const Pointer& store, const std::string& key) { store->deleteKey(key); }
  // NOLINTNEXTLINE(google-explicit-constructor): a pointer stands for its store.
  Store(const Pointer& store)
      : add([store](const std::string& key, std::int64_t amount) {
          return store->add(key, amount);
        }),
        set([store](const std::string& key, const Bytes& value) { store->set(key, value); }),
        has([store](const std::string& key) { return store->check({key}); }),
        get([store](const std::string& key) { return store->get(key); }),
        erase([store](const std::string& key) { store->deleteKey(key); }) {}

  std::function<std::int64_t(const std::string&, std::int64_t)> add;
  std::function<void(const std::string&, const Bytes&)> set;
  std::function<bool(const std::string&)> has;
  std::function<Bytes(const std::string&)> get;
  std::function<void(const std::string&)> erase;
};

}  // namespace lockstep
