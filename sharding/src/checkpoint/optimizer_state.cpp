#include "sharding/src/checkpoint/optimizer_state.h"

#include <set>

#include <ATen/ops/empty_like.h>
#include <fmt/format.h>

#include "sharding/src/checkpoint/optimizer_layout.h"

namespace lockstep::detail {
namespace {

void require_same_optimizer(const Manifest::Optimizer& own, const Manifest::Optimizer& saved,
                            const fs::path& manifest) {
  const auto refuse = [&](std::string_view difference) {
    throw Error(fmt::format(
        "{} in '{}'. Build the optimizer that was saved, or list none to resume without.",
        difference, manifest.string()));
  };
  if (own.algorithm != saved.algorithm || own.groups.size() != saved.groups.size()) {
    refuse(fmt::format("expected {} with {} parameter groups, got {} with {}", own.algorithm,
                       own.groups.size(), quotable(saved.algorithm), saved.groups.size()));
  }
  for (std::size_t i = 0; i < own.groups.size(); ++i) {
    const std::set ours(own.groups[i].parameters.begin(), own.groups[i].parameters.end());
    const std::set theirs(saved.groups[i].parameters.begin(), saved.groups[i].parameters.end());
    for (const std::string& name : ours) {
      if (!theirs.contains(name))
        refuse(fmt::format("'{}' is in group {} of the optimizer, but not", name, i));
    }
    for (const std::string& name : theirs) {
      if (!ours.contains(name))
        refuse(fmt::format("'{}' is not in group {} of the optimizer, but is", quotable(name), i));
    }
    for (const auto& [name, value] : own.groups[i].options) {
      if (!saved.groups[i].options.contains(name))
        throw DamagedFile(manifest, fmt::format("it lacks the option '{}'", name));
    }
  }
}

/// The groups that the saved run added after those that the optimizer has. It stops at one that
/// cannot be made, which `require_same_optimizer` then names.
ShardedOptimizerImpl::Groups added_groups(optim::Optimizer& optimizer,
                                          const Manifest::Optimizer& saved,
                                          const ModelView& model) {
  std::map<std::string_view, at::Tensor> by_name;
  for (const auto& [name, tensor] : model.parameters) by_name[name] = tensor;
  ShardedOptimizerImpl::Groups added;
  for (std::size_t i = optimizer.param_groups().size(); i < saved.groups.size(); ++i) {
    std::vector<at::Tensor> parameters;
    for (const std::string& name : saved.groups[i].parameters) {
      if (!by_name.contains(name)) return added;
      parameters.push_back(by_name.at(name));
    }
    added.emplace_back(std::move(parameters), optimizer.defaults().clone());
  }
  return added;
}

}  // namespace

Commit stage_optimizer_state(RankFiles& files, const Manifest& manifest, std::size_t number,
                             optim::Optimizer& optimizer, const ModelView& model,
                             const CheckedGroup& group) {
  const Manifest::Optimizer& saved = manifest.optimizers[number];
  const ShardedOptimizerImpl::Groups added = added_groups(optimizer, saved, model);
  const OptimizerAdapter adapter(optimizer, model, group, added);
  require_same_optimizer(adapter.description, saved, files.checkpoint() / Manifest::kFile);
  SavedMoments moments = read_optimizer_state(files, manifest, number, adapter);
  std::vector<PartState> staged;
  for (const OptimizerAdapter::Member& member : adapter.members) {
    PartState& part = staged.emplace_back();
    if (member.range.size() == 0) continue;
    part.moments = std::move(moments.at(member.name));
    auto& [step, tensors] = part.moments;
    if (const auto master = tensors.extract("master")) part.master = master.mapped();
    if ((step || !tensors.empty()) && !adapter.algorithm->is_complete(part.moments)) {
      throw DamagedFile(
          files.checkpoint(),
          fmt::format("it has only some of the optimizer's state for '{}'", member.name));
    }
    if (adapter.shard != nullptr) continue;
    // A LibTorch optimizer's state has the strides of its parameter.
    for (auto& [quantity, values] : tensors) {
      values = values.view(member.parameter.sizes());
      if (values.strides() != member.parameter.strides())
        values = at::empty_like(member.parameter.detach()).copy_(values);
    }
  }

  return [adapter, saved, added, staged, &optimizer] {
    optimizer.state().clear();
    for (const optim::OptimizerParamGroup& more : added) optimizer.add_param_group(more);
    if (adapter.shard != nullptr) {
      adapter.shard->register_parameters(added);
      adapter.shard->forget_cleared(optimizer);
    }
    for (std::size_t i = 0; i < saved.groups.size(); ++i) {
      adapter.algorithm->apply(saved.groups[i].options, optimizer.param_groups()[i].options());
    }
    for (std::size_t i = 0; i < staged.size(); ++i) {
      const OptimizerAdapter::Member& member = adapter.members[i];
      if (member.master != nullptr) *member.master = staged[i].master;
      adapter.set_moments(member, staged[i].moments);
    }
  };
}

}  // namespace lockstep::detail
