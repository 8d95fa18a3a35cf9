#pragma once

// Errors, messages, hashes and files. It does not need LibTorch.

#include "comm/src/util/errors.h"
#include "comm/src/util/files.h"
#include "comm/src/util/hash.h"
#include "comm/src/util/text.h"
