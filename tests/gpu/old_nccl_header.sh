#!/usr/bin/env bash
# An nccl.h that is older than LibTorch's stops the configuration. The argument is PyTorch's folder.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
printf '#define NCCL_%s\n' 'MAJOR 2' 'MINOR 9' 'PATCH 6' >"$scratch/nccl.h"

if cmake -S "$(dirname "$0")/../.." -B "$scratch/build" -G Ninja -DLOCKSTEP_BUILD_TESTS=OFF \
  -DLOCKSTEP_TORCH_WHEEL="$1" -DNCCL_INCLUDE_DIR="$scratch" >"$scratch/log" 2>&1; then
  echo "the old header was accepted" >&2 && exit 1
fi
tr -s ' \n' ' ' <"$scratch/log" | grep -Eo 'Expected the nccl.h of NCCL 2\.[0-9]{2}\..* got 2\.9\.6'
