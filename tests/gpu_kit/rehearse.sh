#!/usr/bin/env bash
# Runs a GPU kit on mock GPUs as on a bare machine: unpacked elsewhere, and with no network, and the
# checkout, the build's environment and any other MPI out of reach. Further arguments go to the kit.
#   LOCKSTEP_FLAVOR=mock-gpu LOCKSTEP_TORCH=VERSION ./dev run tests/gpu_kit/rehearse.sh KIT
set -euo pipefail
fail() { echo "rehearsal: $*" >&2 && exit 1; }

if [[ $1 != --inside ]]; then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  tar -xf "$1" -C "$scratch"
  mock=$(dirname "$LD_PRELOAD")
  cp -a "$mock" "$scratch/mock"
  # The mock is loaded into the system's programs too, whose C++ runtime may be too old for it.
  cp "$scratch/lockstep-gpu-kit/lib/libstdc++.so.6" "$scratch/mock"
  cp "$0" "$scratch/rehearse.sh"
  folders=$(realpath "$(dirname "$0")/../.."):$CMAKE_PREFIX_PATH:$(realpath "$mock/../../..")
  cd "$scratch"
  env -i PATH=/usr/bin:/bin:/usr/sbin:/sbin HOME="$scratch" HIDDEN="$folders" PYTHON="$(command -v python3)" \
    MOCK_CUDA_GPUS="${MOCK_CUDA_GPUS:-2}" unshare --map-root-user --mount --net ./rehearse.sh --inside "${@:2}"
  exit
fi
shift

ip link set lo up
for folder in ${HIDDEN//:/ } /usr/lib/*/openmpi /usr/local/cuda; do
  [[ ! -d $folder ]] || mount -t tmpfs tmpfs "$folder"
done
for file in /usr/bin/{mpirun,orterun,prterun} /usr/lib/*/lib{mpi,open-pal,pmix}.so*; do
  [[ ! -e $file ]] || mount --bind /dev/null "$file"
done
ldd lockstep-gpu-kit/bin/lockstep | grep -F 'lockstep-gpu-kit/bin/../lib/libstdc++' >/dev/null ||
  fail "the kit does not use its own C++ runtime"

if mock/run env MOCK_NCCL_FAULT=kill:1:3 "$PYTHON" lockstep-gpu-kit/run gpu.cuda-nccl.2 gpu.cuda-staging.2 >log; then
  fail "a rank that was killed went unnoticed"
fi
grep -Pzq 'FAIL gpu.cuda-nccl.2 .*\nok   gpu.cuda-staging.2 ' lockstep-gpu-report.txt ||
  { cat lockstep-gpu-report.txt && fail "the kit did not go on after a failure"; }

mock/run "$PYTHON" lockstep-gpu-kit/run "$@" || { cat lockstep-gpu-report.txt && exit 1; }
