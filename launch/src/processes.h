#pragma once

#include <poll.h>
#include <sys/types.h>

#include <chrono>
#include <csignal>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/internal/files.h"

// The little that the launcher needs of Linux processes. Failures throw.

namespace lockstep::launch {

using detail::Descriptor;
using Arguments = std::vector<std::string>;
using Clock = std::chrono::steady_clock;

/// Finds a program as a shell would.
std::optional<std::string> find_program(const std::string& name);

/// The path of this program.
std::string own_path();

/// The path of one of the programs that `lockstep` starts as ranks. They link LibTorch, so that
/// `lockstep` itself need not.
std::string helper_path(const std::string& name);

/// Becomes `command`, whose first word is a path.
[[noreturn]] void replace_process(const Arguments& command);

/// Runs `work` in a child process, which exits with what it returns, and gets `orphan_signal` if
/// this process dies first. The child starts with all signals blocked, so that none finds it
/// unprepared; `work` must choose its own mask.
pid_t start_child(int orphan_signal, const std::function<int()>& work);

/// A wait status as a shell reports it.
int exit_code_of(int wait_status);

/// Has this process get `signal` when `parent` dies. Returns false if it has died already.
[[nodiscard]] bool end_with(pid_t parent, int signal);

/// Makes orphans among this process's descendants its children, so that none can slip away.
void adopt_orphans();

void signal_descendants(int signal);

/// Collects the children that have ended. Returns false once there are none left at all.
bool reap_children(const std::function<void(pid_t child, int wait_status)>& on_end);

bool is_ignored(int signal);

/// Blocks exactly these signals.
void block_signals(const std::vector<int>& signals);

/// Takes a new descriptor. For a negative one it throws, where `purpose` completes "cannot ...".
Descriptor take_descriptor(int number, const std::string& purpose);

/// What can be read without waiting, a chunk at a time. At the end of the data it closes `reader`.
std::string read_some(Descriptor& reader);

/// Whether a call on `descriptor` would return at once, or does within `limit`. `event` is `POLLIN`
/// or `POLLOUT`.
bool is_ready(int descriptor, short event, std::chrono::milliseconds limit = {});

/// Writes all of `text`. Returns 0, or the `errno` that stopped it.
int write_all(int descriptor, std::string_view text);

struct Channel {
  Descriptor reader;
  Descriptor writer;
};

Channel make_pipe();
/// As a pipe, but a program takes it for a terminal, and so does not hold back whole lines.
Channel make_terminal();

/// Takes these signals in turn, in place of their usual effects.
class Signals {
 public:
  explicit Signals(const std::vector<int>& signals);

  /// Waits for a signal, for data on one of `readers`, or for the deadline. Returns the signal, or
  /// 0.
  int wait(const std::vector<int>& readers = {},
           Clock::time_point deadline = Clock::time_point::max());

 private:
  Descriptor queue_;
};

}  // namespace lockstep::launch
