// The `lockstep` program. It does not link LibTorch, so that it starts in milliseconds.

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <iostream>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "launch/src/doctor/doctor.h"
#include "launch/src/mpi/mpirun.h"
#include "launch/src/processes.h"
#include "launch/src/run/run.h"

namespace lockstep::launch {
namespace {

/// An option whose value is from `least` to `most`, and is called `placeholder` in the help.
template <class Number>
void add_number(CLI::App& command, const char* name, const char* placeholder, Number& value,
                Number least, Number most, const char* help) {
  command.add_option(name, value, help)
      ->check(CLI::Range(least, most, ""))
      ->option_text(placeholder);
}

void add_placement(CLI::App& command, PlacementOptions& options) {
  add_number(command, "-n", "N", options.ranks, 1, kMostRanks,
             "How many ranks in all; default: one for each GPU");
  add_number(command, "--nproc-per-node,--nproc_per_node", "N", options.ranks_per_host, 1,
             kMostRanks, "How many ranks on each host");
  CLI::Option* hosts =
      command.add_option("--hosts", options.hosts, "Where to start them, as in a:2,b:2")
          ->option_text("LIST");
  command.add_option("--hostfile", options.hostfile, "The same, with a host on each line")
      ->option_text("FILE")
      ->excludes(hosts);
}

CLI::App* add_run(CLI::App& app, RunOptions& options) {
  CLI::App* command = app.add_subcommand("run", "Start a program on several ranks");
  command->footer(
      "Examples:\n  lockstep run -n 2 ./train --epochs 3\n  lockstep run -n 2 python train.py\n"
      "  lockstep run --hosts a:2,b:2 -x DATA --log-dir logs ./train");
  add_placement(*command, options.placement);
  command->add_option("-x", options.variables, "Pass a variable to every rank")
      ->option_text("NAME[=VALUE]")
      ->allow_extra_args(false);
  add_number(*command, "--timeout", "SECONDS", options.timeout_seconds, 0.001, 1e9,
             "How long a rank waits for others; default: 600");
  add_number(*command, "--grace", "SECONDS", options.grace_seconds, 0.0, 1e6,
             "Time from SIGTERM to SIGKILL; default: 3");
  add_number(*command, "--max-restarts", "K", options.max_restarts, 0, 1 << 30,
             "Start a failed job again, up to K times");
  command->add_flag("--share-gpus", options.share_gpus, "Allow more ranks than GPUs");
  command->add_flag("--tag-output", options.tag_output, "Start each line with its rank");
  command->add_option("--log-dir", options.log_dir, "Also keep each rank's output in a file there")
      ->option_text("DIR");
  command
      ->add_option("--profile", options.profile_dir,
                   "Say where the time went, and keep a summary and a trace there")
      ->option_text("DIR");
  // Older releases of CLI11 would set an optional even where the flag is not given.
  command->add_flag_function(
      "--mpirun,!--no-mpirun", [&options](std::int64_t count) { options.by_mpirun = count > 0; },
      "Start the ranks by mpirun; default: if the program links MPI");
  command->add_flag("--dry-run", options.dry_run, "Print the plan, and start nothing");
  // For Python's `launch`. An empty group hides it from the help.
  command->add_option("--ends-with", options.ends_with)->group("");
  // For the help alone: see program_index.
  command->add_option("PROGRAM", "The program, followed by its own arguments");
  return command;
}

CLI::App* add_doctor(CLI::App& app, DoctorOptions& options) {
  CLI::App* command =
      app.add_subcommand("doctor", "Test the GPUs and the hosts, and find settings that work");
  add_placement(*command, options.placement);
  command->add_flag("--try-p2p", options.try_p2p,
                    "Also try peer-to-peer; if it hangs, a GPU may need a reset");
  add_number(*command, "--deadline", "SECONDS", options.deadline_seconds, 1, 86'400,
             "When a test counts as hung; default: 120");
  command->add_flag("--json", options.json, "End the output with one line of JSON");
  command
      ->add_option("--report", options.report,
                   "Also write a report for a bug, without your name or the host's")
      ->option_text("FILE");
  return command;
}

struct BenchOptions {
  int ranks = 2;
  std::string op = "all";
  std::uint64_t min_bytes = 8;
  std::uint64_t max_bytes = 64 << 20;
  bool json = false;
};

CLI::App* add_bench(CLI::App& app, BenchOptions& options) {
  CLI::App* command = app.add_subcommand("bench", "Time the collectives, beside plain MPI");
  add_number(*command, "-n", "N", options.ranks, 2, kMostRanks, "How many ranks; default: 2");
  command->add_option("--op", options.op, "Which collective")
      ->check(CLI::IsMember({"all", "all_reduce", "all_gather", "reduce_scatter", "broadcast"}));
  const CLI::Validator size = CLI::AsSizeValue(/*kb_is_1000=*/false).description("");
  const CLI::Range within_mpi_counts(4, 1 << 30, "");
  command->add_option("--min-bytes", options.min_bytes, "The first size, as in 64K; default: 8")
      ->transform(size)
      ->check(within_mpi_counts)
      ->option_text("SIZE");
  command->add_option("--max-bytes", options.max_bytes, "The last size; default: 64M")
      ->transform(size)
      ->check(within_mpi_counts)
      ->option_text("SIZE");
  command->add_flag("--json", options.json, "End the output with one line of JSON");
  return command;
}

int bench(const BenchOptions& options) {
  if (options.min_bytes > options.max_bytes)
    throw std::runtime_error("--min-bytes is above --max-bytes.");
  return run({.placement = {.ranks = options.ranks},
              .program = {helper_path("bench"), options.op, std::to_string(options.min_bytes),
                          std::to_string(options.max_bytes), options.json ? "json" : "table"}});
}

/// Where the user's program starts in `lockstep run`'s words. The parser never sees what follows,
/// since it would take words such as `-n` or `doctor` for its own.
int program_index(const CLI::App& run_command, int argc, char** argv) {
  int index = 2;
  for (; index < argc && argv[index][0] == '-'; ++index) {
    if (std::string_view(argv[index]) == "--") return index + 1;
    const CLI::Option* option = run_command.get_option_no_throw(argv[index]);
    if (option != nullptr && option->get_items_expected_min() > 0) ++index;
  }
  return std::min(index, argc);
}

int run_command_line(int argc, char** argv) {
  if (argc > 1 && argv[1] == kRankCommand) {
    return stand_in_for_rank({argv + 2, argv + argc});
  }
  if (argc > 1 && std::string_view(argv[1]) == "score") {
    Arguments command(argv + 1, argv + argc);
    command.front() = helper_path("score");
    // Where MPI links UCX, its hooks would take longer to install than most files to score.
    setenv("UCX_MEM_EVENTS", "no", /*overwrite=*/0);
    replace_process(command);
  }
  CLI::App app("Runs, checks and measures jobs of several ranks.", "lockstep");
  app.set_version_flag("--version", "lockstep " LOCKSTEP_VERSION);
  app.require_subcommand(1);
  app.footer(
      "Examples:\n  lockstep run -n 2 ./train --epochs 3\n  lockstep doctor\n  lockstep bench -n 2 "
      "--op all_reduce\n  lockstep score coco truth.json results.json");
  RunOptions run_options;
  DoctorOptions doctor_options;
  BenchOptions bench_options;
  const CLI::App* run_command = add_run(app, run_options);
  const CLI::App* doctor_command = add_doctor(app, doctor_options);
  add_bench(app, bench_options);
  // For the help alone: it parses its own words.
  app.add_subcommand("score", "Score a file of COCO detections or CoNLL tags");

  const bool is_run = argc > 1 && std::string_view(argv[1]) == "run";
  const int own_words = is_run ? program_index(*run_command, argc, argv) : argc;
  CLI11_PARSE(app, own_words, argv);

  if (*doctor_command)
    return doctor(doctor_options, {.probe = {helper_path("probe")}, .version = LOCKSTEP_VERSION},
                  std::cout);
  if (!is_run) return bench(bench_options);
  if (own_words == argc)
    throw std::runtime_error("no program was given. Try: lockstep run -n 2 ./train");
  run_options.program.assign(argv + own_words, argv + argc);
  return run(run_options);
}

}  // namespace
}  // namespace lockstep::launch

int main(int argc, char** argv) {
  try {
    return lockstep::launch::run_command_line(argc, argv);
  } catch (const std::exception& error) {
    fmt::print(stderr, "lockstep: {}\n", error.what());
    return 1;
  }
}
