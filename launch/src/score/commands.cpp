#include "launch/src/score/commands.h"

#include <iostream>
#include <limits>

#include <lockstep/gather.h>
#include <lockstep/tagging.h>

#include "launch/src/score/coco_images.h"
#include "launch/src/score/conll_file.h"
#include "launch/src/score/input_file.h"

namespace lockstep::score {
namespace {

using Warnings = std::vector<std::string>;

/// Collective. The result of the metric that `feed(warnings)` returns on each rank.
template <class Feed>
auto compute_together(const Group& group, Feed feed) {
  Warnings warnings;
  std::optional<decltype(feed(warnings))> metric;
  std::vector<std::string> faults;
  try {
    metric = feed(warnings);
  } catch (const InputError& error) {
    faults.emplace_back(error.what());
  } catch (const std::bad_alloc&) {
    faults.emplace_back(
        "lockstep score: the files do not fit in memory, where each rank holds several times their "
        "size. Use fewer ranks or a larger machine, or give their parts to the metric from a "
        "program.");
  }
  faults = gather_concatenated(group, faults);
  if (group.rank() == 0 && !faults.empty()) std::cerr << faults.front() << '\n';
  for (const std::string& warning : warnings) {
    if (group.rank() == 0 && faults.empty()) std::cerr << "warning: " << warning << '\n';
  }
  return faults.empty() ? std::optional(metric->compute(group)) : std::nullopt;
}

Scores scores_of(const Report& report) {
  return {report.table(), nlohmann::ordered_json::parse(report.json())};
}

template <class Value>
CLI::Option* add_choice(CLI::App& app, const std::string& name, Value& value,
                        const std::map<std::string, Value>& choices, const std::string& help) {
  const auto choose = [&value, choices](const std::string& text) { value = choices.at(text); };
  return app.add_option_function<std::string>(name, choose, help)
      ->transform(CLI::IsMember(choices, CLI::ignore_case));
}

}  // namespace

Command add_coco(CLI::App& app) {
  struct Arguments {
    std::string truth;
    std::string results;
    DetectionOptions options;
  };
  const auto own = std::make_shared<Arguments>();
  DetectionOptions& options = own->options;
  const CLI::Range limit(std::int64_t{0}, std::numeric_limits<std::int64_t>::max(), "");
  app.description("COCO's mean average precision and recall for boxes, masks or keypoints");
  app.add_option("TRUTH", own->truth, "A COCO annotation file")->required();
  app.add_option("RESULTS", own->results, "The detections, as a list or a COCO object")->required();
  add_choice(app, "--iou-type", options.iou_type,
             {{"bbox", IouType::bbox}, {"segm", IouType::segm}, {"keypoints", IouType::keypoints}},
             "What is compared; default: bbox");
  app.add_option("--max-detections", options.max_detections,
                 "Three limits on an image's detections of a category; default: 1,10,100")
      ->delimiter(',')
      ->check(limit)
      ->option_text("A,B,C");
  app.add_option("--max-poses", options.max_poses, "The one limit for keypoints; default: 20")
      ->check(limit)
      ->option_text("N");
  app.add_option("--sigmas", options.sigmas, "One for each keypoint; default: COCO's 17")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::PositiveNumber)
      ->option_text("LIST");

  return [own](const Group& group) -> std::optional<Scores> {
    const IouType type = own->options.iou_type;
    std::ranges::sort(own->options.max_detections);
    const auto result = compute_together(group, [&](Warnings& warnings) {
      const CocoShare share =
          read_coco(own->truth, own->results, {type == IouType::segm, type == IouType::keypoints},
                    group.rank(), group.size());
      warnings = share.warnings;
      return match_images(share, own->options);
    });
    if (!result) return std::nullopt;
    Scores scores = scores_of(*result);
    scores.json["stats"] = result->stats();
    if (type == IouType::keypoints) scores.json["stats"] = result->keypoint_stats();
    return scores;
  };
}

Command add_conll(CLI::App& app) {
  struct Arguments {
    std::string path;
    std::optional<TagScheme> scheme;
    std::vector<int> columns;
  };
  const auto own = std::make_shared<Arguments>();
  app.description("Precision, recall and F1 of whole entities, for a file in CoNLL's format");
  app.add_option("FILE", own->path, "One token a line, with its true and its predicted tag")
      ->required();
  add_choice(app, "--scheme", own->scheme,
             {{"lenient", std::nullopt},
              {"iob1", TagScheme::iob1},
              {"iob2", TagScheme::iob2},
              {"ioe1", TagScheme::ioe1},
              {"ioe2", TagScheme::ioe2},
              {"iobes", TagScheme::iobes},
              {"bilou", TagScheme::bilou}},
             "Count only the entities that are well formed in this scheme");
  app.add_option("--columns", own->columns, "Those of the two tags, from 1, or from -1 at the end")
      ->delimiter(',')
      ->expected(2)
      ->allow_extra_args(false)
      ->option_text("TRUE,PREDICTED");

  return [own](const Group& group) -> std::optional<Scores> {
    const auto result = compute_together(group, [&](Warnings& warnings) {
      const TaggedText text = read_conll(own->path, {own->scheme, own->columns});
      warnings = text.warnings;
      Tagging metric({.tags = {text.tags.begin(), text.tags.end()}, .strict = own->scheme});
      for (std::size_t i = group.rank(); i < text.sentences.size(); i += group.size())
        metric.update(text.sentences[i].predicted, text.sentences[i].truth);
      return metric;
    });
    return result ? std::optional(scores_of(*result)) : std::nullopt;
  };
}

}  // namespace lockstep::score
