// CUDA graphs that a program captures beside its collectives.

#include <thread>

#include <c10/cuda/CUDAGuard.h>

#include <lockstep/data_parallel.h>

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
