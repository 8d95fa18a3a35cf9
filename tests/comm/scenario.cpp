// Small programs for the tests that are about a whole process: `scenario NAME`. Each rank prints
// what it saw on lines that start with its rank.

#include <sched.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <thread>

#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>
#include <fmt/format.h>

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

const std::map<std::string, void (*)()> scenarios{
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
