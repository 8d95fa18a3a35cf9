// The only file that knows CUDA and NCCL. A build without them has cpu_platform.cpp in its place.

#include <span>

#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>
#include <cuda.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nccl.h>

#include "comm/internal/graph_capture.h"
#include "comm/src/backends/platform.h"
#include "comm/src/bootstrap/bootstrap.h"

// LibTorch 2.16 has only the successor of the back end that earlier releases have.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>

#include "comm/src/bootstrap/bootstrap.h"
using NcclBackend = c10d::nccl2::ProcessGroupNCCL;
#endif

namespace lockstep::detail {
namespace {

/// As NVML and CUDA_VISIBLE_DEVICES write it.
std::string describe_uuid(const cudaUUID_t& uuid) {
  const std::span bytes(reinterpret_cast<const unsigned char*>(uuid.bytes), sizeof(uuid.bytes));
  const auto group = [&](std::size_t first, std::size_t count) {
    return fmt::format("{:02x}", fmt::join(bytes.subspan(first, count), ""));
  };
  return fmt::format("GPU-{}-{}-{}-{}-{}", group(0, 4), group(4, 2), group(6, 2), group(8, 2),
                     group(10, 6));
}

/// The driver's operations of a stream on 32 bits of memory, which need no kernel.
class StreamOperation {
 public:
  /// Through the runtime, so that programs also start on a machine without a driver.
  explicit StreamOperation(const char* name) : name_(name) {
    constexpr int kCuda12 = 12000;
    C10_CUDA_CHECK(cudaGetDriverEntryPointByVersion(name, reinterpret_cast<void**>(&function_),
                                                    kCuda12, cudaEnableDefault, nullptr));
  }

  void operator()(c10::Stream stream, std::byte* address, std::uint32_t value,
                  unsigned flags) const {
    const CUresult result = function_ == nullptr
                                ? CUDA_ERROR_NOT_SUPPORTED
                                : function_(c10::cuda::CUDAStream(stream).stream(),
                                            reinterpret_cast<CUdeviceptr>(address), value, flags);
    if (result == CUDA_SUCCESS) return;
    throw std::runtime_error(fmt::format("{} gave error {}", name_, static_cast<int>(result)));
  }

 private:
  const char* name_;
  CUresult (*function_)(CUstream, CUdeviceptr, cuuint32_t, unsigned) = nullptr;
};

class CudaPlatform final : public Platform {
 public:
  [[nodiscard]] bool supports_devices() const override { return true; }

  [[nodiscard]] std::vector<std::string> device_uuids() const override {
    std::vector<std::string> uuids;
    uuids.reserve(c10::cuda::device_count());
    for (c10::DeviceIndex index = 0; index < c10::cuda::device_count(); ++index) {
      uuids.push_back(describe_uuid(at::cuda::getDeviceProperties(index)->uuid));
    }
    return uuids;
  }

  [[nodiscard]] std::string toolkit_version() const override {
    return fmt::format("{}.{}", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  }

  [[nodiscard]] std::string device_name(c10::Device device) const override {
    return device.is_cuda() ? at::cuda::getDeviceProperties(device.index())->name : "";
  }

  c10::Device activate(int index) override {
    const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
    // Pinned memory and the caching allocator need LibTorch's CUDA state, which it sets up lazily.
    at::globalContext().lazyInitDevice(c10::kCUDA);
    c10::cuda::set_device(device.index());
    return device;
  }

  c10::intrusive_ptr<c10d::Backend> connect(const c10::intrusive_ptr<c10d::Store>& store,
                                            c10::Device device, const Bootstrap& ranks) override {
    auto options = NcclBackend::Options::create();
    options->timeout = std::chrono::years(1);  // The deadline is our watchdog's.
    options->config.blocking = 1;              // A call is on its stream when it returns.
    options->global_ranks_in_group.assign(ranks.members().begin(), ranks.members().end());
    auto backend = c10::make_intrusive<NcclBackend>(store, ranks.rank(), ranks.size(), options);
    backend->setBoundDeviceId(device);
    backend->eagerConnectSingleDevice(device);
    return backend;
  }

  /// Not by c10d's coalescing, which in nccl2 still launches each collective on its own.
  void launch_together(const std::function<void()>& enqueue) const override {
    ncclGroupStart();
    auto end_on_error = c10::make_scope_exit([] { ncclGroupEnd(); });
    enqueue();
    end_on_error.release();
    if (const ncclResult_t result = ncclGroupEnd(); result != ncclSuccess)
      throw std::runtime_error(ncclGetErrorString(result));
  }

  [[nodiscard]] std::shared_ptr<std::byte> pin(std::span<std::byte> memory) const override {
    C10_CUDA_CHECK(cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterMapped));
    const std::shared_ptr<void> registration(
        memory.data(), [](void* begin) { C10_CUDA_IGNORE_ERROR(cudaHostUnregister(begin)); });
    void* on_device = nullptr;
    C10_CUDA_CHECK(cudaHostGetDevicePointer(&on_device, memory.data(), 0));
    return {registration, static_cast<std::byte*>(on_device)};
  }

  void write_counter(c10::Stream stream, std::byte* counter, std::uint32_t value) const override {
    static const StreamOperation write("cuStreamWriteValue32");
    write(stream, counter, value, CU_STREAM_WRITE_VALUE_DEFAULT);
  }

  void await_counter(c10::Stream stream, std::byte* counter, std::uint32_t value) const override {
    static const StreamOperation wait("cuStreamWaitValue32");
    wait(stream, counter, value, CU_STREAM_WAIT_VALUE_GEQ);
  }
};

}  // namespace

bool is_capturing(c10::Device device) {
  if (!device.is_cuda()) return false;
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device.index());
  // The default stream cannot capture, and asking about it could open a context.
  if (stream == c10::cuda::getDefaultCUDAStream(device.index())) return false;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

void ignore_other_threads_captures() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeThreadLocal;
  C10_CUDA_CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
}

Platform*& current_platform() {
  static Platform* platform = new CudaPlatform;
  return platform;
}

}  // namespace lockstep::detail
