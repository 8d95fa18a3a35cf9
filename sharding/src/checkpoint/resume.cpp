#include <ATen/core/functional.h>
#include <fmt/format.h>

#include "comm/internal/consensus.h"
#include "sharding/src/checkpoint/optimizer_state.h"
#include "sharding/src/checkpoint/random_state.h"
#include "sharding/src/checkpoint/run.h"
#include "sharding/src/checkpoint/schedulers.h"
#include "sharding/src/checkpoint/values.h"
#include "sharding/src/reducer/data_parallel_impl.h"

namespace lockstep::detail {
namespace {

/// Collective. Runs `work`, and returns the damage that any rank found; empty if none did. Any
/// other error is thrown on all ranks, since an older checkpoint would not avoid it.
std::string find_damage(CheckedGroup& group, CollectiveCall call,
                        const std::function<void()>& work) {
  std::string damage;
  call.attempt([&] {
    try {
      work();
    } catch (const DamagedFile& error) {
      damage = error.what();
    }
  });
  const std::optional<RankText> first = first_text(group, std::move(call), damage);
  return first ? first->text : "";
}

/// The ranks share the reading of their files. Each reads all weights, and so checks them, unless
/// it is known that they `share_weights`.
void verify_files(const fs::path& checkpoint, const Manifest& manifest, const CheckedGroup& group,
                  bool share_weights) {
  for (std::int64_t rank = group.rank(); rank < std::ssize(manifest.rank_files);
       rank += group.size()) {
    ExistingFile(checkpoint / Manifest::rank_file(rank)).verify(manifest.rank_files[rank]);
  }
  // The last rank checks them, since rank 0's own file has all of an unsharded optimizer.
  if (share_weights && group.rank() != group.size() - 1) return;
  ExistingFile(checkpoint / Manifest::kModelFile).verify(manifest.model_file);
}

void require_same_parts(const Manifest& own, const Manifest& saved, const fs::path& file) {
  const auto require_count = [&](std::string_view what, const auto& ours, const auto& theirs) {
    if (ours.empty() || ours.size() == theirs.size()) return;
    throw Error(fmt::format("expected {} {}, got {} in '{}'. List those that were saved, or none.",
                            ours.size(), what, theirs.size(), file.string()));
  };
  require_count("optimizers", own.optimizers, saved.optimizers);
  require_count("schedulers", own.scheduler_steps, saved.scheduler_steps);
  require_count("loss scales", own.loss_scales, saved.loss_scales);
  if (own.sampler.empty() || saved.sampler.empty()) return;
  // An option that is not in use has no entry, and counts as 0.
  std::map<std::string, std::pair<std::uint64_t, std::uint64_t>> options;
  for (const auto& [name, value] : own.sampler) options[name].first = value;
  for (const auto& [name, value] : saved.sampler) options[name].second = value;
  for (const auto& [name, values] : options) {
    if (values.first == values.second) continue;
    throw Error(fmt::format(
        "the sampler's {} is {}, but was {} in '{}', so the saved position stands for other "
        "samples. Restore it, or leave out `sampler` to go on regardless.",
        quotable(name), values.first, values.second, file.string()));
  }
}

/// Collective. The checkpoints, which every rank must see: the newest first, or with `best` the
/// best.
std::vector<CheckpointDirectory::Item> list_together(const CheckpointDirectory& directory,
                                                     const std::optional<KeepBest>& best,
                                                     CheckedGroup& group, CollectiveCall call) {
  std::vector<CheckpointDirectory::Item> items;
  call.attempt([&] {
    items = directory.list();
    if (!best || items.empty()) return;
    items = directory.list_by(*best);
    if (!items.empty()) return;
    throw Error(
        fmt::format("expected a checkpoint with the score '{}' in '{}', got none. Save with "
                    "that name in `keep_best` and in the progress's values.",
                    best->value, directory.folder().string()));
  });
  const auto config_lines =
      c10::fmap(items, [](const auto& item) { return "the checkpoint " + item.name(); });
  require_same(group, std::move(call), config_lines,
               fmt::format("Choose a folder that all nodes share, which '{}' is not.",
                           directory.folder().string()));
  return items;
}

}  // namespace

struct Run::Staged {
  Progress progress;
  ObjectStates objects;
  std::vector<Commit> commits;
  /// Where the resumed run may not be the uninterrupted one.
  std::vector<std::string> notes;
};

void Run::stage(const fs::path& checkpoint, const Manifest& saved, bool seeded_alike,
                Staged& staged) {
  const CheckedGroup& group = *group_;
  RankFiles files(checkpoint, saved);
  staged.progress = {saved.step, saved.epoch, saved.batch, read_values(files[0], kProgressPrefix)};
  // A program that only evaluates is expected to do without much.
  const bool trains = !options_.optimizers.empty();
  staged.commits.push_back(model_.stage(files, saved, group, trains, staged.notes));
  for (std::size_t i = 0; i < options_.optimizers.size(); ++i) {
    staged.commits.push_back(
        stage_optimizer_state(files, saved, i, *options_.optimizers[i], model_.model(), group));
  }
  if (trains || !options_.objects.empty())
    staged.objects = read_objects(files, saved, options_.objects, group, staged.notes);
  staged.commits.push_back(stage_random_states(files, group, seeded_alike));
  staged.commits.emplace_back([this, &saved] {
    for (std::size_t i = 0; i < options_.schedulers.size(); ++i) {
      step_count_of(*options_.schedulers[i]) = saved.scheduler_steps[i];
    }
    for (std::size_t i = 0; i < options_.loss_scales.size(); ++i) {
      if (!saved.loss_scales[i]) continue;
      DataParallelAccess::impl(*options_.loss_scales[i])->scaler().restore(*saved.loss_scales[i]);
    }
  });
  if (saved.retention.is_finite == false) {
    staged.notes.emplace_back(
        "its weights are not finite. To go back to the last checkpoint whose weights are, move the "
        "later ones away.");
  }
  if (trains && group.rank() == 0 && FolderLock::is_taken_by_another(directory_.folder()))
    staged.notes.emplace_back("another job is saving to that folder, so this one cannot.");
}

std::optional<Progress> Run::resume(Which which, CollectiveCall call) {
  wait();
  CheckedGroup& group = *group_;
  if (which == Which::best && !options_.keep_best)
    call.set_error("expected `keep_best` among the options, to tell which is the best. Set it.");
  const Manifest own = describe(call);
  const std::vector<CheckpointDirectory::Item> items = list_together(
      directory_, which == Which::best ? options_.keep_best : std::nullopt, group, call);
  // The best need not be the newest.
  CheckpointDirectory::Item newest = items.empty() ? CheckpointDirectory::Item{} : items.front();
  if (which == Which::best && !items.empty())
    newest = list_together(directory_, std::nullopt, group, call).at(0);
  const bool seeded_alike = are_seeded_alike(group, call);
  std::vector<std::string> damages;
  for (const CheckpointDirectory::Item& item : items) {
    const fs::path checkpoint = directory_.folder() / item.name();
    Manifest saved;
    Staged staged;
    // Checksums come first, since damage could pass for a different model.
    std::uint64_t identity = 0;
    std::string damage = find_damage(group, call, [&] {
      saved = Manifest::read(checkpoint);
      identity = ExistingFile(checkpoint / Manifest::kModelFile).identity();
    });
    if (damage.empty()) {
      const bool share_weights = have_same_hash(group, call, identity);
      damage =
          find_damage(group, call, [&] { verify_files(checkpoint, saved, group, share_weights); });
    }
    if (damage.empty()) {
      require_same(group, call,
                   {fmt::format("{} with the checksum {:08x}", item.name(), saved.crc32)},
                   fmt::format("One of them has a stale copy of '{}'. Choose a folder that all "
                               "nodes share.",
                               directory_.folder().string()));
      damage = find_damage(group, call, [&] {
        require_same_parts(own, saved, checkpoint / Manifest::kFile);
        stage(checkpoint, saved, seeded_alike, staged);
      });
    }
    if (!damage.empty()) {
      damages.push_back(std::move(damage));
      continue;
    }

    load_objects(options_.objects, staged.objects, group, call);
    call.attempt([&] {
      for (const Commit& commit : staged.commits) commit();
    });
    group.check(call);
    directory_.continue_run(saved.retention.run, newest);
    has_had_score_ = true;
    for (std::size_t i = 0; i < damages.size(); ++i) directory_.note_damaged(items[i]);
    if (group.rank() != 0) return staged.progress;
    for (const std::string& skipped : damages)
      notify(fmt::format("{} Resuming from '{}' instead.", skipped, checkpoint.string()));
    for (const std::string& note : staged.notes)
      notify(fmt::format("resuming from '{}': {}", checkpoint.string(), note));
    return staged.progress;
  }
  if (!damages.empty()) {
    call.set_error(
        fmt::format("{} There is no sound checkpoint to fall back on. Restore one, or move '{}' "
                    "away to start afresh.",
                    damages.front(), directory_.folder().string()));
  }
  call.attempt([&] { model_.take_baseline(); });
  group.check(call);
  return std::nullopt;
}

}  // namespace lockstep::detail
