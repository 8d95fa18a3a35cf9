// Programs that go wrong, for faults_test.cpp: `faulty NAME`. The last rank is the culprit.

#include <sys/resource.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <thread>

#include <ATen/ops/ones.h>
#include <fmt/format.h>

#include <lockstep/data_parallel.h>
#include <lockstep/long_wait.h>
#include <lockstep/world.h>

namespace lockstep::testing {
namespace {

using namespace std::chrono_literals;

bool is_culprit(const Group& world) {
  return world.rank() == world.size() - 1;
}

void say(const std::string& text) {
  std::puts(text.c_str());
  std::fflush(stdout);
}

/// The culprit does `fault` where the others sum.
int instead_of_a_sum(const std::function<void()>& fault) {
  const World world;
  world.barrier("before the fault");
  if (is_culprit(world)) fault();
  world.all_reduce(at::ones({1}));
  return 0;
}

int returns(int status, bool from_smaller_group) {
  const World world;
  const Group group =
      from_smaller_group ? world.split(world.rank() == 0 && world.size() > 2) : Group(world);
  if (is_culprit(world)) return status;
  group.all_reduce(at::ones({1}));
  return 0;
}

/// Each rank shares a group with the next, and calls that before the one with the previous.
int wait_in_a_ring() {
  const World world;
  std::vector<Group> pairs;
  for (int first = 0; first < world.size(); ++first) {
    const bool belongs = world.rank() == first || world.rank() == (first + 1) % world.size();
    pairs.push_back(world.split(belongs ? -1 : world.rank()));
  }
  pairs[world.rank()].barrier(fmt::format("pair {}", world.rank()));
  return 0;
}

/// Looks like a deadlock for a second, but rank 0's second call is queued behind a slow one.
int cross_with_background_work() {
  const World world;
  const Group pair = world.split(world.rank() / 2);
  const at::Tensor first = at::ones({1});
  const at::Tensor second = at::ones({1});
  if (world.rank() == 2) std::this_thread::sleep_for(1500ms);
  Pending slow = world.all_reduce_async(first);
  if (world.rank() == 0) {
    Pending queued = world.all_reduce_async(second);
    pair.barrier();
    queued.wait();
  } else {
    world.all_reduce(second);
    pair.barrier();
  }
  slow.wait();
  say(fmt::format("sum={}", second.item<float>()));
  return 0;
}

int work_on_one_rank(bool declared) {
  const World world;
  std::optional<LongWait> patience;
  if (declared) patience.emplace(world, 1min);
  if (is_culprit(world)) std::this_thread::sleep_for(3s);
  const std::clock_t start = std::clock();
  world.barrier();
  if (world.rank() == 0)
    say(fmt::format("{{\"cpu_seconds\": {}}}",
                    static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC));
  return 0;
}

int train_for_ever() {
  const World world;
  const at::Tensor weights = at::ones({1 << 20}).requires_grad_();
  DataParallel parallel({weights}, world);
  for (int step = 0;; ++step) {
    weights.mutable_grad().reset();
    parallel.backward(weights.sum(), 1);
    if (step == 3 && is_culprit(world)) say("training");
  }
}

const std::map<std::string, int (*)()> programs{
    {"skips-a-call",
     [] {
       const World world;
       if (!is_culprit(world)) world.barrier("loaded");
       world.all_reduce(at::ones({2}), Reduce::sum, "loss");
       return 0;
     }},
    {"waits-in-a-ring", wait_in_a_ring},
    {"crosses-with-background-work", cross_with_background_work},
    {"throws",
     [] { return instead_of_a_sum([] { throw std::runtime_error("the disk is on fire"); }); }},
    {"returns-0", [] { return returns(0, false); }},
    {"returns-3", [] { return returns(3, false); }},
    {"leaves-a-smaller-group", [] { return returns(0, true); }},
    {"exits-0", [] { return instead_of_a_sum([] { std::exit(0); }); }},
    {"exits-3", [] { return instead_of_a_sum([] { std::exit(3); }); }},
    {"all-exit-0",
     []() -> int {
       const World world;
       std::exit(0);
     }},
    {"is-killed", [] { return instead_of_a_sum([] { std::raise(SIGKILL); }); }},
    {"crashes",
     [] {
       const rlimit no_core{};
       setrlimit(RLIMIT_CORE, &no_core);
       return instead_of_a_sum([] { std::raise(SIGSEGV); });
     }},
    {"freezes", [] { return instead_of_a_sum([] { std::raise(SIGSTOP); }); }},
    {"first-freezes",
     [] {
       const World world;
       if (world.rank() == 0) std::raise(SIGSTOP);
       world.barrier();
       return 0;
     }},
    {"all-receive",
     [] {
       const World world;
       world.recv(at::ones({1}), (world.rank() + 1) % world.size());
       return 0;
     }},
    {"all-receive-in-the-background",
     [] {
       const World world;
       world.recv_async(at::ones({1}), (world.rank() + 1) % world.size()).wait();
       return 0;
     }},
    {"sends-to-nobody",
     [] {
       const World world;
       if (world.rank() == 0) std::ignore = world.send_async(at::ones({1}), world.size() - 1);
       return 0;
     }},
    {"is-slow", [] { return work_on_one_rank(false); }},
    {"is-slow-as-declared", [] { return work_on_one_rank(true); }},
    {"trains-for-ever", train_for_ever},
};

}  // namespace
}  // namespace lockstep::testing

int main(int argc, char** argv) {
  return argc == 2 ? lockstep::testing::programs.at(argv[1])() : 2;
}
