// contender WORK FOLDER

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <filesystem>
#include <map>
#include <random>

#include <ATen/ops/from_file.h>
#include <fmt/format.h>

#include "bench/contest.h"

namespace lockstep::bench {

at::Tensor Contest::load(const std::string& name, at::IntArrayRef shape,
                         at::ScalarType dtype) const {
  const std::string path = path_of(name);
  const auto count =
      static_cast<std::int64_t>(std::filesystem::file_size(path) / c10::elementSize(dtype));
  return at::from_file(path, false, count, at::dtype(dtype)).view(shape).clone();
}

std::string Contest::new_folder() const {
  return fmt::format("{}/run-{}", folder_, world.broadcast(std::int64_t{std::random_device{}()}));
}

void Contest::race(const std::vector<Entry>& entries, int rounds, Clock clock) const {
  const auto now = [clock] {
    timespec time{};
    clock_gettime(clock == Clock::wall ? CLOCK_MONOTONIC : CLOCK_PROCESS_CPUTIME_ID, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  };
  constexpr int kWarmUps = 3;
  std::vector<std::vector<double>> seconds(entries.size());
  std::vector<double> answers(entries.size());
  for (int round = -kWarmUps; round < rounds; ++round) {
    for (std::size_t i = 0; i < entries.size(); ++i) {
      world.barrier();
      const double start = now();
      answers[i] = entries[i].work();
      const double elapsed = (now() - start) / entries[i].calls;
      if (round >= 0) seconds[i].push_back(world.all_reduce(elapsed, Reduce::max));
    }
  }
  for (std::size_t i = 0; i < entries.size() && world.rank() == 0; ++i) {
    std::ranges::sort(seconds[i]);
    fmt::print("{} {} {}\n", entries[i].name, seconds[i][rounds / 2], answers[i]);
  }
}

}  // namespace lockstep::bench

int main(int argc, char** argv) {
  using namespace lockstep::bench;
  if (argc != 3) return std::fputs("Run this through ./dev bench.\n", stderr), 2;
  const std::map<std::string, void (*)(const Contest&)> works{{"buckets", sum_buckets},
                                                              {"mlp", train_mlp},
                                                              {"cnn", train_cnn},
                                                              {"optimizer", step_optimizers},
                                                              {"gather", gather_records},
                                                              {"coco", score_detections},
                                                              {"logits", score_logits},
                                                              {"drift", check_drift},
                                                              {"resume", resume_checkpoints},
                                                              {"keep", keep_checkpoints},
                                                              {"unequal", train_unequally},
                                                              {"profile", time_profile},
                                                              {"features", time_features},
                                                              {"shapes", score_masks_and_poses}};
  const lockstep::World world;
  works.at(argv[1])({world, argv[2]});
}
