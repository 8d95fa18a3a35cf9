#pragma once

// How ranks share a machine, and what they tell the launcher. It does not need LibTorch.

#include "comm/src/bootstrap/agent_signals.h"
#include "comm/src/topology/cores.h"
#include "comm/src/topology/link_plan.h"
#include "comm/src/topology/verdict.h"
