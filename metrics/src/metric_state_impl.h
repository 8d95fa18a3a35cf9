#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <lockstep/filler.h>
#include <lockstep/metric.h>

#include "metrics/src/backlog.h"

namespace lockstep::detail {

/// One declared piece of state.
struct Slot {
  std::string name;
  Merge rule;
  at::ScalarType dtype;
  at::DimVector shape;
  /// The rows to concatenate, which never change, or else one accumulator for each device.
  std::vector<at::Tensor> parts{};
  /// Only checks the input, and so is not saved.
  bool is_evidence = false;

  /// The state before any update.
  [[nodiscard]] at::Tensor neutral(at::Device device) const;
  void combine(const at::Tensor& accumulator, const at::Tensor& value) const;
  /// All parts as one new CPU tensor.
  [[nodiscard]] at::Tensor total() const;
};

/// Bad values of one kind on one device. Both tensors have no dimensions.
struct Fault {
  std::string expected;
  std::string remedy;
  at::Tensor count;
  at::Tensor example;
};

/// The implementation of `MetricState`.
struct MetricStateImpl {
  std::string name;
  std::string settings;
  std::vector<Slot> slots{};
  std::vector<Fault> faults{};
  Backlog backlog{};
  bool has_used_gpu = false;
  /// The first problem that the host found in an update.
  std::string error{};

  /// What two states must share to be merged, one line each.
  [[nodiscard]] std::vector<std::string> config_lines() const;
  /// What was wrong with an update; empty if nothing was. Waits for the device.
  [[nodiscard]] std::string fault() const;
  /// The same, with the metric's name.
  [[nodiscard]] std::string update_error() const;
};

/// Makes `compute` throw `problem`, for a bad value that the host has seen.
void set_error(MetricState& state, std::string problem);

/// The parts of state that is concatenated. A metric may add to them, or put others in their place,
/// unless the batch is a filler.
std::vector<at::Tensor>& parts_of(MetricState& state, std::string_view name);

/// Declares a sum of int64 that `is_evidence`.
void declare_evidence(MetricState& state, std::string name, at::IntArrayRef shape);

/// Throws unless `saved` has these "settings".
void require_saved_settings(std::string_view metric, const StateDict& saved,
                            const std::string& settings);

}  // namespace lockstep::detail
