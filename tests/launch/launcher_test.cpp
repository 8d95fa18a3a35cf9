// `lockstep run` and `lockstep bench`.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "launch/src/run/environment.h"
#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::MatchesRegex;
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
  const std::string words =
      R"( '[%s]' -n 7 --help doctor 'two words' '$HOME' : '' '"q"' "'" -- --mca a b -x --host 'a;b' $'\n\xff\\')";
  EXPECT_EQ(run("lockstep run -n 1 printf" + words).out, run("env printf" + words).out);
}

TEST(Run, RanksGetTorchrunsVariables) {
  const std::string program =
      " sh -c 'echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR "
      "$MASTER_PORT' | sort";
  for (const char* flag : {"-n 2", "--nproc-per-node 2", "--nproc_per_node=2"}) {
    const std::string out =
        run(fmt::format("unset MASTER_PORT; RANK=7 lockstep run {}{}", flag, program)).out;
    ASSERT_THAT(out, MatchesRegex("0 0 2 2 0 127.0.0.1 [0-9]+\n1 1 2 2 0 127.0.0.1 [0-9]+\n"));
    EXPECT_EQ(occurrences(out, out.substr(out.rfind(' '))), 2) << "the ports differ";
  }
}

TEST(Run, RanksGetDisjointCoresAndAsManyThreads) {
  const std::vector cores{0, 4, 1, 5, 2, 6, 3, 7};
  EXPECT_THAT(launch::share_of(cores, {.local_rank = 0, .local_size = 2}), ElementsAre(0, 4, 1, 5));
  EXPECT_THAT(launch::share_of(cores, {.local_rank = 1, .local_size = 2}), ElementsAre(2, 6, 3, 7));
  EXPECT_THAT(launch::share_of(cores, {.local_rank = 2, .local_size = 3}), ElementsAre(6, 3, 7));

  const std::vector<int> own = launch::cores_in_order();
  if (own.size() < 2) GTEST_SKIP() << "needs two cores";
  const auto on_two_cores = [&](const std::string& start) {
    return run(fmt::format(
                   "unset OMP_NUM_THREADS; taskset -c {},{} {} sh -c 'echo $RANK $OMP_NUM_THREADS "
                   "$(taskset -cp $$ | cut -d: -f2)' | sort",
                   own[0], own[1], start))
        .out;
  };
  EXPECT_EQ(on_two_cores("lockstep run -n 2"), fmt::format("0 1 {}\n1 1 {}\n", own[0], own[1]));
  EXPECT_THAT(on_two_cores("env OMP_NUM_THREADS=3 lockstep run -n 2"), HasSubstr("1 3 "));
  EXPECT_THAT(on_two_cores("lockstep run -n 4"), MatchesRegex("([0-3] 1 [0-9]+[-,][0-9]+\n){4}"));
}

TEST(Run, TagsAndKeepsEachRanksOutput) {
  const ScratchFolder folder;
  const Outcome outcome = run("cd '" + folder.path() +
                              "'; lockstep run -n 2 --tag-output --log-dir new/logs sh -c "
                              "'printf a$RANK; sleep 0.1; printf \"b\\nc\"; sleep 0.1; echo e$RANK "
                              ">&2' | sort; cat new/logs/rank-1.log");
  EXPECT_EQ(outcome.out, "[rank 0] a0b\n[rank 0] c\n[rank 1] a1b\n[rank 1] c\na1b\nce1\n");
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("[rank 0] e0\n"), HasSubstr("[rank 1] e1\n")));
}

TEST(Run, RankZeroReadsStandardInput) {
  EXPECT_EQ(run("echo hello | lockstep run -n 2 sh -c 'sed s/^/$RANK/'").out, "0hello\n");
}

TEST(Run, ADryRunPrintsThePlanAndStartsNothing) {
  const ScratchFolder folder;
  const auto places = [&](const std::string& flags) {
    const Outcome outcome = run(fmt::format(
        "cd '{}'; lockstep run --dry-run {} touch started | "
        "sed -n 's/^rank.*: on \\([^,]*\\),.*/\\1/p' | paste -sd ' '; ls started 2>/dev/null",
        folder.path(), flags));
    return outcome.out + outcome.err;
  };
  EXPECT_EQ(places("-n 2"), "localhost localhost\n");
  EXPECT_EQ(places("--hosts a:2,b:1"), "a a b\n");
  EXPECT_EQ(places("--hosts a,b -n 3"), "a a b\n");
  EXPECT_EQ(places("--hosts a:4,b:4 -n 5"), "a a a a b\n");
  EXPECT_EQ(places("--hosts a,b --nproc-per-node 2"), "a a b b\n");
  folder.write("hosts", "\xEF\xBB\xBF# ours\r\na slots=2 max_slots=4\r\n\r\n\tb # one\r\nb\r\nc:1");
  EXPECT_EQ(places("--hostfile hosts"), "a a b b c\n");
  folder.write("hosts", "a\nb slots=many\n");
  EXPECT_THAT(places("--hostfile hosts"),
              HasSubstr("hosts:2: expected a number of ranks, from 1 up, got 'many'"));
  EXPECT_THAT(places("--hostfile none"), HasSubstr("cannot read the hostfile none"));
  EXPECT_THAT(places("--hosts a:1,b:1 -n 3"), HasSubstr("have room for 2"));
  EXPECT_THAT(run("lockstep run --dry-run --timeout 5 true").out,
              AllOf(HasSubstr("LOCKSTEP_TIMEOUT=5\n"), HasSubstr("--bind-to none")));
}

TEST(Run, NoticesAreFoundHoweverTheOutputIsCut) {
  using launch::Notice;
  const std::string stream = "bar\r" + encode(Notice{Notice::Kind::failed, 3, 9, "it fell"}) +
                             "\x1elock\x1e" + encode(Notice{Notice::Kind::done, 4}) + "\x1e";
  for (std::size_t length = 1; length <= stream.size(); ++length) {
    launch::NoticeReader reader;
    std::string output;
    std::string notices;
    for (std::size_t start = 0; start < stream.size(); start += length) {
      output += reader.feed(stream.substr(start, length), [&](const Notice& notice) {
        notices += fmt::format("{} {} {};", notice.rank, notice.status, notice.text);
      });
    }
    EXPECT_EQ(output + reader.rest(), "bar\r\x1elock\x1e\x1e");
    EXPECT_EQ(notices, "3 9 it fell;4 0 ;");
  }
}

TEST(Run, AMistakeGetsAShortMessage) {
  const Outcome missing = run("lockstep run -n 2 ./no-such-program");
  EXPECT_EQ(missing.status, 1);
  EXPECT_EQ(missing.err,
            "lockstep: cannot run './no-such-program': it is not an executable file.\n");
  EXPECT_THAT(run("lockstep run -n 2").err, HasSubstr("no program was given"));
  EXPECT_THAT(run("lockstep run -n 0 true").err, HasSubstr("-n"));
  EXPECT_THAT(run("lockstep run -x NO_SUCH_VARIABLE true").err, HasSubstr("no such variable"));
  EXPECT_THAT(run("lockstep run --log-dir /dev/null/logs true").err,
              HasSubstr("cannot make the log folder"));
}

TEST(Run, AScriptThatCannotRunIsToldWhy) {
  const ScratchFolder folder;
  const auto error_for = [&](std::string_view script) {
    return run(fmt::format("chmod +x '{0}'; lockstep run -n 2 '{0}'",
                           folder.write("script", script)))
        .err;
  };
  EXPECT_THAT(error_for("#!/bin/sh\r\ntrue\r\n"), MatchesRegex("lockstep: [^\n]+CRLF[^\n]+\n"));
  EXPECT_THAT(error_for("#! /no/python -u\n"), HasSubstr("names '/no/python', which is not"));
}

TEST(Run, FewOpenFilesAreEnoughOrAreNamed) {
  EXPECT_EQ(occurrences(run("ulimit -n 32; lockstep run -n 2 scenario sum").out, "sum=6 "), 2);
  EXPECT_THAT(run("ulimit -n 32; setpriv --bounding-set=-all lockstep run --mpirun -n 2 true || "
                  "lockstep run --mpirun -n 2 true")
                  .err,
              HasSubstr("`ulimit -n` allows 32"));
}

TEST(Run, AHostWithoutSlotsIsLeftOut) {
  const ScratchFolder folder;
  const auto plan_for = [&](std::string_view hosts) {
    return run(
        fmt::format("lockstep run --dry-run --hostfile '{}' true", folder.write("hosts", hosts)));
  };
  EXPECT_THAT(plan_for("a slots=0\nb slots=1\n").out,
              AllOf(HasSubstr("rank 0: on b"), Not(HasSubstr("rank 1"))));
  EXPECT_THAT(plan_for("a slots=0\n").err, HasSubstr("slots=0"));
}

TEST(Run, UsesMpirunOnlyForAProgramThatLinksMpiOrOnRequest) {
  EXPECT_EQ(run("lockstep run -n 2 sh -c 'echo -n x$OMPI_COMM_WORLD_SIZE'").out, "xx");
  EXPECT_EQ(run("lockstep run --mpirun -n 2 sh -c 'echo -n x$OMPI_COMM_WORLD_SIZE'").out, "x2x2");
  const Outcome wrapped = run("lockstep run -n 2 env own_mpi multiple");
  EXPECT_EQ(occurrences(wrapped.out, "sum=6 "), 2);
  EXPECT_THAT(wrapped.err, HasSubstr("started again by mpirun"));
  EXPECT_EQ(occurrences(wrapped.err, "lockstep: "), 1);
  EXPECT_THAT(run("lockstep run -n 2 --no-mpirun own_mpi multiple").err,
              HasSubstr("own MPI has one rank"));
  EXPECT_EQ(run("lockstep run -n 1 sh -c 'echo once; exit 79'").out, "once\n");
}

TEST(Run, DoesNotLoadLibTorch) {
  EXPECT_THAT(run("ldd \"$(command -v lockstep)\"").out,
              AllOf(HasSubstr("libc.so"), Not(HasSubstr("libtorch"))));
}

TEST(Run, ExportsTheLinkPlanToAnyProgramWithARankForEachGpu) {
  const ScratchFolder home;
  const auto environment = [&](std::string_view gpus, const std::string& settings) {
    return run(with_mock_gpus(gpus, home.path()) + settings + " lockstep run env").out;
  };
  EXPECT_EQ(occurrences(environment("4090,4090,4090", ""), "\nNCCL_P2P_DISABLE=1"), 3);
  EXPECT_EQ(occurrences(environment("3090-nvlink,3090-nvlink", ""), "\nNCCL_P2P_LEVEL=NVL"), 2);
  EXPECT_THAT(environment("4090,4090", "NCCL_P2P_LEVEL=SYS"), Not(HasSubstr("NCCL_P2P_DISABLE")));
  EXPECT_EQ(occurrences(environment("4090,4090", "NCCL_P2P_DISABLE="), "NCCL_P2P_DISABLE=1"), 2);
  EXPECT_THAT(environment("", ""), Not(HasSubstr("\nNCCL_")));
}

TEST(Run, StartsARankForEachChosenGpuAmongUnlikeOnes) {
  const ScratchFolder home;
  EXPECT_EQ(run(with_mock_gpus("4090,4090,t4", home.path()) +
                "CUDA_VISIBLE_DEVICES=0,1 lockstep run printenv WORLD_SIZE")
                .out,
            "2\n2\n");
}

TEST(Run, GivesEachMigInstanceARank) {
  const ScratchFolder home;
  EXPECT_EQ(run(with_mock_gpus("h100", home.path()) +
                "CUDA_VISIBLE_DEVICES=MIG-a,MIG-b lockstep run sh -c 'echo $RANK "
                "$CUDA_VISIBLE_DEVICES' | sort")
                .out,
            "0 MIG-a\n1 MIG-b\n");
}

TEST(Run, PinsARankToTheCoresNearItsGpu) {
  const std::vector<int> own = launch::cores_in_order();
  if (own.size() < 2) GTEST_SKIP() << "needs two cores";
  const ScratchFolder home;
  const auto cores_with = [&](int near_first, int near_second) {
    return run(fmt::format("{}MOCK_CUDA_NEAR_CORES={},{} taskset -c {},{} lockstep run sh -c 'echo "
                           "$RANK $(taskset -cp $$ | cut -d: -f2)' | sort",
                           with_mock_gpus("2", home.path()), near_first, near_second, own[0],
                           own[1]))
        .out;
  };
  EXPECT_EQ(cores_with(own[1], own[0]), fmt::format("0 {}\n1 {}\n", own[1], own[0]));
  // One core is too few for two ranks.
  EXPECT_EQ(cores_with(own[1], own[1]), fmt::format("0 {}\n1 {}\n", own[0], own[1]));
}

TEST(Run, AWedgedDriverIsNamedAndNoObstacleToTheCpu) {
  const ScratchFolder home;
  const std::string wedged = with_mock_gpus("wedged", home.path());
  const Outcome outcome = run(wedged + "lockstep run --timeout 1 true", 30);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("did not answer within 1 s: a GPU may be wedged"));
  EXPECT_EQ(run(wedged + "CUDA_VISIBLE_DEVICES= lockstep run -n 2 true", 30).status, 0);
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
