// Scores 150-class segmentation at 512x512 from logits at 128x128, in memory that does not grow
// with the number of images. Upsampled, each image's logits would take 157 MB.

#include <malloc.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/upsample_bilinear2d.h>

#include <lockstep/evaluate.h>
#include <lockstep/segmentation.h>
#include <lockstep/world.h>

#include "examples/support/program.h"

namespace {

constexpr std::int64_t kClasses = 150;
constexpr std::int64_t kRegions = 8;
constexpr std::int64_t kLogitSide = 128;
constexpr std::int64_t kLabelSide = 512;

/// Each class's presence in a coarse grid of regions. It depends on the image's index alone.
at::Tensor scenes_of(const at::Tensor& rows) {
  std::vector<at::Tensor> scenes;
  for (std::int64_t i = 0; i < rows.numel(); ++i) {
    const at::Generator generator = at::detail::createCPUGenerator(rows[i].item<std::int64_t>());
    scenes.push_back(at::randn({kClasses, kRegions, kRegions}, generator));
  }
  return at::stack(scenes);
}

/// Stands for a model, which sees the scene with blurred borders.
at::Tensor logits_of(const at::Tensor& rows, at::Device device) {
  return at::upsample_bilinear2d(scenes_of(rows).to(device), {kLogitSide, kLogitSide}, false);
}

at::Tensor labels_of(const at::Tensor& rows) {
  constexpr std::int64_t kRegionSide = kLabelSide / kRegions;
  at::Tensor labels = scenes_of(rows)
                          .argmax(1)
                          .to(at::kByte)
                          .repeat_interleave(kRegionSide, 2)
                          .repeat_interleave(kRegionSide, 1);
  labels.narrow(1, 0, 4).fill_(255);  // An unlabelled border.
  return labels;
}

}  // namespace

int main(int argc, char** argv) {
  examples::Program program("Mean IoU of generated images, from low-resolution logits");
  std::int64_t images = 2000;
  std::int64_t max_rows = 4;
  program.add_option("--images", images, "How many")->check(CLI::NonNegativeNumber);
  program.add_option("--max-rows", max_rows, "Images a batch")->check(CLI::PositiveNumber);
  program.parse_or_exit(argc, argv);

  // Left to itself, glibc keeps freed tensors of a few MB, and peak memory varies by chance.
  mallopt(M_MMAP_THRESHOLD, 1 << 20);

  const lockstep::World world;
  lockstep::Segmentation metric({.num_classes = kClasses});
  lockstep::evaluate(
      nullptr, images, world, {.max_rows = max_rows},
      [&](const at::Tensor& rows) { return logits_of(rows, world.device()); },
      [&](const at::Tensor& rows, const at::Tensor& logits) {
        metric.update(logits, labels_of(rows));
      });

  const lockstep::SegmentationResult result = metric.compute(world);
  program.report(world,
                 {{"images", images}, {"pixels", result.pixels}, {"mean_iou", result.mean_iou}});
}
