// `lockstep run --profile`, on jobs with a fault planted.

#include <fstream>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

class Profile : public ::testing::Test {
 protected:
  Outcome launch(std::string_view program, int ranks = 2) {
    return run(fmt::format("CUDA_VISIBLE_DEVICES= lockstep run -n {} --profile '{}/new' {}", ranks,
                           folder.path(), program));
  }

  nlohmann::json read(const char* name) {
    return nlohmann::json::parse(std::ifstream(folder.path() + "/new/" + name));
  }

  void expect_verdict(const char* bottleneck, const nlohmann::json& slowest_rank) {
    const nlohmann::json summary = read("summary.json");
    EXPECT_EQ(summary.at("bottleneck"), bottleneck) << summary;
    EXPECT_EQ(summary.at("slowest_rank"), slowest_rank) << summary;
  }

  ScratchFolder folder;
};

TEST_F(Profile, NamesASlowRankAndTellsTheProgramTheSame) {
  const Outcome outcome = launch("profiled rank", 3);
  expect_verdict("slow_rank", 2);
  EXPECT_THAT(outcome.err, ContainsRegex("rank +compute +loading +waiting +communication\n.*"
                                         "Rank 2 arrives last in [0-9]+% of steps, by [0-9.]+ ms"));
  EXPECT_EQ(outcome.out, "slowest 2 of 12 steps\n");
}

TEST_F(Profile, NamesSlowRanksThatAreAlike) {
  EXPECT_THAT(launch("profiled two-ranks", 3).err,
              ContainsRegex("(ranks 1-2|Rank [12]) arrives last"));
}

TEST_F(Profile, NamesASlowLoader) {
  EXPECT_THAT(launch("profiled loader").err, HasSubstr("Waiting for data takes"));
  expect_verdict("loader", nullptr);
  EXPECT_THAT(launch("profiled one-loader").err, HasSubstr("since it waits for its data"));
  expect_verdict("loader", 1);
}

TEST_F(Profile, NamesASlowLink) {
  EXPECT_THAT(launch("profiled link").err,
              ContainsRegex("Communication takes [0-9]+% of a step at [0-9.]+ GB/s; accumulating"));
  expect_verdict("link", nullptr);
}

TEST_F(Profile, BlamesNoRankWhereTheyTakeTurns) {
  launch("profiled uneven");
  expect_verdict("uneven_steps", nullptr);
}

TEST_F(Profile, FindsNothingWhereThereIsNothing) {
  for (const int ranks : {1, 2}) {
    EXPECT_THAT(launch("profiled nothing", ranks).err, HasSubstr("Nothing stands out"));
    expect_verdict("none", nullptr);
  }
}

TEST_F(Profile, TakesARunWithoutStepsAsAWholeAndKeepsLabelsText) {
  launch("profiled no-steps");
  expect_verdict("slow_rank", 1);
  EXPECT_THAT(read("trace.json").dump(), HasSubstr(R"("label":"a \"label\"\n)"));
}

TEST_F(Profile, TracesAllRanksOnOneClock) {
  launch("profiled rank");
  std::array<std::vector<std::int64_t>, 2> step_ends;
  const nlohmann::json trace = read("trace.json");
  for (const auto& event : trace.at("traceEvents")) {
    if (event.at("name") != "step") continue;
    step_ends.at(event.at("pid")).push_back(event.at("ts").get<int>() + event.at("dur").get<int>());
  }
  ASSERT_EQ(step_ends[0].size(), 13);
  ASSERT_EQ(step_ends[1].size(), 13);
  // No rank can end a step before the other has ended the one before.
  for (int step = 1; step < 13; ++step) {
    EXPECT_GT(step_ends[0][step], step_ends[1][step - 1]);
    EXPECT_GT(step_ends[1][step], step_ends[0][step - 1]);
  }
  EXPECT_EQ(run("ls -A " + folder.path() + "/new").out, "summary.json\ntrace.json\n");
}

TEST_F(Profile, SaysWhyThereIsNoneAndKeepsTheStatus) {
  const Outcome outcome = launch("sh -c 'exit 7'");
  EXPECT_EQ(outcome.status, 7);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("no profile was written"), HasSubstr("ranks 0-1")));
  EXPECT_THAT(run("lockstep run --profile " + folder.write("file", "") + " true").err,
              HasSubstr("cannot make the profile's folder"));
}

}  // namespace
}  // namespace lockstep::testing
