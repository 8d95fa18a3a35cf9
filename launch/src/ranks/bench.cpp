// The ranks of `lockstep bench`. Sizes and bandwidths are defined as in nccl-tests.

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <lockstep/world.h>

#include "launch/src/ranks/mpi/peer.h"

namespace lockstep::launch {
namespace {

/// One collective at one size, by Lockstep and by MPI on the host.
struct Contest {
  std::int64_t bytes;
  /// Bus bandwidth over algorithm bandwidth.
  double bus_factor;
  /// Each returns its result. Both are to equal `expected`. The second is null without MPI.
  std::function<at::Tensor()> by_lockstep;
  std::function<at::Tensor()> by_mpi;
  at::Tensor expected;
};

/// Small whole numbers, so that sums are exact.
at::Tensor values_of(int rank, std::int64_t count) {
  return at::arange(count, at::kInt).remainder_(251).add_(rank + 1).to(at::kFloat);
}

at::Tensor sum_of_values(int ranks, std::int64_t count) {
  return values_of(0, count).mul_(ranks).add_(ranks * (ranks - 1) / 2);
}

Contest make_contest(const World& world, std::string_view op, std::int64_t bytes) {
  const int ranks = world.size();
  const double others = (ranks - 1.0) / ranks;
  const bool has_parts = op == "all_gather" || op == "reduce_scatter";
  const int part = std::max(1, static_cast<int>(bytes / 4 / (has_parts ? ranks : 1)));
  const int count = part * (has_parts ? ranks : 1);
  const at::Tensor host = values_of(world.rank(), op == "all_gather" ? part : count);
  const at::Tensor own = host.to(world.device(), at::kFloat, false, /*copy=*/true);
  const auto by_mpi = by_plain_mpi(op, host, ranks, part);

  if (op == "all_reduce") {
    return {count * 4L, 2 * others, [&world, own] { return world.all_reduce(own), own; }, by_mpi,
            sum_of_values(ranks, count)};
  }
  if (op == "broadcast") {
    return {count * 4L, 1, [&world, own] { return world.broadcast(own), own; }, by_mpi,
            values_of(0, count)};
  }
  if (op == "all_gather") {
    const at::Tensor parts = at::empty({ranks, part}, own.options());
    return {count * 4L, others,
            [&world, own, parts] { return world.all_gather_into(parts, own), parts; }, by_mpi,
            values_of(0, part).add(at::arange(ranks).unsqueeze(1))};
  }
  return {count * 4L, others,
          [&world, parts = own.view({ranks, part})] { return world.reduce_scatter(parts); }, by_mpi,
          sum_of_values(ranks, count).view({ranks, part})[world.rank()]};
}

/// Microseconds a call, on the slowest rank.
double time_calls(const World& world, const std::function<at::Tensor()>& call, int calls) {
  world.barrier();
  const auto start = std::chrono::steady_clock::now();
  at::Tensor result;
  for (int i = 0; i < calls; ++i) result = call();
  if (!result.is_cpu()) std::ignore = result.view(-1)[0].item();  // Waits for the device.
  const std::chrono::duration<double, std::micro> elapsed =
      std::chrono::steady_clock::now() - start;
  return world.all_reduce(elapsed.count(), Reduce::max) / calls;
}

/// Copies as many bytes from the GPU to pinned memory, which no route through the host can beat.
/// Null on the CPU.
std::function<at::Tensor()> plain_copy(at::Device device, std::int64_t bytes) {
  if (device.is_cpu()) return nullptr;
  return [from = at::empty({bytes}, at::device(device).dtype(at::kByte)),
          to = at::empty({bytes}, at::dtype(at::kByte).pinned_memory(true))] {
    to.copy_(from, /*non_blocking=*/true);
    return from;
  };
}

/// The medians of rounds in which they take turns, so that a noisy moment falls on all.
std::array<double, 3> race(const World& world, const Contest& contest) {
  constexpr int kRounds = 9;
  constexpr double kRoundMicroseconds = 4000;
  const std::array contenders{contest.by_lockstep, contest.by_mpi,
                              plain_copy(world.device(), contest.bytes)};
  std::array calls{2, 2, 2};
  std::array<std::vector<double>, 3> times;
  // The first two rounds warm up, and find out how many calls fill a round.
  for (int round = -2; round < kRounds; ++round) {
    for (std::size_t side = 0; side < contenders.size(); ++side) {
      if (!contenders[side]) continue;
      const double each = time_calls(world, contenders[side], calls[side]);
      if (round < 0) calls[side] = std::max(1, static_cast<int>(kRoundMicroseconds / each));
      if (round >= 0) times[side].push_back(each);
    }
  }
  const auto median = [](std::vector<double>& each) {
    std::ranges::sort(each);
    return each.empty() ? NAN : each[kRounds / 2];
  };
  return {median(times[0]), median(times[1]), median(times[2])};
}

nlohmann::ordered_json measure(const World& world, std::string_view op, const Contest& contest) {
  const bool right = contest.by_lockstep().cpu().equal(contest.expected) &
                     (!contest.by_mpi || contest.by_mpi().equal(contest.expected));
  if (!world.all(right)) {
    throw Error(
        fmt::format("{} of {} bytes gave wrong values. Run `lockstep doctor`.", op, contest.bytes));
  }
  const auto [us, mpi_us, copy_us] = race(world, contest);
  const double algbw = static_cast<double>(contest.bytes) / us / 1e3;
  const double busbw = algbw * contest.bus_factor;
  if (world.rank() == 0) {
    fmt::print("{:<15}{:>11}{:>12.2f}{:>12.2f}{:>12.2f}{:>7}{}{}\n", op, contest.bytes, us, algbw,
               busbw, "ok",
               contest.by_mpi ? fmt::format("{:>12.2f}{:>9.2f}", mpi_us, mpi_us / us)
                              : fmt::format("{:>12}{:>9}", "-", "-"),
               world.device().is_cpu() ? "" : fmt::format("{:>12.2f}", copy_us));
    std::fflush(stdout);
  }
  return {{"op", op},
          {"bytes", contest.bytes},
          {"us", us},
          {"algbw_gbps", algbw},
          {"busbw_gbps", busbw},
          {"mpi_us", mpi_us},
          {"copy_us", copy_us}};
}

void bench(std::string_view chosen, std::int64_t min_bytes, std::int64_t max_bytes, bool json) {
  const World world;
  if (world.rank() == 0) {
    fmt::print("# {} ranks, float32 tensors on {}, checks on; MPI moves host memory\n",
               world.size(), world.device().str());
    fmt::print("{:<15}{:>11}{:>12}{:>12}{:>12}{:>7}{:>12}{:>9}{}\n", "# op", "bytes", "time us",
               "algbw GB/s", "busbw GB/s", "values", "MPI us", "speed-up",
               world.device().is_cpu() ? "" : "     copy us");
  }
  auto rows = nlohmann::ordered_json::array();
  for (const std::string_view op : {"all_reduce", "all_gather", "reduce_scatter", "broadcast"}) {
    if (chosen != "all" && chosen != op) continue;
    for (std::int64_t bytes = min_bytes; bytes <= max_bytes; bytes *= 2) {
      rows.push_back(measure(world, op, make_contest(world, op, bytes)));
    }
  }
  if (json && world.rank() == 0) fmt::print("{}\n", nlohmann::ordered_json{{"rows", rows}}.dump());
}

}  // namespace
}  // namespace lockstep::launch

int main(int argc, char** argv) {
  if (argc != 5) {
    std::fputs("This program is a part of `lockstep bench`. Run that.\n", stderr);
    return 2;
  }
  lockstep::launch::bench(argv[1], std::stoll(argv[2]), std::stoll(argv[3]),
                          std::string_view(argv[4]) == "json");
}
