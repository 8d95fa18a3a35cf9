#include "sharding/src/checkpoint/optimizer_adapter.h"

#include <cmath>
#include <set>

#include <c10/util/Type.h>
#include <fmt/format.h>

#include "comm/internal/tensors.h"

namespace lockstep::detail {

OptimizerAdapter::OptimizerAdapter(optim::Optimizer& optimizer, const ModelView& model,
                                   const CheckedGroup& group,
                                   const ShardedOptimizerImpl::Groups& added)
    : optimizer(optimizer) {
  if (const auto* sharded = dynamic_cast<ShardedOptimizer*>(&optimizer))
    shard = sharded->impl_.get();
  if (shard != nullptr) shard->forget_cleared(optimizer);
  const auto* const external = dynamic_cast<ExternalOptimizer*>(&optimizer);
  algorithm = shard != nullptr      ? &shard->algorithm()
              : external != nullptr ? &external->algorithm
                                    : Algorithm::of(typeid(optimizer));
  if (algorithm == nullptr) {
    throw Error(fmt::format(
        "expected a ShardedOptimizer, {}, got {}, whose state is unknown. Leave it out, and offer "
        "its state in `objects`.",
        Algorithm::kNames, c10::demangle(typeid(optimizer).name())));
  }
  if (shard != nullptr && shard->group().members() != group.members()) {
    throw Error(
        "the optimizer is sharded over other ranks than these. Pass its DataParallel's group.");
  }

  std::map<const c10::TensorImpl*, std::string_view> names;
  for (const auto& [name, tensor] : model.parameters) names[tensor.unsafeGetTensorImpl()] = name;
  description.algorithm = algorithm->name;
  // A tied tensor may be listed several times.
  std::set<std::string_view> seen;
  description.is_packed = shard != nullptr;
  ShardedOptimizerImpl::Groups groups = optimizer.param_groups();
  for (const optim::OptimizerParamGroup& more : added) groups.push_back(more);
  for (const optim::OptimizerParamGroup& given : groups) {
    Manifest::ParameterGroup& described = description.groups.emplace_back();
    described.options = algorithm->settings_of(given.options());
    for (const auto& [name, value] : described.options) {
      if (std::isfinite(value)) continue;
      throw Error(fmt::format("expected finite options, got {} for the optimizer's {}. Correct it.",
                              value, name));
    }
    for (const at::Tensor& parameter : given.params()) {
      const auto name = names.find(parameter.unsafeGetTensorImpl());
      if (name == names.end()) {
        throw Error(fmt::format(
            "expected an optimizer of the model's parameters, got one with another tensor, of {}. "
            "Pass a module that holds all that is trained.",
            describe_tensor(parameter)));
      }
      if (!seen.insert(name->second).second) continue;
      described.parameters.emplace_back(name->second);
      Member& member = members.emplace_back(
          Member{described.parameters.back(), parameter, {0, parameter.numel()}});
      if (shard == nullptr) continue;
      ShardedOptimizerImpl::Piece& piece = shard->piece_of(parameter);
      member.piece = &piece;
      member.range = piece.partition.of(group.rank());
      if (accumulation_type(parameter.scalar_type()) != parameter.scalar_type())
        member.master = &piece.state.master;
    }
  }
}

Moments OptimizerAdapter::moments_of(const Member& member) const {
  if (shard != nullptr) return member.piece->state.moments;
  const auto state = optimizer.state().find(member.parameter.unsafeGetTensorImpl());
  return state == optimizer.state().end() ? Moments() : algorithm->moments_of(*state->second);
}

void OptimizerAdapter::set_moments(const Member& member, const Moments& moments) const {
  if (shard != nullptr) {
    member.piece->state.moments = moments;
  } else if (moments.tensors.empty()) {
    algorithm->admit(optimizer, member.parameter);
  } else {
    optimizer.state()[member.parameter.unsafeGetTensorImpl()] = algorithm->state_of(moments);
  }
}

}  // namespace lockstep::detail
