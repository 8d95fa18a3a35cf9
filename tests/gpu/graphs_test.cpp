// CUDA graphs that a program captures beside its collectives.

#include <thread>

#include <c10/cuda/CUDAGuard.h>

#include <lockstep/data_parallel.h>
#include <lockstep/metrics.h>

#include "tests/support/gpu_counts.h"
#include "tests/support/training.h"

namespace lockstep::testing {
namespace {

/// Runs `work` within a capture in CUDA's default mode, and returns how the capture ended.
cudaError_t capture(const std::function<void()>& work) {
  const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
  const c10::cuda::CUDAStreamGuard guard(stream);
  EXPECT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  work();
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &graph);
  if (graph != nullptr) cudaGraphDestroy(graph);
  return status;
}

TEST(Graphs, ACallWithinACaptureIsRefusedAndLeavesTheLinkUsable) {
  const at::Tensor weight = parameter(1);
  DataParallel parallel({weight}, world());
  const at::Tensor loss = weight * 2;
  const at::Tensor values = at::ones({3}, doubles());
  const auto refused = HasSubstr("cannot be captured in a CUDA graph");
  EXPECT_EQ(capture([&] {
              EXPECT_THAT(error_of([&] { world().all_reduce(values); }), refused);
              EXPECT_THAT(error_of([&] { world().all_reduce_async(values).wait(); }), refused);
              EXPECT_THAT(error_of([&] { parallel.backward(loss, 1); }), refused);
            }),
            cudaSuccess);
  world().all_reduce(values);
  EXPECT_TRUE(same(values, at::full({3}, ranks(), at::kDouble)));
}

// The mock cannot replay a graph, so this counts what one would hold.
TEST(Graphs, AnUpdateAfterAWarmUpCapturesItsScoringAndNoNewAccumulator) {
  if (!on_mock_gpus()) GTEST_SKIP() << "needs the mock's counts";
  const at::Tensor logits = at::ones({4, 3}, device());
  const at::Tensor labels = at::zeros({4}, at::device(device()).dtype(at::kLong));
  Classification scores({.num_classes = 3});
  const auto captured = [&] {
    GpuCost cost{};
    EXPECT_EQ(capture([&] { cost = cost_of([&] { scores.update(logits, labels); }); }),
              cudaSuccess);
    // The mock runs what it captures.
    c10::cuda::device_synchronize();
    return std::pair(cost.kernels, cost.copies);
  };
  scores.update(logits, labels);
  c10::cuda::device_synchronize();
  const auto first = captured();
  EXPECT_GT(first.first, 0);
  EXPECT_EQ(first, captured());
}

TEST(Graphs, TheWatchdogLeavesACaptureAlone) {
  const at::Tensor values = at::ones({3}, doubles());
  for (int round = 0; round < 3; ++round) {
    world().all_reduce(values, Reduce::max);
    EXPECT_EQ(capture([] { std::this_thread::sleep_for(std::chrono::milliseconds(50)); }),
              cudaSuccess);
  }
  world().all_reduce(values);
  EXPECT_TRUE(same(values, at::full({3}, ranks(), at::kDouble)));
}

}  // namespace
}  // namespace lockstep::testing
