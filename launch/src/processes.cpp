#include "launch/src/processes.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <system_error>

#include "comm/internal/launcher/variables.h"

namespace lockstep::launch {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_to(const std::string& purpose) {
  throw std::system_error(errno, std::generic_category(), "cannot " + purpose);
}

bool is_executable(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

sigset_t set_of(const std::vector<int>& signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  return set;
}

std::multimap<pid_t, pid_t> children_by_parent() {
  std::multimap<pid_t, pid_t> children;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator("/proc", ignored)) {
    const auto process =
        static_cast<pid_t>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    std::string stat;
    if (process <= 0 || !std::getline(std::ifstream(entry.path() / "stat"), stat, '\0')) continue;
    // "PID (NAME) STATE PARENT ...", where the name may hold anything.
    char state = 0;
    pid_t parent = 0;
    std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent;
    children.emplace(parent, process);
  }
  return children;
}

}  // namespace

std::optional<std::string> find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) {
    return is_executable(name) ? std::optional(name) : std::nullopt;
  }
  std::istringstream folders(detail::variable("PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    fs::path candidate = fs::path(folder.empty() ? "." : folder) / name;
    if (is_executable(candidate)) return candidate;
  }
  return std::nullopt;
}

std::string own_path() {
  return fs::read_symlink("/proc/self/exe");
}

std::string helper_path(const std::string& name) {
  return fs::path(own_path()).parent_path().parent_path() / "libexec/lockstep" / name;
}

void replace_process(const Arguments& command) {
  std::vector<char*> words;
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  execvp(words.front(), words.data());
  fail_to("run " + command.front());
}

pid_t start_child(int orphan_signal, const std::function<int()>& work) {
  const pid_t parent = getpid();
  std::fflush(nullptr);
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, &before);
  const pid_t child = fork();
  if (child != 0) sigprocmask(SIG_SETMASK, &before, nullptr);
  if (child < 0) fail_to("start a process");
  if (child > 0) return child;

  int status = 1;
  try {
    if (end_with(parent, orphan_signal)) status = work();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "lockstep: %s\n", error.what());
  }
  std::fflush(nullptr);
  std::_Exit(status);
}

int exit_code_of(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

bool end_with(pid_t parent, int signal) {
  prctl(PR_SET_PDEATHSIG, signal);
  return getppid() == parent;
}

void adopt_orphans() {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

void signal_descendants(int signal) {
  const auto children = children_by_parent();
  std::vector<pid_t> family{getpid()};
  for (std::size_t i = 0; i < family.size(); ++i) {
    const auto [first, last] = children.equal_range(family[i]);
    for (auto child = first; child != last; ++child) {
      family.push_back(child->second);
      kill(child->second, signal);
    }
  }
}

bool reap_children(const std::function<void(pid_t, int)>& on_end) {
  int status = 0;
  pid_t child = 0;
  while ((child = waitpid(-1, &status, WNOHANG)) > 0) on_end(child, status);
  return child == 0;
}

bool is_ignored(int signal) {
  struct sigaction action{};
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

void block_signals(const std::vector<int>& signals) {
  const sigset_t set = set_of(signals);
  sigprocmask(SIG_SETMASK, &set, nullptr);
}

Descriptor take_descriptor(int number, const std::string& purpose) {
  if (number < 0) fail_to(purpose);
  return Descriptor(number);
}

std::string read_some(Descriptor& reader) {
  if (!is_ready(reader.get(), POLLIN)) return {};
  std::array<char, 16384> buffer;
  const ssize_t count = read(reader.get(), buffer.data(), buffer.size());
  if (count > 0) return {buffer.data(), static_cast<std::size_t>(count)};
  reader = Descriptor();
  return {};
}

bool is_ready(int descriptor, short event, std::chrono::milliseconds limit) {
  pollfd state{.fd = descriptor, .events = event, .revents = 0};
  return poll(&state, 1, static_cast<int>(limit.count())) > 0;
}

int write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = write(descriptor, text.data(), text.size());
    if (count >= 0) {
      text.remove_prefix(count);
    } else if (errno == EAGAIN || errno == EINTR) {
      is_ready(descriptor, POLLOUT, std::chrono::seconds(1));
    } else {
      return errno;
    }
  }
  return 0;
}

Channel make_pipe() {
  std::array<int, 2> ends{-1, -1};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_to("make a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

Channel make_terminal() {
  constexpr int kFlags = O_RDWR | O_NOCTTY | O_CLOEXEC;
  Descriptor reader(posix_openpt(kFlags));
  const char* name = unlockpt(reader.get()) == 0 ? ptsname(reader.get()) : nullptr;
  Descriptor writer(name != nullptr ? open(name, kFlags) : -1);
  if (writer.get() < 0) return make_pipe();  // Some containers have no terminals.
  termios settings{};
  tcgetattr(writer.get(), &settings);
  cfmakeraw(&settings);
  tcsetattr(writer.get(), TCSANOW, &settings);
  return {std::move(reader), std::move(writer)};
}

Signals::Signals(const std::vector<int>& signals) {
  // Where SIGCHLD is ignored, children vanish and take their status with them.
  std::signal(SIGCHLD, SIG_DFL);
  block_signals(signals);
  const sigset_t set = set_of(signals);
  queue_ = take_descriptor(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK), "wait for signals");
}

int Signals::wait(const std::vector<int>& readers, Clock::time_point deadline) {
  std::vector<pollfd> states{{.fd = queue_.get(), .events = POLLIN, .revents = 0}};
  for (const int reader : readers) states.push_back({.fd = reader, .events = POLLIN, .revents = 0});
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  poll(states.data(), states.size(), static_cast<int>(std::clamp<std::int64_t>(left, 0, 1 << 30)));
  signalfd_siginfo received{};
  const bool has_signal = read(queue_.get(), &received, sizeof(received)) > 0;
  return has_signal ? static_cast<int>(received.ssi_signo) : 0;
}

}  // namespace lockstep::launch
