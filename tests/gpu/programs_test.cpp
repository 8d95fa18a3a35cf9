// The examples on mock GPUs, as a user runs them.

#include <fstream>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

/// A counter in the line that rank 0 ends with.
std::int64_t count_of(const Outcome& outcome, const std::string& counter) {
  const std::size_t line = outcome.mock.find("mock[0] counts");
  const std::string counts = outcome.mock.substr(line, outcome.mock.find('\n', line) - line);
  const std::size_t place = counts.find(" " + counter + "=");
  return place == std::string::npos ? 0 : std::stol(counts.substr(place + counter.size() + 2));
}

TEST(TrainClassifierOnGpus, GivesTheWeightsOfOneCpuProcess) {
  const std::string program = "train_classifier --steps 20 --dtype float64 --json";
  const nlohmann::json alone = run("CUDA_VISIBLE_DEVICES= " + program).json();
  for (const char* flags : {"", " --shard-optimizer"}) {
    const Outcome outcome = run("lockstep run -n 2 " + program + flags);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_NEAR(outcome.json().at("weights_l2"), alone.at("weights_l2"), 1e-9);
    EXPECT_EQ(outcome.json().at("accuracy"), alone.at("accuracy"));
    EXPECT_GT(count_of(outcome, "nccl_calls"), 20);
  }
}

TEST(TrainClassifierOnGpus, TakesNoMoreKernelsThanDdpAndNeverWaits) {
  const auto train = [](int steps) {
    return run(
        fmt::format("lockstep run -n 2 train_classifier --shard-optimizer --steps {}", steps));
  };
  const Outcome shorter = train(3);
  const Outcome longer = train(13);
  const auto in_ten_steps = [&](const std::string& counter) {
    return count_of(longer, counter) - count_of(shorter, counter);
  };
  fmt::print("a step of train_classifier: {} kernels\n", in_ten_steps("kernels") / 10);
  EXPECT_THAT(in_ten_steps("kernels"), ::testing::AllOf(::testing::Gt(0), ::testing::Le(950)));
  EXPECT_EQ(in_ten_steps("host_syncs"), 0);
  EXPECT_EQ(in_ten_steps("pageable_copies"), 0);
}

TEST(EvalLanguageModelOnGpus, NeverFailsForHavingMoreMemory) {
  // With 256 MB, the logits of eight sentences fit, but not the metrics' scratch beside them.
  const auto score = [](int megabytes) {
    return run(
        fmt::format("MOCK_CUDA_MEMORY_MB={} eval_language_model --sentences 16 --json", megabytes));
  };
  const nlohmann::json ample = score(1024).json();
  for (const int megabytes : {200, 244, 256}) {
    const Outcome outcome = score(megabytes);
    ASSERT_EQ(outcome.status, 0) << megabytes << " MB: " << outcome.err;
    EXPECT_EQ(outcome.json().at("f1"), ample.at("f1"));
    EXPECT_NEAR(outcome.json().at("perplexity"), ample.at("perplexity"), 1e-9);
  }
}

TEST(Linking, GivesAProgramTheStandardLibrarysRemoveAll) {
  const ScratchFolder folder;
  EXPECT_EQ(run(fmt::format("cd '{}' && gpu_scenario removes-a-folder", folder.path())).out,
            "0: removed=2\n");
}

TEST(Profile, TimesTheGpuWithoutWaitingForIt) {
  const ScratchFolder home;
  const Outcome profiled =
      run(with_mock_gpus("2", home.path()) +
          "MOCK_CUDA_TRACE=1 LOCKSTEP_LINK=staging MOCK_CUDA_COPY_GBPS=0.2 lockstep run "
          "--profile ~ profiled link");
  // The host is done at once, so only the GPU's events can tell.
  const auto summary = nlohmann::json::parse(std::ifstream(home.path() + "/summary.json"));
  EXPECT_EQ(summary.at("bottleneck"), "link") << profiled.err;
  EXPECT_EQ(summary.at("steps"), 12);
  EXPECT_LE(summary.at("bytes_per_second"), 0.2e9);
  EXPECT_GE(summary.at("ranks").at(0).at("communication"), (64 << 20) / 0.2e9 / 2);
  // Each rank waits once, to set its clock.
  EXPECT_EQ(occurrences(profiled.mock, "host_syncs event"), 2);
  EXPECT_LE(occurrences(profiled.mock, "host_syncs "), 20);
}

}  // namespace
}  // namespace lockstep::testing
