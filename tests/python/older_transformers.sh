#!/usr/bin/env bash
# Runs the trainers' suite with the oldest release of transformers that Lockstep supports.
# usage: ./dev run older_transformers.sh CACHE
set -euo pipefail

version=5.15.0
libraries=$1/transformers-$version
if [[ ! -e $libraries/.complete ]]; then
  python -m pip install --quiet --no-compile --no-warn-conflicts --upgrade \
    --root-user-action=ignore --target "$libraries" "transformers==$version"
  touch "$libraries/.complete"
fi
cd "$(dirname "$0")"
# The newer hub library has a plugin for pytest, which the older one would hide.
export PYTHONPATH=$libraries:$PYTHONPATH CUDA_VISIBLE_DEVICES='' PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
python -c "import transformers; assert transformers.__version__ == '$version'"
exec timeout 1200 lockstep run -n 2 python -m pytest trainer --exitfirst
