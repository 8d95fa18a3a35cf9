#include <unistd.h>

#include <chrono>
#include <fstream>
#include <random>
#include <thread>

#include <ATen/ATen.h>

#include "tests/support/ranks.h"

namespace lockstep::testing {
namespace {

double resident_megabytes() {
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<double>(sysconf(_SC_PAGESIZE)) / 1e6;
}

/// Makes one of eight calls, on values that differ from call to call. Returns whether it came out
/// right.
bool is_right(const Group& group, unsigned choice, std::int64_t length, std::int64_t base) {
  const int size = group.size();
  const int root = static_cast<int>(base % size);
  const at::Tensor own = at::full({size, length}, base + group.rank(), at::kLong);
  const std::int64_t sum = size * base + size * (size - 1) / 2;
  const auto holds = [](const at::Tensor& tensor, std::int64_t value) {
    const auto* first = tensor.const_data_ptr<std::int64_t>();
    return first[0] == value && first[tensor.numel() / 2] == value &&
           first[tensor.numel() - 1] == value;
  };
  switch (choice % 8) {
    case 0:
      return group.all_reduce(own), holds(own, sum);
    case 1:
      return group.all_reduce_async(own).wait(), holds(own, sum);
    case 2:
      return group.broadcast(own, root), holds(own, base + root);
    case 3:
      return group.reduce(own, Reduce::sum, root),
             holds(own, group.rank() == root ? sum : base + group.rank());
    case 4:
      return holds(group.all_gather(own)[root], base + root);
    case 5:
      return holds(group.scatter(own, root), base + root);
    case 6:
      return holds(group.reduce_scatter(own), sum);
    default:
      return holds(group.all_to_all(own)[root], base + root);
  }
}

TEST(Soak, AHundredThousandRandomCallsWithRandomDelaysKeepMemoryFlat) {
  constexpr int kCalls = 100'000;
  const std::array<Group, 3> groups{world(), world().split(rank() % 2), world().split(rank() / 2)};
  std::mt19937 shared(1);  // NOLINT(bugprone-random-generator-seed): ranks must draw alike.
  std::mt19937 own(rank() + 2);
  int wrong = 0;
  [[maybe_unused]] double settled = 0;
  for (int call = 0; call < kCalls; ++call) {
    if (call == kCalls / 10) settled = resident_megabytes();
    if (own() % 100 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 500));
    // Long enough for the others to ask where it is.
    if (own() % 40'000 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(600));
    const Group& group = groups[shared() % groups.size()];
    const auto length =
        static_cast<std::int64_t>(1 + shared() % (shared() % 100 == 0 ? 20'000 : 100));
    wrong += is_right(group, shared(), length, call) ? 0 : 1;
  }
  EXPECT_EQ(wrong, 0);
#ifndef __SANITIZE_ADDRESS__  // It holds freed memory back.
  EXPECT_LT(resident_megabytes(), settled + 4);
#endif
}

}  // namespace
}  // namespace lockstep::testing
