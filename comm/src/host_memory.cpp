#include "comm/internal/host_memory.h"

#include "comm/src/backends/platform.h"
#include "comm/src/bootstrap/shared_memory.h"
#include "comm/src/collectives/group_impl.h"

namespace lockstep::detail {

std::shared_ptr<std::byte> share_memory(CheckedGroup& machine, std::size_t bytes) {
  const auto memory = SharedMemory::create(GroupImpl::behind(machine).bootstrap(),
                                           bytes / machine.size(), /*essential=*/true);
  return memory ? std::shared_ptr<std::byte>(memory, memory->share(0)) : nullptr;
}

std::shared_ptr<void> pin_memory(std::span<std::byte> memory) {
  return current_platform()->pin(memory);
}

}  // namespace lockstep::detail
