#pragma once

// What the runtime of another language plugs into: interrupts, fatal errors, the launcher, Gloo.

#include "comm/src/backends/c10d/gloo.h"
#include "comm/src/bootstrap/launcher_info.h"
#include "comm/src/diagnostics/fatal_error.h"
#include "comm/src/util/polling.h"
