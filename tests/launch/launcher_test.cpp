// `lockstep run` and `lockstep bench`.

#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

TEST(Run, StartsMoreRanksThanCores) {
  const Outcome outcome =
      run("lockstep run -n $(($(nproc) + 3)) sh -c 'echo rank' | wc -l; echo $(($(nproc) + 3))");
  const std::size_t half = outcome.out.size() / 2;
  EXPECT_EQ(outcome.out.substr(0, half), outcome.out.substr(half)) << outcome.err;
}

TEST(Run, TwoJobsAtOnceKeepApart) {
  const Outcome outcome =
      run("lockstep run -n 2 scenario sum & lockstep run -n 3 scenario sum; wait");
  EXPECT_EQ(occurrences(outcome.out, "sum=6 "), 2);
  EXPECT_EQ(occurrences(outcome.out, "sum=18 "), 3);
}

TEST(Run, TheProgramsArgumentsAreItsOwn) {
  const Outcome outcome =
      run(R"(lockstep run -n 1 printf '[%s]' -n 7 --help doctor 'two words' '$HOME')");
  EXPECT_EQ(outcome.out, "[-n][7][--help][doctor][two words][$HOME]");
}

TEST(Run, PassesOnARanksExitStatus) {
  EXPECT_EQ(run("lockstep run -n 2 sh -c 'exit $((OMPI_COMM_WORLD_RANK * 3))'").status, 3);
}

TEST(Run, AMistakeGetsAShortMessage) {
  const Outcome missing = run("lockstep run -n 2 ./no-such-program");
  EXPECT_EQ(missing.status, 1);
  EXPECT_EQ(missing.err,
            "lockstep: cannot run './no-such-program': it is not an executable file.\n");
  EXPECT_THAT(run("lockstep run -n 2").err, HasSubstr("no program was given"));
  EXPECT_THAT(run("lockstep run -n 0 true").err, HasSubstr("-n"));
}

TEST(Run, DoesNotLoadLibTorch) {
  EXPECT_THAT(run("ldd \"$(command -v lockstep)\"").out,
              AllOf(HasSubstr("libc.so"), Not(HasSubstr("libtorch"))));
}

TEST(Run, ExportsTheLinkPlanToAnyProgramWithARankForEachGpu) {
  const ScratchFolder home;
  const auto environment = [&](std::string_view gpus, const std::string& settings) {
    return run(with_fake_gpus(gpus, home.path()) + settings + " lockstep run env").out;
  };
  EXPECT_EQ(occurrences(environment("4090,4090,4090", ""), "\nNCCL_P2P_DISABLE=1"), 3);
  EXPECT_EQ(occurrences(environment("3090-nvlink,3090-nvlink", ""), "\nNCCL_P2P_LEVEL=NVL"), 2);
  EXPECT_THAT(environment("4090,4090", "NCCL_P2P_LEVEL=SYS"), Not(HasSubstr("NCCL_P2P_DISABLE")));
  EXPECT_THAT(environment("", ""), Not(HasSubstr("\nNCCL_")));
}

TEST(Bench, ReportsEachCollectiveAsNcclTestsDefinesIt) {
  const Outcome outcome =
      run("CUDA_VISIBLE_DEVICES= lockstep bench -n 3 --min-bytes 96K --max-bytes 192K --json");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const nlohmann::json rows = outcome.json().at("rows");
  ASSERT_EQ(rows.size(), 8);
  for (const auto& row : rows) {
    const double factor = row.at("op") == "all_reduce"  ? 4.0 / 3
                          : row.at("op") == "broadcast" ? 1
                                                        : 2.0 / 3;
    EXPECT_THAT(row.at("bytes").get<int>(), ::testing::AnyOf(96 << 10, 192 << 10));
    EXPECT_NEAR(row.at("busbw_gbps"),
                row.at("bytes").get<double>() / row.at("us").get<double>() / 1e3 * factor, 1e-9);
    EXPECT_GT(row.at("mpi_us"), 0);
  }
}

}  // namespace
}  // namespace lockstep::testing
