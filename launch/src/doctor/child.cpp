#include "launch/src/doctor/child.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <system_error>
#include <thread>

#include "launch/src/processes.h"

namespace lockstep::launch {
namespace {

using namespace std::chrono_literals;

/// Output goes to a file in memory and not to a pipe, which a stuck process could hold open.
class Capture {
 public:
  Capture() : file_(memfd_create("output", MFD_CLOEXEC)) {
    if (file_ < 0) throw std::system_error(errno, std::generic_category(), "cannot capture output");
    fcntl(file_, F_SETFL, O_APPEND);
  }
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture() { close(file_); }

  void redirect(int descriptor) const { dup2(file_, descriptor); }

  [[nodiscard]] std::string text() const {
    std::string all(lseek(file_, 0, SEEK_END), '\0');
    all.resize(std::max<ssize_t>(pread(file_, all.data(), all.size(), 0), 0));
    return all;
  }

 private:
  int file_;
};

std::optional<int> wait_for(pid_t child, std::chrono::seconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (std::chrono::steady_clock::now() > deadline) return std::nullopt;
    std::this_thread::sleep_for(5ms);
  }
  return status;
}

void kill_session(pid_t leader) {
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const auto process =
        static_cast<pid_t>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    if (process > 0 && getsid(process) == leader) kill(process, SIGKILL);
  }
}

}  // namespace

ChildResult run_child(const std::function<void()>& work, std::chrono::seconds deadline) {
  const Capture out;
  const Capture err;
  const pid_t child = start_child(SIGTERM, [&] {
    // A session of its own marks all that it starts; mpirun gives each rank another process group.
    setsid();
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    out.redirect(STDOUT_FILENO);
    err.redirect(STDERR_FILENO);
    work();
    return 0;
  });

  const std::optional<int> status = wait_for(child, deadline);
  if (!status) {
    // Politely first, so that mpirun removes its files.
    kill(child, SIGTERM);
    const bool has_ended = wait_for(child, 3s).has_value();
    kill_session(child);
    if (!has_ended) wait_for(child, 1s);
  }
  return {.timed_out = !status, .succeeded = status == 0, .out = out.text(), .err = err.text()};
}

}  // namespace lockstep::launch
