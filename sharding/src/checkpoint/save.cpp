#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include "comm/src/collectives.h"
#include "comm/src/consensus.h"
#include "comm/src/text.h"
#include "sharding/src/checkpoint/rank_state.h"
#include "sharding/src/checkpoint/run.h"

namespace lockstep::detail {
namespace {

/// Collective. Runs `work` on rank 0, and gives every rank its result or its error.
std::string on_first_rank(Communicator& group, Signature call,
                          const std::function<std::string()>& work) {
  std::string result;
  if (group.rank() == 0) call.attempt([&] { result = work(); });
  return broadcast_text(group, call, result);
}

void require_visible(const fs::path& draft, const Communicator& group) {
  std::error_code ignored;
  if (fs::is_directory(draft, ignored)) return;
  throw Error(fmt::format(
      "cannot see '{}', which rank {} has just made. Choose a folder that all nodes share.",
      draft.string(), group.members().front()));
}

/// Collective. Writes and syncs all but the manifest, and enters the files in it.
void write_files(const Run& run, const Progress& progress, const fs::path& draft, Signature call,
                 Manifest& manifest) {
  Communicator& group = *run.group;
  std::vector<NamedTensor> tensors;
  add_own_buffers(tensors, run.model, group, call);

  const at::Tensor own = at::empty({2}, at::kLong);
  call.attempt([&] {
    require_visible(draft, group);
    add_random_states(tensors, group.job().device);
    for (std::size_t number = 0; number < run.options.optimizers.size(); ++number) {
      add_optimizer_state(tensors, number, *run.options.optimizers[number], run.model, group);
    }
    if (group.rank() == 0) {
      add_values(tensors, progress);
      manifest.model_file = write_tensors(draft / Manifest::kModelFile, state_of(run.model));
    }
    const Fingerprint file = write_tensors(draft / Manifest::rank_file(group.rank()), tensors);
    own.data_ptr<std::int64_t>()[0] = file.bytes;
    own.data_ptr<std::int64_t>()[1] = file.crc32;
  });
  const at::Tensor files = gather(group, std::move(call), own).parts;
  for (int rank = 0; rank < group.size(); ++rank) {
    const std::int64_t* file = files.const_data_ptr<std::int64_t>() + rank * own.numel();
    manifest.rank_files.push_back({file[0], static_cast<std::uint32_t>(file[1])});
  }
}

/// Collective. Not an error, since that would lose rank 0's weights as well.
void warn_of_drift(const Run& run, const Signature& call) {
  try {
    if (run.group->size() > 1) run.model.require_same_parameters(*run.group, call);
  } catch (const CommunicationError&) {
    throw;
  } catch (const Error& drift) {
    if (run.group->rank() == 0)
      notify(fmt::format("{} Rank 0's weights are saved.", cause_of(drift)));
  }
}

void check_position(const Progress& progress, const Sampler* sampler, Signature& call) {
  call.require_at_least("step", progress.step, 0);
  call.require_at_least("epoch", progress.epoch, 0);
  call.require_at_least("batch", progress.batch, 0);
  if (progress.step == INT64_MAX)
    call.object("the step is too large. Pass the number of steps taken.");
  if (sampler != nullptr && progress.batch > sampler->num_batches()) {
    call.object(
        fmt::format("expected a batch from 0 to {}, got {}. Count it from the start of the epoch.",
                    sampler->num_batches(), progress.batch));
  }
}

}  // namespace

fs::path Run::save(const Progress& progress, Signature call) {
  // If the device link has failed, the weights may be wrong: the next check must know of it.
  group->job().links.settle();
  check_position(progress, options.sampler, call);
  require_same(*group, call,
               {fmt::format("step {}, epoch {} and batch {}", progress.step, progress.epoch,
                            progress.batch)},
               "Save at the same point on every rank.");
  Manifest manifest = describe(call);
  warn_of_drift(*this, call);
  manifest.step = progress.step;
  manifest.epoch = progress.epoch;
  manifest.batch = progress.batch;

  const std::string draft =
      on_first_rank(*group, call, [&] { return shelf.begin_draft(progress.step); });
  try {
    write_files(*this, progress, shelf.folder() / draft, call, manifest);
    return shelf.folder() / on_first_rank(*group, call, [&] {
             manifest.write(shelf.folder() / draft);
             std::string name = shelf.publish(draft, progress.step);
             shelf.prune(progress.step, options.keep);
             return name;
           });
  } catch (const Error&) {
    // Attempted, so that a failure to clean up does not hide the cause.
    if (group->rank() == 0) call.attempt([&] { shelf.discard_draft(draft); });
    throw;
  }
}

}  // namespace lockstep::detail
