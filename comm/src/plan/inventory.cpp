#include "comm/src/plan/inventory.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include <fmt/format.h>

#include "comm/src/plan/nvml.h"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

/// A library that may be absent. It stays loaded, since NCCL and CUDA use these too.
class Library {
 public:
  explicit Library(const char* name) : handle_(dlopen(name, RTLD_LAZY | RTLD_LOCAL)) {}

  /// Whether the function exists and returned 0. The arguments have its parameters' types.
  template <class... Arguments>
  bool call(const char* function, Arguments... arguments) const {
    void* const address = handle_ != nullptr ? dlsym(handle_, function) : nullptr;
    return address != nullptr &&
           reinterpret_cast<int (*)(Arguments...)>(address)(arguments...) == nvml::kSuccess;
  }

  template <class... Arguments>
  std::string text(const char* function, Arguments... arguments) const {
    std::array<char, nvml::kTextSize> buffer{};
    return call(function, arguments..., buffer.data(), nvml::kTextSize) ? buffer.data() : "";
  }

 private:
  void* handle_;
};

PeerPath path_between(const Library& library, nvml::Device from, nvml::Device to) {
  const auto claims = [&](int capability) {
    int status = -1;
    return from != to && library.call("nvmlDeviceGetP2PStatus", from, to, capability, &status) &&
           status == nvml::kP2pOk;
  };
  return claims(nvml::kHasNvlink) ? PeerPath::nvlink
         : claims(nvml::kCanRead) ? PeerPath::p2p
                                  : PeerPath::none;
}

Gpu read_gpu(const Library& library, nvml::Device device, const std::vector<nvml::Device>& all) {
  Gpu gpu{.uuid = library.text("nvmlDeviceGetUUID", device),
          .name = library.text("nvmlDeviceGetName", device)};
  nvml::Memory memory{};
  int minor = 0;
  int brand = 0;
  library.call("nvmlDeviceGetMemoryInfo", device, &memory);
  library.call("nvmlDeviceGetCudaComputeCapability", device, &gpu.generation, &minor);
  library.call("nvmlDeviceGetBrand", device, &brand);
  gpu.memory_bytes = memory.total;
  // Some workstation cards carry the data-centre brand, and are known to hang all the same.
  gpu.is_data_centre = (brand == nvml::kBrandTesla || brand == nvml::kBrandNvidia) &&
                       gpu.name.find("RTX") == std::string::npos;
  for (const nvml::Device peer : all) gpu.paths.push_back(path_between(library, device, peer));
  return gpu;
}

void read_gpus(Inventory& inventory) {
  const Library library("libnvidia-ml.so.1");
  if (!library.call("nvmlInit_v2")) return;
  inventory.driver = library.text("nvmlSystemGetDriverVersion");
  library.call("nvmlSystemGetCudaDriverVersion_v2", &inventory.driver_cuda);
  unsigned count = 0;
  library.call("nvmlDeviceGetCount_v2", &count);
  std::vector<nvml::Device> devices;
  for (unsigned index = 0; index < count; ++index) {
    nvml::Device device = nullptr;
    if (library.call("nvmlDeviceGetHandleByIndex_v2", index, &device)) devices.push_back(device);
  }
  for (const nvml::Device device : devices)
    inventory.gpus.push_back(read_gpu(library, device, devices));
  library.call("nvmlShutdown");
}

bool has_active_port(const fs::path& root) {
  std::error_code ignored;
  // A container often sees the host's adapters in sysfs, without the devices to use them by.
  if (!fs::exists(root / "dev/infiniband", ignored)) return false;
  for (const auto& adapter : fs::directory_iterator(root / "sys/class/infiniband", ignored)) {
    for (const auto& port : fs::directory_iterator(adapter.path() / "ports", ignored)) {
      std::string state;
      std::getline(std::ifstream(port.path() / "state"), state);
      if (state.ends_with(": ACTIVE")) return true;
    }
  }
  return false;
}

}  // namespace

int Inventory::find(const std::string& uuid) const {
  const auto gpu = std::ranges::find(gpus, uuid, &Gpu::uuid);
  return gpu == gpus.end() ? -1 : static_cast<int>(gpu - gpus.begin());
}

PeerPath Inventory::path(const std::string& from, const std::string& to) const {
  return find(from) < 0 || find(to) < 0 ? PeerPath::none : gpus[find(from)].paths[find(to)];
}

Inventory take_inventory(const fs::path& root) {
  Inventory inventory;
  read_gpus(inventory);
  if (!inventory.gpus.empty()) Library("libnccl.so.2").call("ncclGetVersion", &inventory.nccl);
  inventory.has_infiniband = has_active_port(root);
  std::error_code error;
  const fs::space_info shm = fs::space(root / "dev/shm", error);
  inventory.free_shm_bytes = error ? 0 : shm.available;
  return inventory;
}

bool has_known_numbering(const Inventory& inventory) {
  const char* order = std::getenv("CUDA_DEVICE_ORDER");
  return (order != nullptr && std::string_view(order) == "PCI_BUS_ID") ||
         std::ranges::all_of(inventory.gpus, [&](const Gpu& gpu) {
           return gpu.name == inventory.gpus.front().name;
         });
}

std::vector<std::string> visible_gpus(const Inventory& inventory) {
  std::vector<std::string> all;
  all.reserve(inventory.gpus.size());
  for (const Gpu& gpu : inventory.gpus) all.push_back(gpu.uuid);
  const char* choice = std::getenv("CUDA_VISIBLE_DEVICES");
  if (choice == nullptr) return all;

  std::vector<std::string> visible;
  std::istringstream entries(choice);
  for (std::string entry; std::getline(entries >> std::ws, entry, ',');) {
    auto gpu = all.end();
    std::size_t index = 0;
    if (entry.starts_with("GPU-")) {
      gpu = std::ranges::find_if(all,
                                 [&](const std::string& uuid) { return uuid.starts_with(entry); });
    } else if (std::from_chars(entry.data(), entry.data() + entry.size(), index).ec ==
                   std::errc{} &&
               index < all.size()) {
      if (!has_known_numbering(inventory)) return all;
      gpu = all.begin() + static_cast<std::ptrdiff_t>(index);
    }
    // As in CUDA, an entry that names no GPU hides the ones after it.
    if (gpu == all.end()) break;
    visible.push_back(*gpu);
  }
  return visible;
}

std::string describe_nccl(int version) {
  if (version == 0) return "unknown";
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace lockstep::detail
