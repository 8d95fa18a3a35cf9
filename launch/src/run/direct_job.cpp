#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include <fmt/format.h>

#include "launch/src/run/job_processes.h"
#include "launch/src/run/rank_agent.h"

namespace lockstep::launch {
namespace {

class DirectJob final : public JobProcesses {
 public:
  explicit DirectJob(LaunchSpec spec) : spec_(std::move(spec)) {
    // It has no name to leave behind.
    spec_.store_file = fmt::format("/proc/{}/fd/{}", getpid(), store_.get());
    Channel notices = make_pipe();
    for (int rank = 0; rank < count_ranks(spec_.placement); ++rank) {
      const pid_t agent = start_child(SIGTERM, [&] {
        // Out of the terminal's job control, which would signal the ranks and keep them from
        // reading.
        setsid();
        if (rank != 0) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
        return run_agent(spec_, rank, notices.writer.get());
      });
      ranks_[agent] = rank;
    }
    notices_ = std::move(notices.reader);
  }

  [[nodiscard]] std::vector<int> readers() const override { return {notices_.get()}; }

  bool pump(const OnNotice& on_notice) override {
    const std::string piece = read_some(notices_);
    reader_.feed(piece, on_notice);
    return !piece.empty();
  }

  void on_end(pid_t child, int wait_status, const OnNotice& on_notice) override {
    const auto ended = ranks_.extract(child);
    if (!ended || wait_status == 0) return;
    // The agent's own notice comes first, if it had the time to give one.
    while (pump(on_notice)) continue;
    on_notice({Notice::Kind::failed, ended.mapped(), exit_code_of(wait_status),
               fmt::format("the process that watches rank {} ended with status {}.", ended.mapped(),
                           exit_code_of(wait_status))});
  }

  [[nodiscard]] bool is_running() const override { return !ranks_.empty(); }

  void send(int signal) const override {
    for (const auto& [agent, rank] : ranks_) kill(agent, signal);
  }

  Clock::time_point stop(int request) override {
    send(request);
    // The agents keep the time. One that takes longer is passing output to a slow reader.
    return request == kAbortSignal ? Clock::time_point::max() : Clock::now() + spec_.grace();
  }

  void abort() override { send(kAbortSignal); }

  bool take_open_line() override { return isatty(STDERR_FILENO) != 0; }

 private:
  LaunchSpec spec_;
  Descriptor store_ =
      take_descriptor(memfd_create("lockstep-store", MFD_CLOEXEC), "make the ranks' store");
  Descriptor notices_;
  NoticeReader reader_{spec_.token};
  /// By their agents.
  std::map<pid_t, int> ranks_;
};

}  // namespace

std::unique_ptr<JobProcesses> start_directly(LaunchSpec spec) {
  return std::make_unique<DirectJob>(std::move(spec));
}

}  // namespace lockstep::launch
