// train_classifier with a sharded optimizer and checkpoints, as a user runs it.

#include <cmath>
#include <cstring>
#include <fstream>
#include <iostream>
#include <sstream>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

/// The elements of a safetensors file of doubles, read with none of the library's code.
std::vector<double> doubles_in(const std::string& file) {
  std::ostringstream stream;
  stream << std::ifstream(file, std::ios::binary).rdbuf();
  const std::string bytes = stream.str();
  std::uint64_t header = 0;
  bytes.copy(reinterpret_cast<char*>(&header), sizeof(header));
  const std::string data = bytes.substr(sizeof(header) + header);
  std::vector<double> values(data.size() / sizeof(double));
  std::memcpy(values.data(), data.data(), data.size());
  return values;
}

class TrainClassifier : public ::testing::Test {
 protected:
  /// An epoch has 9 steps, of which the last has 3 rows.
  [[nodiscard]] std::string command(int ranks, const std::string& name,
                                    const std::string& flags) const {
    return fmt::format(
        "CUDA_VISIBLE_DEVICES= lockstep run -n {} train_classifier --json --dtype float64 "
        "--global-batch-size 250 --checkpoint {}/{} {}",
        ranks, scratch.path(), name, flags);
  }

  nlohmann::json train(int ranks, const std::string& name, const std::string& flags) {
    const Outcome outcome = run(command(ranks, name, flags));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.json();
  }

  /// The largest between two runs' parameters and buffers at step 12.
  [[nodiscard]] double difference(const std::string& one, const std::string& other) const {
    const auto weights = [&](const std::string& name) {
      return doubles_in(fmt::format("{}/{}/step-00000012/model.safetensors", scratch.path(), name));
    };
    const std::vector<double> ours = weights(one);
    const std::vector<double> theirs = weights(other);
    EXPECT_GT(ours.size(), 20000);
    double largest = 0;
    for (std::size_t i = 0; i < ours.size(); ++i) {
      const double gap = std::abs(ours[i] - theirs.at(i));
      largest = std::isnan(gap) ? INFINITY : std::max(largest, gap);
    }
    std::cout << fmt::format("{} and {} differ by {:.1e}\n", one, other, largest);
    return largest;
  }

  ScratchFolder scratch;
};

TEST_F(TrainClassifier, ShardedOrResumedOnOtherRanksMatchesOneUnshardedRun) {
  EXPECT_EQ(train(1, "plain", "--steps 12").at("resumed_from"), 0);
  for (int ranks = 1; ranks <= 4; ++ranks) {
    const std::string name = fmt::format("sharded-{}", ranks);
    train(ranks, name, "--steps 12 --shard-optimizer");
    EXPECT_LT(difference(name, "plain"), 1e-9);
  }

  train(2, "resumed", "--steps 5 --shard-optimizer --checkpoint-every 2");
  const nlohmann::json resumed = train(3, "resumed", "--steps 12 --shard-optimizer");
  EXPECT_EQ(resumed.at("resumed_from"), 5);
  EXPECT_EQ(resumed.at("steps"), 12);
  EXPECT_LT(difference("resumed", "plain"), 1e-9);
}

TEST_F(TrainClassifier, ResumedOnTheSameRanksIsBitIdenticalWithDropout) {
  const std::string flags = "--shard-optimizer --dropout 0.3 --steps ";
  train(2, "whole", flags + "12");
  train(2, "resumed", flags + "5");
  EXPECT_EQ(train(2, "resumed", flags + "12").at("resumed_from"), 5);
  EXPECT_EQ(difference("resumed", "whole"), 0);
}

TEST_F(TrainClassifier, SavesAndStopsWhenOneRankGetsSigterm) {
  // Each rank notes its process id, and then becomes the program.
  const std::string wrapper = scratch.write("rank.sh", R"(echo $$ >"$0.$RANK"; exec "$@")");
  const Outcome stopped = run(fmt::format(
      "lockstep run --share-gpus -n 2 bash {0} train_classifier --json --steps 1000000 "
      "--checkpoint {1}/run "
      "--checkpoint-every 3 & until compgen -G '{1}/run/step-*' >/dev/null; do sleep 0.05; done; "
      "kill -TERM $(cat {0}.1); wait $!",
      wrapper, scratch.path()));
  ASSERT_EQ(stopped.status, 0) << stopped.err;
  const Outcome again =
      run(fmt::format("train_classifier --json --steps 0 --checkpoint {}/run", scratch.path()));
  EXPECT_EQ(again.json().at("resumed_from"), stopped.json().at("steps"));
  EXPECT_EQ(again.json().at("weights_l2"), stopped.json().at("weights_l2"));
}

}  // namespace
}  // namespace lockstep::testing
