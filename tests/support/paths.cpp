#include "tests/support/paths.h"

#include <unistd.h>

#include <cstdlib>
#include <stdexcept>

#include "comm/internal/launcher/link_plan.h"
#include "comm/src/backends/platform.h"

namespace lockstep::testing {
namespace {

class HostPlatform final : public detail::Platform {
 public:
  [[nodiscard]] int partition_of(int rank) const override {
    return test_path() == "nodes" ? rank / 2 : 0;
  }
  [[nodiscard]] bool may_share_memory() const override {
    return test_path() != "mpi" && test_path() != "messages";
  }
};

bool enter_cuda(bool through_nccl) {
  const std::vector<std::string> uuids = detail::current_platform()->device_uuids();
  const auto gpus = std::ssize(uuids);
  if (gpus == 0) return false;
  setenv("LOCKSTEP_SHARE_GPUS", "1", 1);
  const char* ranks = std::getenv("WORLD_SIZE");
  if (!through_nccl) {
    setenv("LOCKSTEP_LINK", "staging", 1);
  } else if (ranks != nullptr && std::stoi(ranks) > gpus) {
    // NCCL refuses two ranks on one GPU unless it takes them for two hosts.
    setenv("NCCL_HOSTID", std::to_string(getpid()).c_str(), 1);
    setenv("LOCKSTEP_LINK", "sockets", 1);
  } else {
    // The mode of a verdict, without the staging that it may prefer.
    const detail::LinkPlan plan = detail::plan_links(detail::take_inventory(), uuids);
    setenv("LOCKSTEP_LINK", std::string(name_of(plan.mode)).c_str(), 0);
  }
  return true;
}

}  // namespace

std::string_view test_path() {
  const char* path = std::getenv("LOCKSTEP_TEST_PATH");
  return path != nullptr ? path : "window";
}

std::filesystem::path test_data(std::string_view name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "data" /
         name;
}

bool enter_test_path() {
  const std::string_view path = test_path();
  if (path == "cuda-staging" || path == "cuda-nccl") return enter_cuda(path == "cuda-nccl");
  if (path == "window" || path == "mpi" || path == "messages" || path == "nodes") {
    detail::current_platform() = new HostPlatform;
  } else {
    throw std::invalid_argument("unknown LOCKSTEP_TEST_PATH: " + std::string(path));
  }
  return true;
}

}  // namespace lockstep::testing
