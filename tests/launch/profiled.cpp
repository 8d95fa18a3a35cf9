// `profiled FAULT` trains with one fault planted. Sleep stands for compute, so that a busy machine
// changes little. Rank 0 ends by printing what `World::profile` says.

#include <thread>

#include <fmt/format.h>
#include <torch/data/datasets/base.h>

#include <lockstep/data_loader.h>
#include <lockstep/data_parallel.h>
#include <lockstep/world.h>

namespace {

void work(int milliseconds) {
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
}

struct SlowData : torch::data::datasets::Dataset<SlowData, int> {
  explicit SlowData(int milliseconds) : milliseconds(milliseconds) {}
  int get(std::size_t /*index*/) override { return work(milliseconds), 0; }
  [[nodiscard]] std::optional<std::size_t> size() const override { return std::nullopt; }

  int milliseconds;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const std::string_view fault = argv[1];
  const lockstep::World world;
  const bool is_last = world.rank() == world.size() - 1;
  if (fault == "no-steps") {
    work(is_last ? 500 : 10);
    world.barrier("a \"label\"\n\xff");
    return 0;
  }
  const at::Tensor weight = at::ones({1000}, world.device()).requires_grad_();
  const at::Tensor ballast = at::zeros({fault == "link" ? 16 << 20 : 1}, world.device());
  lockstep::DataParallel parallel({weight}, world);
  const lockstep::DataLoader loader(
      SlowData(fault == "loader" || (fault == "one-loader" && is_last) ? 60 : 0),
      lockstep::Sampler(13 * world.size(), world, {.global_batch_size = world.size()}));
  int step = 0;
  for ([[maybe_unused]] const auto& batch : loader.epoch(0)) {
    const bool is_slow = (fault == "rank" && is_last) ||
                         (fault == "two-ranks" && world.rank() > 0) ||
                         (fault == "uneven" && ++step % world.size() == world.rank());
    work(fault == "link" ? 0 : is_slow ? 120 : 60);
    world.all_reduce(ballast);
    parallel.backward(weight.sum(), 1);
  }
  std::ignore = weight.grad().cpu();
  const lockstep::Profile profile = world.profile();
  if (world.rank() == 0)
    fmt::print("slowest {} of {} steps\n", profile.slowest_rank.value_or(-1), profile.steps);
}
