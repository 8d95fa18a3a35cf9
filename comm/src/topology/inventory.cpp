#include "comm/internal/launcher/inventory.h"

#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <future>
#include <sstream>
#include <stdexcept>
#include <thread>

#include <fmt/format.h>

#include "comm/internal/launcher/variables.h"
#include "comm/src/topology/nvml.h"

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
  const auto offers = [&](int capability) {
    int status = -1;
    return from != to && library.call("nvmlDeviceGetP2PStatus", from, to, capability, &status) &&
           status == nvml::kP2pOk;
  };
  return offers(nvml::kHasNvlink) ? PeerPath::nvlink
         : offers(nvml::kCanRead) ? PeerPath::p2p
                                  : PeerPath::none;
}

std::vector<int> cores_near(const Library& library, nvml::Device device) {
  constexpr int kWordBits = 8 * sizeof(unsigned long);
  std::array<unsigned long, nvml::kMaskWords> mask{};
  library.call("nvmlDeviceGetCpuAffinity", device, nvml::kMaskWords, mask.data());
  std::vector<int> cores;
  for (int core = 0; core < kWordBits * std::ssize(mask); ++core) {
    if ((mask[core / kWordBits] >> core % kWordBits & 1) != 0) cores.push_back(core);
  }
  return cores;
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
  gpu.near_cores = cores_near(library, device);
  // Some workstation cards carry the data-centre brand, and are known to hang all the same.
  gpu.is_data_centre = (brand == nvml::kBrandTesla || brand == nvml::kBrandNvidia) &&
                       gpu.name.find("RTX") == std::string::npos;
  for (const nvml::Device peer : all) gpu.paths.push_back(path_between(library, device, peer));
  return gpu;
}

Inventory ask_nvml() {
  Inventory inventory;
  const Library library("libnvidia-ml.so.1");
  if (!library.call("nvmlInit_v2")) return inventory;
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
  return inventory;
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

Inventory take_inventory(const fs::path& root, std::chrono::duration<double> deadline) {
  // A call that hangs cannot be cancelled, so it gets a thread that can be left behind.
  std::packaged_task question(ask_nvml);
  std::future<Inventory> answer = question.get_future();
  std::thread asker(std::move(question));
  if (answer.wait_for(deadline) != std::future_status::ready) {
    asker.detach();
    throw std::runtime_error(fmt::format(
        "NVIDIA's driver did not answer within {:g} s: a GPU may be wedged. Reset it with "
        "nvidia-smi --gpu-reset, or reboot, or run on the CPU with CUDA_VISIBLE_DEVICES set to "
        "nothing.",
        deadline.count()));
  }
  asker.join();
  Inventory inventory = answer.get();
  int policy = 0;
  inventory.has_numa_calls = syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0) == 0;
  if (!inventory.gpus.empty()) Library("libnccl.so.2").call("ncclGetVersion", &inventory.nccl);
  inventory.has_infiniband = has_active_port(root);
  std::error_code error;
  const fs::space_info shm = fs::space(root / "dev/shm", error);
  inventory.free_shm_bytes = error ? 0 : shm.available;
  return inventory;
}

bool gpus_are_hidden() {
  const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  return chosen != nullptr && *chosen == '\0';
}

bool has_known_numbering(const Inventory& inventory) {
  return variable("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" ||
         std::ranges::all_of(inventory.gpus, [&](const Gpu& gpu) {
           return gpu.name == inventory.gpus.front().name;
         });
}

namespace {

/// The numbers in `CUDA_VISIBLE_DEVICES` are read in NVML's order. Unless `trusts_numbers`, any of
/// them makes the answer all GPUs.
std::vector<std::string> read_choice(const Inventory& inventory, bool trusts_numbers) {
  std::vector<std::string> all;
  all.reserve(inventory.gpus.size());
  for (const Gpu& gpu : inventory.gpus) all.push_back(gpu.uuid);
  const char* choice = std::getenv("CUDA_VISIBLE_DEVICES");
  if (choice == nullptr) return all;

  std::vector<std::string> visible;
  std::istringstream entries(choice);
  for (std::string entry; std::getline(entries >> std::ws, entry, ',');) {
    if (entry.starts_with("MIG-")) {
      visible.push_back(entry);
      continue;
    }
    auto gpu = all.end();
    std::size_t index = 0;
    if (entry.starts_with("GPU-")) {
      gpu = std::ranges::find_if(all,
                                 [&](const std::string& uuid) { return uuid.starts_with(entry); });
    } else if (std::from_chars(entry.data(), entry.data() + entry.size(), index).ec ==
                   std::errc{} &&
               index < all.size()) {
      if (!trusts_numbers) return all;
      gpu = all.begin() + static_cast<std::ptrdiff_t>(index);
    }
    // As in CUDA, an entry that names no GPU hides the ones after it.
    if (gpu == all.end()) break;
    visible.push_back(*gpu);
  }
  return visible;
}

}  // namespace

std::vector<std::string> visible_gpus(const Inventory& inventory) {
  return read_choice(inventory, has_known_numbering(inventory));
}

int count_visible_gpus(const Inventory& inventory) {
  return static_cast<int>(read_choice(inventory, /*trusts_numbers=*/true).size());
}

std::string describe_nccl(int version) {
  if (version == 0) return "unknown";
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace lockstep::detail
