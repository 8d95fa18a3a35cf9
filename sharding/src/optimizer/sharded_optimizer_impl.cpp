#include "sharding/src/optimizer/sharded_optimizer_impl.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/Type.h>
#include <fmt/format.h>

#include "comm/internal/consensus.h"
#include "comm/internal/tensors.h"
#include "sharding/src/reducer/data_parallel_impl.h"
#include "sharding/src/reducer/drift.h"

namespace lockstep::detail {

ShardedOptimizerImpl::ShardedOptimizerImpl(const std::shared_ptr<DataParallelImpl>& parallel_impl,
                                           const Groups& groups,
                                           const optim::OptimizerOptions& defaults,
                                           const ShardedOptimizerOptions& options, CallSite site)
    : impl_(parallel_impl),
      group_(parallel_impl->group().shared_from_this()),
      options_(options),
      site_(std::move(site)),
      algorithm_(Algorithm::of(typeid(defaults))),
      parameters_(parallel_impl->replica().parameters) {
  for (const Partition& partition : Partition::of_all(parameters_, group_->size())) {
    const at::Tensor& parameter = parameters_[pieces_.size()].tensor;
    indices_[parameter.unsafeGetTensorImpl()] = pieces_.size();
    pieces_.push_back({.partition = partition});
  }

  CollectiveCall call{.operation = "ShardedOptimizer", .site = site_};
  if (algorithm_ == nullptr) {
    call.set_error(fmt::format(
        "expected the options of {}, got {}. Only those are known to update each element on its "
        "own, which lets ranks work on parts of a parameter. Use the optimizer unsharded.",
        Algorithm::kNames, c10::demangle(typeid(defaults).name())));
  }
  std::vector<std::string> config_lines{fmt::format("whole_gradients {}", options.whole_gradients)};
  call.attempt([&] {
    algorithm_->validate(defaults);
    defaults_ = algorithm_->settings_of(defaults);
    for (std::size_t number = 0; number < groups.size(); ++number) {
      config_lines.push_back(describe_options(groups, number));
      for (const at::Tensor& parameter : groups[number].params()) {
        config_lines.push_back(
            fmt::format("'{}' in group {}", parameters_[index_of(parameter)].name, number));
      }
    }
  });
  require_same(*group_, call, config_lines, "Pass the same parameters and options on every rank.");
  register_parameters(groups);
}

ShardedOptimizerImpl::~ShardedOptimizerImpl() {
  const std::shared_ptr<DataParallelImpl> parallel_impl = impl_.lock();
  for (std::size_t index = 0; parallel_impl && index < pieces_.size(); ++index) {
    if (pieces_[index].is_registered)
      parallel_impl->sharded_params().remove(index, options_.whole_gradients);
  }
}

std::size_t ShardedOptimizerImpl::index_of(const at::Tensor& parameter) const {
  const auto found = indices_.find(parameter.unsafeGetTensorImpl());
  if (found != indices_.end()) return found->second;
  throw Error(fmt::format(
      "expected parameters of the DataParallel's model, got another tensor, of {}. Register it in "
      "the model, or give it an optimizer of its own.",
      describe_tensor(parameter)));
}

std::string ShardedOptimizerImpl::describe_options(const Groups& groups, std::size_t number) const {
  const optim::OptimizerOptions& options = groups[number].options();
  if (Algorithm::of(typeid(options)) != algorithm_) {
    throw Error(fmt::format(
        "expected {}Options in group {}, got {}. Give each algorithm an optimizer of its own.",
        algorithm_->name, number, c10::demangle(typeid(options).name())));
  }
  std::string text = fmt::format("group {} of {} with", number, algorithm_->name);
  for (const auto& [name, value] : algorithm_->settings_of(options)) {
    text += fmt::format(" {}={}", name, value);
  }
  return text;
}

void ShardedOptimizerImpl::register_parameters(const Groups& groups) {
  const std::shared_ptr<DataParallelImpl> parallel_impl = impl_.lock();
  if (!parallel_impl) return;
  ShardedParams& sharded_params = parallel_impl->sharded_params();
  for (const optim::OptimizerParamGroup& members : groups) {
    for (const at::Tensor& parameter : members.params()) {
      const std::size_t index = index_of(parameter);
      if (!std::exchange(pieces_[index].is_registered, true))
        sharded_params.add(index, options_.whole_gradients);
    }
  }
}

void ShardedOptimizerImpl::forget_cleared(optim::Optimizer& optimizer) {
  for (const optim::OptimizerParamGroup& members : optimizer.param_groups()) {
    for (const at::Tensor& parameter : members.params()) {
      const auto index = indices_.find(parameter.unsafeGetTensorImpl());
      auto& entry = optimizer.state()[parameter.unsafeGetTensorImpl()];
      if (entry || index == indices_.end()) continue;
      entry = std::make_unique<optim::OptimizerParamState>();
      Piece& piece = pieces_[index->second];
      if (std::exchange(piece.has_had_entry, true)) piece.state.moments = {};
    }
  }
}

std::vector<std::string> ShardedOptimizerImpl::check_step(const Groups& groups,
                                                          std::vector<NamedTensor>& plain) const {
  const std::shared_ptr<DataParallelImpl> parallel_impl = impl_.lock();
  if (!parallel_impl) throw Error("its DataParallel is gone. Keep that alive until the last step.");
  if (const std::string problem = parallel_impl->problem_with_gradients(); !problem.empty())
    throw Error(problem);
  const std::vector<Partition> partitions = Partition::of_all(parameters_, group_->size());
  for (std::size_t index = 0; index < pieces_.size(); ++index) {
    if (partitions[index] == pieces_[index].partition) continue;
    throw Error(fmt::format("'{}' was resized after the optimizer was made. Make a new one.",
                            parameters_[index].name));
  }

  std::vector<std::string> config_lines;
  for (std::size_t number = 0; number < groups.size(); ++number) {
    config_lines.push_back(describe_options(groups, number));
    std::size_t count = 0;
    std::uint64_t digest = 0;
    for (const at::Tensor& parameter : groups[number].params()) {
      const std::size_t index = index_of(parameter);
      const at::Tensor& gradient = parameter.grad();
      if (!gradient.defined()) continue;
      if (!gradient.options().type_equal(parameter.options()) ||
          gradient.sizes() != parameter.sizes()) {
        throw Error(
            fmt::format("expected a gradient with the dtype, device and shape of '{}'. Call "
                        "zero_grad() after converting the model.",
                        parameters_[index].name));
      }
      if (const std::string problem = parallel_impl->sharded_params().problem_with_gradient(index);
          !problem.empty()) {
        throw Error(problem);
      }
      if (parallel_impl->carried().has_local_gradient(index)) {
        plain.push_back({parameters_[index].name, gradient});
        config_lines.push_back(
            fmt::format("a gradient of '{}' from a plain backward()", plain.back().name));
      }
      ++count;
      digest = hash_combine(digest, index);
    }
    config_lines.push_back(
        fmt::format("{} gradients in group {} (set {:x})", count, number, digest));
  }
  return config_lines;
}

std::vector<int> ShardedOptimizerImpl::plan_rounds(const Groups& groups) const {
  struct Extent {
    const char* begin;
    const char* end;
    int round;
  };
  std::unordered_map<const void*, std::vector<Extent>> by_storage;
  // `Module::parameters()` lists a tied tensor once for each of its names.
  std::vector<bool> is_taken(pieces_.size());
  std::vector<int> rounds;
  for (const optim::OptimizerParamGroup& members : groups) {
    for (const at::Tensor& parameter : members.params()) {
      const std::size_t index = index_of(parameter);
      int& round = rounds.emplace_back(parameter.grad().defined() && !is_taken[index] ? 0 : -1);
      is_taken[index] = true;
      if (round < 0 || parameter.storage().use_count() == 1) continue;
      const char* const begin = static_cast<const char*>(parameter.const_data_ptr());
      const char* const end =
          begin + at::detail::computeStorageNbytes(parameter.sizes(), parameter.strides(),
                                                   parameter.itemsize());
      std::vector<Extent>& neighbours = by_storage[parameter.storage().data()];
      for (const Extent& other : neighbours) {
        if (begin < other.end && other.begin < end) round = std::max(round, other.round + 1);
      }
      neighbours.push_back({begin, end, round});
    }
  }
  return rounds;
}

std::vector<Update> ShardedOptimizerImpl::update_own_parts(const Groups& groups,
                                                           std::span<const int> rounds, int round) {
  std::vector<Update> updates;
  auto own_round = rounds.begin();
  for (const optim::OptimizerParamGroup& members : groups) {
    std::vector<OwnPart> parts;
    for (const at::Tensor& parameter : members.params()) {
      if (*own_round++ != round) continue;
      const std::size_t index = index_of(parameter);
      Piece& piece = pieces_[index];
      updates.push_back({parameter, parameter.contiguous(), piece.partition});
      if (const Range own = piece.partition.of(group_->rank()); own.size() > 0)
        parts.push_back({updates.back().weights, parameter.grad().contiguous().resolve_conj(), own,
                         &piece.state});
    }
    update_parts(algorithm_->rule, algorithm_->settings_of(members.options()), defaults_, parts);
  }
  return updates;
}

void ShardedOptimizerImpl::step(const Groups& groups) {
  const c10::NoGradGuard no_grad;
  CollectiveCall call{.operation = "a step of the ShardedOptimizer", .site = site_};
  std::vector<std::string> config_lines;
  std::vector<NamedTensor> plain;
  std::vector<int> rounds;
  int last_round = 0;
  call.attempt([&] {
    config_lines = check_step(groups, plain);
    rounds = plan_rounds(groups);
    for (const int round : rounds) last_round = std::max(last_round, round);
    config_lines.push_back(fmt::format("{} parameters in the same memory", last_round + 1));
  });
  require_same(
      *group_, call, config_lines,
      "Step schedulers, change options and call zero_grad() on every rank, idle ones too.");
  register_parameters(groups);
  if (const auto unequal = resync_if_close(*group_, call, plain); !unequal.empty()) {
    call.set_error(fmt::format(
        "expected the same gradients on every rank, got others in {} from a plain backward() after "
        "the step. Add that term to the loss.",
        quote_names(unequal)));
  }
  if (!plain.empty()) group_->check(call);

  for (int round = 0; round <= last_round; ++round) {
    std::vector<Update> updates;
    call.attempt([&] { updates = update_own_parts(groups, rounds, round); });
    call.header.count = std::ranges::count_if(updates, &at::Tensor::is_cpu, &Update::parameter);
    share_updates(*group_, call, updates, /*on_host=*/group_->check(call).count > 0);
    for (const Update& update : updates) write_back(update.parameter, update.weights);
  }
}

}  // namespace lockstep::detail
