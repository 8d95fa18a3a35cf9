#include <cmath>

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include "comm/internal/consensus.h"
#include "sharding/src/checkpoint/optimizer_layout.h"
#include "sharding/src/checkpoint/random_state.h"
#include "sharding/src/checkpoint/run.h"
#include "sharding/src/checkpoint/values.h"
#include "sharding/src/offload/frozen_storage.h"

namespace lockstep::detail {
namespace {

/// Collective. Runs `work` on rank 0, and gives every rank its result or its error.
std::string on_first_rank(CheckedGroup& group, CollectiveCall call,
                          const std::function<std::string()>& work) {
  std::string result;
  if (group.rank() == 0) call.attempt([&] { result = work(); });
  return broadcast_text(group, call, result);
}

void require_visible(const fs::path& draft, const CheckedGroup& group) {
  std::error_code ignored;
  if (fs::is_directory(draft, ignored)) return;
  throw Error(fmt::format(
      "cannot see '{}', which rank {} has just made. Choose a folder that all nodes share.",
      draft.string(), group.members().front()));
}

void check_position(const Progress& progress, const Sampler* sampler, CollectiveCall& call) {
  call.require_at_least("step", progress.step, 0);
  call.require_at_least("epoch", progress.epoch, 0);
  call.require_at_least("batch", progress.batch, 0);
  if (progress.step == INT64_MAX)
    call.set_error("the step is too large. Pass the number of steps taken.");
  if (sampler != nullptr && progress.batch > sampler->num_batches()) {
    call.set_error(
        fmt::format("expected a batch from 0 to {}, got {}. Count it from the start of the epoch.",
                    sampler->num_batches(), progress.batch));
  }
}

std::optional<Manifest::Score> score_in(const Progress& progress, const KeepBest& best) {
  const auto found = progress.values.find(best.value);
  if (found == progress.values.end()) return std::nullopt;
  double score = 0;
  if (const auto* real = std::get_if<double>(&found->second)) {
    score = *real;
  } else if (const auto* integer = std::get_if<std::int64_t>(&found->second)) {
    score = static_cast<double>(*integer);
  } else if (const auto* tensor = std::get_if<at::Tensor>(&found->second);
             tensor != nullptr && tensor->numel() == 1) {
    score = tensor->item<double>();
  } else {
    throw Error(fmt::format("expected one number as the score '{}', got text or several. Pass one.",
                            best.value));
  }
  return std::isfinite(score) ? std::optional(Manifest::Score{best.value, score}) : std::nullopt;
}

}  // namespace

Run::Snapshot Run::gather_snapshot(const Progress& progress, CollectiveCall call) {
  wait();
  CheckedGroup& group = *group_;
  // If the link has failed, the weights may be wrong: the next check must know of it.
  group.synchronize();
  check_position(progress, options_.sampler, call);
  require_same(group, call,
               {fmt::format("step {}, epoch {} and batch {}", progress.step, progress.epoch,
                            progress.batch)},
               "Save at the same point on every rank.");
  Snapshot snapshot{describe(call)};
  Manifest& manifest = snapshot.manifest;
  manifest.step = progress.step;
  manifest.epoch = progress.epoch;
  manifest.batch = progress.batch;

  std::vector<NamedTensor> weights = model_.add_to(snapshot.own, manifest, group, call);
  for (std::size_t number = 0; number < options_.optimizers.size(); ++number) {
    add_optimizer_state(snapshot.own, number,
                        OptimizerAdapter(*options_.optimizers[number], model_.model(), group),
                        group, call);
  }
  add_objects(snapshot.own, manifest, options_.objects, group, call);
  call.attempt([&] {
    add_random_states(snapshot.own, group.device());
    if (group.rank() != 0) return;
    snapshot.model = std::move(weights);
    for (const NamedTensor& buffer : model_.model().buffers)
      snapshot.buffer_names.insert(buffer.name);
    std::ranges::move(tensors_of_values(kProgressPrefix, progress.values),
                      std::back_inserter(snapshot.own.tensors));
    if (!options_.keep_best) return;
    manifest.retention.score = score_in(progress, *options_.keep_best);
    has_had_score_ = has_had_score_ || manifest.retention.score;
    if (has_had_score_ || saves_++ != options_.keep) return;
    notify(fmt::format(
        "in {}: no save has had the score '{}' among its values yet, so none is kept as the best.",
        call.describe(), options_.keep_best->value));
  });
  group.check(call);
  return snapshot;
}

fs::path Run::write(Snapshot snapshot, CheckedGroup& group, CollectiveCall call) {
  Manifest& manifest = snapshot.manifest;
  const std::string name =
      on_first_rank(group, call, [&] { return directory_.begin_draft(manifest.step); });
  const fs::path draft = directory_.folder() / name;
  try {
    Fingerprint own{};
    call.attempt([&] {
      require_visible(draft, group);
      if (group.rank() == 0)
        manifest.model_file = write_tensors(draft / Manifest::kModelFile, snapshot.model);
      own = write_tensors(draft / Manifest::rank_file(group.rank()), snapshot.own.tensors,
                          snapshot.own.joined);
    });
    manifest.rank_files = gather_records(group, call, own);
    return directory_.folder() / on_first_rank(group, call, [&] {
             const NamedTensor* bad = first_not_finite(snapshot.model, snapshot.buffer_names);
             manifest.retention.is_finite = bad == nullptr;
             std::string published = directory_.publish(name, manifest);
             if (bad != nullptr && !std::exchange(has_warned_of_weights_, true)) {
               notify(fmt::format(
                   "in {}: '{}' is not finite in {}, so training has probably diverged. The last "
                   "checkpoint with finite weights is kept too.",
                   call.describe(), bad->name, published));
             }
             directory_.prune(manifest.step, options_.keep, options_.keep_best);
             return published;
           });
  } catch (const Error&) {
    // Attempted, so that a failure to clean up does not hide the cause.
    if (group.rank() == 0)
      CollectiveCall{call.operation, call.site}.attempt([&] { directory_.discard_draft(name); });
    throw;
  }
}

fs::path Run::save(const Progress& progress, const CollectiveCall& call) {
  return write(gather_snapshot(progress, call), *group_, call);
}

void Run::save_async(const Progress& progress, CollectiveCall call) {
  Snapshot snapshot = gather_snapshot(progress, call);
  call.attempt([&] {
    // A tied tensor is copied once. The original is held, so that its address goes to no other.
    std::map<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> copies;
    const auto copy = [&](at::Tensor& tensor) {
      auto& [original, on_host] = copies[tensor.unsafeGetTensorImpl()];
      if (!on_host.defined()) {
        original = tensor;
        on_host = tensor.detach().to(at::kCPU, tensor.scalar_type(), false, /*copy=*/true);
      }
      tensor = on_host;
    };
    for (NamedTensor& each : snapshot.model) {
      if (!is_offloaded(each.tensor)) copy(each.tensor);
    }
    for (NamedTensor& each : snapshot.own.tensors) copy(each.tensor);
    for (JoinedTensor& each : snapshot.own.joined) std::ranges::for_each(each.parts, copy);
  });
  group_->check(call);
  if (!background_) background_ = group_->duplicate();
  pending_ =
      background_->start_in_background([this, snapshot = std::move(snapshot), call]() mutable {
        saved_in_background_ = write(std::move(snapshot), *background_, call);
      });
}

std::optional<fs::path> Run::wait() {
  if (!pending_) return std::nullopt;
  std::exchange(pending_, nullptr)();
  return saved_in_background_;
}

}  // namespace lockstep::detail
