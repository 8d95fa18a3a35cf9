// Trains with dropout, and saves every second step:
//
//     doomed_training_test FOLDER STEPS [RANK ACTION COUNT]
//
// An action is "step", or a call that changes the file system. RANK is killed as it begins ACTION,
// having done it COUNT times. With TRACE set, rank 0 prints each action. With BACKGROUND set, it
// saves in the background. With HOLD set, it ends only once the file of that name exists.

#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <filesystem>

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <torch/optim/adamw.h>

#include <lockstep/checkpoints.h>
#include <lockstep/sharded_optimizer.h>
#include <lockstep/world.h>

namespace {

std::string_view fatal_action;
std::atomic<int> times_spared = 0;
bool is_tracing = false;

void begin(std::string_view action, const std::filesystem::path& path = {}) {
  if (action == fatal_action && times_spared-- == 0) {
    fmt::print(stderr, "killed at {}\n", action);
    raise(SIGKILL);
  }
  if (is_tracing) fmt::print("{} {}\n", action, path.filename().string());
}

std::filesystem::path path_of(int descriptor) {
  return std::filesystem::read_symlink(fmt::format("/proc/self/fd/{}", descriptor));
}

}  // namespace

// The linker sends the library's calls here.
// NOLINTBEGIN(*-reserved-identifier,readability-identifier-naming,bugprone-macro-parentheses)
#define LOCKSTEP_WRAP(name, parameters, arguments, path) \
  extern "C" decltype(name) __real_##name;               \
  extern "C" auto __wrap_##name parameters {             \
    begin(#name, path);                                  \
    return __real_##name arguments;                      \
  }
LOCKSTEP_WRAP(fsync, (int file), (file), path_of(file))
LOCKSTEP_WRAP(mkdir, (const char* path, mode_t mode), (path, mode), path)
LOCKSTEP_WRAP(rename, (const char* from, const char* to), (from, to), to)
LOCKSTEP_WRAP(rmdir, (const char* path), (path), path)
LOCKSTEP_WRAP(unlink, (const char* path), (path), path)
extern "C" decltype(pwrite) __real_pwrite;
extern "C" auto __wrap_pwrite(int file, const void* data, std::size_t count, off_t offset) {
  begin("write", path_of(file));
  return __real_pwrite(file, data, count, offset);
}
// NOLINTEND(*-reserved-identifier,readability-identifier-naming,bugprone-macro-parentheses)

int main(int argc, char** argv) {
  const lockstep::World world({.timeout = std::chrono::seconds(60)});
  world.seed_per_rank(1);
  const at::Tensor weight = at::randn({9, 5}, at::kDouble).requires_grad_();
  lockstep::DataParallel parallel({weight}, world);
  lockstep::ShardedOptimizer optimizer(parallel, {weight}, torch::optim::AdamWOptions(0.01));
  lockstep::Checkpoints checkpoints(argv[1], {weight}, world,
                                    {.optimizers = {&optimizer}, .keep = 1});
  std::int64_t step = checkpoints.resume().value_or(lockstep::Progress{}).step;
  if (world.rank() == 0) fmt::print(stderr, "resumed from {}\n", step);
  world.barrier();

  if (argc == 6 && world.rank() == std::stoi(argv[3])) {
    fatal_action = argv[4];
    times_spared = std::stoi(argv[5]);
  }
  is_tracing = world.rank() == 0 && std::getenv("TRACE") != nullptr;
  while (step < std::stoi(argv[2])) {
    begin("step");
    optimizer.zero_grad();
    const at::Tensor inputs = at::dropout(at::randn({4, 9}, at::kDouble), 0.3, /*train=*/true);
    parallel.backward(inputs.mm(weight).sin().mean(), 4);
    optimizer.step();
    if (++step % 2 != 0) continue;
    if (std::getenv("BACKGROUND") != nullptr) {
      checkpoints.save_async({.step = step});
    } else {
      checkpoints.save({.step = step});
    }
  }
  checkpoints.wait();
  const char* const awaited = std::getenv("HOLD");
  while (awaited != nullptr && !std::filesystem::exists(awaited)) usleep(10'000);
  fatal_action = {};
  is_tracing = false;
}
