#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "comm/internal/tensors.h"

namespace lockstep::detail {

/// Note [Offloaded weights]
///
/// The *store* is host memory that all ranks of a machine map, with one copy of the frozen weights.
/// A CPU rank computes with the store in place. On a GPU, a *resident* weight has a copy there for
/// good. A *streamed* weight passes through the *window*, a fixed piece of the GPU's memory.
///
/// A weight keeps one storage object, which its views share, whoever has kept them. The weight's
/// tensor also has a dispatch key, which views inherit. So every operator that reads the weight
/// first comes to interception.cpp, in forward or backward, within a module or outside. There the
/// storage is *held* for the length of the operator. A streamed storage has an address only while
/// it is held, and at other times a request for its address throws a message that names the weight.
inline constexpr c10::DispatchKey kFrozenKey = kGuardedKey;

/// The storage of an offloaded weight. This base class has its memory for good.
class FrozenStorage : public c10::StorageImpl {
 public:
  /// Null for an ordinary tensor.
  static FrozenStorage* of(const at::Tensor& tensor);

  /// `host` is the weight's bytes in the store, and `memory` the bytes that operators read.
  FrozenStorage(std::string name, at::Tensor host, at::Tensor memory);

  [[nodiscard]] const std::string& name() const { return name_; }
  /// Undefined for values that are computed on demand.
  [[nodiscard]] const at::Tensor& host() const { return host_; }

  /// Gives the storage an address until `release`. Work on the current stream may then read it.
  /// Holds may overlap. `tokens` is for the profile.
  void hold(std::int64_t tokens);
  void release();

  /// The weight's checksum, once something has needed it.
  std::optional<std::uint64_t> checksum;

 protected:
  /// For a storage that has memory only between `fetch` and `put_back`.
  FrozenStorage(std::string name, at::Tensor host, std::int64_t bytes, at::Device device);

 private:
  virtual void* fetch(std::int64_t /*tokens*/) { return nullptr; }
  virtual void put_back() {}
  void set_address(void* address);

  std::string name_;
  at::Tensor host_;
  /// Undefined if the memory comes and goes.
  at::Tensor memory_;
  std::mutex mutex_;
  int holds_ = 0;
};

/// Hides the operators that move weights from autograd, tracers and Python's dispatch modes.
/// Selective checkpointing, for one, expects a recomputation to repeat the operators that it saw.
class OutOfSight : c10::impl::ExcludeDispatchKeyGuard {
 public:
  OutOfSight()
      : ExcludeDispatchKeyGuard(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                c10::python_ks |
                                c10::DispatchKeySet({c10::DispatchKey::Tracer, kFrozenKey})) {}
};

/// Registers the kernel of `kFrozenKey`, on the first call.
void intercept_operators();

/// A tensor on `storage`, with the shape, the strides and the offset of `model`.
at::Tensor tensor_on(c10::intrusive_ptr<FrozenStorage> storage, const at::Tensor& model);

/// Whether the tensor's values are in the store.
bool is_offloaded(const at::Tensor& tensor);

/// An offloaded tensor's values in the store, which nothing may write. Any other tensor as it is.
at::Tensor in_store(const at::Tensor& tensor);

/// Whether an offloaded tensor has these values already, so that it need not be written.
bool has_values(const at::Tensor& offloaded, const at::Tensor& values);

}  // namespace lockstep::detail
