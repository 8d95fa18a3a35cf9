// Every metric agrees with its reference library, however the samples are split. The cases and
// their answers come from make_references.py.

#include <fstream>
#include <random>

#include <nlohmann/json.hpp>

#include <lockstep/metrics.h>

#include "tests/metrics/support.h"

namespace lockstep::testing {
namespace {

using Json = nlohmann::json;

const Json& cases(const char* name) {
  static const Json all = Json::parse(std::ifstream(test_data("references.json")));
  EXPECT_THAT(all.at(name).size(), ::testing::Gt(0));
  return all.at(name);
}

/// From a list of numbers, or a list of such lists.
at::Tensor tensor_of(const Json& values, at::ScalarType dtype) {
  if (values.empty() || !values[0].is_array()) {
    return at::tensor(values.get<std::vector<double>>(), at::kDouble).to(dtype);
  }
  std::vector<at::Tensor> rows;
  for (const Json& row : values) rows.push_back(tensor_of(row, dtype));
  return at::stack(rows);
}

/// Compares what `expected` has; `actual` may have more keys.
void expect_near(const Json& actual, const Json& expected, const std::string& path = "") {
  if (expected.is_object()) {
    for (const auto& item : expected.items())
      expect_near(actual.at(item.key()), item.value(), path + "." + item.key());
  } else if (expected.is_array() && actual.size() == expected.size()) {
    for (std::size_t i = 0; i < expected.size(); ++i)
      expect_near(actual[i], expected[i], path + "." + std::to_string(i));
  } else if (expected.is_number_float() && actual.is_number()) {
    EXPECT_NEAR(actual.get<double>(), expected.get<double>(), 1e-12) << path;
  } else {
    EXPECT_EQ(actual.dump(), expected.dump()) << path;
  }
}

enum class State : std::uint8_t { counts, sums };

/// `update(metric, rows, device)` scores some samples. They are scored all at once on the CPU, and
/// then shuffled, in random batches on random ranks. Counts must give the same bits each time.
template <class AnyMetric, class Update>
void check_splits(const AnyMetric& fresh, std::int64_t samples, const Json& expected, State state,
                  Update update) {
  AnyMetric whole = fresh;
  update(whole, at::arange(samples), at::Device(at::kCPU));
  const std::string alone = whole.compute().json();
  expect_near(Json::parse(alone), expected);

  for (int seed = 0; seed < 3; ++seed) {
    at::manual_seed(seed);
    std::mt19937 random(seed);
    const at::Tensor order = at::randperm(samples, at::kLong);
    std::array halves{fresh, fresh};
    for (std::int64_t start = 0; start < samples;) {
      const auto length = static_cast<std::int64_t>(random() % (samples / 3 + 2));
      const std::size_t place = random() % (2 * ranks());
      if (is_mine(static_cast<std::int64_t>(place / 2))) {
        update(halves[place % 2], order.slice(0, start, start + length), device());
      }
      start += length;
    }
    halves[0].merge(halves[1]);
    const std::string together = halves[0].compute(world()).json();
    if (state == State::counts) {
      EXPECT_EQ(together, alone);
    } else {
      expect_near(Json::parse(together), expected);
    }
  }
}

/// For a metric that is updated with two tensors, with a row for each sample.
template <class AnyMetric>
void check(const AnyMetric& fresh, const at::Tensor& first, const at::Tensor& second,
           const Json& expected, State state = State::counts) {
  check_splits(fresh, first.size(0), expected, state,
               [&](AnyMetric& metric, const at::Tensor& rows, at::Device place) {
                 metric.update(first.index_select(0, rows).to(place),
                               second.index_select(0, rows).to(place));
               });
}

TEST(ScikitLearn, AgreesOnClasses) {
  for (const Json& test : cases("classes")) {
    const std::int64_t classes = test["classes"];
    const at::Tensor logits = tensor_of(test["logits"], at::kDouble);
    const at::Tensor labels = tensor_of(test["labels"], at::kLong);
    check(Classification({.num_classes = classes, .top_k = 2}), logits.to(at::kHalf), labels,
          test["classification"]);
    Json without_top_k = test["classification"];
    without_top_k.erase("top_k_accuracy");
    check(Classification({.num_classes = classes}), logits.argmax(1), labels.to(at::kInt),
          without_top_k);
    check(ConfusionMatrix({.num_classes = classes}), logits, labels, test["confusion"]);
    check(Calibration({.num_bins = 7}), logits, labels, test["calibration"], State::sums);
    check(Calibration({.num_bins = 7, .probabilities = true}), logits.softmax(1), labels,
          test["calibration"], State::sums);
    check(Perplexity(), logits, labels, test["perplexity"], State::sums);
  }
}

TEST(ScikitLearn, AgreesOnRankings) {
  for (const Json& test : cases("ranking")) {
    check(BinaryRanking(), tensor_of(test["scores"], at::kFloat),
          tensor_of(test["labels"], at::kLong), test["expected"]);
  }
}

TEST(NumPy, AgreesOnWeightedValues) {
  for (const Json& test : cases("summary")) {
    check(Summary(), tensor_of(test["values"], at::kDouble), tensor_of(test["weights"], at::kFloat),
          test["expected"], State::sums);
  }
}

TEST(MeanIou, AgreesOnClassesAndLogits) {
  for (const Json& test : cases("segmentation")) {
    const std::int64_t classes = test["classes"];
    ::testing::internal::CaptureStderr();  // One case ignores a real class.
    const Segmentation metric({.num_classes = classes,
                               .ignore_index = test["ignore_index"].get<std::int64_t>(),
                               .reduce_labels = test["reduce_labels"]});
    ::testing::internal::GetCapturedStderr();
    const at::Tensor predictions = tensor_of(test["predictions"], at::kLong).view({-1, 3, 4});
    const at::Tensor labels = tensor_of(test["labels"], at::kShort).view({-1, 3, 4});
    check(metric, predictions, labels, test["expected"]);
    check(metric, at::one_hot(predictions, classes).permute({0, 3, 1, 2}).to(at::kFloat), labels,
          test["expected"]);
  }
}

TEST(Seqeval, AgreesOnEveryScheme) {
  const std::map<std::string, TagScheme> schemes{
      {"IOB1", TagScheme::iob1}, {"IOB2", TagScheme::iob2},   {"IOE1", TagScheme::ioe1},
      {"IOE2", TagScheme::ioe2}, {"IOBES", TagScheme::iobes}, {"BILOU", TagScheme::bilou}};
  for (const Json& test : cases("tagging")) {
    const std::string scheme = test["scheme"];
    SCOPED_TRACE(scheme);
    const std::vector<std::string> tags = test["tags"];
    const at::Tensor predictions = tensor_of(test["predictions"], at::kLong);
    const at::Tensor labels = tensor_of(test["labels"], at::kLong);
    check(Tagging({.tags = tags}), predictions, labels, test["lenient"]);
    check(Tagging({.tags = tags, .strict = schemes.at(scheme)}), predictions, labels,
          test["strict"]);
  }
}

/// `rows` start with x, y, width and height.
at::Tensor boxes_of(const at::Tensor& rows, BoxFormat format) {
  const at::Tensor corner = rows.narrow(1, 0, 2);
  const at::Tensor size = rows.narrow(1, 2, 2);
  if (format == BoxFormat::xyxy) return at::cat({corner, corner + size}, 1);
  return at::cat({format == BoxFormat::xywh ? corner : corner + size / 2, size}, 1);
}

TEST(Pycocotools, AgreesInEveryBoxFormat) {
  for (const Json& test : cases("detection")) {
    for (const BoxFormat format : {BoxFormat::xyxy, BoxFormat::xywh, BoxFormat::cxcywh}) {
      const auto update = [&](Detection& metric, const at::Tensor& rows, at::Device place) {
        for (std::int64_t i = 0; i < rows.numel(); ++i) {
          const Json& image = test["images"][rows[i].item<std::int64_t>()];
          const at::Tensor found = tensor_of(image["found"], at::kFloat).view({-1, 6}).to(place);
          const at::Tensor truth = tensor_of(image["truth"], at::kFloat).view({-1, 7}).to(place);
          metric.update(
              image["id"],
              {boxes_of(found, format), found.select(1, 5), found.select(1, 4).to(at::kLong)},
              {boxes_of(truth, format), truth.select(1, 4).to(at::kInt), truth.select(1, 5),
               truth.select(1, 6)});
        }
      };
      check_splits(Detection({.box_format = format, .max_detections = test["max_detections"]}),
                   std::ssize(test["images"]), test["expected"], State::counts, update);
    }
  }
}

}  // namespace
}  // namespace lockstep::testing
