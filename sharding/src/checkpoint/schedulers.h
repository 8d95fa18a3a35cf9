#pragma once

#include <lockstep/checkpoints.h>

namespace lockstep::detail {

/// The count that a scheduler computes its rates from.
unsigned& step_count_of(torch::optim::LRScheduler& scheduler);

}  // namespace lockstep::detail
