#pragma once

// What the ranks leave for `lockstep run --profile`, and its summary. It does not need LibTorch.

#include "comm/src/diagnostics/profile_json.h"
