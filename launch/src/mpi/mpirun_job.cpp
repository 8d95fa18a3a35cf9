#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "comm/internal/launcher/agent_signals.h"
#include "launch/src/mpi/mpirun.h"
#include "launch/src/run/rank_agent.h"

namespace lockstep::launch {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Host, name, ranks)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LaunchSpec, placement, master_address, master_port, restarts,
                                   grace_seconds, tag_output, token)

namespace {

using namespace std::chrono_literals;

/// Starts each word, since mpirun takes a lone colon for a separator, and picks its own flags from
/// anywhere.
constexpr char kPrefix = '=';

Arguments encode_spec(const LaunchSpec& spec) {
  // Paths and arguments stay out of the JSON, since they need not be UTF-8.
  Arguments words{nlohmann::json(spec).dump(), spec.log_dir};
  words.insert(words.end(), spec.program.begin(), spec.program.end());
  for (std::string& word : words) word.insert(word.begin(), kPrefix);
  return words;
}

LaunchSpec decode_spec(const Arguments& words) {
  if (words.size() < 3) throw std::runtime_error("this command is a part of `lockstep run`.");
  Arguments bare;
  for (const std::string& word : words) bare.push_back(word.substr(1));
  auto spec = nlohmann::json::parse(bare[0]).get<LaunchSpec>();
  spec.log_dir = bare[1];
  spec.program.assign(bare.begin() + 2, bare.end());
  return spec;
}

/// With too few, mpirun fails in words that do not say so.
void require_descriptors(int ranks) {
  const rlim_t needed = 64 + 8 * static_cast<rlim_t>(ranks);
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= needed) return;
  const rlimit raised{needed, limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) == 0) return;
  throw std::runtime_error(
      fmt::format("mpirun needs {} open files for this job, but `ulimit -n` allows {}. Raise it.",
                  needed, limit.rlim_cur));
}

class MpirunJob final : public JobProcesses {
 public:
  MpirunJob(const LaunchSpec& spec, const Arguments& command)
      : ranks_(count_ranks(spec.placement)),
        grace_(spec.grace()),
        streams_{{{STDOUT_FILENO, NoticeReader(spec.token)},
                  {STDERR_FILENO, NoticeReader(spec.token)}}} {
    require_descriptors(spec.placement.front().ranks);
    std::array<Channel, 3> pipes{make_pipe(), make_pipe(), make_pipe()};
    // After `fg`, mpirun itself would block in a read of the terminal.
    if (isatty(STDIN_FILENO) != 0) terminal_ = Descriptor(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0));
    mpirun_ = start_child(abort_signal_, [&]() -> int {
      // A terminal or a scheduler signals mpirun too, which would cut the grace period short. So it
      // hears only one of the three signals that end it: one that is not meant to be survived.
      block_signals({SIGTSTP, SIGTERM, abort_signal_ == SIGHUP ? SIGINT : SIGHUP});
      if (terminal_.get() >= 0) dup2(pipes[0].reader.get(), STDIN_FILENO);
      for (const Stream& stream : streams_) dup2(pipes[stream.target].writer.get(), stream.target);
      replace_process(command);
    });
    input_ = std::move(pipes[0].writer);
    for (Stream& stream : streams_) stream.source = std::move(pipes[stream.target].reader);
  }

  ~MpirunJob() override {
    for (const Stream& stream : streams_) write_all(stream.target, stream.reader.rest());
  }

  [[nodiscard]] std::vector<int> readers() const override {
    return {streams_[0].source.get(), streams_[1].source.get(),
            is_in_foreground() ? terminal_.get() : -1};
  }

  bool pump(const OnNotice& on_notice) override {
    if (is_in_foreground()) write_all(input_.get(), read_some(terminal_));
    if (terminal_.get() < 0) input_ = Descriptor();
    bool has_come = false;
    for (Stream& stream : streams_) {
      const std::string piece = read_some(stream.source);
      has_come = has_come || !piece.empty();
      std::vector<Notice> notices;
      const std::string output =
          stream.reader.feed(piece, [&](const Notice& each) { notices.push_back(each); });
      if (const int error = write_all(stream.target, output); error != 0)
        on_notice(output_failure(error));
      if (stream.target == STDERR_FILENO && !output.empty()) is_mid_line_ = output.back() != '\n';
      for (const Notice& notice : notices) {
        stream.has_paused = stream.has_paused || notice.kind == Notice::Kind::paused;
        has_started_ = true;
        if (notice.kind == Notice::Kind::done) ++stream.ended_ranks;
        if (stream.target == STDERR_FILENO) on_notice(notice);
      }
      // All agents get the signal, so it waits until mpirun has no more of any's output.
      if (stream.has_paused && !is_ready(stream.source.get(), POLLIN, 10ms)) {
        stream.has_paused = false;
        send(SIGCONT);
      }
    }
    // The agents of a job that was stopped wait to be ended.
    if (is_stopping_ && std::ranges::count(streams_, ranks_, &Stream::ended_ranks) == 2) abort();
    return has_come;
  }

  void on_end(pid_t child, int wait_status, const OnNotice& on_notice) override {
    if (child != mpirun_) return;
    mpirun_ = 0;
    while (pump(on_notice)) continue;
    if (wait_status == 0) return;
    const int status = exit_code_of(wait_status);
    on_notice(
        {.kind = Notice::Kind::failed,
         .status = status,
         .text =
             has_started_
                 ? fmt::format("mpirun ended the job with status {}: a host was lost, or a rank "
                               "left without ending its World.",
                               status)
                 : "mpirun could not start the job. `lockstep run --dry-run` shows its command."});
  }

  [[nodiscard]] bool is_running() const override { return mpirun_ != 0; }

  void send(int signal) const override {
    if (is_running()) kill(mpirun_, signal);
  }

  Clock::time_point stop(int request) override {
    const bool after_failure = request == kAbortSignal;
    is_stopping_ = true;
    send(after_failure ? kStopSignal : request);
    return Clock::now() + (after_failure ? std::min(grace_, kGraceAfterFailure) : grace_);
  }

  void abort() override {
    if (!std::exchange(is_aborted_, true)) send(abort_signal_);
  }

  bool take_open_line() override { return std::exchange(is_mid_line_, false); }

 private:
  struct Stream {
    int target;
    NoticeReader reader;
    Descriptor source{};
    int ended_ranks = 0;
    bool has_paused = false;
  };

  [[nodiscard]] bool is_in_foreground() const { return tcgetpgrp(terminal_.get()) == getpgrp(); }

  int ranks_;
  Clock::duration grace_;
  int abort_signal_ = is_ignored(SIGHUP) ? SIGINT : SIGHUP;
  pid_t mpirun_ = 0;
  Descriptor terminal_;
  Descriptor input_;
  std::array<Stream, 2> streams_;
  bool has_started_ = false;
  bool is_stopping_ = false;
  bool is_aborted_ = false;
  bool is_mid_line_ = false;
};

}  // namespace

Arguments mpirun_job_command(const LaunchSpec& spec, const Arguments& variables) {
  Arguments stand_in = encode_spec(spec);
  stand_in.insert(stand_in.begin(), {own_path(), std::string(kRankCommand)});
  return mpirun_command(spec.placement, stand_in, variables);
}

std::unique_ptr<JobProcesses> start_by_mpirun(const LaunchSpec& spec, const Arguments& variables) {
  return std::make_unique<MpirunJob>(spec, mpirun_job_command(spec, variables));
}

int stand_in_for_rank(const Arguments& words) {
  const LaunchSpec spec = decode_spec(words);
  const char* rank = std::getenv("OMPI_COMM_WORLD_RANK");
  if (rank == nullptr) throw std::runtime_error("this command is a part of `lockstep run`.");

  Signals signals(agent_signals());
  const pid_t agent = start_child(SIGTERM, [&] {
    setpgid(0, 0);
    return run_agent(spec, std::stoi(rank), STDERR_FILENO);
  });
  int status = 0;
  while (reap_children([&](pid_t, int wait_status) { status = exit_code_of(wait_status); })) {
    const int signal = signals.wait();
    if (signal != 0 && signal != detail::kJoiningSignal) kill(agent, signal);
  }
  return status;
}

}  // namespace lockstep::launch
