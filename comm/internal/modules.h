#pragma once

// Models of `torch::nn` and of TorchScript, seen alike.

#include "comm/src/frontends/torchscript.h"
