// A libnvidia-ml.so.1 for the machine that FAKE_GPUS lists, as in "4090,4090". Every pair claims
// peer-to-peer, as patched drivers do. "wedged" makes it hang, and FAKE_DRIVER sets its version.

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "comm/src/plan/nvml.h"

namespace nvml = lockstep::detail::nvml;

struct nvml::DeviceHandle {
  const char* name;
  int brand;
  int generation;
  bool has_nvlink;
};

namespace {

constexpr int kGeForce = 5;
constexpr int kRtxWorkstation = 13;
constexpr int kNotSupported = 3;

std::vector<nvml::DeviceHandle> cards;

int write(char* buffer, unsigned size, const std::string& text) {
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
  const std::map<std::string, nvml::DeviceHandle> catalogue{
      {"3090-nvlink", {"NVIDIA GeForce RTX 3090", kGeForce, 8, true}},
      {"4090", {"NVIDIA GeForce RTX 4090", kGeForce, 8, false}},
      {"5090", {"NVIDIA GeForce RTX 5090", kGeForce, 12, false}},
      {"6000-ada", {"NVIDIA RTX 6000 Ada Generation", kRtxWorkstation, 8, false}},
      {"pro-6000", {"NVIDIA RTX PRO 6000 Blackwell Server Edition", nvml::kBrandNvidia, 12, false}},
      {"l40s", {"NVIDIA L40S", nvml::kBrandNvidia, 8, false}},
      {"h100", {"NVIDIA H100 80GB HBM3", nvml::kBrandNvidia, 9, true}}};
  const char* listed = std::getenv("FAKE_GPUS");
  std::istringstream names(listed != nullptr ? listed : "");
  cards.clear();
  for (std::string name; std::getline(names, name, ',');) {
    if (name == "wedged") std::this_thread::sleep_for(std::chrono::hours(1));
    cards.push_back(catalogue.at(name));
  }
  return cards.empty() ? kNotSupported : nvml::kSuccess;
}

int nvmlShutdown() {
  return nvml::kSuccess;
}

int nvmlSystemGetDriverVersion(char* version, unsigned size) {
  const char* chosen = std::getenv("FAKE_DRIVER");
  return write(version, size, chosen != nullptr ? chosen : "550.54");
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  return answer(version, 12040);
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  return answer(count, static_cast<unsigned>(cards.size()));
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, nvml::Device* device) {
  return answer(device, &cards.at(index));
}

int nvmlDeviceGetName(nvml::Device device, char* name, unsigned size) {
  return write(name, size, device->name);
}

int nvmlDeviceGetUUID(nvml::Device device, char* uuid, unsigned size) {
  return write(uuid, size, "GPU-" + std::to_string(device - cards.data()) + "abc");
}

int nvmlDeviceGetBrand(nvml::Device device, int* brand) {
  return answer(brand, device->brand);
}

int nvmlDeviceGetMemoryInfo(nvml::Device /*device*/, nvml::Memory* memory) {
  return answer(memory, {24ULL << 30, 24ULL << 30, 0});
}

int nvmlDeviceGetCudaComputeCapability(nvml::Device device, int* major, int* minor) {
  *minor = 0;
  return answer(major, device->generation);
}

int nvmlDeviceGetP2PStatus(nvml::Device from, nvml::Device to, int capability, int* status) {
  const bool has_it = capability != nvml::kHasNvlink || (from->has_nvlink && to->has_nvlink);
  return answer(status, has_it ? nvml::kP2pOk : kNotSupported);
}
}
// NOLINTEND(readability-identifier-naming)
