// What the sharded optimizer and its checkpoints cost, counted at LibTorch's allocator.

#include <iostream>
#include <mutex>
#include <unordered_map>

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "tests/sharding/trainer.h"

namespace lockstep::testing {
namespace {

/// Counts the bytes of the host tensors that are made while it is installed.
class Meter final : public c10::Allocator {
 public:
  struct Reading {
    double kept;
    double peak;
  };

  static Reading measure(const std::function<void()>& work) {
    static Meter meter;
    c10::Allocator* const usual = c10::GetCPUAllocator();
    const std::size_t before = peak = live;
    c10::SetCPUAllocator(&meter);
    work();
    c10::SetCPUAllocator(usual);
    return {static_cast<double>(live - before), static_cast<double>(peak - before)};
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes);
    const std::scoped_lock lock(mutex);
    sizes[memory] = bytes;
    peak = std::max(peak, live += bytes);
    return {memory, memory, release, at::kCPU};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* memory) {
    const std::scoped_lock lock(mutex);
    live -= std::exchange(sizes[memory], 0);
    c10::free_cpu(memory);
  }

  static inline std::mutex mutex;
  static inline std::unordered_map<void*, std::size_t> sizes;
  static inline std::size_t live = 0;
  static inline std::size_t peak = 0;
};

class OptimizerMemory : public InFolder {
 protected:
  void SetUp() override {
    if (!device().is_cpu()) GTEST_SKIP() << "counts host memory";
  }

  static void set_gradients(DataParallel& parallel, const std::vector<at::Tensor>& leaves) {
    at::Tensor loss = at::zeros({});
    for (const at::Tensor& leaf : leaves) loss = loss + leaf.sum();
    parallel.backward(loss, 1);
  }

  /// This rank's state, as a share of what LibTorch's optimizer keeps for the trainable leaves.
  template <class Stock, class Options>
  static double share_of(const std::vector<at::Tensor>& leaves, const Options& options) {
    DataParallel parallel(leaves, world());
    set_gradients(parallel, leaves);
    std::vector<at::Tensor> trainable;
    std::ranges::copy_if(leaves, std::back_inserter(trainable), &at::Tensor::requires_grad);
    std::optional<Stock> stock;
    const double whole = Meter::measure([&] { stock.emplace(trainable, options).step(); }).kept;
    std::optional<ShardedOptimizer> sharded;
    return Meter::measure([&] { sharded.emplace(parallel, leaves, options).step(); }).kept / whole;
  }
};

/// An embedding that is 97% of what is trained, a frozen one beside it, and small layers.
std::vector<at::Tensor> lopsided(at::ScalarType dtype) {
  std::vector leaves{at::ones({5003, 64}, dtype).requires_grad_(), at::ones({4000, 64}, dtype)};
  for (const std::int64_t length : {8191, 64, 1, 1001})
    leaves.push_back(at::ones({length}, dtype).requires_grad_());
  return leaves;
}

TEST_F(OptimizerMemory, IsAnEvenShareWhateverTheShapes) {
  std::vector<at::Tensor> scalars(120);
  for (at::Tensor& scalar : scalars) scalar = at::ones({}).requires_grad_();
  const double share = share_of<optim::AdamW>(lopsided(at::kFloat), optim::AdamWOptions());
  std::cout << "rank " << rank() << " of " << ranks() << " holds " << share
            << " of AdamW's state\n";
  EXPECT_NEAR(share * ranks(), 1, 0.001);
  EXPECT_NEAR(share_of<optim::Adagrad>(lopsided(at::kFloat), optim::AdagradOptions()) * ranks(), 1,
              0.001);
  EXPECT_NEAR(share_of<optim::AdamW>(scalars, optim::AdamWOptions()) * ranks(), 1, 0.001);
  // Three floats an element, where LibTorch has two bfloat16 numbers.
  EXPECT_NEAR(share_of<optim::AdamW>(lopsided(at::kBFloat16), optim::AdamWOptions()) * ranks(), 3,
              0.003);
}

TEST_F(OptimizerMemory, SavingAndResumingHoldNoOtherRanksState) {
  const std::vector leaves{at::ones({1 << 20}).requires_grad_()};
  const auto weight_bytes = static_cast<double>(leaves[0].nbytes());
  DataParallel parallel(leaves, world());
  ShardedOptimizer optimizer(parallel, leaves, optim::AdamOptions().amsgrad(true));
  set_gradients(parallel, leaves);
  optimizer.step();
  Checkpoints checkpoints(folder, leaves, world(), {.optimizers = {&optimizer}});
  EXPECT_LT(Meter::measure([&] { checkpoints.save({}); }).peak, 0.01 * weight_bytes);

  ShardedOptimizer fresh(parallel, leaves, optim::AdamOptions());
  const Meter::Reading resuming = Meter::measure(
      [&] { Checkpoints(folder, leaves, world(), {.optimizers = {&fresh}}).resume(); });
  EXPECT_NEAR(resuming.kept / weight_bytes, 3.0 / ranks(), 0.01);
  // The weights, this rank's parts of three tensors, and one part on its way.
  EXPECT_LT(resuming.peak / weight_bytes, 1 + 4.0 / ranks() + 0.01);
}

}  // namespace
}  // namespace lockstep::testing
