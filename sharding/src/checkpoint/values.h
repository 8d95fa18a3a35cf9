#pragma once

#include <lockstep/checkpoints.h>

#include "sharding/src/checkpoint/rank_files.h"

// The user's values and objects in a checkpoint. They are kept as tensors, which unlike JSON can
// hold any number and any bytes.

namespace lockstep::detail {

inline constexpr std::string_view kProgressPrefix = "value/";

/// Their keys start with `prefix`.
std::vector<NamedTensor> tensors_of_values(std::string_view prefix, const StateDict& values);
StateDict read_values(const TensorFile& file, std::string_view prefix);

using Objects = std::map<std::string, Stateful>;
using ObjectStates = std::map<std::string, StateDict>;

/// Collective. Adds the states that this rank saves, and records the objects in the manifest.
void add_objects(RankContents& contents, Manifest& manifest, const Objects& objects,
                 CheckedGroup& group, CollectiveCall call);

/// Reads this rank's states of the objects that were saved. Adds to `notes` what is not restored.
ObjectStates read_objects(RankFiles& files, const Manifest& saved, const Objects& objects,
                          const CheckedGroup& group, std::vector<std::string>& notes);

/// Collective. If an object refuses its state on any rank, all get their own back, and it throws.
void load_objects(const Objects& objects, const ObjectStates& states, CheckedGroup& group,
                  CollectiveCall call);

}  // namespace lockstep::detail
