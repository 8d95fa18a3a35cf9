// `lockstep score coco` and `lockstep score conll`, alone or as a rank.

#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <limits>

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include <lockstep/gather.h>
#include <lockstep/world.h>

#include "launch/src/score/coco_images.h"
#include "launch/src/score/conll_file.h"
#include "launch/src/score/input_file.h"

namespace lockstep::score {
namespace {

using Warnings = std::vector<std::string>;

/// Collective. The result of the metric that `feed(warnings)` returns on each rank. If any rank
/// finds a fault in a file, the first fault is printed once, and there is no result.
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

struct Scores {
  std::string table;
  nlohmann::ordered_json json;
};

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

struct CocoArguments {
  std::string truth;
  std::string results;
  DetectionOptions options;
};

CLI::App* add_coco(CLI::App& parent, CocoArguments& own) {
  DetectionOptions& options = own.options;
  const CLI::Range limit(std::int64_t{0}, std::numeric_limits<std::int64_t>::max(), "");
  CLI::App& app = *parent.add_subcommand(
      "coco", "COCO's mean average precision and recall for boxes, masks or keypoints");
  app.add_option("TRUTH", own.truth, "A COCO annotation file")->required();
  app.add_option("RESULTS", own.results, "The detections, as a list or a COCO object")->required();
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

  return &app;
}

std::optional<Scores> score_coco(const Group& group, CocoArguments own) {
  const IouType type = own.options.iou_type;
  std::ranges::sort(own.options.max_detections);
  const auto result = compute_together(group, [&](Warnings& warnings) {
    const CocoShare share =
        read_coco(own.truth, own.results, {type == IouType::segm, type == IouType::keypoints},
                  group.rank(), group.size());
    warnings = share.warnings;
    return match_images(share, own.options);
  });
  if (!result) return std::nullopt;
  Scores scores = scores_of(*result);
  scores.json["stats"] = result->stats();
  if (type == IouType::keypoints) scores.json["stats"] = result->keypoint_stats();
  return scores;
}

CLI::App* add_conll(CLI::App& parent, std::string& path, ConllOptions& options) {
  CLI::App& app = *parent.add_subcommand(
      "conll", "Precision, recall and F1 of whole entities, for a file in CoNLL's format");
  app.add_option("FILE", path, "One token a line, with its true and its predicted tag")->required();
  add_choice(app, "--scheme", options.scheme,
             {{"lenient", std::nullopt},
              {"iob1", TagScheme::iob1},
              {"iob2", TagScheme::iob2},
              {"ioe1", TagScheme::ioe1},
              {"ioe2", TagScheme::ioe2},
              {"iobes", TagScheme::iobes},
              {"bilou", TagScheme::bilou}},
             "Count only the entities that are well formed in this scheme");
  app.add_option("--columns", options.columns,
                 "Those of the two tags, from 1, or from -1 at the end")
      ->delimiter(',')
      ->expected(2)
      ->allow_extra_args(false)
      ->option_text("TRUE,PREDICTED");

  return &app;
}

std::optional<Scores> score_conll(const Group& group, const std::string& path,
                                  const ConllOptions& options) {
  const auto result = compute_together(group, [&](Warnings& warnings) {
    const TaggedText text = read_conll(path, options);
    warnings = text.warnings;
    Tagging metric({.tags = {text.tags.begin(), text.tags.end()}, .strict = options.scheme});
    for (std::size_t i = group.rank(); i < text.sentences.size(); i += group.size())
      metric.update(text.sentences[i].predicted, text.sentences[i].truth);
    return metric;
  });
  return result ? std::optional(scores_of(*result)) : std::nullopt;
}

int run_command_line(int argc, char** argv) {
  CLI::App app("Scores files of predictions, alone or on the ranks of a job.", "lockstep score");
  app.require_subcommand(1);
  app.footer(
      "Examples:\n  lockstep score coco truth.json results.json --iou-type segm\n"
      "  lockstep run -n 4 lockstep score conll tags.txt --json");
  CocoArguments coco_arguments;
  std::string conll_path;
  ConllOptions conll_options;
  CLI::App* const coco = add_coco(app, coco_arguments);
  CLI::App* const conll = add_conll(app, conll_path, conll_options);
  bool as_json = false;
  for (CLI::App* command : {coco, conll})
    command->add_flag("--json", as_json, "Print one line of JSON");

  // It has no use for a GPU, and should leave them to the jobs that have.
  setenv("CUDA_VISIBLE_DEVICES", "", /*overwrite=*/1);
  const World world;
  // The first rank's status is the job's. Another that failed first would cut its message short.
  const bool is_first = world.rank() == 0;
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return is_first ? app.exit(error) : 0;
  }
  const auto scores =
      *coco ? score_coco(world, coco_arguments) : score_conll(world, conll_path, conll_options);
  if (!scores) return is_first ? 1 : 0;
  if (!is_first) return 0;
  if (std::cout << (as_json ? scores->json.dump() + '\n' : scores->table) << std::flush) return 0;
  std::perror("lockstep score: cannot write the scores");
  return 1;
}

}  // namespace
}  // namespace lockstep::score

int main(int argc, char** argv) {
  return lockstep::score::run_command_line(argc, argv);
}
