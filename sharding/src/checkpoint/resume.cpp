#include <fmt/format.h>

#include "comm/src/collectives.h"
#include "comm/src/consensus.h"
#include "comm/src/text.h"
#include "sharding/src/checkpoint/rank_state.h"
#include "sharding/src/checkpoint/run.h"
#include "sharding/src/stepper.h"

namespace lockstep::detail {
namespace {

/// Collective. Runs `work`, and returns what damage any rank met in it; empty if none did. Any
/// other error is thrown on all ranks, since an older checkpoint is no cure for it.
std::string find_damage(Communicator& group, Signature call, const std::function<void()>& work) {
  std::string damage;
  call.attempt([&] {
    try {
      work();
    } catch (const DamagedFile& error) {
      damage = error.what();
    }
  });
  call.ballot.least = damage.empty() ? group.size() : group.rank();
  const int finder = group.agree(call).least;
  if (finder == group.size()) return {};
  const at::Tensor words = gather_ragged(group, std::move(call), tensor_of_text(damage))[finder];
  return std::string(memory_of(words));
}

/// The ranks share the reading.
void verify_files(const fs::path& checkpoint, const Manifest& manifest, const Communicator& group) {
  for (std::int64_t rank = group.rank(); rank < std::ssize(manifest.rank_files);
       rank += group.size()) {
    ExistingFile(checkpoint / Manifest::rank_file(rank)).verify(manifest.rank_files[rank]);
  }
  if (group.rank() == group.size() - 1) {
    ExistingFile(checkpoint / Manifest::kModelFile).verify(manifest.model_file);
  }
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
  for (const auto& [name, value] : own.sampler) {
    if (!saved.sampler.contains(name) || saved.sampler.at(name) == value) continue;
    throw Error(fmt::format(
        "the sampler's {} is {}, but was {} in '{}', so the saved position stands for other "
        "samples. Restore it, or leave out `.sampler` to go on regardless.",
        name, value, saved.sampler.at(name), file.string()));
  }
}

/// Reads and checks all that this rank needs, and changes nothing yet.
std::vector<Commit> stage(const Run& run, const fs::path& checkpoint, const Manifest& saved,
                          Progress& progress) {
  const Communicator& group = *run.group;
  std::vector<TensorFile> files;
  files.reserve(saved.rank_files.size());
  for (std::int64_t rank = 0; rank < std::ssize(saved.rank_files); ++rank) {
    files.emplace_back(checkpoint / Manifest::rank_file(rank));
  }
  progress = {.step = saved.step, .epoch = saved.epoch, .batch = saved.batch};
  read_values(files.front(), progress);

  StagedWeights weights(TensorFile(checkpoint / Manifest::kModelFile), run.model,
                        StagedWeights::Types::must_match);
  if (group.size() == std::ssize(files)) stage_own_buffers(files[group.rank()], run.model, weights);
  std::vector<Commit> commits{[weights] { weights.commit(); }};
  for (std::size_t i = 0; i < run.options.optimizers.size(); ++i) {
    commits.push_back(stage_optimizer_state(files, i, saved.optimizers[i],
                                            *run.options.optimizers[i], run.model, group));
  }
  if (group.rank() < std::ssize(files)) {
    commits.push_back(stage_random_states(files[group.rank()], group.job().device));
  }
  commits.emplace_back([&options = run.options, &saved] {
    for (std::size_t i = 0; i < options.schedulers.size(); ++i) {
      step_count_of(*options.schedulers[i]) = saved.scheduler_steps[i];
    }
    for (std::size_t i = 0; i < options.loss_scales.size(); ++i) {
      if (!saved.loss_scales[i]) continue;
      DataParallelAccess::state(*options.loss_scales[i])->scaler().restore(*saved.loss_scales[i]);
    }
  });
  return commits;
}

/// Collective. The checkpoints, newest first, which every rank must see.
std::vector<Shelf::Item> list_together(const Shelf& shelf, Communicator& group, Signature call) {
  std::vector<Shelf::Item> items;
  call.attempt([&] { items = shelf.list(); });
  std::vector<std::string> facts;
  facts.reserve(items.size());
  for (const Shelf::Item& item : items) facts.push_back("the checkpoint " + item.name());
  require_same(group, std::move(call), facts,
               fmt::format("Choose a folder that all nodes share, which '{}' is not.",
                           shelf.folder().string()));
  return items;
}

}  // namespace

std::optional<Progress> Run::resume(Signature call) {
  const Manifest own = describe(call);
  const std::vector<Shelf::Item> items = list_together(shelf, *group, call);
  std::vector<std::string> damages;
  for (const Shelf::Item& item : items) {
    const fs::path checkpoint = shelf.folder() / item.name();
    Manifest saved;
    Progress progress;
    std::vector<Commit> commits;
    // Checksums come first, since damage could pass for a different model.
    std::string damage = find_damage(*group, call, [&] {
      saved = Manifest::read(checkpoint);
      verify_files(checkpoint, saved, *group);
    });
    if (damage.empty()) {
      damage = find_damage(*group, call, [&] {
        require_same_parts(own, saved, checkpoint / Manifest::kFile);
        commits = stage(*this, checkpoint, saved, progress);
      });
    }
    if (!damage.empty()) {
      damages.push_back(std::move(damage));
      continue;
    }

    for (const Commit& commit : commits) commit();
    for (std::size_t i = 0; i < damages.size(); ++i) {
      shelf.note_damaged(items[i]);
      if (group->rank() != 0) continue;
      notify(fmt::format("{} Resuming from '{}' instead.", damages[i], checkpoint.string()));
    }
    return progress;
  }
  if (!damages.empty()) {
    call.object(
        fmt::format("{} There is no sound checkpoint to fall back on. Restore one, or move '{}' "
                    "away to start afresh.",
                    damages.front(), shelf.folder().string()));
  }
  group->agree(call);
  return std::nullopt;
}

}  // namespace lockstep::detail
