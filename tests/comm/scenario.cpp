// Small programs for the tests that are about a whole process: `scenario NAME`. Each rank prints
// what it saw on lines that start with its rank.

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <thread>

#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>
#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <lockstep/data_parallel.h>
#include <lockstep/world.h>

namespace lockstep::testing {
namespace {

void say(const Group& world, const std::string& text) {
  fmt::print("{}: {}\n", world.rank(), text);
  std::fflush(stdout);
}

void describe(const World& world) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof(cores), &cores);
  say(world, fmt::format("size={} local_rank={} threads={} cores={} device={} ", world.size(),
                         world.local_rank(), at::get_num_threads(), CPU_COUNT(&cores),
                         world.device().str()));
}

void sum(const World& world) {
  const at::Tensor values = at::ones({2}, world.device()).mul(world.rank() + 1);
  world.all_reduce(values);
  world.all_reduce(values);
  say(world, fmt::format("sum={} ", values[1].item<float>()));
}

void report_failures(const World& world, const std::function<void()>& call) {
  for (int attempt = 0; attempt < 2; ++attempt) {
    try {
      call();
    } catch (const CommunicationError& error) {
      say(world, fmt::format("caught {}", error.what()));
    }
  }
}

void train_large_model() {
  const World world;
  const at::Tensor weights = at::ones({25'000'000}).requires_grad_();
  DataParallel({weights}, world).backward(weights.sum().mul(world.rank()), 1);
  say(world, fmt::format("gradient={}", weights.grad().mean().item<float>()));
}

void outlive_world() {
  std::optional<Group> group;
  const at::Tensor weight = at::ones({}).requires_grad_();
  {
    const World world;
    group = world;
    DataParallel({weight}, world).backward(weight.mul(3), 1);
  }
  try {
    group->barrier();
  } catch (const Error& error) {
    say(*group, fmt::format("gradient={} {}", weight.grad().item<float>(), error.what()));
  }
  sum(World());
}

/// Rank 1 makes a child while rank 0 waits in a sum.
void with_child(const std::function<void(const World&)>& child) {
  const World world;
  const at::Tensor weight = at::ones({}).requires_grad_();
  DataParallel parallel({weight}, world);
  parallel.backward(weight.mul(3), 1);
  world.barrier_async().wait();
  if (world.rank() == 1) {
    if (fork() == 0) return child(world);
    int status = 0;
    wait(&status);
    say(world, fmt::format("child={} ", WEXITSTATUS(status)));
  }
  sum(world);
}

void make_again(const std::function<void()>& failing) {
  try {
    failing();
  } catch (const std::exception& error) {
    fmt::print("caught {}\n", error.what());
  }
  sum(World());
}

void join_through_a_store() {
  const auto store = c10::make_intrusive<c10d::FileStore>(std::getenv("STORE"), -1);
  for (int round = 0; round < 2; ++round) sum(World(store, std::stoi(std::getenv("PLACE")), 2));
}

const std::map<std::string, void (*)()> scenarios{
    {"given-store", join_through_a_store},
    {"forks", [] { with_child([](const World& /*world*/) {}); }},
    {"forks-and-sums", [] { with_child(sum); }},
    {"forks-and-starts-a-sum",
     [] { with_child([](const World& world) { world.all_reduce_async(at::ones({1})).wait(); }); }},
    {"runs-a-program",
     [] {
       with_child(
           [](const World& /*world*/) { execlp("scenario", "scenario", "describe", nullptr); });
     }},
    {"runs-a-job",
     [] {
       with_child([](const World& /*world*/) {
         execlp("lockstep", "lockstep", "run", "-n", "3", "scenario", "sum", nullptr);
       });
     }},
    {"again-after-bad-options", [] { make_again([] { const World world({.threads = 0}); }); }},
    {"again-after-an-exception",
     [] {
       make_again([] {
         const World world;
         world.all_reduce(at::Tensor());
       });
     }},
    {"catches-an-early-exit",
     [] {
       const World world;
       if (world.rank() == 0) report_failures(world, [&] { world.barrier(); });
     }},
    {"describe", [] { describe(World()); }},
    {"option-of-3-threads", [] { describe(World({.threads = 3})); }},
    {"sets-7-threads",
     [] {
       at::set_num_threads(7);
       describe(World());
     }},
    {"sum", [] { sum(World()); }},
    {"large-model", train_large_model},
    {"outlives-world", outlive_world},
    {"rank-1-is-slow",
     [] {
       const World world;
       if (world.rank() == 1) std::this_thread::sleep_for(std::chrono::minutes(1));
       report_failures(world, [&] { world.barrier(); });
     }},
};

}  // namespace
}  // namespace lockstep::testing

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  lockstep::testing::scenarios.at(argv[1])();
}
