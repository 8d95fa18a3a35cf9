#include "tests/support/gpu_counts.h"

#include <dlfcn.h>

#include <sstream>

#include "tests/mock_cuda/report.h"
#include "tests/support/paths.h"

namespace lockstep::testing {
namespace {

const auto read_counter =
    reinterpret_cast<decltype(&mock_cuda_count)>(dlsym(RTLD_DEFAULT, "mock_cuda_count"));
const auto take_calls = reinterpret_cast<decltype(&mock_cuda_take_nccl_calls)>(
    dlsym(RTLD_DEFAULT, "mock_cuda_take_nccl_calls"));

GpuCost cost_so_far() {
  return {mock_count("kernels"), mock_count("copies"),
          host_synchronisations() + mock_count("pageable_copies"), mock_count("nccl_calls")};
}

}  // namespace

bool on_mock_gpus() {
  return read_counter != nullptr && test_path().starts_with("cuda");
}

bool on_mock_nccl() {
  return on_mock_gpus() && test_path() == "cuda-nccl";
}

std::int64_t mock_count(const char* counter) {
  return read_counter != nullptr ? read_counter(counter) : 0;
}

GpuCost cost_of(const std::function<void()>& work) {
  const GpuCost before = cost_so_far();
  work();
  const GpuCost after = cost_so_far();
  return {after.kernels - before.kernels, after.copies - before.copies, after.waits - before.waits,
          after.nccl_calls - before.nccl_calls};
}

std::vector<std::string> take_link_log() {
  std::istringstream lines(take_calls != nullptr ? take_calls() : "");
  std::vector<std::string> calls;
  for (std::string call; std::getline(lines, call);) calls.push_back(call);
  return calls;
}

}  // namespace lockstep::testing
