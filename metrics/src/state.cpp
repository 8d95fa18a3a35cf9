#include <algorithm>
#include <limits>

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/InferenceMode.h>
#include <fmt/format.h>

#include <lockstep/filler.h>

#include "comm/internal/collective_call.h"
#include "comm/internal/errors.h"
#include "comm/internal/text.h"
#include "metrics/src/metric_state_impl.h"

namespace lockstep {
namespace detail {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Slot& slot_named(MetricStateImpl& impl, std::string_view name) {
  const auto slot = std::ranges::find(impl.slots, name, &Slot::name);
  if (slot != impl.slots.end()) return *slot;
  throw_locally(impl.name, fmt::format("there is no state '{}'. Declare it first.", name));
}

at::Tensor accumulator_on(Slot& slot, at::Device device) {
  for (const at::Tensor& part : slot.parts) {
    if (part.device() == device) return part;
  }
  return slot.parts.emplace_back(slot.neutral(device));
}

void record(MetricStateImpl& impl, Fault fault) {
  for (Fault& known : impl.faults) {
    if (known.expected != fault.expected || known.count.device() != fault.count.device()) continue;
    known.count = known.count.add(fault.count);
    known.example = at::maximum(known.example, fault.example);
    return;
  }
  impl.faults.push_back(std::move(fault));
}

}  // namespace

at::Tensor Slot::neutral(at::Device device) const {
  // A tensor made in inference mode could not be updated outside it.
  const c10::InferenceMode ordinary(false);
  const auto options = at::device(device).dtype(dtype);
  if (rule == Merge::concatenate) {
    at::DimVector no_rows{0};
    no_rows.append(shape);
    return at::empty(no_rows, options);
  }
  if (rule == Merge::sum) return at::full(shape, 0, options);
  if (dtype == at::kDouble)
    return at::full(shape, rule == Merge::min ? kInfinity : -kInfinity, options);
  using Limits = std::numeric_limits<std::int64_t>;
  return at::full(shape, rule == Merge::min ? Limits::max() : Limits::min(), options);
}

void Slot::combine(const at::Tensor& accumulator, const at::Tensor& value) const {
  if (rule == Merge::sum) {
    accumulator.add_(value);
  } else {
    accumulator.copy_(rule == Merge::min ? accumulator.minimum(value) : accumulator.maximum(value));
  }
}

at::Tensor Slot::total() const {
  at::Tensor result = neutral(at::kCPU);
  if (rule != Merge::concatenate) {
    for (const at::Tensor& part : parts) combine(result, part.cpu());
    return result;
  }
  // Consecutive parts on one device are copied to the host together.
  std::vector<at::Tensor> runs;
  for (auto first = parts.begin(); first != parts.end();) {
    const auto is_elsewhere = [&](const at::Tensor& part) {
      return part.device() != first->device();
    };
    const auto last = std::find_if(first, parts.end(), is_elsewhere);
    runs.push_back(at::cat(at::TensorList(&*first, last - first)).cpu());
    first = last;
  }
  if (runs.empty()) return result;
  return runs.size() == 1 ? runs.front() : at::cat(runs);
}

std::vector<std::string> MetricStateImpl::config_lines() const {
  constexpr std::array kRules{"sum", "minimum", "maximum", "rows"};
  std::vector<std::string> lines{settings.empty() ? name : fmt::format("{}({})", name, settings)};
  for (const Slot& slot : slots) {
    if (slot.is_evidence) continue;
    lines.push_back(fmt::format("{}'s {} '{}' of {}", name, kRules[static_cast<int>(slot.rule)],
                                slot.name, describe(slot.dtype, slot.shape)));
  }
  return lines;
}

std::string MetricStateImpl::update_error() const {
  const std::string text = fault();
  return text.empty() ? text : fmt::format("in {}, {}", spelled(name + "::update"), text);
}

std::string MetricStateImpl::fault() const {
  if (!error.empty()) return error;
  for (const Fault& fault : faults) {
    const auto count = fault.count.item<std::int64_t>();
    if (count == 0) continue;
    const auto example = fault.example.item<double>();
    return fmt::format("expected {}, got {}{}. {}", fault.expected,
                       std::isnan(example) ? "NaN" : fmt::to_string(example),
                       count > 1 ? fmt::format(" and {} more bad values", count - 1) : "",
                       fault.remedy);
  }
  return {};
}

void set_error(MetricState& state, std::string problem) {
  MetricStateImpl& impl = MetricAccess::impl(state);
  if (impl.error.empty()) impl.error = std::move(problem);
}

std::vector<at::Tensor>& parts_of(MetricState& state, std::string_view name) {
  return slot_named(MetricAccess::impl(state), name).parts;
}

void declare_evidence(MetricState& state, std::string name, at::IntArrayRef shape) {
  state.declare(std::move(name), Merge::sum, at::kLong, shape);
  MetricAccess::impl(state).slots.back().is_evidence = true;
}

void merge_state(MetricState& into, const MetricState& from) {
  score_backlog(into);
  score_backlog(from);
  MetricStateImpl& impl = MetricAccess::impl(into);
  // A copy, since a metric may be merged into itself.
  const MetricStateImpl other = MetricAccess::impl(from);
  const std::vector<std::string> ours = impl.config_lines();
  const std::vector<std::string> theirs = other.config_lines();
  if (const auto [our, their] = std::ranges::mismatch(ours, theirs); ours != theirs) {
    throw_locally(impl.name + "::merge",
                  fmt::format("expected {}, got {}. Merge only metrics with the same options.",
                              our != ours.end() ? *our : "nothing more",
                              their != theirs.end() ? *their : "nothing more"));
  }
  for (std::size_t i = 0; i < impl.slots.size(); ++i) {
    Slot& slot = impl.slots[i];
    for (const at::Tensor& part : other.slots[i].parts) {
      if (slot.rule == Merge::concatenate) {
        slot.parts.push_back(part);
      } else {
        slot.combine(accumulator_on(slot, part.device()), part);
      }
    }
  }
  for (const Fault& fault : other.faults) record(impl, fault);
  set_error(into, other.error);
}

void reset_state(MetricState& state) {
  MetricStateImpl& impl = MetricAccess::impl(state);
  for (Slot& slot : impl.slots) slot.parts.clear();
  impl.faults.clear();
  impl.backlog = {};
  impl.has_used_gpu = false;
  impl.error.clear();
}

}  // namespace detail

using namespace detail;

MetricState::MetricState(std::string name, std::string settings)
    : impl_(std::make_unique<MetricStateImpl>(
          MetricStateImpl{std::move(name), std::move(settings)})) {}

MetricState::MetricState(const MetricState& other)
    : impl_(std::make_unique<MetricStateImpl>(*other.impl_)) {
  reset_state(*this);
  merge_state(*this, other);
}

MetricState& MetricState::operator=(const MetricState& other) {
  if (this != &other) MetricState(other).impl_.swap(impl_);
  return *this;
}

MetricState::~MetricState() = default;

void MetricState::declare(std::string name, Merge rule, at::ScalarType dtype,
                          at::IntArrayRef shape) {
  if (std::ranges::count(impl_->slots, name, &Slot::name) > 0) {
    throw_locally(impl_->name, fmt::format("'{}' is declared twice. Rename one.", name));
  }
  if (rule != Merge::concatenate && dtype != at::kLong && dtype != at::kDouble) {
    throw_locally(
        impl_->name,
        fmt::format("expected '{}' to be int64 or float64, got {}, which would overflow or "
                    "stop counting. Declare it as one of those.",
                    name, describe(dtype, shape)));
  }
  impl_->slots.push_back({std::move(name), rule, dtype, at::DimVector(shape)});
}

void MetricState::add(std::string_view name, const at::Tensor& value) {
  Slot& slot = slot_named(*impl_, name);
  const bool is_rows = slot.rule == Merge::concatenate;
  at::DimVector shape = slot.shape;
  if (is_rows) shape.insert(shape.begin(), CollectiveCall::kAnyExtent);
  const int fixed_from = is_rows ? 1 : 0;
  if (!value.defined() || value.dim() != std::ssize(shape) ||
      value.sizes().slice(fixed_from) != at::IntArrayRef(slot.shape) ||
      !at::canCast(value.scalar_type(), slot.dtype)) {
    refuse(fmt::format("expected {} for '{}', got {}. Add what was declared.",
                       describe(slot.dtype, shape), name, describe_tensor(value)));
  }
  if (is_filler()) return;
  if (!is_rows) {
    slot.combine(accumulator_on(slot, value.device()), value.detach().to(slot.dtype));
  } else if (value.size(0) > 0) {
    slot.parts.push_back(value.detach().to(slot.dtype, /*non_blocking=*/false, /*copy=*/true,
                                           at::MemoryFormat::Contiguous));
  }
}

void MetricState::add(std::string_view name, const at::Scalar& value) {
  const Slot& slot = slot_named(*impl_, name);
  const at::Tensor tensor = at::scalar_tensor(value, value.type());
  add(name, slot.rule == Merge::concatenate ? tensor.view({1}) : tensor);
}

at::Tensor MetricState::accumulator(std::string_view name, at::Device device) {
  Slot& slot = slot_named(*impl_, name);
  if (slot.rule != Merge::concatenate)
    return is_filler() ? slot.neutral(device) : accumulator_on(slot, device);
  throw_locally(impl_->name,
                fmt::format("'{}' is concatenated, and has no accumulator. Use add().", name));
}

void MetricState::flag(const at::Tensor& bad, const at::Tensor& values, std::string_view expected,
                       std::string_view remedy) {
  if (is_filler() || bad.numel() == 0 || (bad.is_cpu() && !bad.any().item<bool>())) return;
  const at::Tensor example =
      values.detach().to(at::kDouble).masked_fill(bad.logical_not(), -kInfinity).max();
  record(*impl_, {std::string(expected), std::string(remedy), bad.sum(), example});
}

void MetricState::refuse(const std::string& problem) {
  set_error(*this, problem);
  throw_locally(impl_->name + "::update", problem);
}

}  // namespace lockstep
