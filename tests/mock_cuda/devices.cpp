// The GPUs and their contexts, as the CUDA runtime and the driver describe them.

#include "tests/mock_cuda/devices.h"

#include <dlfcn.h>

#include <atomic>
#include <map>
#include <sstream>

#include "tests/mock_cuda/cards.h"
#include "tests/mock_cuda/kernels.h"
#include "tests/mock_cuda/report.h"
#include "tests/mock_cuda/settings.h"

namespace mock {
namespace {

thread_local int device = 0;
/// A bit for each device.
std::atomic<unsigned> contexts = 0;

std::vector<int> read_visible_gpus() {
  std::vector<int> gpus;
  std::istringstream entries(setting("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7"));
  for (std::string entry; std::getline(entries, entry, ',');) {
    const int gpu = std::stoi(entry.starts_with("GPU-") ? entry.substr(4, 2) : entry);
    if (gpu < 0 || gpu >= std::ssize(cards())) break;
    gpus.push_back(gpu);
  }
  return gpus;
}

/// Whichever card NVML calls it, it computes as an RTX 4090 does. Only a T4 lacks bfloat16.
cudaDeviceProp properties_of(int index) {
  cudaDeviceProp card{};
  cards().at(visible_gpus().at(index)).name.copy(card.name, sizeof(card.name) - 1);
  card.pciBusID = visible_gpus()[index];
  card.uuid.bytes[0] = static_cast<char>(card.pciBusID);
  card.totalGlobalMem = capacity();
  const bool is_t4 = std::string_view(card.name).ends_with("T4");
  card.major = is_t4 ? 7 : 8;
  card.minor = is_t4 ? 5 : 9;
  card.warpSize = 32;
  card.multiProcessorCount = 128;
  card.maxBlocksPerMultiProcessor = 24;
  card.maxThreadsPerMultiProcessor = 1536;
  card.maxThreadsPerBlock = card.maxThreadsDim[0] = card.maxThreadsDim[1] = 1024;
  card.maxThreadsDim[2] = 64;
  card.maxGridSize[0] = INT32_MAX;
  card.maxGridSize[1] = card.maxGridSize[2] = 65535;
  card.regsPerBlock = card.regsPerMultiprocessor = 1 << 16;
  card.sharedMemPerBlock = 48 << 10;
  card.sharedMemPerBlockOptin = 99 << 10;
  card.sharedMemPerMultiprocessor = 100 << 10;
  return card;
}

cudaError_t not_supported() {
  return cudaErrorNotSupported;
}

}  // namespace

const std::vector<int>& visible_gpus() {
  static const auto& visible = *new std::vector(read_visible_gpus());
  return visible;
}

int current_device() {
  const unsigned bit = 1U << device;
  const unsigned before = contexts.fetch_or(bit);
  if ((before & bit) != 0) return device;
  count("contexts", 1, "on device " + std::to_string(device));
  // Each costs some hundred megabytes, on a GPU that belongs to another rank.
  if (before != 0 && !rank().empty())
    complain("a stray context: this rank has opened a second one, on device " +
             std::to_string(device));
  return device;
}

}  // namespace mock

using mock::answer;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  answer(count, mock::visible_gpus().size());
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* index) {
  return answer(index, mock::device);
}

cudaError_t cudaSetDevice(int index) {
  if (index < 0 || index >= std::ssize(mock::visible_gpus())) return cudaErrorInvalidDevice;
  mock::device = index;
  mock::current_device();
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  return answer(version, CUDART_VERSION);
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return answer(version, CUDART_VERSION);
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  return answer(can, 0);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int index) {
  mock::load_operators();
  return answer(card, mock::properties_of(index));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index) {
  const cudaDeviceProp card = mock::properties_of(index);
  std::map<cudaDeviceAttr, int> known{
      {cudaDevAttrComputeCapabilityMajor, card.major},
      {cudaDevAttrComputeCapabilityMinor, card.minor},
      {cudaDevAttrMultiProcessorCount, card.multiProcessorCount},
      {cudaDevAttrWarpSize, card.warpSize},
      {cudaDevAttrMaxThreadsPerMultiProcessor, card.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxThreadsPerBlock, card.maxThreadsPerBlock},
      {cudaDevAttrMaxGridDimX, card.maxGridSize[0]},
      {cudaDevAttrMaxSharedMemoryPerBlock, static_cast<int>(card.sharedMemPerBlock)}};
  return answer(value, known[attribute]);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  if (status != nullptr) *status = cudaDriverEntryPointSuccess;
  void* const mocked = dlsym(RTLD_DEFAULT, name);
  return answer(function,
                mocked != nullptr ? mocked : reinterpret_cast<void*>(mock::not_supported));
}

// The driver's handles are numbers here.

int cuDevicePrimaryCtxGetState(int index, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, mock::contexts >> index & 1U);
}

int cuCtxGetCurrent(long* context) {
  return answer(context, mock::current_device() + 1);
}
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
