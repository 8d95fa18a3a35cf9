#include <numeric>

#include <lockstep/classification.h>
#include <lockstep/detection.h>
#include <lockstep/gather.h>
#include <lockstep/perplexity.h>
#include <lockstep/segmentation.h>

#include "bench/contest.h"

namespace lockstep::bench {
namespace {

constexpr std::int64_t kImages = 5000;

struct Record {
  at::Tensor boxes;
  at::Tensor scores;
  at::Tensor labels;
  LOCKSTEP_FIELDS(boxes, scores, labels)
};

/// The first `counts[image]` rows of each of this rank's images.
std::vector<Record> load_records(const Contest& contest, const std::string& kind,
                                 const std::string& counts_name) {
  const at::Tensor counts = contest.load(counts_name, {kImages}, at::kLong);
  const at::Tensor boxes = contest.load(kind + "_boxes", {kImages, -1, 4}, at::kFloat);
  const at::Tensor scores = contest.load("found_scores", {kImages, -1}, at::kFloat);
  const at::Tensor labels = contest.load(kind + "_labels", {kImages, -1}, at::kLong);
  std::vector<Record> records;
  for (std::int64_t image = contest.world.rank(); image < kImages; image += contest.world.size()) {
    const auto take = [&](const at::Tensor& all) {
      return all[image].slice(0, 0, counts[image].item<std::int64_t>()).clone();
    };
    records.push_back({take(boxes), take(scores), take(labels)});
  }
  return records;
}

template <class Metric>
auto score(Metric metric, const at::Tensor& predictions, const at::Tensor& labels) {
  metric.update(predictions, labels);
  return metric.compute();
}

}  // namespace

void gather_records(const Contest& contest) {
  const std::vector<Record> own = load_records(contest, "found", "ragged_counts");
  const auto count_boxes = [&] {
    const std::vector<Record> all = gather_concatenated(contest.world, own);
    return std::accumulate(all.begin(), all.end(), 0.0, [](double sum, const Record& record) {
      return sum + static_cast<double>(record.boxes.size(0));
    });
  };
  contest.race({{"gather", count_boxes}}, 9);
}

void score_detections(const Contest& contest) {
  const World& world = contest.world;
  const std::vector<Record> found = load_records(contest, "found", "found_counts");
  const std::vector<Record> truth = load_records(contest, "true", "true_counts");
  const auto mean_ap = [&] {
    Detection metric({.box_format = BoxFormat::xywh});
    for (std::int64_t i = 0; i < std::ssize(found); ++i) {
      metric.update(i * world.size() + world.rank(),
                    {found[i].boxes, found[i].scores, found[i].labels},
                    {truth[i].boxes, truth[i].labels});
    }
    return metric.compute(world).ap;
  };
  contest.race({{"coco", mean_ap}}, 5);
}

void score_logits(const Contest& contest) {
  const at::Tensor maps = contest.load("maps", {4, 150, 128, 128}, at::kFloat);
  const at::Tensor masks = contest.load("masks", {4, 512, 512}, at::kLong);
  const auto mean_iou = [&](at::MemoryFormat layout) {
    return [&masks, logits = maps.contiguous(layout)] {
      return score(Segmentation({.num_classes = 150}), logits, masks).mean_iou;
    };
  };
  contest.race({{"iou", mean_iou(at::MemoryFormat::Contiguous)},
                {"iou_channels_last", mean_iou(at::MemoryFormat::ChannelsLast)}},
               9);

  const at::Tensor logits = contest.load("logits", {16, 200, 32'005}, at::kFloat);
  const at::Tensor words = contest.load("words", {16, 200}, at::kLong);
  contest.race(
      {{"read", [&] { return logits.sum().item<double>(); }},
       {"f1",
        [&] { return score(Classification({.num_classes = 32'005}), logits, words).macro.f1; }},
       {"perplexity", [&] { return score(Perplexity(), logits, words).perplexity; }}},
      9);
}

}  // namespace lockstep::bench
