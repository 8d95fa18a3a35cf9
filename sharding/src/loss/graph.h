#pragma once

#include <span>
#include <string>

#include <torch/csrc/autograd/function.h>

#include "sharding/src/model/model_view.h"

// Questions about the part of an autograd graph that lies below an edge. A graph shows only the
// tensors that need a gradient: a batch, like any constant, appears as an edge that leads nowhere.

namespace lockstep::detail {

using torch::autograd::Edge;
using torch::autograd::Node;

/// "Mean" for the nodes `MeanBackward0` and `MeanBackward1`.
std::string operator_of(const Node& node);

/// The shape of the tensor that `edge` stands for.
at::DimVector shape_of(const Edge& edge);

/// Whether the operator only changes a tensor's type, shape or sign.
bool keeps_magnitudes(std::string_view name);

/// What a tensor is computed from.
enum class Source {
  parameters,  ///< The model's parameters alone, so it is the same on every rank.
  batch,       ///< A layer that was applied to a tensor without a gradient.
  unknown,
};
Source source_of(const Edge& edge, std::span<const NamedTensor> parameters);

/// Looks between `edge` and the model's last layers for an operator that combines the batch's rows
/// or picks one out. Returns its name, or nothing if there is none.
std::string find_row_mixing(const Edge& edge, std::span<const NamedTensor> parameters);

/// Of the kinds of operator that `find_row_mixing` would look at, however often each occurs.
std::uint64_t hash_of_operators(const Edge& edge);

}  // namespace lockstep::detail
