#include "sharding/src/offload/streaming.h"

#include <ATen/ops/empty.h>

#include "sharding/src/offload/frozen_storage.h"
#include "sharding/src/offload/placement.h"
#include "sharding/src/offload/weight_cache.h"

namespace lockstep::detail {
namespace {

class StreamedStorage final : public FrozenStorage {
 public:
  StreamedStorage(const FrozenStorage& stored, at::Device device,
                  std::shared_ptr<WeightCache> cache, int index)
      : FrozenStorage(stored.name(), stored.host(), stored.host().numel(), device),
        cache_(std::move(cache)),
        index_(index) {}

 private:
  void* fetch(std::int64_t tokens) override { return cache_->fetch(index_, tokens); }
  void put_back() override { cache_->put_back(index_); }

  std::shared_ptr<WeightCache> cache_;
  int index_;
};

}  // namespace

void repoint(const at::Tensor& tensor, const at::Tensor& values) {
  if (!tensor.is_same(values))
    tensor.unsafeGetTensorImpl()->shallow_copy_from(values.getIntrusivePtr());
}

void stream_to(at::Device device, std::span<const at::Tensor> weights, std::int64_t budget,
               bool poisons) {
  const auto stored = [&](std::size_t i) -> const FrozenStorage& {
    return *FrozenStorage::of(weights[i]);
  };
  std::vector<WeightSize> sizes;
  sizes.reserve(weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i)
    sizes.push_back({stored(i).name(), stored(i).host().numel()});
  const Placement placement = place_weights(sizes, budget);
  // One allocation, since the allocator would round up each of many.
  const at::Tensor memory = at::empty({placement.window_end}, at::device(device).dtype(at::kByte));

  std::vector<at::Tensor> streamed;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (placement.offsets[i] < 0) streamed.push_back(stored(i).host());
  }
  const auto cache = streamed.empty()
                         ? nullptr
                         : std::make_shared<WeightCache>(
                               streamed, memory.slice(0, placement.window_begin), poisons);
  int index = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    c10::intrusive_ptr<FrozenStorage> storage;
    if (placement.offsets[i] < 0) {
      storage = c10::make_intrusive<StreamedStorage>(stored(i), device, cache, index++);
    } else {
      const at::Tensor copy =
          memory.narrow(0, placement.offsets[i], sizes[i].bytes).copy_(stored(i).host());
      storage = c10::make_intrusive<FrozenStorage>(stored(i).name(), stored(i).host(), copy);
    }
    repoint(weights[i], tensor_on(std::move(storage), weights[i]));
  }
}

at::Tensor read_only_in_store(const at::Tensor& tensor) {
  const FrozenStorage& storage = *FrozenStorage::of(tensor);
  return tensor_on(
      c10::make_intrusive<FrozenStorage>(storage.name(), storage.host(), storage.host()), tensor);
}

}  // namespace lockstep::detail
