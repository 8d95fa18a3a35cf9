#include "sharding/src/offload/frozen_storage.h"

#include <fmt/format.h>

#include "comm/internal/errors.h"

namespace lockstep::detail {
namespace {

// LibTorch before 2.16 can make a storage throw, but has no call that undoes this. An explicit
// instantiation may name a private member, and fails to compile if the member is gone.
bool& throws_on_access(c10::StorageImpl& storage);

template <bool c10::StorageImpl::* kFlag>
struct ThrowingFlag {
  friend bool& throws_on_access(c10::StorageImpl& storage) { return storage.*kFlag; }
};
template struct ThrowingFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

at::Tensor shaped_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKeySet keys) {
  keys = keys.add(c10::computeDispatchKey(model.scalar_type(), at::kStrided, storage.device()));
  at::Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                      model.storage_offset());
  return tensor;
}

}  // namespace

FrozenStorage* FrozenStorage::of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(kFrozenKey) || !tensor.has_storage())
    return nullptr;
  return dynamic_cast<FrozenStorage*>(tensor.storage().unsafeGetStorageImpl());
}

FrozenStorage::FrozenStorage(std::string name, at::Tensor host, at::Tensor memory)
    : StorageImpl(use_byte_size_t(), memory.numel(), {memory.data_ptr(), memory.device()},
                  /*allocator=*/nullptr, /*resizable=*/false),
      name_(std::move(name)),
      host_(std::move(host)),
      memory_(std::move(memory)) {}

FrozenStorage::FrozenStorage(std::string name, at::Tensor host, std::int64_t bytes,
                             at::Device device)
    : StorageImpl(use_byte_size_t(), bytes, {nullptr, device}, /*allocator=*/nullptr,
                  /*resizable=*/false),
      name_(std::move(name)),
      host_(std::move(host)) {
  release_data_and_set_meta_custom_data_ptr_error_msg_(fmt::format(
      "lockstep: rank {}, in offload: expected the offloaded weight '{}' to be read by one of "
      "PyTorch's operators, got a request for its address, as a compiled or hand-written kernel "
      "makes. Run that layer without the kernel, wrap the kernel in torch.library.custom_op, or "
      "name the weight in offload's `exclude`. To save the weight, take it from the model's "
      "state_dict().",
      process_rank, name_));
}

void FrozenStorage::set_address(void* address) {
  throws_on_access(*this) = address == nullptr;
  set_data_ptr({address, device()});
}

void FrozenStorage::hold(std::int64_t tokens) {
  if (memory_.defined()) return;
  const std::scoped_lock lock(mutex_);
  if (holds_ == 0) set_address(fetch(tokens));
  ++holds_;
}

void FrozenStorage::release() {
  if (memory_.defined()) return;
  const std::scoped_lock lock(mutex_);
  if (--holds_ > 0) return;
  set_address(nullptr);
  put_back();
}

at::Tensor tensor_on(c10::intrusive_ptr<FrozenStorage> storage, const at::Tensor& model) {
  intercept_operators();
  return shaped_like(model, c10::Storage(std::move(storage)), c10::DispatchKeySet(kFrozenKey));
}

bool is_offloaded(const at::Tensor& tensor) {
  const FrozenStorage* const storage = FrozenStorage::of(tensor);
  return storage != nullptr && storage->host().defined();
}

at::Tensor in_store(const at::Tensor& tensor) {
  if (!is_offloaded(tensor)) return tensor;
  return shaped_like(tensor, FrozenStorage::of(tensor)->host().storage(), {});
}

bool has_values(const at::Tensor& offloaded, const at::Tensor& values) {
  return in_store(offloaded).equal(
      in_store(values).to(at::kCPU, offloaded.scalar_type()).expand(offloaded.sizes()));
}

}  // namespace lockstep::detail
