// Scores a language model over 32,005 words, in memory that does not grow with the number of
// sentences. Kept, the logits of 4,057 sentences would take 104 GB.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/where.h>

#include <lockstep/classification.h>
#include <lockstep/evaluate.h>
#include <lockstep/perplexity.h>
#include <lockstep/world.h>

#include "examples/support/program.h"

namespace {

constexpr std::int64_t kWords = 32'005;
constexpr std::int64_t kTokens = 200;
constexpr std::int64_t kContexts = 251;
constexpr std::int64_t kPadding = -100;

/// A number for each token that looks random, and depends on its sentence and position alone.
at::Tensor noise_of(const at::Tensor& rows) {
  const at::Tensor tokens =
      rows.unsqueeze(1).mul(kTokens).add(at::arange(kTokens)).remainder(1'000'003);
  return tokens.square().mul(48'271).remainder(2'147'483'647);
}

/// Each context has a word that usually follows it.
at::Tensor usual_word(const at::Tensor& contexts) {
  return contexts.mul(127);
}

at::Tensor labels_of(const at::Tensor& rows) {
  const at::Tensor noise = noise_of(rows);
  const at::Tensor contexts = noise.remainder(kContexts);
  const at::Tensor words =
      usual_word(at::where(noise.remainder(10).lt(7), contexts, noise.remainder(97)));
  const at::Tensor lengths = rows.remainder(kTokens / 2).add(kTokens / 2 + 1).unsqueeze(1);
  return words.masked_fill(at::arange(kTokens).ge(lengths), kPadding);
}

/// Stands for a model: the logits that follow each context.
at::Tensor make_table() {
  const at::Tensor table = at::randn({kContexts, kWords}, at::detail::createCPUGenerator(1));
  return table.scatter_(1, usual_word(at::arange(kContexts)).unsqueeze(1), 11);
}

}  // namespace

int main(int argc, char** argv) {
  examples::Program program("Accuracy, macro F1 and perplexity of generated sentences");
  std::int64_t sentences = 4057;
  std::int64_t max_rows = 8;
  program.add_option("--sentences", sentences, "How many")->check(CLI::NonNegativeNumber);
  program.add_option("--max-rows", max_rows, "Sentences a batch")->check(CLI::PositiveNumber);
  program.parse_or_exit(argc, argv);

  const lockstep::World world;
  const at::Tensor table = make_table().to(world.device());
  lockstep::Classification words({.num_classes = kWords});
  lockstep::Perplexity perplexity;
  lockstep::evaluate(
      nullptr, sentences, world, {.max_rows = max_rows},
      [&](const at::Tensor& rows) {
        return at::embedding(table, noise_of(rows).remainder(kContexts).to(world.device()));
      },
      [&](const at::Tensor& rows, const at::Tensor& logits) {
        const at::Tensor labels = labels_of(rows);
        words.update(logits, labels);
        perplexity.update(logits, labels);
      });

  const auto [scores, loss] = lockstep::compute_all(world, std::tie(words, perplexity));
  program.report(world, {{"tokens", loss.tokens},
                         {"accuracy", scores.accuracy},
                         {"f1", scores.macro.f1},
                         {"perplexity", loss.perplexity}});
}
