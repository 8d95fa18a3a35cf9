// libnvidia-ml.so.1. It needs nothing of CUDA's, so the link plan is tested with it in every build.

#include "comm/src/topology/nvml.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <sstream>
#include <thread>

#include "tests/mock_cuda/cards.h"
#include "tests/mock_cuda/settings.h"

namespace nvml = lockstep::detail::nvml;

struct nvml::DeviceHandle {
  std::size_t index;
  mock::Card card;
};

namespace {

constexpr int kNotSupported = 3;

auto& handles = *new std::vector<nvml::DeviceHandle>;

int answer(char* buffer, unsigned size, const std::string& text) {
  std::snprintf(buffer, size, "%s", text.c_str());
  return nvml::kSuccess;
}

template <class T>
int answer(T* where, T value) {
  *where = value;
  return nvml::kSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NVML's names.
extern "C" {

int nvmlInit_v2() {
  // LibTorch may hold handles from an earlier start.
  handles.reserve(mock::kMostGpus);
  handles.clear();
  for (const mock::Card& card : mock::cards()) {
    if (card.is_wedged) std::this_thread::sleep_for(std::chrono::hours(1));
    handles.push_back({handles.size(), card});
  }
  return handles.empty() ? kNotSupported : nvml::kSuccess;
}

int nvmlInit() {
  return nvmlInit_v2();
}

int nvmlShutdown() {
  return nvml::kSuccess;
}

int nvmlSystemGetDriverVersion(char* version, unsigned size) {
  return answer(version, size, mock::setting("MOCK_CUDA_DRIVER", "580.0-mock"));
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  return answer(version, 13000);
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  return answer(count, static_cast<unsigned>(handles.size()));
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, nvml::Device* device) {
  return answer(device, &handles.at(index));
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* /*bus*/, nvml::Device* device) {
  return answer(device, &handles.front());
}

int nvmlDeviceGetName(nvml::Device device, char* name, unsigned size) {
  return answer(name, size, device->card.name);
}

int nvmlDeviceGetUUID(nvml::Device device, char* uuid, unsigned size) {
  return answer(uuid, size, mock::uuid_of(device->index));
}

int nvmlDeviceGetBrand(nvml::Device device, int* brand) {
  return answer(brand, device->card.brand);
}

int nvmlDeviceGetMemoryInfo(nvml::Device /*device*/, nvml::Memory* memory) {
  return answer(memory, {mock::capacity(), mock::capacity(), 0});
}

int nvmlDeviceGetCudaComputeCapability(nvml::Device device, int* major, int* minor) {
  *minor = 0;
  return answer(major, device->card.generation);
}

int nvmlDeviceGetP2PStatus(nvml::Device from, nvml::Device to, int capability, int* status) {
  const auto has_it =
      capability == nvml::kHasNvlink ? &mock::Card::has_nvlink : &mock::Card::claims_p2p;
  return answer(status, from->card.*has_it && to->card.*has_it ? nvml::kP2pOk : kNotSupported);
}

/// MOCK_CUDA_NEAR_CORES names one core for each card.
int nvmlDeviceGetCpuAffinity(nvml::Device device, unsigned words, unsigned long* cores) {
  std::istringstream listed(mock::setting("MOCK_CUDA_NEAR_CORES"));
  std::string core;
  for (std::size_t card = 0; card <= device->index; ++card) {
    if (!std::getline(listed, core, ',')) return kNotSupported;
  }
  std::fill_n(cores, words, 0);
  return answer(cores + std::stoul(core) / 64, 1UL << std::stoul(core) % 64);
}

int nvmlDeviceGetComputeRunningProcesses(nvml::Device /*device*/, unsigned* count,
                                         void* /*processes*/) {
  return answer(count, 0U);
}

int nvmlDeviceGetNvLinkRemoteDeviceType() {
  return kNotSupported;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2() {
  return kNotSupported;
}
}
// NOLINTEND(readability-identifier-naming)
