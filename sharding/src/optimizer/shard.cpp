#include "sharding/src/optimizer/shard.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/Type.h>
#include <fmt/format.h>

#include "comm/src/consensus.h"
#include "comm/src/hash.h"
#include "comm/src/transport/reduction.h"
#include "sharding/src/optimizer/share_updates.h"
#include "sharding/src/stepper.h"

namespace lockstep::detail {
namespace {

/// A view if `tensor` is contiguous, and else a copy of the range alone.
at::Tensor part_of(const at::Tensor& tensor, Range range) {
  const at::Tensor part = tensor.detach().reshape(-1).slice(0, range.begin, range.end);
  return tensor.is_contiguous() ? part : part.clone();
}

}  // namespace

Shard::Shard(const std::shared_ptr<Stepper>& stepper, const Groups& groups,
             const optim::OptimizerOptions& defaults, const ShardedOptimizerOptions& options,
             CallSite site)
    : stepper_(stepper),
      group_(stepper->group().shared_from_this()),
      options_(options),
      site_(std::move(site)),
      algorithm_(Algorithm::of(defaults)),
      parameters_(stepper->replica().parameters) {
  for (const Partition& partition : Partition::of_all(parameters_, group_->size())) {
    const at::Tensor& parameter = parameters_[pieces_.size()].tensor;
    indices_[parameter.unsafeGetTensorImpl()] = pieces_.size();
    pieces_.push_back({.partition = partition, .proxy = at::empty({0}, parameter.options())});
  }

  Signature call{.operation = "ShardedOptimizer", .site = site_};
  if (algorithm_ == nullptr) {
    call.object(fmt::format(
        "expected the options of {}, got {}. Only those are known to update each element on its "
        "own, which lets ranks work on parts of a parameter. Use the optimizer unsharded.",
        Algorithm::kNames, c10::demangle(typeid(defaults).name())));
  }
  std::vector<std::string> facts{fmt::format("whole_gradients {}", options.whole_gradients)};
  call.attempt([&] {
    inner_ = algorithm_->make(defaults);
    for (std::size_t number = 0; number < groups.size(); ++number) {
      facts.push_back(describe_options(groups, number));
      for (const at::Tensor& parameter : groups[number].params()) {
        facts.push_back(
            fmt::format("'{}' in group {}", parameters_[index_of(parameter)].name, number));
      }
    }
  });
  require_same(*group_, call, facts, "Pass the same parameters and options on every rank.");
  claim(groups);
}

Shard::~Shard() {
  const std::shared_ptr<Stepper> stepper = stepper_.lock();
  for (std::size_t index = 0; stepper && index < pieces_.size(); ++index) {
    if (pieces_[index].is_claimed) stepper->claims().remove(index);
  }
}

std::size_t Shard::index_of(const at::Tensor& parameter) const {
  const auto found = indices_.find(parameter.unsafeGetTensorImpl());
  if (found != indices_.end()) return found->second;
  throw Error(fmt::format(
      "expected parameters of the DataParallel's model, got another tensor, of {}. Register it in "
      "the model, or give it an optimizer of its own.",
      describe(parameter.scalar_type(), parameter.sizes())));
}

std::string Shard::describe_options(const Groups& groups, std::size_t number) const {
  const optim::OptimizerOptions& options = groups[number].options();
  if (Algorithm::of(options) != algorithm_) {
    throw Error(fmt::format(
        "expected {}Options in group {}, got {}. Give each algorithm an optimizer of its own.",
        algorithm_->name(), number, c10::demangle(typeid(options).name())));
  }
  std::string text = fmt::format("group {} of {} with", number, algorithm_->name());
  for (const auto& [name, value] : algorithm_->settings_of(options)) {
    text += fmt::format(" {}={}", name, value);
  }
  return text;
}

void Shard::claim(const Groups& groups) {
  if (options_.whole_gradients) return;
  Claims& claims = stepper_.lock()->claims();
  for (const optim::OptimizerParamGroup& members : groups) {
    for (const at::Tensor& parameter : members.params()) {
      const std::size_t index = index_of(parameter);
      if (!std::exchange(pieces_[index].is_claimed, true)) claims.add(index);
    }
  }
}

std::vector<std::string> Shard::check_step(const Groups& groups) const {
  const std::shared_ptr<Stepper> stepper = stepper_.lock();
  if (!stepper) throw Error("its DataParallel is gone. Keep that alive until the last step.");
  if (const std::string problem = stepper->problem_with_gradients(); !problem.empty())
    throw Error(problem);
  const std::vector<Partition> partitions = Partition::of_all(parameters_, group_->size());
  for (std::size_t index = 0; index < pieces_.size(); ++index) {
    if (partitions[index] == pieces_[index].partition) continue;
    throw Error(fmt::format("'{}' was resized after the optimizer was made. Make a new one.",
                            parameters_[index].name));
  }

  std::vector<std::string> facts;
  for (std::size_t number = 0; number < groups.size(); ++number) {
    facts.push_back(describe_options(groups, number));
    std::size_t count = 0;
    std::uint64_t digest = 0;
    for (const at::Tensor& parameter : groups[number].params()) {
      const std::size_t index = index_of(parameter);
      if (!parameter.grad().defined()) continue;
      if (const std::string problem = stepper->claims().problem_with_gradient(index);
          !problem.empty()) {
        throw Error(problem);
      }
      ++count;
      digest = hash_combine(digest, index);
    }
    facts.push_back(fmt::format("{} gradients in group {} (set {:x})", count, number, digest));
  }
  return facts;
}

void Shard::attach(std::size_t index) {
  Piece& piece = pieces_[index];
  const at::Tensor& parameter = parameters_[index].tensor;
  const Range own = piece.partition.of(group_->rank());
  const at::ScalarType exact = accumulation_type(parameter.scalar_type());
  at::Tensor weights = part_of(parameter, own);
  if (exact == parameter.scalar_type()) {
    piece.master.reset();
  } else {
    // A weight that no longer is its master's rounding was set by the user, and that must hold.
    piece.master = piece.master.defined()
                       ? at::where(piece.master.to(weights.scalar_type()).eq(weights), piece.master,
                                   weights.to(exact))
                       : weights.to(exact);
    weights = piece.master;
  }
  piece.proxy.set_data(weights);
  piece.proxy.mutable_grad() = part_of(parameter.grad(), own).to(exact);
  algorithm_->admit(*inner_, piece.proxy);
}

void Shard::detach_all() {
  for (const optim::OptimizerParamGroup& members : inner_->param_groups()) {
    for (const at::Tensor& proxy : members.params()) {
      proxy.mutable_grad().reset();
      proxy.set_data(proxy.new_empty({0}));
    }
  }
  inner_->param_groups().clear();
}

void Shard::step(const Groups& groups) {
  const c10::NoGradGuard no_grad;
  Signature call{.operation = "a step of the ShardedOptimizer", .site = site_};
  std::vector<std::string> facts;
  call.attempt([&] { facts = check_step(groups); });
  require_same(
      *group_, call, facts,
      "Step schedulers, change options and call zero_grad() on every rank, idle ones too.");
  claim(groups);

  const auto clean_up = c10::make_scope_exit([this] { detach_all(); });
  std::vector<Update> updates;
  // `Module::parameters()` lists a tied tensor once for each of its names.
  std::vector<bool> is_taken(pieces_.size());
  call.attempt([&] {
    for (const optim::OptimizerParamGroup& members : groups) {
      // Not by add_param_group, which would fill in the defaults a second time.
      std::vector<at::Tensor>& proxies =
          inner_->param_groups()
              .emplace_back(std::vector<at::Tensor>(), members.options().clone())
              .params();
      for (const at::Tensor& parameter : members.params()) {
        if (!parameter.grad().defined() || is_taken[index_of(parameter)]) continue;
        is_taken[index_of(parameter)] = true;
        const Piece& piece = piece_of(parameter);
        updates.push_back({parameter, piece.partition, piece.proxy});
        if (piece.partition.of(group_->rank()).size() == 0) continue;
        proxies.push_back(piece.proxy);
        attach(index_of(parameter));
      }
    }
    inner_->step();
  });
  group_->agree(call);
  share_updates(*group_, call, updates);
}

}  // namespace lockstep::detail
