#include "comm/src/bootstrap/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <system_error>

#include <fmt/format.h>

#include "comm/internal/text.h"

namespace lockstep::detail {
namespace {

/// Where the first rank keeps the file open, and how to be sure that it is the same file.
struct Address {
  pid_t process;
  int descriptor;
  dev_t device;
  ino_t inode;
};

/// A descriptor, or -1 with `errno` set.
int create_file(std::size_t bytes, Address& address) {
  // Growing a file past this limit would raise SIGXFSZ.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    errno = EFBIG;
    return -1;
  }
  // Linux refuses so much ordinary memory, but for a file it would kill other processes.
  if (bytes / sysconf(_SC_PAGESIZE) > static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES))) {
    errno = ENOMEM;
    return -1;
  }
  const int file = memfd_create("lockstep", MFD_CLOEXEC);
  struct stat status{};
  if (file < 0 || fstat(file, &status) != 0) return -1;
  address = {getpid(), file, status.st_dev, status.st_ino};
  return file;
}

int open_file(const Address& address) {
  const std::string path = fmt::format("/proc/{}/fd/{}", address.process, address.descriptor);
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return -1;
  // In another process namespace, the same number is another process.
  if (status.st_dev != address.device || status.st_ino != address.inode) {
    errno = ESRCH;
    return -1;
  }
  return open(path.c_str(), O_RDWR | O_CLOEXEC);
}

/// Each rank reserves its own share now: that puts it on the rank's NUMA node, and makes a
/// shortage an error here, not a SIGBUS later.
void* reserve_and_map(int file, std::size_t stride, const Bootstrap& machine) {
  const auto length = static_cast<off_t>(stride);
  while (fallocate(file, 0, length * machine.rank(), length) != 0) {
    if (errno != EINTR) return MAP_FAILED;
  }
  return mmap(nullptr, stride * machine.size(), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

void report_failure(int error, std::size_t bytes) {
  static std::once_flag once;
  std::call_once(once, [&] {
    notify(fmt::format(
        "could not share {:.1f} MB of memory between ranks ({}). Results are the same, but host "
        "tensors take a slower path.",
        static_cast<double>(bytes) / 1e6, std::generic_category().message(error)));
  });
}

}  // namespace

std::shared_ptr<SharedMemory> SharedMemory::create(const Bootstrap& machine,
                                                   std::size_t share_bytes, bool essential) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t stride = (share_bytes / page + 1) * page;
  const std::size_t bytes = stride * machine.size();

  Address address{};
  int file = machine.rank() == 0 ? create_file(bytes, address) : -1;
  int error = errno;
  address = machine.all_gather(address).front();
  if (machine.rank() != 0) {
    file = open_file(address);
    error = errno;
  }

  std::shared_ptr<SharedMemory> memory;
  if (file >= 0) {
    void* base = reserve_and_map(file, stride, machine);
    error = base == MAP_FAILED ? errno : 0;
    if (error == 0) {
      memory =
          std::make_shared<SharedMemory>(static_cast<std::byte*>(base), stride, machine.size());
    }
  }
  const std::vector<int> errors = machine.all_gather(error);
  if (file >= 0) close(file);

  const auto failure = std::ranges::find_if(errors, [](int code) { return code != 0; });
  if (failure == errors.end()) return memory;
  if (machine.rank() == 0 && !essential) report_failure(*failure, bytes);
  return nullptr;
}

SharedMemory::~SharedMemory() {
  munmap(base_, stride_ * shares_);
}

}  // namespace lockstep::detail
