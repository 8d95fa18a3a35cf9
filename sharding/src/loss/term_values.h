#pragma once

#include <cstdint>
#include <unordered_map>

#include <ATen/record_function.h>

#include "sharding/src/loss/graph.h"

namespace lockstep::detail {

/// Records the result of each sum, mean and loss function that this thread computes until `stop`.
/// A graph keeps a term's count but not its value, and a loss of several terms needs both.
class TermValues {
 public:
  TermValues();
  TermValues(const TermValues&) = delete;
  TermValues& operator=(const TermValues&) = delete;
  ~TermValues() { stop(); }

  void stop();
  /// The result of `node` as a double; undefined if it was not recorded.
  [[nodiscard]] at::Tensor of(const Node& node) const;

 private:
  static void record(const at::RecordFunction& call, at::ObserverContext* context);

  at::CallbackHandle callback_;
  /// By the sequence number of the node.
  std::unordered_map<std::uint64_t, at::Tensor> values_;
};

}  // namespace lockstep::detail
