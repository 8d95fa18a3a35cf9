#include "sharding/src/checkpoint/optimizer_state.h"

#include <algorithm>
#include <cmath>
#include <set>

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/Type.h>
#include <fmt/format.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include "comm/src/transport/reduction.h"
#include "sharding/src/optimizer/shard.h"

namespace lockstep::detail {
namespace {

/// A stock or a sharded optimizer, seen alike: as state for a range of each parameter.
struct Holder {
  struct Member {
    std::string name;
    at::Tensor parameter;
    Range range;
    /// Null unless it is sharded.
    Moments* moments = nullptr;
    /// Null unless it is sharded, and of a type that has master weights.
    at::Tensor* master = nullptr;
  };

  Holder(optim::Optimizer& optimizer, const Replica& model, const Communicator& group);

  /// Empty if it has none.
  [[nodiscard]] Moments moments_of(const Member& member) const;
  void set_moments(const Member& member, const Moments& moments) const;

  optim::Optimizer& optimizer;
  /// Null for a stock optimizer.
  Shard* shard = nullptr;
  const Algorithm* algorithm;
  std::vector<Member> members;
  Manifest::Optimizer description;
};

Holder::Holder(optim::Optimizer& optimizer, const Replica& model, const Communicator& group)
    : optimizer(optimizer) {
  if (const auto* sharded = dynamic_cast<ShardedOptimizer*>(&optimizer)) {
    shard = &ShardedOptimizerAccess::state(*sharded);
  }
  algorithm = shard != nullptr ? &shard->algorithm() : Algorithm::of(optimizer);
  if (algorithm == nullptr) {
    throw Error(fmt::format(
        "expected a ShardedOptimizer, {}, got {}, whose state is unknown. Leave it out, and keep "
        "its state in `Progress::values`.",
        Algorithm::kNames, c10::demangle(typeid(optimizer).name())));
  }
  if (shard != nullptr && shard->group().members() != group.members()) {
    throw Error(
        "the optimizer is sharded over other ranks than these. Pass its DataParallel's group.");
  }

  std::map<const c10::TensorImpl*, std::string_view> names;
  for (const auto& [name, tensor] : model.parameters) names[tensor.unsafeGetTensorImpl()] = name;
  description.algorithm = algorithm->name();
  // A tied tensor may be listed several times.
  std::set<std::string_view> seen;
  for (const optim::OptimizerParamGroup& given : optimizer.param_groups()) {
    Manifest::ParameterGroup& described = description.groups.emplace_back();
    described.options = algorithm->settings_of(given.options());
    for (const at::Tensor& parameter : given.params()) {
      const auto name = names.find(parameter.unsafeGetTensorImpl());
      if (name == names.end()) {
        throw Error(fmt::format(
            "expected an optimizer of the model's parameters, got one with another tensor, of {}. "
            "Pass a module that holds all that is trained.",
            describe(parameter.scalar_type(), parameter.sizes())));
      }
      if (!seen.insert(name->second).second) continue;
      described.parameters.emplace_back(name->second);
      Member& member = members.emplace_back(
          Member{described.parameters.back(), parameter, {0, parameter.numel()}});
      if (shard == nullptr) continue;
      Shard::Piece& piece = shard->piece_of(parameter);
      member.moments = &piece.state.moments;
      member.range = piece.partition.of(group.rank());
      if (accumulation_type(parameter.scalar_type()) != parameter.scalar_type())
        member.master = &piece.state.master;
    }
  }
}

Moments Holder::moments_of(const Member& member) const {
  if (shard != nullptr) return *member.moments;
  const auto state = optimizer.state().find(member.parameter.unsafeGetTensorImpl());
  return state == optimizer.state().end() ? Moments() : algorithm->moments_of(*state->second);
}

void Holder::set_moments(const Member& member, const Moments& moments) const {
  if (shard != nullptr) {
    *member.moments = moments;
  } else if (moments.tensors.empty()) {
    algorithm->admit(optimizer, member.parameter);
  } else {
    optimizer.state()[member.parameter.unsafeGetTensorImpl()] = algorithm->state_of(moments);
  }
}

std::string key_of(std::size_t number, std::string_view quantity, std::string_view parameter) {
  return fmt::format("optimizer/{}/{}/{}", number, quantity, parameter);
}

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

/// The member's range of the tensor that the files' parts make up; undefined if they have none.
at::Tensor read_range(std::span<const TensorFile> files, const std::string& key,
                      const Holder::Member& member, at::ScalarType dtype) {
  at::Tensor values;
  std::int64_t position = 0;
  for (const TensorFile& file : files) {
    const TensorFile::Entry* entry = file.find(key);
    if (entry == nullptr) continue;
    if (!values.defined())
      values = at::empty({member.range.size()}, member.parameter.options().dtype(dtype));
    const std::int64_t begin = std::max(member.range.begin, position);
    const std::int64_t count = std::min(member.range.end, position + entry->numel) - begin;
    if (count > 0) {
      values.narrow(0, begin - member.range.begin, count)
          .copy_(file.read(*entry, begin - position, count));
    }
    position += entry->numel;
  }
  if (values.defined() && position != member.parameter.numel()) {
    throw DamagedFile(files.front().path().parent_path(),
                      fmt::format("expected {} elements of '{}', got {}", member.parameter.numel(),
                                  key, position));
  }
  return values;
}

std::optional<std::int64_t> read_step(std::span<const TensorFile> files, const std::string& key) {
  for (const TensorFile& file : files) {
    const TensorFile::Entry* entry = file.find(key);
    if (entry == nullptr) continue;
    const std::int64_t step = entry->dtype == at::kLong && entry->numel == 1
                                  ? file.read(*entry).item<std::int64_t>()
                                  : -1;
    if (step < 0 || step == INT64_MAX)
      throw DamagedFile(file.path(), fmt::format("'{}' is not a count", key));
    return step;
  }
  return std::nullopt;
}

/// Without tensors if the parameter had no state.
Moments read_moments(std::span<const TensorFile> files, std::size_t number, const Holder& holder,
                     const Holder::Member& member) {
  const at::Tensor& parameter = member.parameter;
  const at::ScalarType dtype = member.master != nullptr ? at::kFloat : parameter.scalar_type();
  Moments moments{.step = read_step(files, key_of(number, "step", member.name))};
  for (const std::string& quantity : holder.algorithm->quantities()) {
    const at::Tensor values =
        read_range(files, key_of(number, quantity, member.name), member, dtype);
    if (!values.defined()) continue;
    // A stock optimizer's state has the strides of its parameter.
    moments.tensors[quantity] =
        holder.shard != nullptr
            ? values
            : at::empty_like(parameter.detach()).copy_(values.view(parameter.sizes()));
  }
  if ((moments.step || !moments.tensors.empty()) && !holder.algorithm->is_complete(moments)) {
    throw DamagedFile(
        files.front().path().parent_path(),
        fmt::format("it has only some of the optimizer's state for '{}'", member.name));
  }
  return moments;
}

}  // namespace

Manifest::Optimizer describe_optimizer(optim::Optimizer& optimizer, const Replica& model,
                                       const Communicator& group) {
  Manifest::Optimizer description = Holder(optimizer, model, group).description;
  for (const Manifest::ParameterGroup& described : description.groups) {
    for (const auto& [name, value] : described.options) {
      if (std::isfinite(value)) continue;
      throw Error(fmt::format("expected finite options, got {} for the optimizer's {}. Correct it.",
                              value, name));
    }
  }
  return description;
}

void add_optimizer_state(std::vector<NamedTensor>& tensors, std::size_t number,
                         optim::Optimizer& optimizer, const Replica& model,
                         const Communicator& group) {
  const Holder holder(optimizer, model, group);
  if (holder.shard == nullptr && group.rank() != 0) return;
  for (const Holder::Member& member : holder.members) {
    Moments moments = holder.moments_of(member);
    // Adagrad's constructor gives state even to parameters that are frozen.
    if (moments.step == 0) continue;
    if (member.master != nullptr && member.master->defined())
      moments.tensors["master"] = *member.master;
    for (const auto& [quantity, tensor] : moments.tensors) {
      tensors.push_back({key_of(number, quantity, member.name), tensor});
    }
    if (moments.step) {
      tensors.push_back(
          {key_of(number, "step", member.name), at::scalar_tensor(*moments.step, at::kLong)});
    }
  }
}

Commit stage_optimizer_state(std::span<const TensorFile> rank_files, std::size_t number,
                             const Manifest::Optimizer& saved, optim::Optimizer& optimizer,
                             const Replica& model, const Communicator& group) {
  const Holder holder(optimizer, model, group);
  require_same_optimizer(holder.description, saved,
                         rank_files.front().path().parent_path() / Manifest::kFile);
  std::vector<Moments> staged;
  std::vector<at::Tensor> masters;
  for (const Holder::Member& member : holder.members) {
    const bool has_part = member.range.size() > 0;
    staged.push_back(has_part ? read_moments(rank_files, number, holder, member) : Moments());
    masters.push_back(
        has_part && member.master != nullptr
            ? read_range(rank_files, key_of(number, "master", member.name), member, at::kFloat)
            : at::Tensor());
  }

  return [holder, saved, staged, masters, &optimizer] {
    for (std::size_t i = 0; i < saved.groups.size(); ++i) {
      holder.algorithm->apply(saved.groups[i].options, optimizer.param_groups()[i].options());
    }
    optimizer.state().clear();
    for (std::size_t i = 0; i < staged.size(); ++i) {
      const Holder::Member& member = holder.members[i];
      if (member.master != nullptr) *member.master = masters[i];
      holder.set_moments(member, staged[i]);
    }
  };
}

unsigned& step_count_of(optim::LRScheduler& scheduler) {
  // The count is protected, and LibTorch has no call that saves or sets it.
  struct Heir : optim::LRScheduler {
    static constexpr auto count() { return &Heir::step_count_; }
  };
  return scheduler.*Heir::count();
}

}  // namespace lockstep::detail
