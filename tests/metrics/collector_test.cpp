#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>

#include <fmt/format.h>

#include <lockstep/collector.h>
#include <lockstep/evaluate.h>

#include "tests/metrics/support.h"

namespace lockstep::testing {
namespace {

namespace fs = std::filesystem;

class Keeping : public ::testing::Test {
 protected:
  void SetUp() override { fs::create_directories(folder); }
  void TearDown() override {
    world().barrier();
    if (rank() == 0) fs::remove_all(folder);
    world().barrier();
  }

  /// This rank's samples, out of order.
  static at::Tensor shuffled_share(std::int64_t samples) {
    at::manual_seed(0);
    return at::randperm(samples).tensor_split(ranks())[rank()];
  }

  static at::Tensor ragged_row(std::int64_t id) { return at::full({id % 3, 2}, id, at::kInt); }

  static void append_ragged(Collector& collector, std::int64_t samples) {
    for (const at::Tensor& rows : shuffled_share(samples).tensor_split(2)) {
      std::vector<at::Tensor> batch;
      for (const at::Tensor& id : rows.unbind())
        batch.push_back(ragged_row(id.item<std::int64_t>()).to(device()));
      collector.append(rows, batch);
    }
  }

  /// Holds a file against NumPy's description of its format 1.0.
  void expect_npy(const char* name, const char* description, const at::Tensor& values) const {
    std::ostringstream stream;
    stream << std::ifstream(folder / name, std::ios::binary).rdbuf();
    const std::string bytes = stream.str();
    ASSERT_EQ(bytes.substr(0, 8), std::string("\x93NUMPY\x01\x00", 8));
    const std::size_t start =
        10 + static_cast<std::uint8_t>(bytes[8]) + 256 * static_cast<std::uint8_t>(bytes[9]);
    EXPECT_EQ(start % 64, 0);
    EXPECT_THAT(bytes.substr(10, start - 10),
                AllOf(::testing::StartsWith(description), ::testing::EndsWith(" \n")));
    EXPECT_EQ(bytes.substr(start),
              std::string(static_cast<const char*>(values.const_data_ptr()), values.nbytes()));
  }

  [[nodiscard]] std::ptrdiff_t count_files() const {
    world().barrier();
    return std::distance(fs::directory_iterator(folder), {});
  }

  fs::path folder =
      fs::temp_directory_path() / fmt::format("lockstep-keeping-{}", world().broadcast(getpid()));
};

TEST_F(Keeping, RowsComeBackInOrderOnTheHost) {
  for (const std::int64_t samples : {2, 23}) {
    Collector collector(samples, world());
    for (const at::Tensor& rows : shuffled_share(samples).tensor_split(3))
      collector.append(rows, (rows * 2).to(device()));
    const at::Tensor values = collector.finish().values;
    EXPECT_TRUE(same(values, at::arange(samples) * 2));
    EXPECT_TRUE(values.is_cpu());
  }
}

TEST_F(Keeping, RaggedRowsGoToOneRankOnRequest) {
  Collector collector(11, world(), {.root = 0});
  append_ragged(collector, 11);
  const std::vector<at::Tensor> rows = collector.finish().ragged;
  EXPECT_EQ(rows.size(), rank() == 0 ? 11 : 0);
  for (std::int64_t id = 0; id < std::ssize(rows); ++id)
    EXPECT_TRUE(same(rows[id], ragged_row(id)));
}

TEST_F(Keeping, TheLogitsOfAMaskedLanguageModelAreRefusedAfterOneBatch) {
  Collector collector(4057, world());
  int batches = 0;
  const auto forward = [&](const at::Tensor& rows) {
    return ++batches, at::zeros({}).expand({rows.numel(), 200, 32'005});
  };
  const auto keep = [&](const at::Tensor& rows, const at::Tensor& logits) {
    collector.append(rows, logits);
  };
  EXPECT_THAT(error_of([&] { evaluate(nullptr, 4057, world(), {.max_rows = 8}, forward, keep); }),
              AllOf(HasSubstr("would take 104 GB"), HasSubstr("the option `path`")));
  EXPECT_EQ(batches, 1);
}

TEST_F(Keeping, MissingRepeatedOrUnlikeRowsAreErrorsOnAllRanks) {
  const auto error_for = [](const std::vector<std::int64_t>& ids,
                            at::ScalarType dtype = at::kLong) {
    Collector collector(ranks() + 1, world());
    const at::Tensor rows = longs(is_last() ? ids : std::vector<std::int64_t>{rank()});
    error_of([&] { collector.append(rows, is_last() ? rows.to(dtype) : rows); });
    return error_of([&] { collector.finish(); });
  };
  EXPECT_THAT(error_for({ranks()}), HasSubstr(fmt::format("got {} rows", ranks())));
  EXPECT_THAT(error_for({ranks(), ranks()}), HasSubstr("with repeats"));
  EXPECT_THAT(error_for({99}), AllOf(HasSubstr(last_rank()), HasSubstr("got 99")));
  if (ranks() > 1) {
    EXPECT_THAT(error_for({ranks() - 1, ranks()}, at::kFloat),
                HasSubstr("rows of float32[], where rank 0 has rows of int64[]"));
  }
}

TEST_F(Keeping, AFileAppearsOnlyWhenItIsComplete) {
  const at::Tensor all = at::arange(23 * 6).view({23, 2, 3}).to(at::kBFloat16);
  Collector collector(23, world(), {.max_bytes = 1, .path = folder / "out.npy"});
  for (const at::Tensor& rows : shuffled_share(23).tensor_split(3))
    collector.append(rows, all.index_select(0, rows).to(device()));
  EXPECT_FALSE(fs::exists(folder / "out.npy"));
  collector.finish();
  expect_npy("out.npy", "{'descr': '<f4', 'fortran_order': False, 'shape': (23, 2, 3,)}",
             all.to(at::kFloat));
  EXPECT_EQ(count_files(), 1);
}

TEST_F(Keeping, RaggedRowsStreamWithTheirOffsets) {
  Collector collector(5, world(), {.path = folder / "out.npy"});
  append_ragged(collector, 5);
  collector.finish();
  expect_npy("out.npy", "{'descr': '<i4', 'fortran_order': False, 'shape': (4, 2,)}",
             at::cat({ragged_row(1), ragged_row(2), ragged_row(4)}));
  expect_npy("out.offsets.npy", "{'descr': '<i8', 'fortran_order': False, 'shape': (6,)}",
             at::tensor({0, 0, 1, 3, 3, 4}, at::kLong));
  EXPECT_EQ(count_files(), 2);
}

TEST_F(Keeping, ADiskThatFillsUpOnOneRankIsAnErrorOnAllAndLeavesNothing) {
  EXPECT_THAT(error_of([&] { Collector(8, world(), {.path = folder}); }),
              HasSubstr("got the folder"));
  EXPECT_THAT(error_of([&] { Collector(8, world(), {.path = folder / "absent/out.npy"}); }),
              HasSubstr("cannot create"));
  {
    Collector collector(8, world(), {.path = folder / "out.npy"});
    rlimit usual{};
    getrlimit(RLIMIT_FSIZE, &usual);
    const rlimit full{.rlim_cur = 1 << 20, .rlim_max = usual.rlim_max};
    std::signal(SIGXFSZ, SIG_IGN);
    if (is_last()) setrlimit(RLIMIT_FSIZE, &full);
    const auto forward = [](const at::Tensor& rows) { return at::zeros({rows.numel(), 1 << 16}); };
    const auto keep = [&](const at::Tensor& rows, const at::Tensor& values) {
      collector.append(rows, values);
    };
    const std::string message = error_of([&] { evaluate(nullptr, 8, world(), {}, forward, keep); });
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_THAT(message, AllOf(HasSubstr(last_rank()), HasSubstr("cannot write")));
    EXPECT_THAT(error_of([&] { collector.finish(); }), HasSubstr("cannot write"));
    // An uncaught error would not run the destructor.
    EXPECT_EQ(count_files(), 0);
  }
}

}  // namespace
}  // namespace lockstep::testing
