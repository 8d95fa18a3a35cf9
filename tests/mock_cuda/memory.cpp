// Device memory, pinned memory and copies.

#include "tests/mock_cuda/memory.h"

#include <sys/mman.h>

#include <array>
#include <csignal>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "tests/mock_cuda/cards.h"
#include "tests/mock_cuda/devices.h"
#include "tests/mock_cuda/kernels.h"
#include "tests/mock_cuda/report.h"
#include "tests/mock_cuda/settings.h"
#include "tests/mock_cuda/streams.h"

namespace mock {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr std::size_t kPageBytes = 4096;

struct Block {
  char* begin;
  std::size_t bytes;
  /// Pinned memory is mapped twice, so that the host can be locked out while a stream copies.
  char* for_streams = nullptr;

  /// Registered memory is its owner's mapping, which other processes may share, and is never
  /// locked.
  [[nodiscard]] bool is_registered() const { return for_streams == begin; }
};

/// A copy's end in pinned memory.
struct PinnedCopy : Access {
  Position position;
};

std::recursive_mutex mutex;
auto& blocks = *new std::map<const void*, Block>;
auto& unfinished = *new std::vector<PinnedCopy>;
std::array<std::size_t, kMostGpus> used;
struct sigaction earlier_handler;

std::optional<Block> pinned_block(const void* pointer) {
  const std::scoped_lock lock(mutex);
  const auto next = blocks.upper_bound(pointer);
  if (next == blocks.begin()) return std::nullopt;
  const Block& block = std::prev(next)->second;
  if (block.for_streams == nullptr || pointer >= block.begin + block.bytes) return std::nullopt;
  return block;
}

void protect(const Access& range, int protection) {
  const std::size_t offset = reinterpret_cast<std::uintptr_t>(range.begin) % kPageBytes;
  mprotect(backing(range.begin) - offset, range.bytes + offset, protection);
}

void lock_host_out(const PinnedCopy& copy) {
  protect(copy, copy.writes ? PROT_NONE : PROT_READ);
}

void on_fault(int /*signal*/, siginfo_t* fault, void* /*context*/) {
  if (!pinned_block(fault->si_addr)) {
    // It faults again, and goes where it would have gone.
    sigaction(SIGSEGV, &earlier_handler, nullptr);
    return;
  }
  const std::scoped_lock lock(mutex);
  for (const PinnedCopy& copy : unfinished) {
    if (fault->si_addr < copy.begin || fault->si_addr >= copy.end()) continue;
    complain(copy.writes ? "race: the host touches pinned memory that a copy is filling"
                         : "race: the host writes pinned memory that a copy is reading");
  }
  protect({fault->si_addr, 1, true}, kReadWrite);
}

void catch_faults() {
  struct sigaction handler{};
  handler.sa_sigaction = on_fault;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &handler, &earlier_handler);
}

/// Where a stream finds the memory; null if it is pageable.
char* reach(const void* pointer) {
  if (device_of(pointer) >= 0) return backing(pointer);
  const std::optional<Block> block = pinned_block(pointer);
  return block ? block->for_streams + (backing(pointer) - block->begin) : nullptr;
}

cudaError_t release(void* pointer) {
  if (pointer == nullptr) return cudaSuccess;
  cudaDeviceSynchronize();
  const std::scoped_lock lock(mutex);
  const Block block = blocks.extract(pointer).mapped();
  munmap(block.begin, block.bytes);
  if (block.for_streams != nullptr) {
    munmap(block.for_streams, block.bytes);
  } else {
    used[device_of(pointer)] -= block.bytes;
  }
  return cudaSuccess;
}

bool is_dry_run() {
  return dry_run() != nullptr && dry_run()->has_launched;
}

std::string direction_of(const void* to, const void* from) {
  if (device_of(to) < 0) return "to-host";
  if (device_of(from) < 0) return "from-host";
  return device_of(to) == device_of(from) ? "on-gpu" : "between-gpus";
}

/// When a copy that starts now ends. Each direction over the link has one engine.
std::chrono::steady_clock::time_point occupy_engine(const std::string& direction,
                                                    std::size_t bytes) {
  static auto& busy_until = *new std::map<std::string, std::chrono::steady_clock::time_point>;
  if (direction == "on-gpu") return {};
  const std::scoped_lock lock(mutex);
  auto& end = busy_until[direction];
  return end = std::max(end, std::chrono::steady_clock::now()) +
               time_to_move(bytes, "MOCK_CUDA_COPY_GBPS");
}

}  // namespace

void release_pinned_memory() {
  const std::scoped_lock lock(mutex);
  const auto released = std::erase_if(unfinished, [](const PinnedCopy& copy) {
    if (!host_has_waited_for(copy.position)) return false;
    protect(copy, kReadWrite);
    return true;
  });
  // Copies may share pages.
  if (released > 0) {
    for (const PinnedCopy& copy : unfinished) lock_host_out(copy);
  }
}

}  // namespace mock

using mock::answer;
using mock::backing;
using mock::device_of;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  mock::load_operators();
  const int device = mock::current_device();
  const std::scoped_lock lock(mock::mutex);
  if (mock::used[device] + bytes > mock::capacity()) return cudaErrorMemoryAllocation;
  char* const memory =
      backing(mmap(nullptr, bytes, mock::kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::memset(memory, 0xff, bytes);  // NaN, for whoever reads it before writing.
  *pointer = memory + ((device + 1UL) << mock::kDeviceShift);
  mock::blocks[*pointer] = {memory, bytes};
  mock::used[device] += bytes;
  mock::count_peak("peak_reserved_bytes", static_cast<std::int64_t>(mock::used[device]));
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  static std::once_flag installed;
  std::call_once(installed, mock::catch_faults);
  mock::current_device();
  *pointer = mmap(nullptr, bytes, mock::kReadWrite, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  const std::scoped_lock lock(mock::mutex);
  mock::blocks[*pointer] = {backing(*pointer), bytes,
                            backing(mremap(*pointer, 0, bytes, MREMAP_MAYMOVE))};
  mock::count("pinned_bytes", static_cast<std::int64_t>(bytes));
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned /*flags*/) {
  if (mock::setting("MOCK_CUDA_NO_REGISTER") == "1") return cudaErrorNotSupported;
  mock::current_device();
  const std::scoped_lock lock(mock::mutex);
  mock::blocks[pointer] = {backing(pointer), bytes, backing(pointer)};
  mock::count("pinned_bytes", static_cast<std::int64_t>(bytes));
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  const std::scoped_lock lock(mock::mutex);
  mock::count("pinned_bytes",
              -static_cast<std::int64_t>(mock::blocks.extract(pointer).mapped().bytes));
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* pointer, unsigned /*flags*/) {
  return answer(on_device, mock::reach(pointer));
}

cudaError_t cudaFree(void* pointer) {
  return mock::release(pointer);
}

cudaError_t cudaFreeHost(void* pointer) {
  return mock::release(pointer);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const int device = mock::current_device();
  const std::scoped_lock lock(mock::mutex);
  *total = mock::capacity();
  return answer(free, *total - mock::used[device]);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->device = device_of(pointer);
  attributes->type = attributes->device >= 0           ? cudaMemoryTypeDevice
                     : mock::reach(pointer) != nullptr ? cudaMemoryTypeHost
                                                       : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  if (mock::is_dry_run() && device_of(to) < 0) throw mock::NeedsData{};
  const std::string direction = mock::direction_of(to, from);
  mock::count("copies", 1, std::to_string(bytes) + " B " + direction);
  if (direction.ends_with("-host"))
    mock::count(direction == "to-host" ? "bytes_to_host" : "bytes_from_host",
                static_cast<std::int64_t>(bytes));
  if (mock::is_dry_run()) return cudaSuccess;

  char* const target = mock::reach(to);
  const char* const source = mock::reach(from);
  if (target == nullptr || source == nullptr) mock::count("pageable_copies");
  // Pageable memory is read before the call returns, and also written before it does.
  std::string staged = source != nullptr ? "" : std::string(backing(from), bytes);
  const bool delivers_zeros = mock::setting("MOCK_CUDA_ZEROED_COPIES") == direction;
  const std::vector<mock::Access> ends{{to, target != nullptr ? bytes : 0, true},
                                       {from, source != nullptr ? bytes : 0, false}};
  const mock::Position position =
      mock::enqueue(stream, "memcpy", ends, [=, staged = std::move(staged)] {
        const auto end = mock::occupy_engine(direction, bytes);
        void* const place = target != nullptr ? target : to;
        std::memmove(place, source != nullptr ? source : staged.data(), bytes);
        if (delivers_zeros) std::memset(place, 0, bytes);
        std::this_thread::sleep_until(end);
      });
  for (const mock::Access& end : ends) {
    if (end.bytes == 0 || device_of(end.begin) >= 0) continue;
    const std::scoped_lock lock(mock::mutex);
    if (!mock::pinned_block(end.begin)->is_registered())
      mock::lock_host_out(mock::unfinished.emplace_back(end, position));
  }
  return target != nullptr ? cudaSuccess : cudaStreamSynchronize(stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from, int /*from_device*/,
                                size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  mock::count("copies", 1, "memset");
  if (mock::is_dry_run()) return cudaSuccess;
  mock::enqueue(stream, "memset", {{to, bytes, true}},
                [=] { std::memset(backing(to), value, bytes); });
  return cudaSuccess;
}
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
