#pragma once

// Whether a CUDA graph is being captured.

#include "comm/src/backends/graph_capture.h"
