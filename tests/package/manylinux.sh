#!/usr/bin/env bash
# Builds a wheel for CUDA 12 and one for CUDA 13, with GCC 11, and runs the example notebook from each.
# That happens in a fresh environment outside the checkout, with no compiler on the PATH.
# The argument is the cache folder of ./dev.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset CMAKE_PREFIX_PATH CUDA_HOME CXX PYTHONPATH
export CUDA_VISIBLE_DEVICES='' PIP_QUIET=1

fail() { echo "manylinux: $*" >&2 && exit 1; }

for versions in "2.10.0 3.13 cu12" "2.11.0 3.12 cu13"; do
  read -r torch python cuda <<<"$versions"
  "$root/dev" wheel --torch "$torch" --python "$python"
  "$1/torch-$torch-python-$python/bin/python" -m venv "$cuda"
  "$cuda/bin/pip" install --no-compile "$root"/dist/*"+torch$torch.$cuda-cp${python/./}"-*manylinux*.whl ipykernel nbclient
  cp "$root/examples/python/two_gpus.ipynb" .
  env PATH="$PWD/$cuda/bin" jupyter execute --inplace two_gpus.ipynb || fail "the notebook fails with $versions"
  grep -q 'Training on the CPU works' two_gpus.ipynb || fail "the doctor fails with $versions"
  grep -q 'rank 1 of 2' two_gpus.ipynb || fail "the notebook has one rank with $versions"

  sed -i "s/^__version__ = .*/__version__ = '2.9.0'/" "$cuda"/lib/python*/site-packages/torch/version.py
  ("$cuda/bin/python" -c 'import lockstep' 2>&1 || true) | grep "the wheel lockstep_torch-.*+torch2.9.0.$cuda" ||
    fail "another PyTorch is not told its wheel"
  rm -r "$cuda"
done
echo "manylinux: all is well"
