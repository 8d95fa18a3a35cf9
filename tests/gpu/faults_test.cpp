// What a job does when its link, or a rank that uses it, goes wrong.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

Outcome job(std::string_view settings, std::string_view scenario, int timeout_seconds = 40) {
  const ScratchFolder home;
  return run(fmt::format("{}{} lockstep run -n 2 --timeout {} gpu_scenario {}",
                         with_mock_gpus("2", home.path()), settings, timeout_seconds, scenario));
}

void expect_staging(const Outcome& outcome, std::string_view cause) {
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(occurrences(outcome.out, "sum=6 "), 2);
  EXPECT_THAT(outcome.err, HasSubstr(cause));
  EXPECT_EQ(occurrences(outcome.err, "will be staged through host memory"), 1);
}

TEST(FirstExchange, ThatFailsOnAllRanksGivesWayToStaging) {
  expect_staging(job("MOCK_NCCL_FAULT=zeros", "sum"), "delivered wrong data");
  expect_staging(job("MOCK_NCCL_FAULT=error", "sum"), "first exchange failed");
}

TEST(FirstExchange, ThatFailsOnOneRankDoesToo) {
  expect_staging(job("MOCK_NCCL_FAULT=zeros:1", "sum"), "rank 1: NCCL's first exchange delivered");
  expect_staging(job("MOCK_NCCL_FAULT=error:1", "sum"), "rank 1: NCCL's first exchange failed");
  expect_staging(job("MOCK_CUDA_MEMORY_MB=64", "sum-on-a-full-gpu"), "out of memory");
}

TEST(FirstExchange, ThatHangsIsAnErrorThatPointsToTheDoctor) {
  const Outcome outcome = job("MOCK_NCCL_FAULT=hang", "sum", 6);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(occurrences(outcome.err, "did not exchange data within 3 s. Run `lockstep doctor`"), 1)
      << outcome.err;
}

TEST(FirstExchange, ConnectsNoPairsAndOpensNoPort) {
  const Outcome outcome = job("MOCK_CUDA_TRACE=1", "sum");
  EXPECT_THAT(outcome.mock, AllOf(HasSubstr("nccl_calls all_reduce"), Not(HasSubstr("all_to_all")),
                                  Not(HasSubstr("send/recv"))));
  EXPECT_EQ(occurrences(outcome.out, "ports=0 "), 2) << outcome.out;
  EXPECT_EQ(occurrences(outcome.mock, "nccl_communicators on lo"), 2);
  EXPECT_THAT(outcome.out,
              AllOf(Not(HasSubstr("NCCL_SOCKET_IFNAME")), Not(HasSubstr("TORCH_NCCL"))));
}

TEST(FirstExchange, OfSendsThatDeliverZerosStagesThoseCalls) {
  const Outcome outcome = job("MOCK_NCCL_FAULT=zeros:1:3", "sends-to-all");
  EXPECT_THAT(outcome.out,
              AllOf(HasSubstr("0: received=3 gathered=6"), HasSubstr("1: received=3")));
  EXPECT_THAT(outcome.err, HasSubstr("sends between GPUs delivered wrong data"));
}

TEST(FirstExchange, OfStagingThatFailsGivesWayToTheHost) {
  const Outcome outcome = job("LOCKSTEP_LINK=staging MOCK_CUDA_NO_REGISTER=1", "sum");
  EXPECT_EQ(occurrences(outcome.out, "sum=6 "), 2);
  EXPECT_THAT(outcome.err, HasSubstr("rank 1: staging's first exchange failed"));
}

TEST(FirstExchange, OfStagingThatTheGpuDoesNotDeliverGivesWayToTheHost) {
  for (const auto& [fault, cause] : {std::pair{"lost-writes", "the host does not see"},
                                     {"skipped-waits", "the GPU does not wait"},
                                     {"endless-waits", "the GPU does not see"},
                                     {"lost-later", "did not end within 5 s"}}) {
    const Outcome outcome =
        job(fmt::format("LOCKSTEP_LINK=staging MOCK_CUDA_COUNTER_FAULT={}", fault), "sum", 10);
    EXPECT_EQ(occurrences(outcome.out, "sum=6 "), 2) << fault << outcome.err;
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  }
}

constexpr std::string_view kSlowStaging = "LOCKSTEP_LINK=staging MOCK_CUDA_COPY_GBPS=0.03";

TEST(Staging, NamesAFrozenRankAndGivesNoWrongSum) {
  const Outcome outcome = job(kSlowStaging, "freezes-in-a-sum", 6);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, IsEmpty());
  EXPECT_THAT(outcome.err, ContainsRegex("rank 0: staging timed out: waited 6 s for all_reduce at "
                                         "scenario.cpp.*rank 1, on .*, is missing"));
}

TEST(Staging, NamesADeadRank) {
  const Outcome outcome = job(kSlowStaging, "dies-in-a-sum");
  EXPECT_THAT(outcome.out, IsEmpty());
  EXPECT_THAT(outcome.err, ContainsRegex("rank 1, on .*, was killed by SIGKILL"));
}

TEST(Staging, ThatOneRankCancelsGivesNoOtherAWrongSum) {
  const Outcome outcome = job(kSlowStaging, "abandons-a-sum");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, Not(HasSubstr("sum=")));
  EXPECT_THAT(outcome.err, HasSubstr("rank 1: staging failed: it has lost another rank"));
}

TEST(EndOfJob, ByExitOrWithAStaticWorldIsClean) {
  // Freed memory is overwritten, so that a use of it cannot pass by chance.
  const char* perturbed = "MALLOC_PERTURB_=165 GLIBC_TUNABLES=glibc.malloc.tcache_count=0";
  for (const char* scenario : {"calls-exit", "static-world"}) {
    const Outcome outcome = job(perturbed, scenario);
    EXPECT_EQ(outcome.status, 0) << scenario;
    EXPECT_EQ(occurrences(outcome.out, "done"), 2);
    EXPECT_THAT(outcome.err, IsEmpty());
  }
  EXPECT_EQ(job(perturbed, "static-world-returns-3").status, 3);
}

TEST(Timeout, InTheLastCollectiveEndsTheJobAndGivesNoWrongSum) {
  const Outcome outcome = job("MOCK_NCCL_FAULT=stop:1:4", "prints-sums", 6);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(occurrences(outcome.out, "sum="), occurrences(outcome.out, "sum=3\n")) << outcome.out;
  EXPECT_THAT(outcome.err, ContainsRegex("rank 0: NCCL timed out: waited 6 s for all_reduce at "
                                         "scenario.cpp.*rank 1, on .*, is missing"));
}

TEST(Timeout, OfARankThatWaitsForItsGpuWarnsAndNamesTheFrozenRank) {
  // Two calls start the link and one sends the weights. Then each step has a bucket and the loss.
  const Outcome outcome = job("MOCK_NCCL_FAULT=stop:1:7", "trains-for-ever", 6);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(occurrences(outcome.out, "loss="), 2);
  EXPECT_THAT(outcome.err,
              ContainsRegex("^lockstep: still waiting after [3-5] s.*waited 6 s.*rank 1, on .*, is "
                            "missing; it was last seen in all_reduce \"the loss\""));
  EXPECT_EQ(occurrences(outcome.err, "waited"), 1);
  EXPECT_THAT(outcome.err, Not(HasSubstr(".cpp:] "))) << "c10d's own lines";
}

TEST(Timeout, PassesWhileQueriesOfEventsBlock) {
  const Outcome nccl =
      job("MOCK_CUDA_BLOCKED_QUERIES=1 MOCK_NCCL_FAULT=hang:1:5", "catches-failures", 6);
  // The program may be held up too, and is then ended in place of being thrown the error.
  EXPECT_THAT(nccl.out + nccl.err, HasSubstr("NCCL timed out: waited 6 s"));
  const Outcome staging =
      job(fmt::format("MOCK_CUDA_BLOCKED_QUERIES=1 {}", kSlowStaging), "freezes-in-a-sum", 6);
  EXPECT_THAT(staging.err, HasSubstr("staging timed out"));
}

TEST(Timeout, IsExtendedByLongWait) {
  const Outcome outcome = job("", "slow-backward", 4);
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(occurrences(outcome.out, "gradient=1.5\n"), 2);
  EXPECT_THAT(outcome.err, IsEmpty());
}

TEST(LaterFailure, CanBeCaughtOnEveryRankAndFreesTheGpu) {
  for (const auto& [fault, cause] : {std::pair{"hang:1:5", "NCCL timed out"},
                                     {"lost:1:5", "NCCL failed"},
                                     {"refuse::5", "unhandled system error"}}) {
    // As torchrun sets it, which would have c10d abort the process.
    const Outcome outcome =
        job(fmt::format("TORCH_NCCL_ASYNC_ERROR_HANDLING=1 MOCK_NCCL_FAULT={}", fault),
            "catches-failures", 6);
    EXPECT_EQ(occurrences(outcome.out, "caught"), 4) << fault << outcome.out << outcome.err;
    EXPECT_EQ(occurrences(outcome.out, "the GPU is free"), 2) << fault;
    EXPECT_THAT(outcome.out, HasSubstr(cause));
  }
}

TEST(LaterFailure, EndsARankThatIsBlockedOnItsGpu) {
  const Outcome outcome = job("MOCK_NCCL_FAULT=lost:1:3", "prints-sums");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(occurrences(outcome.out, "sum="), occurrences(outcome.out, "sum=3\n")) << outcome.out;
  EXPECT_THAT(outcome.err, HasSubstr("NCCL failed"));
}

}  // namespace
}  // namespace lockstep::testing
