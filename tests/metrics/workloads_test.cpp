// The examples for the workloads that run out of memory elsewhere, at their real widths.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

nlohmann::json on_ranks(int ranks, const std::string& program) {
  const Outcome outcome =
      run(fmt::format("CUDA_VISIBLE_DEVICES= lockstep run -n {} {} --json", ranks, program), 300);
  EXPECT_EQ(occurrences(outcome.err, "[==============================]"), 1) << outcome.err;
  return outcome.json();
}

void expect_flat_memory(const nlohmann::json& small, const nlohmann::json& tenfold) {
  EXPECT_LT(tenfold.at("peak_rss_mb").get<double>(), 1.05 * small.at("peak_rss_mb").get<double>());
}

TEST(FailureEnded, SegmentationRunsOutOfMemory) {
  const nlohmann::json two = on_ranks(2, "eval_segmentation --images 41");
  EXPECT_EQ(two.at("pixels"), 41 * 508 * 512);
  EXPECT_GT(two.at("mean_iou"), 0.1);  // Guessing gives 0.003.
  for (const int ranks : {1, 3})
    EXPECT_EQ(on_ranks(ranks, "eval_segmentation --images 41").at("mean_iou"), two.at("mean_iou"));
  expect_flat_memory(two, on_ranks(2, "eval_segmentation --images 410"));
}

TEST(FailureEnded, LanguageModelLogitsRunOutOfMemory) {
  const nlohmann::json two = on_ranks(2, "eval_language_model --sentences 33");
  EXPECT_NEAR(two.at("accuracy"), 0.7, 0.05);
  for (const int ranks : {1, 3}) {
    const nlohmann::json other = on_ranks(ranks, "eval_language_model --sentences 33");
    for (const char* key : {"tokens", "accuracy", "f1"}) EXPECT_EQ(other.at(key), two.at(key));
    EXPECT_NEAR(other.at("perplexity"), two.at("perplexity"), 1e-10);
  }
  expect_flat_memory(two, on_ranks(2, "eval_language_model --sentences 330"));
}

TEST(FailureEnded, McDropoutRunsOutOfMemory) {
  const std::string program = "rank_by_uncertainty --draws 30 --max-rows 256 --top 5 --examples ";
  const nlohmann::json small = on_ranks(2, program + "10000");
  EXPECT_EQ(small.at("top").size(), 5);
  EXPECT_EQ(small.at("largest_forward_rows"), 256);
  EXPECT_EQ(on_ranks(2, program + "10000").at("top"), small.at("top"));
  expect_flat_memory(small, on_ranks(2, program + "100000"));
}

}  // namespace
}  // namespace lockstep::testing
