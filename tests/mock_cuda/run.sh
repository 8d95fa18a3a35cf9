#!/usr/bin/env bash
# Runs a command, and all that it starts, on mock GPUs. The build puts it beside the mock's libraries.
set -euo pipefail
mock=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
[[ -e $mock/libmock_operators.so ]] || { echo "the mock is not built: run ./dev build" >&2 && exit 2; }

export LD_PRELOAD=$mock/libcuda.so.1${LD_PRELOAD:+:$LD_PRELOAD}
export LD_LIBRARY_PATH=$mock${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
# Each stream computes on a thread of its own.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# TorchScript's fused kernels are no ATen operators, so the mock could not run them.
export PYTORCH_TENSOREXPR=0
# Keeps the doctor's verdicts on mock GPUs apart from those on real ones.
export XDG_CACHE_HOME=$mock/cache
exec "${@:?give a command to run}"
