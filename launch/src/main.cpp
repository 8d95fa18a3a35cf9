// The `lockstep` program. It does not link LibTorch, so that it starts in milliseconds.

#include <cstdio>
#include <cstdlib>
#include <exception>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "launch/src/open_mpi.h"

namespace lockstep::launch {
namespace {

void add_run(CLI::App& app) {
  static int ranks = 1;
  CLI::App* run = app.add_subcommand("run", "Start a program on several ranks");
  run->add_option("-n", ranks, "How many ranks")->check(CLI::PositiveNumber);
  run->prefix_command();
  run->callback([run] { replace_process(mpirun_command(ranks, run->remaining())); });
}

}  // namespace
}  // namespace lockstep::launch

int main(int argc, char** argv) {
  CLI::App app("Runs, checks and measures jobs of several ranks.", "lockstep");
  lockstep::launch::add_run(app);
  CLI11_PARSE(app, argc, argv);
}
