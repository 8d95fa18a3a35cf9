#include "launch/src/doctor/child.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <optional>
#include <thread>

#include "launch/src/processes.h"

namespace lockstep::launch {
namespace {

using namespace std::chrono_literals;

/// Output goes to a file in memory and not to a pipe, which a stuck process could hold open.
Descriptor make_capture() {
  Descriptor file = take_descriptor(memfd_create("output", MFD_CLOEXEC), "capture output");
  fcntl(file.get(), F_SETFL, O_APPEND);
  return file;
}

std::string text_of(const Descriptor& capture) {
  std::string all(lseek(capture.get(), 0, SEEK_END), '\0');
  all.resize(std::max<ssize_t>(pread(capture.get(), all.data(), all.size(), 0), 0));
  return all;
}

std::optional<int> wait_for(pid_t child, std::chrono::seconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (std::chrono::steady_clock::now() > deadline) return std::nullopt;
    std::this_thread::sleep_for(5ms);
  }
  return status;
}

}  // namespace

ChildResult run_child(const std::function<int()>& work, std::chrono::seconds deadline) {
  const Descriptor out = make_capture();
  const Descriptor err = make_capture();
  adopt_orphans();
  const pid_t child = start_child(SIGTERM, [&] {
    block_signals({});
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(out.get(), STDOUT_FILENO);
    dup2(err.get(), STDERR_FILENO);
    return work();
  });

  const std::optional<int> status = wait_for(child, deadline);
  if (!status) {
    // Politely first, so that the ranks are ended in order.
    kill(child, SIGTERM);
    const bool has_ended = wait_for(child, 3s).has_value();
    signal_descendants(SIGKILL);
    if (!has_ended) wait_for(child, 1s);
  }
  return {.timed_out = !status, .succeeded = status == 0, .out = text_of(out), .err = text_of(err)};
}

}  // namespace lockstep::launch
