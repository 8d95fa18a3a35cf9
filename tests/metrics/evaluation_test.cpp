// eval_detection and eval_tagging, on public data and on files as people save them.

#include <cstdlib>

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/support/process.h"

namespace lockstep::testing {
namespace {

using ::testing::DoubleNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;
using Json = nlohmann::json;

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  EXPECT_THAT(text, HasSubstr(std::string(from)));
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

std::string as_utf16(std::string_view ascii) {
  std::string text = "\xFF\xFE";
  for (const char letter : ascii) text += {letter, '\0'};
  return text;
}

void expect_fault(const Outcome& outcome, const std::string& message) {
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(occurrences(outcome.err, message), 1) << outcome.err;
  EXPECT_EQ(outcome.out, "");
}

class PublicData : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    if (std::getenv("LOCKSTEP_REFERENCE_DATA") == nullptr)
      GTEST_SKIP() << "LOCKSTEP_REFERENCE_DATA is unset";
  }

  static Json score(std::string_view command) {
    const Outcome outcome = run(fmt::format(
        "cd \"$LOCKSTEP_REFERENCE_DATA\" && lockstep run -n {} {} --json", GetParam(), command));
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome.json();
  }
};

INSTANTIATE_TEST_SUITE_P(Ranks, PublicData, ::testing::Range(1, 5));

TEST_P(PublicData, GivesCocosTwelveNumbers) {
  const std::vector of_pycocotools{0.5045806987249628,  0.6969727247299577, 0.5729816669904824,
                                   0.5856257209410443,  0.5193996948036719, 0.5013978986347466,
                                   0.38681277964578054, 0.5936795762842003, 0.595352982877607,
                                   0.6398109626113442,  0.5664205978994309, 0.5642905982905982};
  const Json result = score("eval_detection coco/truth.json coco/results.json");
  EXPECT_THAT(result["stats"].get<std::vector<double>>(),
              Pointwise(DoubleNear(1e-12), of_pycocotools));
  EXPECT_GT(result["peak_rss_mb"], 0);
}

TEST_P(PublicData, GivesConllsPublishedCounts) {
  const Json result = score("eval_tagging conll/output.txt");
  EXPECT_EQ(result["tokens"], 961);
  EXPECT_EQ(result["support"], 459);
  EXPECT_EQ(result["predicted"], 539);
  EXPECT_EQ(result["correct"], 371);
  std::vector<double> scores{result["accuracy"], result["precision"], result["recall"],
                             result["f1"]};
  for (const Json& type : result["per_type"]) scores.push_back(type["f1"]);
  EXPECT_THAT(scores, Pointwise(DoubleNear(5e-5), {0.8408, 0.6883, 0.8083, 0.7435, 0.0, 0.5263,
                                                   0.7116, 0.9036, 0.4444, 0.7380}));
}

/// Three entities, of which the second is found only leniently, and the third not at all.
const std::string tagged =
    "Ada B-PER B-PER\n"
    "# O O\n"
    "Rome B-LOC I-LOC\n"
    "\n"
    "Oslo I-LOC O\n";

Outcome eval_tagging(std::string_view text, std::string_view flags = "--json",
                     std::string_view launcher = "") {
  const ScratchFolder folder;
  return run(fmt::format("{} eval_tagging {} {}", launcher, folder.write("tags.txt", text), flags));
}

TEST(EvalTagging, ReadsFilesAsPeopleSaveThem) {
  for (const std::string& text :
       {"\xEF\xBB\xBF-DOCSTART- -X- O O\r\n\r\n" + replaced(tagged, "\n", "\r\n"),
        "# id = 1\n" + replaced(replaced(tagged, " ", "\t"), "\n", " \t\n") + "\n\n",
        replaced(replaced(tagged, "\n\n", "\n-DOCSTART- O O\n"), "Ada", "Ada Byron NNP"),
        as_utf16(replaced(tagged, "\n", "\r\r\n")), replaced(tagged, "\n", "\r")}) {
    const Json result = eval_tagging(text).json();
    EXPECT_EQ(result["tokens"], 4) << text;
    EXPECT_EQ(result["precision"], 1.0) << text;
    EXPECT_EQ(result["recall"], 2.0 / 3) << text;
  }
}

TEST(EvalTagging, IsStrictOnRequestAndPrintsOneTableWithIdleRanks) {
  const Outcome outcome = eval_tagging(tagged, "--scheme IOB2", "lockstep run -n 3");
  EXPECT_THAT(outcome.out, ::testing::ContainsRegex("\nrecall +0.5000\n"));
  EXPECT_EQ(occurrences(outcome.out, "\nPER "), 1);
}

TEST(EvalTagging, NamesTheLineOfAFault) {
  expect_fault(eval_tagging(tagged + "in PP O\n", "", "lockstep run -n 2"),
               "tags.txt:6: expected a tag");
  expect_fault(eval_tagging(tagged + "I O\n"),
               "tags.txt:6: expected 3 columns, as on line 1, got 2");
  expect_fault(eval_tagging("Ada,B-PER,B-PER\n"),
               "tags.txt:1: expected a true and a predicted tag");
  expect_fault(eval_tagging(tagged, "--scheme ioe2"),
               "tags.txt:1: expected a tag (O, or one of I, E");
  expect_fault(eval_tagging("\n"), "got none");
  expect_fault(run("eval_tagging no-such-file"), "no-such-file: No such file");
}

/// One small object, found at 0.6, and a false alarm at 0.9 in an image without objects.
const std::string truth = R"({"info": {"images": [1]}, "licenses": [{"id": 1}],
  "annotations": [{"image_id": 9007199254740993, "category_id": 18, "bbox": [0, 0, 10, 10],
                   "segmentation": {"counts": [1, 2], "bbox": 3}}],
  "images": [{"id": 9007199254740992}, {"id": 9007199254740993}],
  "categories": [{"id": 18, "name": "dog"}]})";
const std::string results = R"([
  {"image_id": 9007199254740993, "category_id": 18, "bbox": [0, 0, 10, 10], "score": 0.6},
  {"image_id": 9007199254740992, "category_id": 18, "bbox": [0, 0, 10, 10], "score": 0.9}])";

Outcome eval_detection(std::string_view truth_text, std::string_view results_text,
                       std::string_view launcher = "") {
  const ScratchFolder folder;
  return run(fmt::format("{} eval_detection {} {} --json", launcher,
                         folder.write("truth.json", truth_text),
                         folder.write("results.json", results_text)));
}

TEST(EvalDetection, ReadsFilesAsPeopleSaveThem) {
  const auto with_names = [](const std::string& text) {
    return replaced(replaced(text, "9007199254740992", "\"b.jpg\""), "9007199254740993",
                    "\"a.jpg\"");
  };
  const std::vector<std::pair<std::string, std::string>> files{
      {"\xEF\xBB\xBF" + replaced(truth, "\n", "\r\n"), as_utf16(results)},
      {replaced(truth, "\"categories\"", "\"unused\""),
       R"({"images": [], "annotations": )" + results + "}"},
      {replaced(truth, "\"bbox\": [", R"("iscrowd": false, "area": null, "bbox": [)"),
       replaced(replaced(results, "18", "18.0"), "0.6", "\"0.6\"")},
      {with_names(truth), with_names(results)}};
  for (const auto& [truth_text, results_text] : files) {
    EXPECT_EQ(eval_detection(truth_text, results_text).json()["stats"].dump(),
              "[0.5,0.5,0.5,0.5,null,null,1.0,1.0,1.0,1.0,null,null]")
        << truth_text << results_text;
  }
}

TEST(EvalDetection, ScoresNoDetectionsAsZeroWithIdleRanks) {
  EXPECT_EQ(eval_detection(truth, "[]", "lockstep run -n 3").json()["stats"][0], 0.0);
}

TEST(EvalDetection, WarnsOfCategoriesThatTheTruthLacks) {
  const Outcome outcome = eval_detection(truth, replaced(results, "18", "0"));
  EXPECT_THAT(outcome.err, HasSubstr("left out 2 detections"));
  EXPECT_EQ(outcome.json()["stats"][0], 0.0);
}

TEST(EvalDetection, NamesThePlaceOfAFault) {
  expect_fault(
      eval_detection(truth, replaced(results, "9007199254740992", "5"), "lockstep run -n 2"),
      R"(results.json: [1]: expected an "image_id" that is in the ground truth's "images", got 5)");
  expect_fault(eval_detection(truth, replaced(results, "0.9}", "NaN}")),
               "results.json: parse error at line 3");
  expect_fault(eval_detection(truth, replaced(results, "0.9}", "null}")),
               R"([1]: expected a number as "score", got none)");
  expect_fault(eval_detection(replaced(truth, "10, 10]", "10]"), results),
               R"(truth.json: annotations[0]: expected "bbox")");
  expect_fault(eval_detection(truth, replaced(results, "10, 10]", "-4, 10]")),
               "got the size -4 x 10");
  expect_fault(eval_detection(results, truth), "The ground truth comes first");
}

}  // namespace
}  // namespace lockstep::testing
