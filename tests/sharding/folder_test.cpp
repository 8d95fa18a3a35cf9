// Which checkpoints a folder keeps, and saving in the background.

#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include "tests/sharding/trainer.h"

namespace lockstep::testing {
namespace {

using Keeping = InFolder;

TEST_F(Keeping, TheLastFiniteCheckpointStays) {
  const at::Tensor w = parameter(1);
  Checkpoints checkpoints(folder, {w}, world(), {.keep = 1});
  checkpoints.save({.step = 1});
  w.detach().fill_(NAN);
  expect_notice([&] { checkpoints.save({.step = 1}); }, "'0' is not finite");
  checkpoints.save({.step = 2});

  const at::Tensor resumed = parameter(1);
  Checkpoints restarted(folder, {resumed}, world(), {.keep = 1});
  expect_notice([&] { restarted.resume(); }, "its weights are not finite");
  stderr_of([&] { restarted.save({.step = 3}); });
  EXPECT_THAT(listing(), ElementsAre("step-00000001", "step-00000003"));
  resumed.detach().fill_(2);
  restarted.save({.step = 4});
  EXPECT_THAT(listing(), ElementsAre("step-00000004"));
}

TEST_F(Keeping, AJobThatForgetsToResumeRemovesOnlyItsOwn) {
  const auto run = [&](bool resumes, std::initializer_list<std::int64_t> steps) {
    Checkpoints checkpoints(folder, {parameter(1)}, world());
    if (resumes) checkpoints.resume();
    for (const std::int64_t step : steps) checkpoints.save({.step = step});
  };
  run(false, {1, 2});
  run(false, {2, 3, 4});
  EXPECT_THAT(listing(),
              ElementsAre("step-00000001", "step-00000002", "step-00000003", "step-00000004"));
  run(true, {5, 6});
  EXPECT_THAT(listing(),
              ElementsAre("step-00000001", "step-00000002", "step-00000005", "step-00000006"));
}

TEST_F(Keeping, TwoJobsThatResumeOneCheckpointKeepEachOthers) {
  Checkpoints(folder, {parameter(1)}, world()).save({.step = 1});
  const at::Tensor w = parameter(1);
  Checkpoints slower(folder, {w}, world(), {.keep = 1});
  slower.resume();
  // What this process writes is its own, so the other job's checkpoint is made elsewhere.
  const fs::path other = folder / "other";
  once([&] {
    fs::create_directory(other);
    fs::copy(folder / "step-00000001", other / "step-00000001");
  });
  Checkpoints faster(other, {parameter(1)}, world());
  faster.resume();
  const fs::path saved = faster.save({.step = 702});
  once([&] { fs::rename(saved, folder / "step-00000702"); });
  slower.save({.step = 702});
  slower.save({.step = 703});
  EXPECT_THAT(listing(), ElementsAre("other", "step-00000702", "step-00000703"));
}

TEST_F(Keeping, ALayerThatWasPutInEvaluationModeIsNamed) {
  torch::nn::Sequential model(torch::nn::Linear(1, 1), torch::nn::Dropout(0.5));
  world().broadcast(model->parameters()[0]);
  world().broadcast(model->parameters()[1]);
  torch::optim::SGD optimizer(model->parameters(), 1);
  Checkpoints checkpoints(folder, *model, world(), {.optimizers = {&optimizer}});
  model[1]->eval();
  checkpoints.save({});
  expect_notice([&] { checkpoints.resume(); }, "");
  model->train();
  expect_notice([&] { checkpoints.resume(); }, "'1' was in evaluation mode then");
}

TEST_F(Keeping, ANewObjectForEachSaveIsOneRun) {
  const at::Tensor w = parameter(1);
  for (const int step : {1, 2, 3}) Checkpoints(folder, {w}, world()).save({.step = step});
  EXPECT_THAT(listing(), ElementsAre("step-00000002", "step-00000003"));
}

TEST_F(Keeping, TheBestByAScoreStaysAcrossRestarts) {
  for (const bool lowest : {false, true}) {
    const fs::path run = folder / std::to_string(lowest);
    const CheckpointOptions options{.keep = 1, .keep_best = KeepBest{"score", lowest}};
    const std::vector<double> scores{0.5, 0.9, 0.1, 0.9, NAN, 0.1};
    for (int step = 0; step <= std::ssize(scores); ++step) {
      const at::Tensor w = parameter(0);
      Checkpoints checkpoints(run, {w}, world(), options);
      checkpoints.resume();
      w.detach().fill_(step);
      Progress progress{.step = step};
      if (step < std::ssize(scores)) progress.values["score"] = scores[step];
      checkpoints.save(progress);
    }
    const int best = lowest ? 2 : 1;
    EXPECT_THAT(listing(run), ElementsAre("step-0000000" + std::to_string(best), "step-00000006"));
    const at::Tensor w = parameter(0);
    EXPECT_EQ(Checkpoints(run, {w}, world(), options).resume_best().value().step, best);
    EXPECT_EQ(w.item<double>(), best);
  }
}

TEST_F(Keeping, AScoreThatIsMissingOrNoNumberIsNamed) {
  const at::Tensor w = parameter(1);
  Checkpoints checkpoints(folder, {w}, world(), {.keep = 1, .keep_best = KeepBest{"f1"}});
  EXPECT_FALSE(checkpoints.resume_best().has_value());
  EXPECT_THAT(error_of([&] { checkpoints.save({.values = {{"f1", "good"}}}); }),
              HasSubstr("one number"));
  checkpoints.save({.values = {{"F1", 0.5}}});
  expect_notice([&] { checkpoints.save({.step = 1}); }, "no save has had the score 'f1'");
  EXPECT_THAT(error_of([&] { checkpoints.resume_best(); }), HasSubstr("with the score 'f1'"));
  EXPECT_THAT(error_of([&] { Checkpoints(folder, {w}, world()).resume_best(); }),
              HasSubstr("`keep_best`"));
}

TEST_F(Keeping, GoesOnInAFolderThatWasRemovedOrTidied) {
  const at::Tensor w = parameter(1);
  Checkpoints checkpoints(folder, {w}, world());
  for (const bool removes_all : {true, false}) {
    const fs::path saved = checkpoints.save({.step = 9});
    once([&] { fs::remove_all(removes_all ? folder : saved); });
    checkpoints.save({.step = 5});
    EXPECT_EQ(checkpoints.resume().value().step, 5);
  }
}

using Background = InFolder;

TEST_F(Background, SavesTheStateAsItWasWhileTrainingGoesOn) {
  for (const bool is_sharded : {true, false}) {
    const TrainerOptions options{.is_sharded = is_sharded, .dropout = 0.3};
    const fs::path run = folder / std::to_string(is_sharded);
    Trainer whole(world(), options);
    Checkpoints checkpoints = whole.checkpoints(run);
    EXPECT_FALSE(checkpoints.wait().has_value());
    const at::Tensor count = at::zeros({});
    for (const int step : {1, 2, 4}) {
      whole.train_to(step);
      checkpoints.save_async({.step = step, .values = {{"count", count}}});
      count.add_(1);
    }
    whole.train_to(8);
    EXPECT_EQ(checkpoints.wait(), run / "step-00000004");
    EXPECT_THAT(listing(run), ElementsAre("step-00000002", "step-00000004"));

    Trainer resumed(world(), options);
    const Progress progress = resumed.checkpoints(run).resume().value();
    EXPECT_EQ(std::get<at::Tensor>(progress.values.at("count")).item<double>(), 2);
    resumed.step = progress.step;
    resumed.train_to(8);
    EXPECT_TRUE(same_state(resumed.model, whole.model, 0));
  }
}

TEST_F(Background, AnErrorReachesEveryRankAtItsNextCall) {
  std::optional<Checkpoints> checkpoints;
  checkpoints.emplace(folder, std::vector{parameter(1)}, world());
  checkpoints->save_async({.step = 5});
  checkpoints->save_async({.step = 4});
  EXPECT_THAT(error_of([&] { checkpoints->save({.step = 6}); }), HasSubstr("a step of 5 or more"));
  checkpoints.reset();
  Checkpoints(folder, {parameter(1)}, world()).save_async({.step = 7});
  EXPECT_THAT(listing(), ElementsAre("step-00000005", "step-00000007"));
}

}  // namespace
}  // namespace lockstep::testing
