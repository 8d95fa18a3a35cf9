// Scores box detections as COCO does. Each rank matches its own share of the images.

#include <iostream>

#include <ATen/ops/from_blob.h>

#include <lockstep/detection.h>
#include <lockstep/world.h>

#include "examples/evaluation/coco_files.h"
#include "examples/evaluation/read_together.h"
#include "examples/support/program.h"

namespace {

template <class T>
at::Tensor borrow(std::vector<T>& values) {
  return at::from_blob(values.data(), {std::ssize(values)}, c10::CppTypeToScalarType<T>::value);
}

at::Tensor borrow_boxes(std::vector<double>& values) {
  return at::from_blob(values.data(), {std::ssize(values) / 4, 4}, at::kDouble);
}

}  // namespace

int main(int argc, char** argv) {
  examples::Program program("COCO's mean average precision and recall for boxes");
  std::string truth_path;
  std::string results_path;
  program.command_line().add_option("TRUTH", truth_path, "A COCO annotation file")->required();
  program.command_line()
      .add_option("RESULTS", results_path, "The detections, as a list or a COCO object")
      ->required();
  program.parse(argc, argv);

  const lockstep::World world;
  auto share = examples::read_together(world, [&] {
    return examples::read_coco(truth_path, results_path, world.rank(), world.size());
  });
  if (!share) return world.rank() == 0 ? 1 : 0;
  for (const std::string& warning : share->warnings) {
    if (world.rank() == 0) std::cerr << "warning: " << warning << '\n';
  }

  lockstep::Detection metric(
      {.box_format = lockstep::BoxFormat::xywh, .categories = share->categories});
  for (examples::CocoImage& image : share->images) {
    metric.update(image.number,
                  {.boxes = borrow_boxes(image.boxes),
                   .scores = borrow(image.scores),
                   .labels = borrow(image.labels)},
                  {.boxes = borrow_boxes(image.true_boxes),
                   .labels = borrow(image.true_labels),
                   .crowd = borrow(image.crowd),
                   .areas = borrow(image.areas)});
  }
  const lockstep::DetectionResult result = metric.compute(world);

  auto results = nlohmann::ordered_json::parse(result.json());
  results["stats"] = result.stats();
  if (program.command_line().count("--json") == 0) {
    if (world.rank() == 0) std::cout << result << '\n';
    results.clear();
  }
  program.report(world, results);
}
