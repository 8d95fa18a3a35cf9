// Small programs on GPUs, for the tests that are about a whole process: `gpu_scenario NAME`. Each
// rank prints what it saw on lines that start with its rank.

#include <sys/socket.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <thread>

#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/ones.h>
#include <fmt/format.h>

#include <lockstep/data_parallel.h>
#include <lockstep/long_wait.h>
#include <lockstep/world.h>

namespace lockstep::testing {
namespace {

using namespace std::chrono_literals;

void say(const Group& world, const std::string& text) {
  fmt::print("{}: {}\n", world.rank(), text);
  std::fflush(stdout);
}

at::Tensor rank_plus_one(const World& world) {
  return at::ones({world.size()}, world.device()).mul(world.rank() + 1);
}

int count_listening_ports() {
  int count = 0;
  for (int descriptor = 0; descriptor < 1024; ++descriptor) {
    const auto option = [&](int name) {
      int value = 0;
      socklen_t length = sizeof(value);
      getsockopt(descriptor, SOL_SOCKET, name, &value, &length);
      return value;
    };
    if (option(SO_ACCEPTCONN) != 0 && option(SO_DOMAIN) != AF_UNIX) ++count;
  }
  return count;
}

void sum(const World& world) {
  const at::Tensor values = rank_plus_one(world);
  world.all_reduce(values);
  world.all_reduce(values);
  std::string settings;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (std::string_view(*entry).starts_with("NCCL_") ||
        std::string_view(*entry).starts_with("TORCH_NCCL_"))
      settings += fmt::format(" {}", *entry);
  }
  say(world, fmt::format("sum={} device={} ports={}{}", values[0].item<float>(),
                         values.device().str(), count_listening_ports(), settings));
}

void sum_on_a_full_gpu() {
  const World world;
  const at::Tensor small = rank_plus_one(world);
  // Of 64 MB. What is left holds small tensors, but not the first exchange's.
  const at::Tensor filler =
      at::empty({world.rank() == 1 ? 54 << 20 : 0}, small.options().dtype(at::kByte));
  sum(world);
}

void print_sums() {
  const World world;
  for (int round = 0; round < 2; ++round) {
    const at::Tensor values = rank_plus_one(world);
    world.all_reduce(values);
    say(world, fmt::format("sum={}", values[0].item<float>()));
  }
}

void send_to_all() {
  const World world;
  const at::Tensor received = world.all_to_all(rank_plus_one(world));
  const at::Tensor gathered = world.gather(rank_plus_one(world));
  say(world, fmt::format("received={} gathered={}", received.sum().item<float>(),
                         gathered.defined() ? gathered.sum().item<float>() : 0));
}

/// Comes into a call every few milliseconds, and never waits for the GPU.
void catch_failures() {
  const World spare;
  const World world;
  const at::Tensor values = rank_plus_one(world);
  world.all_reduce(values);
  for (int caught = 0; caught < 2; std::this_thread::sleep_for(20ms)) {
    try {
      world.all_reduce(values, Reduce::max);
    } catch (const CommunicationError& error) {
      say(world, fmt::format("caught {}", error.what()));
      ++caught;
    }
  }
  std::ignore = values.cpu();
  say(world, "the GPU is free");
  // So that the first exit cannot cut the other rank short.
  spare.barrier();
}

void train_with_a_slow_rank() {
  const World world;
  const at::Tensor weight = rank_plus_one(world).requires_grad_();
  DataParallel parallel({weight}, world);
  const at::Tensor hidden = weight.mul(world.rank() + 1);
  hidden.register_hook([&](const at::Tensor& /*gradient*/) {
    if (world.rank() == 1) std::this_thread::sleep_for(7s);
  });
  {
    const LongWait patience(world, 60s);
    parallel.backward(hidden.sum(), 1);
  }
  say(world, fmt::format("gradient={}", weight.grad()[0].item<float>()));
}

void train_for_ever() {
  const World world;
  const at::Tensor weight = rank_plus_one(world).requires_grad_();
  DataParallel parallel({weight}, world);
  while (true) {
    const at::Tensor loss = weight.sum();
    parallel.backward(loss, 1);
    world.all_reduce(loss.detach(), Reduce::mean, "the loss");
    say(world, fmt::format("loss={}", loss.item<float>()));
  }
}

/// The last rank's GPU falls behind after every check has passed.
void lose_a_rank(int signal) {
  const World world;
  const at::Tensor values = at::ones({8 << 20}, world.device());
  world.all_reduce(values);
  if (world.rank() == world.size() - 1) raise(signal);
  say(world, fmt::format("sum={}", values[-1].item<float>()));
}

/// Rank 0 gives up while the others' sum is under way.
void abandon_a_sum() {
  const World world;
  const at::Tensor values = at::ones({8 << 20}, world.device());
  world.all_reduce(values);
  if (world.rank() == 0) throw std::runtime_error("gave up");
  say(world, fmt::format("sum={}", values[-1].item<float>()));
}

void sum_two_sizes() {
  const World world;
  for (const int count : {3, 1 << 20}) {
    const at::Tensor values = at::ones({count}, world.device());
    world.all_reduce(values);
    say(world, fmt::format("sum={}", values[-1].item<float>()));
  }
}

void leave_work_behind(const World& world) {
  world.all_reduce(rank_plus_one(world));
  std::ignore = world.all_reduce_async(rank_plus_one(world));
  say(world, "done");
}

const std::map<std::string, void (*)()> scenarios{
    {"sum", [] { sum(World()); }},
    {"sum-on-a-full-gpu", sum_on_a_full_gpu},
    {"prints-sums", print_sums},
    {"sends-to-all", send_to_all},
    {"catches-failures", catch_failures},
    {"slow-backward", train_with_a_slow_rank},
    {"trains-for-ever", train_for_ever},
    {"freezes-in-a-sum", [] { lose_a_rank(SIGSTOP); }},
    {"dies-in-a-sum", [] { lose_a_rank(SIGKILL); }},
    {"abandons-a-sum",
     [] {
       try {
         abandon_a_sum();
       } catch (const std::exception& error) {
         // Its end would end the job.
         fmt::print("caught {}\n", error.what());
         std::this_thread::sleep_for(20s);
       }
     }},
    {"sums-two-sizes", sum_two_sizes},
    {"calls-exit",
     [] {
       const World world;
       leave_work_behind(world);
       std::exit(0);
     }},
    {"static-world",
     [] {
       static const World world;
       leave_work_behind(world);
     }},
    {"static-world-returns-3",
     [] {
       static const World world;
       leave_work_behind(world);
       std::exit(3);
     }},
    {"input-on-the-host",
     [] {
       const World world;
       if (world.rank() == 1) at::mm(at::ones({2, 2}, world.device()), at::ones({2, 2}));
     }},
    {"removes-a-folder",
     [] {
       const World world;
       std::filesystem::create_directories("outer/inner");
       say(world, fmt::format("removed={}", std::filesystem::remove_all("outer")));
     }},
};

}  // namespace
}  // namespace lockstep::testing

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  lockstep::testing::scenarios.at(argv[1])();
}
