// `probe TASK` does one of the doctor's tasks, and prints what it finds as lines of JSON. Before
// each stage it prints `{"stage": ...}`, so that a hang can be placed. Throws if a check fails, and
// prints Lockstep's messages as `{"error": ...}`.
//
//   describe       alone: the versions, and the UUIDs of the GPUs
//   describe-host  the same, and the mode of this host's link plan
//   copies         alone: direct copies between each pair of GPUs, each way
//   link           on ranks: the mode of LOCKSTEP_LINK; collectives, training and bandwidth

#include <array>
#include <chrono>
#include <cstdio>
#include <map>
#include <random>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <torch/version.h>

#include <lockstep/data_parallel.h>
#include <lockstep/sampler.h>
#include <lockstep/world.h>

#include "comm/internal/launcher/link_plan.h"
#include "comm/internal/text.h"
#include "comm/src/bootstrap/mpi/session.h"
#include "comm/src/collectives/group_impl.h"

namespace lockstep::launch {
namespace {

/// In elements. Some links fail only from 512 KiB up.
constexpr std::array<std::int64_t, 2> kSizes{3, 1 << 20};

void say(const nlohmann::json& facts) {
  std::puts(facts.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace).c_str());
  std::fflush(stdout);
}

/// Whole numbers, so that sums are exact, and never zero. A new seed keeps what an earlier run left
/// in memory from passing for a copy.
at::Tensor fresh_values(at::IntArrayRef shape, std::uint64_t seed) {
  return at::randint(1, 1000, shape, at::detail::createCPUGenerator(seed), at::kFloat);
}

void describe() {
  const detail::Platform& platform = *detail::current_platform();
  say({{"libtorch", TORCH_VERSION},
       {"cuda", platform.toolkit_version()},
       {"mpi", detail::mpi_version()},
       {"uuids", platform.device_uuids()}});
}

void describe_host() {
  describe();
  const std::vector<std::string> uuids = detail::current_platform()->device_uuids();
  say({{"rung", detail::plan_links(detail::take_inventory(), uuids).mode}});
}

void check_copies() {
  detail::Platform& platform = *detail::current_platform();
  const auto count = static_cast<int>(platform.device_uuids().size());
  std::vector<std::string> wrong;
  for (int from = 0; from < count; ++from) {
    for (int to = 0; to < count; ++to) {
      if (from == to) continue;
      const std::string pair = fmt::format("GPU {} to GPU {}", from, to);
      say({{"stage", pair}});
      const auto arrives = [&](std::int64_t size) {
        const at::Tensor values = fresh_values(size, std::random_device()());
        const at::Tensor source = values.to(platform.activate(from));
        return at::zeros({size}, platform.activate(to)).copy_(source).cpu().equal(values);
      };
      if (!std::ranges::all_of(kSizes, arrives)) wrong.push_back(pair);
    }
  }
  say({{"wrong", wrong}});
}

void check_collectives(const World& world, std::int64_t size) {
  const int rank = world.rank();
  const int root = world.size() - 1;
  // What each rank holds for each rank.
  const at::Tensor all = fresh_values({world.size(), world.size(), size / world.size() + 1},
                                      world.broadcast(std::random_device()()));
  const auto own = [&] { return all[rank].to(world.device(), at::kFloat, false, /*copy=*/true); };
  const auto check = [&](std::string_view name, const at::Tensor& expected,
                         const auto& collective) {
    const std::string stage = fmt::format("{} of {} bytes", name, all[rank].nbytes());
    if (rank == 0) say({{"stage", stage}});
    at::Tensor tensor = own();
    collective(tensor);
    const bool right = tensor.defined() ? tensor.cpu().equal(expected) : !expected.defined();
    if (!world.all(right)) throw Error("wrong data arrived");
  };
  using Tensor = at::Tensor&;
  check("all_reduce", all.sum(0), [&](Tensor t) { world.all_reduce(t); });
  check("asynchronous all_reduce", all.amax(0),
        [&](Tensor t) { world.all_reduce_async(t, Reduce::max).wait(); });
  check("broadcast", all[root], [&](Tensor t) { world.broadcast(t, root); });
  check("reduce", rank == root ? all.sum(0) : all[rank],
        [&](Tensor t) { world.reduce(t, Reduce::sum, root); });
  check("all_gather", all, [&](Tensor t) { t = world.all_gather(t); });
  check("gather", rank == root ? all : at::Tensor(), [&](Tensor t) { t = world.gather(t, root); });
  check("scatter", all[root][rank], [&](Tensor t) { t = world.scatter(t, root); });
  check("reduce_scatter", all.sum(0)[rank], [&](Tensor t) { t = world.reduce_scatter(t); });
  check("all_to_all", all.select(1, rank), [&](Tensor t) { t = world.all_to_all(t); });
}

/// A small network and its data, which every rank draws alike.
struct Regression {
  static constexpr std::int64_t kSamples = 65;

  explicit Regression(at::Device device) {
    const at::Generator generator = at::detail::createCPUGenerator(1);
    const auto draw = [&](at::IntArrayRef shape) {
      return at::randn(shape, generator, at::kDouble).div(8).to(device);
    };
    inputs = draw({kSamples, 64});
    targets = draw({kSamples, 8});
    weights = {draw({256, 64}).requires_grad_(), draw({8, 256}).requires_grad_()};
  }

  [[nodiscard]] at::Tensor loss(const at::Tensor& rows) const {
    const at::Tensor index = rows.to(inputs.device());
    const at::Tensor hidden = at::linear(inputs.index_select(0, index), weights[0]).tanh();
    return at::linear(hidden, weights[1]).sub(targets.index_select(0, index)).square().mean();
  }

  void step() const {
    const c10::NoGradGuard no_grad;
    for (const at::Tensor& weight : weights) weight.sub_(std::exchange(weight.mutable_grad(), {}));
  }

  at::Tensor inputs;
  at::Tensor targets;
  std::vector<at::Tensor> weights;
};

void check_training(const World& world) {
  if (world.rank() == 0) say({{"stage", "training"}});
  const Regression shared(world.device());
  const Regression alone(at::kCPU);
  DataParallel parallel(shared.weights, world, {.bucket_bytes = 1024});
  const SamplerOptions batches{.global_batch_size = 16, .shuffle = true};
  const Sampler::Epoch own = Sampler(Regression::kSamples, world, batches).epoch(0);
  const Sampler::Epoch whole =
      Sampler(Regression::kSamples, world.split(world.rank()), batches).epoch(0);
  for (std::int64_t batch = 0; batch < own.size(); ++batch) {
    const at::Tensor rows = own[batch];
    rows.numel() > 0 ? parallel.backward(shared.loss(rows), static_cast<double>(rows.numel()))
                     : parallel.idle();
    shared.step();
    alone.loss(whole[batch]).backward();
    alone.step();
  }
  parallel.verify_replicas();
  const auto matches = [](const at::Tensor& one, const at::Tensor& other) {
    return one.cpu().allclose(other, 0, 1e-10);
  };
  if (!world.all(std::ranges::equal(shared.weights, alone.weights, matches))) {
    throw Error("the weights differ from those of one process");
  }
}

void measure_bandwidth(const World& world) {
  if (world.rank() == 0) say({{"stage", "measuring bandwidth"}});
  std::map<std::int64_t, double> timings;
  for (const std::int64_t bytes : {64 << 10, 512 << 10, 4 << 20, 32 << 20}) {
    const at::Tensor data = at::zeros({bytes / 4}, world.device());
    const auto seconds_for = [&](std::int64_t rounds) {
      const auto start = std::chrono::steady_clock::now();
      for (std::int64_t round = 0; round < rounds; ++round) world.all_reduce(data);
      std::ignore = data[0].item();  // Waits for the device.
      const double seconds = detail::seconds_in(std::chrono::steady_clock::now() - start);
      return world.all_reduce(seconds / static_cast<double>(rounds), Reduce::max);
    };
    seconds_for(1);
    timings[bytes] = seconds_for(std::clamp<std::int64_t>((64 << 20) / bytes, 5, 50));
  }
  if (world.rank() == 0) say({{"timings", timings}});
}

void check_link() {
  const World world;
  detail::GroupImpl& group = detail::GroupAccess::state(world);
  if (world.rank() == 0) say({{"stage", "the first exchange"}});
  if (group.may_use_gpu_link(world.device())) {
    const detail::DeviceLink& link = group.link_for_sends(std::nullopt);
    // A job would fall back to staging here, but the question is whether this mode works.
    if (group.job().uses_nccl && !link.nccl) throw Error("NCCL cannot be used");
    if (world.rank() == 0) say({{"is_staged", link.staging != nullptr}});
  }
  for (const std::int64_t size : kSizes) check_collectives(world, size);
  check_training(world);
  measure_bandwidth(world);
}

void probe(std::string_view task) {
  detail::message_sink() = [](std::string_view text, auto /*kind*/) { say({{"error", text}}); };
  if (task == "describe") return describe();
  if (task == "describe-host") return describe_host();
  if (task == "copies") return check_copies();
  if (task == "link") return check_link();
  throw std::invalid_argument(fmt::format("unknown task '{}'", task));
}

}  // namespace
}  // namespace lockstep::launch

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("This program is a part of `lockstep doctor`. Run that.\n", stderr);
    return 2;
  }
  lockstep::launch::probe(argv[1]);
}
