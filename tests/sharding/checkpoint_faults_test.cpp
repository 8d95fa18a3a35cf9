// Checkpoints on a disk that fails, in a folder that others use, and for the wrong program.

#include <sys/resource.h>

#include <csignal>

#include "tests/sharding/trainer.h"

namespace lockstep::testing {
namespace {

/// Starts with the checkpoints of steps 2 and 4.
class Faults : public InFolder {
 protected:
  void SetUp() override { trainer.save_at(checkpoints, {2, 4}); }

  /// Expects a new program's `resume` to throw, and to leave it as it was. Returns the message.
  std::string refusal(const TrainerOptions& options = {}) {
    Trainer fresh(world(), options);
    std::string message = error_of([&] { fresh.checkpoints(folder).resume(); });
    fresh.train_to(2);
    EXPECT_TRUE(same_state(fresh.model, *train_alone(options.recipe, 2), 1e-10));
    return message;
  }

  /// Expects a new program to go on from step 2 and catch up. Returns its warning, on rank 0.
  std::string fall_back() {
    Trainer fresh(world(), {.seed = 9});
    Checkpoints found = fresh.checkpoints(folder);
    ::testing::internal::CaptureStderr();
    EXPECT_EQ(fresh.resume(found), 2);
    std::string warning = ::testing::internal::GetCapturedStderr();
    fresh.save_at(found, {3, 4});
    EXPECT_TRUE(same_state(fresh.model, trainer.model, 0));
    EXPECT_EQ(fresh.resume(found), 4);
    return warning;
  }

  static void flip_last_byte(const fs::path& file) {
    once([&] {
      std::string bytes = read_file(file);
      bytes.back() ^= 1;
      write_file(file, bytes);
    });
  }

  static void edit(const fs::path& file, std::string_view from, std::string_view to) {
    once([&] {
      std::string text = read_file(file);
      write_file(file, text.replace(text.find(from), from.size(), to));
    });
  }

  static void expect_warning(const std::string& warning, const std::string& words) {
    if (rank() != 0) {
      EXPECT_THAT(warning, IsEmpty());
    } else {
      EXPECT_THAT(warning, AllOf(HasSubstr(words), HasSubstr("step-00000002' instead")));
    }
  }

  Trainer trainer{world()};
  Checkpoints checkpoints = trainer.checkpoints(folder);
  const fs::path older = folder / "step-00000002";
  const fs::path newest = folder / "step-00000004";
  const std::string last_file = "rank-0000" + std::to_string(ranks() - 1) + ".safetensors";
};

TEST_F(Faults, AFlippedBitInTheWeights) {
  flip_last_byte(newest / "model.safetensors");
  expect_warning(fall_back(), "model.safetensors': expected the checksum");
  EXPECT_THAT(listing(), ElementsAre("step-00000003", "step-00000004.1"));
}

TEST_F(Faults, ATruncatedShard) {
  once([&] { fs::resize_file(newest / last_file, 100); });
  expect_warning(fall_back(), last_file + "': expected");
}

TEST_F(Faults, AChangedDigitInTheManifest) {
  edit(newest / "manifest.json", "\"lr\": 0.01", "\"lr\": 0.09");
  expect_warning(fall_back(), "manifest.json': it does not match its checksum");
}

TEST_F(Faults, WeightsWithoutAnOptimizer) {
  once([&] { fs::remove(newest / last_file); });
  expect_warning(fall_back(), last_file + "': No such file");
}

TEST_F(Faults, AFolderWithoutAManifestIsPassedOverAndLeftAlone) {
  once([&] { fs::remove(newest / "manifest.json"); });
  expect_warning(fall_back(), "manifest.json': No such file");
  trainer.save_at(checkpoints, {5, 6});
  EXPECT_THAT(listing(), ElementsAre("step-00000004", "step-00000005", "step-00000006"));
  EXPECT_TRUE(fs::exists(newest / "model.safetensors"));
}

TEST_F(Faults, NoSoundCheckpointIsAnErrorAndNotAFreshStart) {
  flip_last_byte(newest / last_file);
  flip_last_byte(older / "model.safetensors");
  EXPECT_THAT(refusal(),
              AllOf(HasSubstr((newest / last_file).string()), HasSubstr("no sound checkpoint")));
}

TEST_F(Faults, ANewerFormatIsNeitherReadNorPassedOver) {
  edit(newest / "manifest.json", "\"version\": 2", "\"version\": 3");
  EXPECT_THAT(refusal(), AllOf(HasSubstr("got 3 in '" + (newest / "manifest.json").string()),
                               HasSubstr("newer Lockstep")));
}

TEST_F(Faults, AnotherModel) {
  const auto refusal_by = [&](const std::function<void(OddNet&)>& change) {
    OddNet model(device(), /*seed=*/2);
    OddNet untouched(device(), /*seed=*/2);
    change(model);
    change(untouched);
    std::string message = error_of([&] { Checkpoints(folder, model, world()).resume(); });
    EXPECT_TRUE(same_state(model, untouched, 0));
    return message;
  };
  EXPECT_THAT(refusal_by([](OddNet& model) { model.register_buffer("extra", at::ones({1})); }),
              HasSubstr("the model has 'extra'"));
  EXPECT_THAT(refusal_by([](OddNet& model) { model.unregister_module("norm"); }),
              HasSubstr("'norm.bias', which the model lacks"));
  EXPECT_THAT(refusal_by([](OddNet& model) { model.rare.set_data(at::ones({8}, doubles())); }),
              HasSubstr("expected 'rare' to be float64[8], as in the model, got float64[7]"));
  EXPECT_THAT(refusal_by([](OddNet& model) { model.to(at::kFloat); }),
              HasSubstr("expected 'first' to be float32"));
}

TEST_F(Faults, AnotherOptimizerOrSampler) {
  EXPECT_THAT(refusal({.recipe = Recipe::all().back()}),
              HasSubstr("expected Adagrad with 2 parameter groups, got AdamW"));
  const auto resume_with = [&](const CheckpointOptions& options) {
    return error_of([&] { Checkpoints(folder, trainer.model, world(), options).resume(); });
  };
  optim::AdamW regrouped({std::vector{trainer.model.first}, trainer.model.norm->parameters()});
  EXPECT_THAT(resume_with({.optimizers = {&regrouped}}), HasSubstr("'empty' is not in group 0"));
  EXPECT_THAT(resume_with({.optimizers = {&regrouped, &regrouped}}),
              HasSubstr("expected 2 optimizers, got 1"));
  const Sampler other(20, world(), {.global_batch_size = 5, .shuffle = true, .seed = 3});
  EXPECT_THAT(resume_with({.sampler = &other}), HasSubstr("global_batch_size is 5, but was 9"));
}

TEST_F(Faults, OneCheckpointInPlaceOfTheRunsFolder) {
  EXPECT_THAT(error_of([&] { trainer.checkpoints(folder / "step-00000004").resume(); }),
              HasSubstr("which is one checkpoint"));
}

TEST_F(Faults, ReplicasThatHaveDriftedAreSavedWithAWarning) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  ::testing::internal::CaptureStderr();
  const fs::path saved = Checkpoints(folder / "drifted", {parameter(rank())}, world()).save({});
  const std::string printed = ::testing::internal::GetCapturedStderr();
  EXPECT_EQ(printed.find("have drifted") != std::string::npos, rank() == 0) << printed;
  EXPECT_TRUE(fs::exists(saved));
}

TEST_F(Faults, BadArguments) {
  const auto make = [&](const CheckpointOptions& options) {
    return error_of([&] { Checkpoints(folder, trainer.model, world(), options); });
  };
  optim::LBFGS unknown({trainer.model.first});
  optim::SGD foreign({parameter(1)}, 1);
  EXPECT_THAT(make({.optimizers = {&unknown}}), HasSubstr("LBFGS, whose state is unknown"));
  EXPECT_THAT(make({.optimizers = {&foreign}}), HasSubstr("another tensor"));
  EXPECT_THAT(make({.optimizers = {nullptr}}), HasSubstr("null pointer"));
  EXPECT_THAT(make({.keep = is_last() ? 0 : 1}),
              AllOf(HasSubstr(last_rank()), HasSubstr("keep to be at least 1")));

  const auto save = [&](const Progress& progress) {
    return error_of([&] { checkpoints.save(progress); });
  };
  EXPECT_THAT(save({.step = -1}), HasSubstr("step to be at least 0"));
  EXPECT_THAT(save({.step = 3}), HasSubstr("Call resume() first"));
  EXPECT_THAT(save({.step = 5, .batch = 4}), HasSubstr("a batch from 0 to 3"));
  EXPECT_THAT(save({.step = 5, .values = {{"best", at::Tensor()}}}), HasSubstr("'best', got none"));
  EXPECT_THAT(save({.step = 5, .values = {{"\xff", 1}}}), HasSubstr("UTF-8"));
  if (ranks() > 1) {
    EXPECT_THAT(save({.step = is_last() ? 6 : 5}), HasSubstr("found step 6"));
  }
  EXPECT_THAT(listing(), ElementsAre("step-00000002", "step-00000004"));
}

TEST_F(Faults, AWriteThatFailsOnOneRankThrowsOnAllAndLosesNothing) {
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight{200, usual.rlim_max};
  const auto handler = signal(SIGXFSZ, SIG_IGN);
  for (const int victim : {0, ranks() - 1}) {
    if (rank() == victim) setrlimit(RLIMIT_FSIZE, &tight);
    const std::string message = error_of([&] { checkpoints.save({.step = 6}); });
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_THAT(message,
                AllOf(HasSubstr("rank " + std::to_string(victim) + ", in Checkpoints::save"),
                      HasSubstr(".safetensors': File too large. Free some space")));
    EXPECT_THAT(listing(), ElementsAre("step-00000002", "step-00000004"));
  }
  signal(SIGXFSZ, handler);
  trainer.save_at(checkpoints, {6});
  EXPECT_EQ(trainer.resume(checkpoints), 6);
}

TEST_F(Faults, AFolderThatOneRankCannotSee) {
  LOCKSTEP_NEEDS_RANKS(> 1);
  for (const int blind : {0, ranks() - 1}) {
    Checkpoints split = trainer.checkpoints(rank() == blind ? folder / "elsewhere" : folder);
    EXPECT_THAT(error_of([&] { split.resume(); }), HasSubstr("a folder that all nodes share"));
    EXPECT_THAT(error_of([&] { split.save({.step = 6}); }),
                AllOf(HasSubstr("cannot see"), HasSubstr("all nodes share")));
  }
  EXPECT_THAT(listing(), ElementsAre("elsewhere", "step-00000002", "step-00000004"));
}

TEST_F(Faults, AFileInThePlaceOfTheFolder) {
  Checkpoints misplaced = trainer.checkpoints(newest / "manifest.json");
  EXPECT_THAT(error_of([&] { misplaced.resume(); }), HasSubstr("Not a directory"));
  EXPECT_THAT(error_of([&] { misplaced.save({}); }), HasSubstr("Not a directory"));
}

TEST_F(Faults, OnlyOurOwnOldFilesAreRemoved) {
  once([&] {
    write_file(older / "notes.txt", "mine");
    write_file(folder / "step-00000001/model.safetensors", "mine");
    write_file(folder / "step-00000001/manifest.json", "{}");
    fs::copy(newest, folder / "best");
    fs::create_directory_symlink("best", folder / "step-00000000");
    write_file(folder / ".lockstep-draft-0123456789abcdef/rank-00007.safetensors",
               "left by a crash");
  });
  trainer.save_at(checkpoints, {5, 6, 6});
  EXPECT_THAT(listing(), ElementsAre("best", "step-00000000", "step-00000001", "step-00000002",
                                     "step-00000005", "step-00000006.1"));
  EXPECT_THAT(listing("step-00000002"), ElementsAre("notes.txt"));
  EXPECT_THAT(listing("step-00000001"), ElementsAre("manifest.json", "model.safetensors"));
  EXPECT_EQ(listing("best").size(), 2 + ranks());
}

}  // namespace
}  // namespace lockstep::testing
