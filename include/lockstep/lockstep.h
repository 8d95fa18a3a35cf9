#pragma once

// All of Lockstep. The headers below can also be included one by one, which compiles faster.

#include <lockstep/autocast.h>
#include <lockstep/checkpoints.h>
#include <lockstep/data_loader.h>
#include <lockstep/data_parallel.h>
#include <lockstep/differentiable.h>
#include <lockstep/filler.h>
#include <lockstep/long_wait.h>
#include <lockstep/metrics.h>
#include <lockstep/sampler.h>
#include <lockstep/sharded_optimizer.h>
#include <lockstep/stop_signal.h>
#include <lockstep/sync_batch_norm.h>
#include <lockstep/synchronize_batch_norm.h>
#include <lockstep/weights.h>
#include <lockstep/world.h>
