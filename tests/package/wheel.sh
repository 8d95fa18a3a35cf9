#!/usr/bin/env bash
# Installs the Python package in each way that users take, into fresh virtual environments outside
# the checkout, with the system's Python and compiler. The git URL sees the last commit only.
# The argument, if any, is the program launcher_test.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset CMAKE_PREFIX_PATH CUDA_HOME CXX PYTHONPATH
python=$(python3 -c 'import sys; print(sys.executable)')
# No CUDA Toolkit is on it.
export PATH=/usr/bin:/bin CUDA_VISIBLE_DEVICES='' PIP_QUIET=1 PIP_NO_COMPILE=0

fail() { echo "wheel: $*" >&2 && exit 1; }

# A new environment. After the first, each gets PyTorch's gigabytes as hard links.
fresh() {
  echo "wheel: $1"
  "$python" -m venv "$1"
  [[ -d packages ]] || return 0
  # In place of the environment's own, since PyTorch brings another setuptools.
  local site=("$1"/lib/python*/site-packages)
  rm -r "${site[0]}"
  cp -al packages "${site[0]}"
}

box='"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9]'
echo "{\"images\": [{\"id\": 1}], \"annotations\": [{$box}]}" >truth.json
echo "[{$box, \"score\": 1}]" >results.json

# With nothing on the PATH but the environment: no compiler, and no MPI.
works() {
  local run=(env PATH="$PWD/$1/bin")
  "${run[@]}" lockstep run -n 2 python "$root/tests/python/jobs/program.py" trains | grep -x 'trained on 2' ||
    fail "$1 does not train"
  "${run[@]}" lockstep doctor >log || { cat log && fail "the doctor of $1 fails"; }
  "${run[@]}" lockstep bench --max-bytes 16 >log || { cat log && fail "the benchmark of $1 fails"; }
  "${run[@]}" lockstep score coco truth.json results.json | grep -Ex 'ap +1.0000' || fail "$1 does not score"
  ls "$1"/lib/python*/site-packages/lockstep/{py.typed,_core.pyi} >log
  find "$1"/lib/python*/site-packages/lockstep -type f \( -name '*.so*' -o -perm -u+x \) -exec readelf -d {} + >log
  grep -q libtorch log || fail "$1 has no library"
  ! grep -E 'libmpi|libfmt|PATH.*(\[|:)/' log || fail "$1 needs more than PyTorch"
}

# It saves half of a build's time.
unoptimised=(env SKBUILD_CMAKE_BUILD_TYPE=None)

fresh checkout
"${unoptimised[@]}" checkout/bin/pip install "$root"
works checkout
PIP_QUIET=0 checkout/bin/pip list --outdated >log
grep -q '^torch ' log && fail "it was built for a PyTorch that is not the newest"
checkout/bin/pip uninstall --yes lockstep-torch
cp -al checkout/lib/python*/site-packages packages

fresh git
"${unoptimised[@]}" git/bin/pip install "git+file://$root"
works git

fresh sdist
sdist/bin/pip install build
sdist/bin/python -m build --sdist --outdir dist "$root" >log
# As `pip install` does, but this keeps the wheel.
sdist/bin/pip wheel --no-deps --wheel-dir dist dist/*.tar.gz

fresh wheel
wheel/bin/pip install dist/*.whl
works wheel
readelf -d wheel/lib/python*/site-packages/lockstep/libexec/lockstep/probe | grep -q '(RPATH)' ||
  fail "the libraries of its programs could come from LD_LIBRARY_PATH"
# This launcher has the system's releases of our libraries, and no MPI.
(wheel/bin/lockstep run --hosts a:1,b:1 --dry-run true 2>&1 || true) | grep 'has no MPI' ||
  fail "several hosts are not refused for their cause"
if [[ -n ${1:-} ]]; then
  # The tests that are left out need MPI.
  LOCKSTEP_TEST_FIRST_PATH=$(echo "$PWD"/wheel/lib/python*/site-packages/lockstep/bin) "$1" --gtest_brief=1 \
    --gtest_filter='-*Mpirun*:*OpenFiles*:*WithoutSlots*:*AsNcclTests*:*ADryRunPrintsThePlan*' ||
    fail "its launcher fails the launcher's tests"
fi
wheel/bin/pip install expecttest
wheel/bin/python "$root/tests/python/pytorch_suite.py" >log 2>&1 ||
  { grep -A 30 ' fails with lockstep' log; tail -n 2 log && fail "PyTorch's tests fail"; }
tail -n 1 log
sed -i "s/^__version__ = .*/__version__ = '2.9.0'/" wheel/lib/python*/site-packages/torch/version.py
(wheel/bin/python -c 'import lockstep' 2>&1 || true) | grep 'built for, got PyTorch 2.9.0' ||
  fail "another PyTorch is not refused"
echo "wheel: all is well"
