// Lockstep's side of metrics.py, which writes the inputs:  bench_metrics FOLDER THREADS
// Prints a line for each piece of work: its name, its median seconds and its answer.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>
#include <vector>

#include <ATen/Parallel.h>
#include <ATen/ops/from_file.h>
#include <c10/util/accumulate.h>
#include <fmt/format.h>

#include <lockstep/classification.h>
#include <lockstep/perplexity.h>
#include <lockstep/segmentation.h>

namespace {

template <class Work>
void measure(const char* name, Work work) {
  std::vector<double> seconds;
  double answer = work();
  for (int round = 0; round < 9; ++round) {
    const auto start = std::chrono::steady_clock::now();
    answer = work();
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(seconds);
  fmt::print("{} {} {}\n", name, seconds[seconds.size() / 2], answer);
}

template <class Metric>
auto score(Metric metric, const at::Tensor& predictions, const at::Tensor& labels) {
  metric.update(predictions, labels);
  return metric.compute();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return std::fputs("Run this through ./dev bench.\n", stderr), 2;
  at::set_num_threads(std::stoi(argv[2]));
  const auto load = [&](const char* name, at::IntArrayRef shape, at::ScalarType dtype) {
    const std::string path = fmt::format("{}/{}", argv[1], name);
    return at::from_file(path, false, c10::multiply_integers(shape), at::dtype(dtype))
        .view(shape)
        .clone();
  };

  const at::Tensor maps = load("maps", {4, 150, 128, 128}, at::kFloat);
  const at::Tensor masks = load("masks", {4, 512, 512}, at::kLong);
  for (const at::Tensor& logits : {maps, maps.contiguous(at::MemoryFormat::ChannelsLast)}) {
    measure(logits.is_contiguous() ? "mean_iou" : "mean_iou_channels_last", [&] {
      return score(lockstep::Segmentation({.num_classes = 150}), logits, masks).mean_iou;
    });
  }

  const at::Tensor logits = load("logits", {16, 200, 32'005}, at::kFloat);
  const at::Tensor words = load("words", {16, 200}, at::kLong);
  measure("read", [&] { return logits.sum().item<double>(); });
  measure("f1", [&] {
    return score(lockstep::Classification({.num_classes = 32'005}), logits, words).macro.f1;
  });
  measure("perplexity", [&] { return score(lockstep::Perplexity(), logits, words).perplexity; });
}
