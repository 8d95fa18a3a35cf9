// `lockstep score` and its two examples, on public data and on files as people save them.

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

INSTANTIATE_TEST_SUITE_P(Ranks, PublicData, ::testing::Values(1, 3));

TEST_P(PublicData, GivesCocosTwelveNumbers) {
  const std::vector of_pycocotools{0.5045806987249628,  0.6969727247299577, 0.5729816669904824,
                                   0.5856257209410443,  0.5193996948036719, 0.5013978986347466,
                                   0.38681277964578054, 0.5936795762842003, 0.595352982877607,
                                   0.6398109626113442,  0.5664205978994309, 0.5642905982905982};
  const Json result = score("lockstep score coco coco/truth.json coco/results.json");
  EXPECT_THAT(result["stats"].get<std::vector<double>>(),
              Pointwise(DoubleNear(1e-12), of_pycocotools));
}

TEST_P(PublicData, GivesCocosNumbersForMasksAndForTheirBoxes) {
  const std::vector of_pycocotools{0.3195452758576433, 0.5622883972521636,  0.29892653412086784,
                                   0.3873740315997837, 0.31018272403369485, 0.3269339071005138,
                                   0.2682297225711534, 0.41544868114906375, 0.4168394992198818,
                                   0.4694498622754236, 0.37675922666197265, 0.3814715099715099};
  const std::string files = " coco/truth.json coco/results_masks.json";
  EXPECT_THAT(
      score("lockstep score coco --iou-type segm" + files)["stats"].get<std::vector<double>>(),
      Pointwise(DoubleNear(1e-12), of_pycocotools));
  EXPECT_NEAR(score("lockstep score coco" + files)["ap"], 0.48289170148234417, 1e-12);
}

TEST_P(PublicData, GivesConllsPublishedCounts) {
  const Json result = score("lockstep score conll conll/output.txt");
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

Outcome score_conll(std::string_view text, std::string_view flags = "--json",
                    std::string_view launcher = "") {
  const ScratchFolder folder;
  return run(fmt::format("{} lockstep score conll {} {}", launcher, folder.write("tags.txt", text),
                         flags));
}

TEST(ScoreConll, ReadsFilesAsPeopleSaveThem) {
  for (const std::string& text :
       {"\xEF\xBB\xBF-DOCSTART- -X- O O\r\n\r\n" + replaced(tagged, "\n", "\r\n"),
        "# id = 1\n" + replaced(replaced(tagged, " ", "\t"), "\n", " \t\n") + "\n\n",
        replaced(replaced(tagged, "\n\n", "\n-DOCSTART- O O\n"), "Ada", "Ada Byron NNP"),
        as_utf16(replaced(tagged, "\n", "\r\r\n")), replaced(tagged, "\n", "\r"),
        replaced(replaced(tagged, "B-PER ", "B-PER\u00A0 "), "I-LOC\n", "I-LOC \u00A0\n"),
        replaced(replaced(tagged, "\n", " 0.99\n"), "\n 0.99", "\n")}) {
    const Json result = score_conll(text).json();
    EXPECT_EQ(result["tokens"], 4) << text;
    EXPECT_EQ(result["precision"], 1.0) << text;
    EXPECT_EQ(result["recall"], 2.0 / 3) << text;
  }
}

TEST(ScoreConll, ReadsTagsWithoutPrefixesAsRuns) {
  const Outcome outcome =
      score_conll("New LOCATION LOCATION\nYork LOCATION LOCATION\nor O O\n#Ankara LOCATION O\n");
  EXPECT_THAT(outcome.err, HasSubstr("each run of one tag other than O counts as one entity"));
  EXPECT_EQ(outcome.json()["support"], 2);
  EXPECT_EQ(outcome.json()["correct"], 1);
  expect_fault(score_conll("Dogs dog NOUN\ncats cat NOUN\n. . .\n"),
               "expected the same kind of tags in columns 2 and 3");
  expect_fault(score_conll("Ada B_PER B_PER\nran O O\n"), "got 'B_PER'");
  expect_fault(score_conll("token gold guess\nAda PER PER\nran O O\n"), "If this is a header");
}

TEST(ScoreConll, FindsTagsInTheMiddleOrTakesTheirColumns) {
  const std::string conllu =
      "# text = I del Rio\n"
      "1\tI\tI\tO\tB-PER\t_\t0\troot\t_\t_\n"
      "2-3\tdel\t_\t_\t_\t_\t_\t_\t_\t_\n"
      "2\tde\tde\tO\tO\t_\t1\tcase\t_\t_\n"
      "3\tel Rio\tel Rio\tB-LOC\tB-LOC\t_\t1\tnmod\t_\tSpaceAfter=No\n";
  const Outcome found = score_conll(conllu);
  EXPECT_THAT(found.err, HasSubstr("took columns 4 and 5"));
  EXPECT_EQ(found.json()["tokens"], 3);
  EXPECT_EQ(found.json()["precision"], 0.5);
  EXPECT_EQ(score_conll(conllu, "--json --columns -6,-7").json()["recall"], 0.5);
  expect_fault(score_conll(conllu, "--columns 4,5"), "tags.txt:5: expected 10 columns");
  expect_fault(score_conll(conllu, "--columns 4,11"), "expected two of its 10 columns");
  expect_fault(score_conll(replaced(conllu, "\t_\t1\t", "\tO\t1\t")), "with --columns");
}

TEST(ScoreConll, WarnsOfATagThatMayBeCutShort) {
  EXPECT_THAT(score_conll(tagged + "Bo B-PER B-P").err,
              HasSubstr("tags.txt:6: the last line has no"));
  EXPECT_EQ(score_conll(tagged + "Bo B-PER B-PER").err, "");
}

TEST(ScoreConll, IsStrictOnRequestAndPrintsOneTableWithIdleRanks) {
  const Outcome outcome = score_conll(tagged, "--scheme IOB2", "lockstep run -n 3");
  EXPECT_THAT(outcome.out, ::testing::ContainsRegex("\nrecall +0.5000\n"));
  EXPECT_EQ(occurrences(outcome.out, "\nPER "), 1);
}

TEST(ScoreConll, NamesTheLineOfAFault) {
  expect_fault(score_conll(tagged + "in PP O\n", "", "lockstep run -n 2"),
               "tags.txt:6: expected a tag");
  expect_fault(score_conll(tagged + "I O\n"),
               "tags.txt:6: expected 3 columns, as on line 1, got 2");
  expect_fault(score_conll("Ada,B-PER,B-PER\n"), "tags.txt:1: expected a true and a predicted tag");
  expect_fault(score_conll(tagged, "--scheme ioe2"),
               "tags.txt:1: expected a tag (O, or one of I, E");
  expect_fault(score_conll("\n"), "got none");
  expect_fault(run("lockstep score conll no-such-file"), "no-such-file: No such file");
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

Outcome score_coco(std::string_view truth_text, std::string_view results_text,
                   std::string_view launcher = "", std::string_view flags = "") {
  const ScratchFolder folder;
  return run(fmt::format("{} lockstep score coco {} {} --json {}", launcher,
                         folder.write("truth.json", truth_text),
                         folder.write("results.json", results_text), flags));
}

TEST(ScoreCoco, ReadsFilesAsPeopleSaveThem) {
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
      {replaced(truth, "[1]", std::string(100'000, '[') + std::string(100'000, ']')),
       replaced(results, "\"score\"", R"("area": NaN, "loss": [-Infinity], "score")")},
      {replaced(truth, "9007199254740992", "18446744073709551615"),
       replaced(results, "9007199254740992", "18446744073709551615")},
      {with_names(truth), with_names(results)}};
  for (const auto& [truth_text, results_text] : files) {
    EXPECT_EQ(score_coco(truth_text, results_text).json()["stats"].dump(),
              "[0.5,0.5,0.5,0.5,null,null,1.0,1.0,1.0,1.0,null,null]")
        << truth_text << results_text;
  }
}

TEST(ScoreCoco, ScoresNoDetectionsAsZeroWithIdleRanks) {
  const Outcome outcome = score_coco(truth, "[]", "lockstep run -n 3");
  EXPECT_EQ(occurrences(outcome.err, "there are no detections"), 1);
  EXPECT_EQ(outcome.json()["stats"][0], 0.0);
}

TEST(ScoreCoco, WarnsOfCategoriesThatTheTruthLacks) {
  const Outcome outcome = score_coco(truth, replaced(results, "18", "0"));
  EXPECT_THAT(outcome.err, HasSubstr("left out 2 detections"));
  EXPECT_EQ(outcome.json()["stats"][0], 0.0);
}

TEST(ScoreCoco, NamesThePlaceOfAFault) {
  expect_fault(
      score_coco(truth, replaced(results, "9007199254740992", "5"), "lockstep run -n 2"),
      R"(results.json: [1]: expected an "image_id" that is in the ground truth's "images", got 5)");
  expect_fault(score_coco(truth, replaced(results, "0.9}", "NaN}")),
               "results.json: parse error at line 3");
  expect_fault(score_coco(truth, replaced(results, "0.9}", "null}")),
               R"([1]: expected a number as "score", got none)");
  expect_fault(score_coco(replaced(truth, "10, 10]", "10]"), results),
               R"(truth.json: annotations[0]: expected "bbox")");
  expect_fault(score_coco(truth, replaced(results, "10, 10]", "-4, 10]")), "got the size -4 x 10");
  expect_fault(score_coco(results, truth), "The ground truth comes first");
  expect_fault(score_coco(truth, results + results), "a second value follows");
  expect_fault(score_coco(truth, results.substr(0, 150)), "results.json: parse error");
  expect_fault(score_coco(truth, "[]", "", "--iou-type segm"),
               R"(truth.json: annotations[0]: expected polygons, or an RLE with "size")");
  expect_fault(score_coco(replaced(truth, "\"bbox\": 3", "\"size\": [2, 2]"), "[]",
                          "lockstep run -n 2", "--iou-type segm"),
               "annotations[0]: expected runs that add up to 2 x 2 pixels, got 3");
  expect_fault(score_coco(truth, "[]", "", "--iou-type keypoints"), "got 0 values");
}

TEST(ScoreCoco, RefusesWhatIsTooLargeOrNoTextWithoutReadingIt) {
  const ScratchFolder folder;
  expect_fault(run(fmt::format("truncate -s 4G {0} && lockstep score coco {0} {0}",
                               folder.write("large.json", "["))),
               "expected a file of less than 4 GiB");
  expect_fault(run("lockstep score conll /dev/zero"), "expected text, got binary data");
}

}  // namespace
}  // namespace lockstep::testing
