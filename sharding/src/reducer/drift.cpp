#include "sharding/src/reducer/drift.h"

#include <set>

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/core/functional.h>
#include <c10/util/Synchronized.h>
#include <fmt/format.h>

#include "comm/internal/consensus.h"
#include "comm/internal/tensors.h"
#include "sharding/src/offload/frozen_storage.h"
#include "sharding/src/tensors/gradient_math.h"

namespace lockstep::detail {
namespace {

/// The most steps between two checksums of one byte. The rest of the promised 100 is for a GPU that
/// is behind its host.
constexpr std::int64_t kCheckPeriod = 80;

constexpr std::string_view kDriftRemedy =
    "The replicas have drifted. Every rank must call zero_grad() and step the same optimizer in "
    "every step, idle ones too, with the same learning rate: give a scheduler no number that is "
    "one rank's own. Nothing else may change a parameter on some ranks only, as Embedding's "
    "max_norm does. If they are meant to differ, turn off `check_replicas`.";

c10::Synchronized<std::set<const DriftCheck*>>& live_checks() {
  // Never destroyed, since a static DataParallel could outlive it.
  static auto* const instance = new c10::Synchronized<std::set<const DriftCheck*>>;
  return *instance;
}

/// The bytes that could drift.
std::int64_t bytes_in(const at::Tensor& tensor) {
  const bool counts = tensor.layout() == at::kStrided && !is_offloaded(tensor);
  return counts ? static_cast<std::int64_t>(tensor.nbytes()) : 0;
}

std::int64_t bytes_in(std::span<const NamedTensor> tensors) {
  std::int64_t total = 0;
  for (const NamedTensor& each : tensors) total += bytes_in(each.tensor);
  return total;
}

/// Sets an error if any tensors have drifted.
void refuse_drift(const CheckedGroup& group, CollectiveCall& call, std::string_view kind,
                  std::span<const NamedTensor> drifted, std::string_view remedy) {
  if (!drifted.empty())
    call.set_error(fmt::format("{} {}", describe_drift(group, kind, drifted), remedy));
}

/// Collective. Whether the same operator gives the same bits on every rank.
bool compute_alike(CheckedGroup& group, const CollectiveCall& call, at::Device device) {
  const std::string arithmetic =
      device.is_cpu() ? fmt::format("{} {}", at::get_cpu_capability(), at::get_num_threads())
                      : device_name(device);
  return have_same_hash(group, call, std::hash<std::string>{}(arithmetic));
}

/// Collective. Throws on every rank if any has `drifted` parameters, with one exception. Ranks that
/// differ in hardware or in threads may round differently: where that is all, they take rank 0's
/// `parameters`, and it returns true.
bool resolve_drift(CheckedGroup& group, CollectiveCall call,
                   std::span<const NamedTensor> parameters, std::span<const NamedTensor> drifted,
                   std::string_view remedy = kDriftRemedy) {
  call.header.count = std::ssize(drifted);
  if (group.check(call).count == 0) return false;
  std::vector<NamedTensor> beyond_rounding(drifted.begin(), drifted.end());
  if (!compute_alike(group, call,
                     parameters.empty() ? at::kCPU : parameters.front().tensor.device())) {
    const std::vector<NamedTensor> far = resync_if_close(group, call, parameters);
    std::erase_if(beyond_rounding, [&](const NamedTensor& parameter) {
      return std::ranges::count(far, parameter.name, &NamedTensor::name) == 0;
    });
  }
  refuse_drift(group, call, "parameter", beyond_rounding, remedy);
  group.check(call);
  return true;
}

}  // namespace

std::vector<NamedTensor> resync_if_close(CheckedGroup& group, const CollectiveCall& call,
                                         std::span<const NamedTensor> parameters) {
  // A forward pass may have saved the parameters for backward, which this must not spoil.
  const BelowAutograd guard;
  std::vector<NamedTensor> drifted;
  for (const NamedTensor& parameter : parameters) {
    if (is_offloaded(parameter.tensor)) continue;
    const at::Tensor first = parameter.tensor.clone();
    broadcast(group, call.with_root(0), first);
    if (is_within_rounding(parameter.tensor, first)) {
      parameter.tensor.copy_(first);
    } else {
      drifted.push_back(parameter);
    }
  }
  return drifted;
}

std::vector<NamedTensor> comparable(std::vector<NamedTensor> tensors) {
  std::erase_if(tensors, [](const NamedTensor& each) {
    const at::Tensor& tensor = each.tensor;
    return tensor.is_meta() || tensor.layout() != at::kStrided || tensor.is_quantized() ||
           tensor.key_set().has(c10::DispatchKey::Python);
  });
  return tensors;
}

std::vector<NamedTensor> find_drifted(CheckedGroup& group, CollectiveCall call,
                                      std::span<const NamedTensor> tensors) {
  if (group.size() == 1) return {};
  std::vector<std::uint64_t> checksums;
  call.attempt([&] { checksums = checksums_of(tensors); });
  std::vector<NamedTensor> drifted;
  for (const std::size_t i : differing_from_first(group, call, checksums))
    drifted.push_back(tensors[i]);
  return drifted;
}

std::string describe_drift(const CheckedGroup& group, std::string_view kind,
                           std::span<const NamedTensor> drifted) {
  if (drifted.empty()) return {};
  return fmt::format("expected the values of rank {}, got others in the {} {}.",
                     group.members().front(), kind, quote_names(drifted));
}

void resolve_drift_to_save(CheckedGroup& group, const CollectiveCall& call,
                           std::span<const NamedTensor> parameters,
                           std::span<const NamedTensor> drifted) {
  const auto first = first_text(group, call, describe_drift(group, "parameter", drifted));
  if (!first) return;
  const bool was_rounding = resolve_drift(group, call, DriftCheck::guarded(parameters, group),
                                          DriftCheck::guarded(drifted, group));
  if (group.rank() != 0) return;
  notify(fmt::format("rank {}, in {}: {} The replicas have drifted{}. Rank 0's weights are saved.",
                     first->rank, call.describe(), first->text,
                     was_rounding ? " by rounding" : ""));
}

void require_one_model(CheckedGroup& group, CollectiveCall call, const ModuleView::Ptr& model) {
  if (group.size() == 1) return;
  ModelView replica;
  if (model) call.attempt([&] { replica = ModelView::of(model); });
  replica.parameters = comparable(replica.parameters);
  replica.buffers = comparable(replica.buffers);
  const auto names =
      c10::fmap(replica.tensors(), [](const NamedTensor& each) { return "'" + each.name + "'"; });
  constexpr std::string_view kRemedy =
      "The result would mix different models. Build and load the model alike on every rank, as "
      "load_weights does. If they are meant to differ, turn off `check_replicas`.";
  require_same(group, call, names, kRemedy);
  resolve_drift(group, call, replica.parameters, find_drifted(group, call, replica.parameters),
                kRemedy);
  refuse_drift(
      group, call, "buffer", find_drifted(group, call, replica.buffers),
      fmt::format("{} For batch norm's statistics, call average_running_statistics.", kRemedy));
  group.check(call);
}

void require_same_values(const ModelView& replica, CheckedGroup& group, CheckedGroup& buffer_group,
                         CollectiveCall call) {
  const std::vector<NamedTensor> parameters = find_drifted(group, call, replica.parameters);
  const std::vector<NamedTensor> buffers = find_drifted(buffer_group, call, replica.buffers);
  refuse_drift(group, call, "parameter", parameters, kDriftRemedy);
  refuse_drift(buffer_group, call, "buffer", buffers,
               "The replicas have drifted. For batch norm's statistics, call "
               "synchronize_batch_norm, and pass its group to verify_replicas.");
  group.check(call);
}

DriftCheck::DriftCheck(CheckedGroup& group, const CollectiveCall& call, const ModelView& replica,
                       bool includes_buffers)
    : group_(group), replica_(replica), includes_buffers_(includes_buffers) {
  CollectiveCall counting = call;
  counting.header.count = replica.device().is_cpu() ? 0 : 1;
  const std::int64_t bytes = bytes_in(replica.parameters) + bytes_in(replica.buffers);
  if (group.check(counting).count == 0) {
    // The host's cost is the bytes, and a few thousand cost nothing.
    slices_ = std::clamp<std::int64_t>(bytes >> 12, 1, kCheckPeriod);
    steps_a_slice_ = 1;
  } else {
    // A GPU's is the launches, so its slices are few.
    slices_ = std::clamp<std::int64_t>(bytes >> 23, 1, kCheckPeriod / 8);
    steps_a_slice_ = kCheckPeriod / slices_;
  }
  live_checks().withLock([this](auto& checks) { checks.insert(this); });
}

DriftCheck::~DriftCheck() {
  live_checks().withLock([this](auto& checks) { checks.erase(this); });
}

std::vector<NamedTensor> DriftCheck::guarded(std::span<const NamedTensor> parameters,
                                             const CheckedGroup& group) {
  std::set<const c10::TensorImpl*> checked;
  live_checks().withLock([&](const auto& checks) {
    for (const DriftCheck* check : checks) {
      if (!std::ranges::includes(check->group_.members(), group.members())) continue;
      for (const NamedTensor& parameter : check->replica_.parameters)
        checked.insert(parameter.tensor.unsafeGetTensorImpl());
    }
  });
  std::vector<NamedTensor> result;
  std::ranges::copy_if(parameters, std::back_inserter(result), [&](const NamedTensor& parameter) {
    return checked.contains(parameter.tensor.unsafeGetTensorImpl());
  });
  return result;
}

std::vector<Bytes> DriftCheck::slice(std::int64_t index) const {
  std::vector<Bytes> pieces;
  const auto add_slice_of = [&](std::span<const NamedTensor> tensors) {
    const std::int64_t total = bytes_in(tensors);
    const Range wanted{total * index / slices_, total * (index + 1) / slices_};
    Range place{0, 0};
    for (const auto& [name, tensor] : tensors) {
      if (place.end >= wanted.end) break;
      place = {place.end, place.end + bytes_in(tensor)};
      const Range own = wanted.within(place);
      if (own.size() <= 0) continue;
      pieces.push_back(
          {tensor.is_non_overlapping_and_dense() ? tensor : tensor.detach().contiguous(), own});
    }
  };
  add_slice_of(replica_.parameters);
  if (includes_buffers_) add_slice_of(replica_.buffers);
  return pieces;
}

bool DriftCheck::add_checksum(CheckHeader& header) {
  if (!rounds_differently_ && step_ % steps_a_slice_ == 0 && !has_started_checksum_)
    pending_.emplace_back(slice(step_ / steps_a_slice_ % slices_));
  has_started_checksum_ = true;
  const bool is_ready = !pending_.empty() && pending_.front().is_ready();
  if (is_ready) header.set_fingerprint(pending_.front().value());
  return is_ready;
}

void DriftCheck::apply(const CollectiveCall& call, const CheckHeader& outcome,
                       bool all_were_ready) {
  has_started_checksum_ = false;
  ++step_;
  if (all_were_ready) pending_.pop_front();
  if (rounds_differently_ ? step_ % kCheckPeriod == 0
                          : all_were_ready && outcome.has(CheckHeader::fingerprints_differ)) {
    pending_.clear();
    compare_all(call);
  }
}

void DriftCheck::compare_all(const CollectiveCall& call) {
  const std::vector<NamedTensor> drifted = find_drifted(group_, call, replica_.parameters);
  if (resolve_drift(group_, call, replica_.parameters, drifted) &&
      !std::exchange(rounds_differently_, true)) {
    const auto first = first_text(group_, call, describe_drift(group_, "parameter", drifted));
    notify(fmt::format(
        "rank {}, in {}: {} The ranks differ in hardware or in threads, and those differences are "
        "within rounding, so all ranks take the values of rank {} every {} steps. If a rank skips "
        "updates, that is the cause instead, and has to be mended.",
        first->rank, call.describe(), first->text, group_.members().front(), kCheckPeriod));
  }
  if (!includes_buffers_) return;
  const auto first = first_text(
      group_, call, describe_drift(group_, "buffer", find_drifted(group_, call, replica_.buffers)));
  if (!first) return;
  includes_buffers_ = false;
  if (group_.rank() != 0) return;
  advise(fmt::format(
      "rank {}, in {}: {} What the model computes from them depends on the rank. For batch norm, "
      "call synchronize_batch_norm. Otherwise set DataParallel's `buffers` to `broadcast` "
      "or `average`, or to `local` if they are meant to differ.",
      first->rank, call.describe(), first->text));
}

}  // namespace lockstep::detail
