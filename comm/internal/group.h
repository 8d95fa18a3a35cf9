#pragma once

// A group's state, its checks and its collectives, for callers that describe their own calls.

#include "comm/internal/util.h"
#include "comm/src/backends/plain_tensors.h"
#include "comm/src/backends/reduction.h"
#include "comm/src/bootstrap/mpi/session.h"
#include "comm/src/collectives/arguments.h"
#include "comm/src/collectives/async_reducer.h"
#include "comm/src/collectives/collectives.h"
#include "comm/src/collectives/consensus.h"
#include "comm/src/collectives/point_to_point.h"
#include "comm/src/collectives/route.h"
