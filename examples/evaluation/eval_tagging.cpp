// Scores a tagger's output by whole entities, with the sentences dealt out among the ranks.

#include <iostream>
#include <map>

#include <lockstep/tagging.h>
#include <lockstep/world.h>

#include "examples/evaluation/conll_file.h"
#include "examples/evaluation/read_together.h"
#include "examples/support/program.h"

int main(int argc, char** argv) {
  using lockstep::TagScheme;
  struct Reading {
    std::optional<TagScheme> strict;
    std::string_view prefixes;
  };
  const std::map<std::string, Reading> readings{
      {"lenient", {std::nullopt, "BIESLU"}}, {"iob1", {TagScheme::iob1, "BI"}},
      {"iob2", {TagScheme::iob2, "BI"}},     {"ioe1", {TagScheme::ioe1, "IE"}},
      {"ioe2", {TagScheme::ioe2, "IE"}},     {"iobes", {TagScheme::iobes, "BIES"}},
      {"bilou", {TagScheme::bilou, "BILU"}}};

  examples::Program program("Entity-level precision, recall and F1 of a file in CoNLL's format");
  std::string path;
  std::string scheme = "lenient";
  program.command_line()
      .add_option("FILE", path, "One token a line; the last two columns are truth and prediction")
      ->required();
  program.command_line()
      .add_option("--scheme", scheme, "Count only the entities that are well formed in this scheme")
      ->transform(CLI::IsMember(readings, CLI::ignore_case));
  program.parse(argc, argv);

  const lockstep::World world;
  const Reading& reading = readings.at(scheme);
  const auto text =
      examples::read_together(world, [&] { return examples::read_conll(path, reading.prefixes); });
  if (!text) return world.rank() == 0 ? 1 : 0;

  lockstep::Tagging metric(
      {.tags = {text->tags.begin(), text->tags.end()}, .strict = reading.strict});
  for (std::size_t i = world.rank(); i < text->sentences.size(); i += world.size()) {
    metric.update(text->sentences[i].predicted, text->sentences[i].truth);
  }
  const lockstep::TaggingResult result = metric.compute(world);

  auto results = nlohmann::ordered_json::parse(result.json());
  if (program.command_line().count("--json") == 0) {
    if (world.rank() == 0) std::cout << result << '\n';
    results.clear();
  }
  program.report(world, results);
}
