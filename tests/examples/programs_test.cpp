// The training examples, as a user runs them.

#include <filesystem>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::Not;

Outcome on_ranks(int ranks, const std::string& program) {
  return run(fmt::format("lockstep run --share-gpus -n {} {} --json", ranks, program));
}

TEST(TrainClassifier, LearnsGeneratedImagesAlikeOnAnyNumberOfRanks) {
  const std::string program = "train_classifier --steps 40 --global-batch-size 50 --dtype float64";
  const Outcome alone = run(program + " --json");
  ASSERT_EQ(alone.status, 0) << alone.err;
  EXPECT_GT(alone.json().at("accuracy"), 0.9);

  const Outcome three = on_ranks(3, program);
  EXPECT_EQ(occurrences(three.err, "generated images"), 1);
  EXPECT_THAT(three.err, HasSubstr("40/40"));
  EXPECT_EQ(occurrences(three.out, "\n"), 1);
  EXPECT_EQ(three.json().at("steps"), 40);
  EXPECT_EQ(three.json().at("samples"), 1001);
  EXPECT_EQ(three.json().at("accuracy"), alone.json().at("accuracy"));
  EXPECT_NEAR(three.json().at("weights_l2"), alone.json().at("weights_l2"), 1e-9);
  EXPECT_GT(three.json().at("peak_rss_mb"), 0);
}

TEST(TrainContrastive, LearnsAlikeOnAnyNumberOfRanks) {
  const nlohmann::json alone = on_ranks(1, "train_contrastive").json();
  EXPECT_LT(alone.at("last_loss"), 0.7 * alone.at("first_loss").get<double>());
  EXPECT_NEAR(on_ranks(3, "train_contrastive").json().at("last_loss"), alone.at("last_loss"), 1e-9);
}

TEST(TrainClassifier, ABadFlagIsReportedOnce) {
  const Outcome outcome = on_ranks(2, "train_classifier --dtype int8");
  EXPECT_NE(outcome.status, 0);
  EXPECT_EQ(occurrences(outcome.err, "int8 not in"), 1);
}

std::string idx(std::initializer_list<int> shape) {
  std::string bytes{0, 0, 8, static_cast<char>(shape.size())};
  int count = 1;
  for (const int extent : shape) {
    bytes += {0, 0, 0, static_cast<char>(extent)};
    count *= extent;
  }
  for (int i = 0; i < count; ++i) bytes += static_cast<char>(i % 3);
  return bytes;
}

class IdxFiles : public ::testing::Test {
 protected:
  void SetUp() override {
    folder.write("train-images-idx3-ubyte", idx({9, 5, 7}));
    folder.write("train-labels-idx1-ubyte", idx({9}));
    folder.write("t10k-images-idx3-ubyte", idx({4, 5, 7}));
    folder.write("t10k-labels-idx1-ubyte", idx({4}));
  }

  Outcome train(int ranks = 1) {
    return on_ranks(ranks, "train_classifier --data " + folder.path());
  }

  void expect_refusal(const char* file, const char* reason, int ranks = 1) {
    const Outcome outcome = train(ranks);
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, HasSubstr(file));
    EXPECT_EQ(occurrences(outcome.err, reason), 1) << outcome.err;
  }

  ScratchFolder folder;
};

TEST_F(IdxFiles, AreReadGzippedOrNot) {
  const nlohmann::json plain = train().json();
  EXPECT_EQ(plain.at("samples"), 4);
  run(fmt::format("gzip {}/t*", folder.path()));
  EXPECT_EQ(train().json().at("weights_l2"), plain.at("weights_l2"));
}

TEST_F(IdxFiles, Missing) {
  std::filesystem::remove(folder.path() + "/t10k-labels-idx1-ubyte");
  expect_refusal("t10k-labels-idx1-ubyte", "no such file", /*ranks=*/2);
}

TEST_F(IdxFiles, Truncated) {
  const std::string file = folder.write("train-images-idx3-ubyte", idx({9, 5, 7}).substr(0, 100));
  expect_refusal("train-images-idx3-ubyte", "expected 315 bytes after the header, got 84");
  folder.write("train-images-idx3-ubyte", idx({9, 5, 7}));
  run(fmt::format("gzip {0} && truncate -s -12 {0}.gz", file));
  expect_refusal("train-images-idx3-ubyte.gz", "truncated or damaged");
}

TEST_F(IdxFiles, Mismatched) {
  folder.write("t10k-images-idx3-ubyte", idx({4, 7, 5}));
  expect_refusal("t10k-images-idx3-ubyte", "has images of 7x5, but the training images are 5x7");
  folder.write("train-labels-idx1-ubyte", idx({8}));
  expect_refusal("train-labels-idx1-ubyte", "has 8 labels");
  folder.write("train-images-idx3-ubyte", idx({9}));
  expect_refusal("train-images-idx3-ubyte", "expected an IDX file of images");
}

TEST(FailureEnded, AnUnusedPoolerAndPyramidBreakTheNextStep) {
  const std::string program = "train_multimodal --steps 12 --global-batch-size 3 --dtype float64";
  const nlohmann::json alone = on_ranks(1, program).json();
  const Outcome four = on_ranks(4, program + " --sync-bn 4");
  EXPECT_NEAR(four.json().at("weights_l2"), alone.at("weights_l2"), 1e-9);
  EXPECT_THAT(four.json().at("unused_parameters").get<std::vector<std::string>>(),
              AllOf(Contains("pooler.weight"), Contains("outputs.2.1.bias"),
                    Not(Contains("stages.2.0.weight"))));
  EXPECT_EQ(occurrences(four.err, "no rank used pooler.weight"), 1);

  // The second pair of ranks has one row between them, and the last rank none.
  EXPECT_EQ(on_ranks(4, program + " --sync-bn 2").status, 0);
  EXPECT_THAT(on_ranks(2, program + " --sync-bn 3").err,
              HasSubstr("2 ranks do not divide into groups of 3"));
}

}  // namespace
}  // namespace lockstep::testing
