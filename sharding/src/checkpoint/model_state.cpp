#include "sharding/src/checkpoint/model_state.h"

#include <algorithm>
#include <cmath>

#include <ATen/ops/view_as_real.h>
#include <fmt/format.h>

#include "sharding/src/checkpoint/staged_weights.h"
#include "sharding/src/offload/frozen_storage.h"
#include "sharding/src/reducer/drift.h"

namespace lockstep::detail {
namespace {

/// The paths of the modules in training mode, and of those in evaluation mode.
std::pair<std::set<std::string>, std::set<std::string>> layers_by_mode(const ModelView& model) {
  std::pair<std::set<std::string>, std::set<std::string>> paths;
  if (const ModuleView::Ptr root = model.source ? model.source() : nullptr) {
    walk(root, [&](const std::string& path, const ModuleView::Ptr& module) {
      (module->is_training() ? paths.first : paths.second).insert(path);
    });
  }
  return paths;
}

std::string buffer_key(const NamedTensor& buffer) {
  return "buffer/" + buffer.name;
}

[[noreturn]] void refuse_model(std::string_view difference, const fs::path& file) {
  throw Error(
      fmt::format("{} in '{}'. Build the model that was saved, or start a new run from these "
                  "weights with load_weights.",
                  difference, file.string()));
}

void stage_entry(StagedWeights& weights, const NamedTensor& target, const TensorFile& file,
                 const TensorFile::Entry& entry, bool replace) {
  // LibTorch's `Module::to` converts this count along with the weights, and Python's does not.
  std::string problem = misfit_of(target, entry, target.name.ends_with("num_batches_tracked"));
  if (problem.empty()) problem = weights.add(target, file, entry, replace);
  if (!problem.empty()) refuse_model(problem, file.path());
}

StagedWeights stage_model_file(const TensorFile& file, const ModelView& model,
                               const Manifest& saved) {
  StagedWeights weights;
  const std::vector<NamedTensor> state = model.state();
  std::set<std::string_view> names;
  std::set<const c10::TensorImpl*> found;
  for (const NamedTensor& target : state) {
    names.insert(target.name);
    const TensorFile::Entry* entry = file.find(target.name);
    if (entry != nullptr) stage_entry(weights, target, file, *entry, /*replace=*/false);
    if (entry != nullptr || saved.omitted.contains(target.name))
      found.insert(target.tensor.unsafeGetTensorImpl());
  }
  for (const auto& [name, tensor] : state) {
    if (!found.contains(tensor.unsafeGetTensorImpl()))
      refuse_model(fmt::format("the model has '{}', which is not", name), file.path());
  }
  const auto require_known = [&](const auto& by_name) {
    for (const auto& [name, value] : by_name) {
      if (!names.contains(name))
        refuse_model(fmt::format("'{}', which the model lacks, is", quotable(name)), file.path());
    }
  };
  require_known(file.entries());
  require_known(saved.omitted);
  return weights;
}

}  // namespace

ModelState::ModelState(ModelView model, bool trainable_only)
    : model_(std::move(model)), trainable_only_(trainable_only) {
  for (const auto& [name, tensor] : model_.parameters)
    was_trainable_[name] = tensor.requires_grad();
}

void ModelState::take_baseline() {
  if (!model_.source && initial_.empty()) initial_ = checksums_of(model_.parameters);
  if (!trainable_only_) return;
  std::vector<NamedTensor> constant = model_.tensors();
  // Running statistics may have been trained before this object was made.
  std::erase_if(constant, [](const NamedTensor& each) {
    return each.tensor.requires_grad() || each.name.ends_with("running_mean") ||
           each.name.ends_with("running_var") || each.name.ends_with("num_batches_tracked");
  });
  const std::vector<std::uint64_t> checksums = checksums_of(constant);
  baseline_.clear();
  for (std::size_t i = 0; i < constant.size(); ++i) baseline_[constant[i].name] = checksums[i];
}

std::vector<NamedTensor> ModelState::add_to(RankContents& contents, Manifest& manifest,
                                            CheckedGroup& group, CollectiveCall call) {
  const std::vector<NamedTensor> tensors = model_.tensors();
  std::vector<std::uint64_t> checksums;
  if (group.size() > 1 || trainable_only_) call.attempt([&] { checksums = checksums_of(tensors); });
  std::vector<NamedTensor> drifted;
  for (const std::size_t i : differing_from_first(group, call, checksums)) {
    if (i < model_.parameters.size()) {
      drifted.push_back(tensors[i]);
    } else {
      contents.tensors.push_back({buffer_key(tensors[i]), tensors[i].tensor});
    }
  }
  resolve_drift_to_save(group, call, model_.parameters, drifted);

  for (const auto& [name, tensor] : model_.parameters) {
    if (!tensor.requires_grad()) manifest.frozen.insert(name);
    const auto before = was_trainable_.find(name);
    if (before != was_trainable_.end() && before->second != tensor.requires_grad())
      manifest.toggled.insert(name);
  }
  const auto [training, evaluating] = layers_by_mode(model_);
  if (training.contains("")) manifest.evaluating = evaluating;
  manifest.initial = initial_;
  std::set<const c10::TensorImpl*> omitted;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto before = baseline_.find(tensors[i].name);
    if (before == baseline_.end() || before->second != checksums[i] ||
        tensors[i].tensor.requires_grad()) {
      continue;
    }
    manifest.omitted.insert(*before);
    omitted.insert(tensors[i].tensor.unsafeGetTensorImpl());
  }
  std::vector<NamedTensor> state = model_.state();
  std::erase_if(state, [&](const NamedTensor& each) {
    return omitted.contains(each.tensor.unsafeGetTensorImpl());
  });
  return state;
}

void ModelState::check_omitted(const Manifest& saved, const fs::path& checkpoint,
                               std::vector<std::string>& notes) const {
  const auto changed_among = [&](std::vector<NamedTensor> tensors) {
    std::erase_if(tensors,
                  [&](const NamedTensor& each) { return !saved.omitted.contains(each.name); });
    const std::vector<std::uint64_t> checksums = checksums_of(tensors);
    std::vector<NamedTensor> changed;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (checksums[i] != saved.omitted.at(tensors[i].name)) changed.push_back(tensors[i]);
    }
    return changed;
  };
  if (const auto changed = changed_among(model_.parameters); !changed.empty()) {
    throw Error(fmt::format(
        "expected the frozen weights that '{}' was trained on and leaves out, got others in {}. "
        "Load those, in the same dtype, before resume().",
        checkpoint.string(), quote_names(changed)));
  }
  // Not an error, since a model may compute a buffer, and round differently on another device.
  if (const auto changed = changed_among(model_.buffers); !changed.empty()) {
    notes.push_back(fmt::format("it leaves out the buffer {}, whose values were others then.",
                                quote_names(changed)));
  }
}

void ModelState::check_order(const Manifest& saved, const fs::path& checkpoint) const {
  if (saved.initial.size() != initial_.size()) return;
  std::vector<std::size_t> moved;
  std::map<std::uint64_t, std::size_t> places;
  for (std::size_t i = 0; i < initial_.size(); ++i) {
    if (initial_[i] == saved.initial[i]) continue;
    moved.push_back(i);
    places.emplace(saved.initial[i], i);
  }
  // Only a true reordering counts: equal values could also be chance, as zeros are.
  const auto was_elsewhere = [&](std::size_t i) { return places.contains(initial_[i]); };
  if (moved.empty() || !std::ranges::all_of(moved, was_elsewhere)) return;
  throw Error(fmt::format(
      "expected the tensors in the order of '{}', got at position {} the one that began at {}. "
      "List them as before. With a module and `trainable_only`, tensors go by their names.",
      checkpoint.string(), moved.front(), places.at(initial_[moved.front()])));
}

Commit ModelState::stage(RankFiles& files, const Manifest& saved, const CheckedGroup& group,
                         bool trains, std::vector<std::string>& notes) {
  check_order(saved, files.checkpoint());
  const TensorFile file(files.checkpoint() / Manifest::kModelFile);
  StagedWeights weights = stage_model_file(file, model_, saved);
  check_omitted(saved, files.checkpoint(), notes);
  for (const NamedTensor& buffer : model_.buffers) {
    if (group.size() != files.size()) break;
    const TensorFile& own = files[group.rank()];
    if (const TensorFile::Entry* entry = own.find(buffer_key(buffer)))
      stage_entry(weights, buffer, own, *entry, /*replace=*/true);
  }

  std::vector<NamedTensor> to_toggle;
  std::vector<NamedTensor> left;
  for (const NamedTensor& parameter : model_.parameters) {
    const bool was_trainable = !saved.frozen.contains(parameter.name);
    if (saved.version < 2 || was_trainable == parameter.tensor.requires_grad()) continue;
    const bool can_train = parameter.tensor.is_floating_point() || parameter.tensor.is_complex();
    (saved.toggled.contains(parameter.name) && can_train ? to_toggle : left).push_back(parameter);
  }
  if (trains && !left.empty()) {
    notes.push_back(fmt::format(
        "this program differs from the saved run in whether {} is frozen, and keeps its "
        "own setting.",
        quote_names(left)));
  }
  std::vector<std::string> now_training;
  std::ranges::set_intersection(saved.evaluating, layers_by_mode(model_).first,
                                std::back_inserter(now_training));
  if (trains && !now_training.empty()) {
    notes.push_back(
        fmt::format("{} was in evaluation mode then, and is in training mode now. If it was meant "
                    "to stay frozen, call eval() on it again.",
                    quote_names(now_training)));
  }
  return [this, weights = std::move(weights), to_toggle, frozen = saved.frozen,
          omitted = saved.omitted] {
    weights.commit();
    for (const auto& [name, tensor] : to_toggle) tensor.requires_grad_(!frozen.contains(name));
    // What came from the checkpoint must go into the next, even if it is frozen by now.
    if (trainable_only_) baseline_ = omitted;
  };
}

const NamedTensor* first_not_finite(std::span<const NamedTensor> tensors,
                                    const std::set<std::string>& buffers) {
  for (const NamedTensor& each : tensors) {
    if (is_offloaded(each.tensor)) continue;
    const at::Tensor values = each.tensor.is_complex()
                                  ? at::view_as_real(each.tensor.detach().resolve_conj())
                                  : each.tensor.detach();
    if (!values.is_floating_point() || values.element_size() == 1 || values.numel() == 0) continue;
    // The extremes need no memory, and a NaN is both.
    const auto [least, most] = values.aminmax();
    for (const double extreme : {least.item<double>(), most.item<double>()}) {
      if (std::isnan(extreme) || (std::isinf(extreme) && !buffers.contains(each.name)))
        return &each;
    }
  }
  return nullptr;
}

}  // namespace lockstep::detail
