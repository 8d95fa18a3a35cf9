// Kernel launches and cuBLAS calls, which compute nothing. operators.cpp supplies the values.

#include "tests/mock_cuda/kernels.h"

#include <dlfcn.h>

#include <filesystem>
#include <mutex>
#include <stdexcept>

#include "tests/mock_cuda/devices.h"
#include "tests/mock_cuda/report.h"

namespace mock {
namespace {

int launch() {
  current_device();
  if (dry_run() == nullptr) {
    complain("a kernel outside any ATen operator was not run");
  } else {
    dry_run()->has_launched = true;
    ++dry_run()->launches;
  }
  return cudaSuccess;
}

}  // namespace

DryRun*& dry_run() {
  thread_local DryRun* current = nullptr;
  return current;
}

void load_operators() {
  static std::once_flag loaded;
  std::call_once(loaded, [] {
    Dl_info self;
    dladdr(reinterpret_cast<void*>(&load_operators), &self);
    const auto library =
        std::filesystem::path(self.dli_fname).replace_filename("libmock_operators.so");
    if (dlopen(library.c_str(), RTLD_NOW) == nullptr) throw std::runtime_error(dlerror());
  });
}

}  // namespace mock

using mock::answer;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
// NOLINTBEGIN(*-reserved-identifier,bugprone-macro-parentheses)

// These ignore their arguments, so they are defined by their symbols alone.
#define MOCK_RETURNS(name, result)             \
  extern "C" int mock_##name() __asm__(#name); \
  int mock_##name() {                          \
    return result;                             \
  }
#define MOCK_LAUNCHES(name) MOCK_RETURNS(name, mock::launch())
#define MOCK_SUCCEEDS(name) MOCK_RETURNS(name, 0)

MOCK_LAUNCHES(__cudaLaunchKernel)
MOCK_LAUNCHES(cudaLaunchKernel)
MOCK_LAUNCHES(cudaLaunchKernelExC)
MOCK_LAUNCHES(cuLaunchKernel)
MOCK_LAUNCHES(cublasSgemm_v2)
MOCK_LAUNCHES(cublasDgemm_v2)
MOCK_LAUNCHES(cublasCgemm_v2)
MOCK_LAUNCHES(cublasZgemm_v2)
MOCK_LAUNCHES(cublasSgemv_v2)
MOCK_LAUNCHES(cublasDgemv_v2)
MOCK_LAUNCHES(cublasCgemv_v2)
MOCK_LAUNCHES(cublasZgemv_v2)
MOCK_LAUNCHES(cublasSdot_v2)
MOCK_LAUNCHES(cublasDdot_v2)
MOCK_LAUNCHES(cublasDotEx)
MOCK_LAUNCHES(cublasLtMatmul)
MOCK_LAUNCHES(cublasSgemmStridedBatched)
MOCK_LAUNCHES(cublasDgemmStridedBatched)
MOCK_LAUNCHES(cublasGemmStridedBatchedEx)
MOCK_LAUNCHES(cublasGemmEx)
MOCK_LAUNCHES(cublasSgemmEx)

MOCK_SUCCEEDS(__cudaPushCallConfiguration)
MOCK_SUCCEEDS(__cudaPopCallConfiguration)
MOCK_SUCCEEDS(__cudaGetKernel)
MOCK_SUCCEEDS(cudaFuncSetAttribute)
MOCK_SUCCEEDS(cudaGetLastError)
MOCK_SUCCEEDS(cudaPeekAtLastError)
MOCK_SUCCEEDS(cuModuleLoadData)
MOCK_SUCCEEDS(cublasDestroy_v2)
MOCK_SUCCEEDS(cublasSetStream_v2)
MOCK_SUCCEEDS(cublasSetWorkspace_v2)
MOCK_SUCCEEDS(cublasSetMathMode)
MOCK_SUCCEEDS(cublasGetMathMode)
MOCK_SUCCEEDS(cublasSetPointerMode_v2)
MOCK_SUCCEEDS(cublasGetPointerMode_v2)

// NOLINTEND(*-reserved-identifier,bugprone-macro-parentheses)

extern "C" {

int cublasCreate_v2(void** handle) {
  return answer(handle, new char);
}

int cuModuleGetFunction(long* function) {
  return answer(function, 1);
}

/// cuBLASLt's descriptions need no GPU, so they are the real library's.
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  return answer(found, 1);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 86;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return answer(blocks, 4);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return answer(blocks, 4);
}
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
