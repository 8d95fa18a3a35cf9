#pragma once

#include <memory>
#include <optional>

#include <lockstep/checkpoints.h>

#include "sharding/src/checkpoint/manifest.h"
#include "sharding/src/checkpoint/shelf.h"
#include "sharding/src/replica.h"

namespace lockstep::detail {

/// The state behind `Checkpoints`: what a training run consists of, and where it is kept.
struct Run {
  /// Collective. Looks at the model afresh. Throws on every rank unless all have the same, and it
  /// can be saved. Returns a manifest that lacks the progress and the files.
  [[nodiscard]] Manifest describe(Signature call);

  /// Collective.
  fs::path save(const Progress& progress, Signature call);
  std::optional<Progress> resume(Signature call);

  std::shared_ptr<Communicator> group;
  Replica model;
  CheckpointOptions options;
  Shelf shelf;
};

}  // namespace lockstep::detail
