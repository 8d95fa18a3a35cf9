// The loops on traced models, which keep the modes that they were traced in.

#include <lockstep/mc_dropout.h>

#include "tests/support/ranks.h"
#include "tests/support/traced.h"

namespace lockstep::testing {
namespace {

constexpr std::int64_t kTracedSamples = 12;

at::Tensor evaluated(torch::jit::Module model) {
  const at::Tensor outputs = at::zeros({kTracedSamples, 2}, at::kDouble);
  evaluate(
      model, kTracedSamples, world(), {.show_progress = false},
      [&](const at::Tensor& rows) { return run_script(model, rows); },
      [&](const at::Tensor& rows, const at::Tensor& own) {
        outputs.index_copy_(0, rows, own.cpu());
      });
  world().all_reduce(outputs);
  return outputs;
}

at::Tensor variances(torch::jit::Module model) {
  const at::Tensor outputs = at::zeros({kTracedSamples, 2}, at::kDouble);
  mc_dropout(
      model, kTracedSamples, world(), {.show_progress = false},
      [&](const at::Tensor& rows) { return run_script(model, rows); },
      [&](const at::Tensor& rows, const Uncertainty& own) {
        outputs.index_copy_(0, rows, own.variance.cpu());
      });
  world().all_reduce(outputs);
  return outputs;
}

torch::jit::Module scripted() {
  return make_script(device(), "self.training", "self.training");
}

TEST(Traces, ALayerThatMayNotRunOrMayBeMeantOnlyGetsAWarning) {
  torch::jit::Module both("Both");
  both.register_attribute("training", c10::BoolType::get(), true);
  both.register_module("to_train", make_script(device(), "True", "True"));
  both.register_module("to_test", make_script(device(), "False", "False"));
  both.register_buffer("first", at::ones({1}, device()));
  both.define(
      "def forward(self, x):\n  return self.to_train.forward(x) if self.training else "
      "self.to_test.forward(x)\n");
  expect_notice([&] { EXPECT_TRUE(same(evaluated(both), evaluated(scripted()))); }, "'to_train.");

  torch::jit::Module depth("StochasticDepth");
  depth.register_buffer("first", at::ones({1}, device()));
  depth.define(
      "def forward(self, x):\n  return (x * torch.empty_like(x).bernoulli_(0.5))[:, :2]\n");
  expect_notice([&] { evaluated(depth); }, "fixed in training mode");
}

TEST(Traces, EvaluateGivesTheScriptsNumbersOrSaysHowToExport) {
  EXPECT_TRUE(same(evaluated(make_script(device(), "False", "False")), evaluated(scripted())));
  const torch::jit::Module training = make_script(device(), "True", "True");
  const at::Tensor mean = training.attr("norm").toModule().attr("running_mean").toTensor();
  const at::Tensor before = mean.clone();
  EXPECT_THAT(
      error_of([&] { evaluated(training); }),
      AllOf(HasSubstr("'norm' fixed in training mode"), HasSubstr("Call model.eval() before")));
  EXPECT_TRUE(same(mean, before));
  EXPECT_THAT(error_of([&] { evaluated(make_script(device(), "False", "True")); }),
              HasSubstr("'dropout'"));
}

TEST(Traces, McDropoutGivesTheScriptsNumbersOrSaysHowToExport) {
  const at::Tensor expected = variances(scripted());
  EXPECT_GT(expected.min().item<double>(), 0);
  EXPECT_TRUE(same(variances(make_script(device(), "False", "True")), expected));
  EXPECT_THAT(
      error_of([&] { variances(make_script(device(), "False", "False")); }),
      AllOf(HasSubstr("'dropout' fixed in evaluation mode"), HasSubstr("call model.train()")));
  EXPECT_THAT(error_of([&] { variances(make_script(device(), "True", "True")); }),
              HasSubstr("'norm' fixed in training mode"));
}

TEST(Traces, WhatTheAuthorMayHaveMeantIsOnlyWarnedOf) {
  const auto model_of = [](const std::string& body) {
    torch::jit::Module model("Own");
    model.register_buffer("first", at::ones({3, 2}, at::device(device()).dtype(at::kDouble)));
    model.define("def forward(self, x):\n  return " + body + "\n");
    return model;
  };
  expect_notice([&] { evaluated(model_of("torch.dropout(x.mm(self.first), 0.5, True)")); },
                "fixed in training mode");
  expect_notice([&] { evaluated(model_of("torch.dropout(x.mm(self.first), 0., True)")); }, "");
  expect_notice([&] { variances(model_of("x.mm(self.first)")); }, "drew no number");
}

}  // namespace
}  // namespace lockstep::testing
