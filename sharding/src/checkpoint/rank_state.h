#pragma once

#include <vector>

#include "sharding/src/checkpoint/model_state.h"
#include "sharding/src/checkpoint/optimizer_state.h"

// What a rank's file holds beside optimizer state.

namespace lockstep::detail {

/// The user's values, as tensors, which unlike JSON can hold any number and any bytes.
void add_values(std::vector<NamedTensor>& tensors, const Progress& progress);
void read_values(const TensorFile& file, Progress& progress);

/// The states of the default generators: the CPU's, and that of a GPU.
void add_random_states(std::vector<NamedTensor>& tensors, at::Device device);
Commit stage_random_states(const TensorFile& file, at::Device device);

/// Collective. The buffers that differ from rank 0's, as those of unsynchronised batch norm do.
void add_own_buffers(std::vector<NamedTensor>& tensors, const Replica& model, Communicator& group,
                     const Signature& call);
void stage_own_buffers(const TensorFile& file, const Replica& model, StagedWeights& weights);

}  // namespace lockstep::detail
