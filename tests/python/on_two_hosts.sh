#!/usr/bin/env bash
# Within two_hosts.sh: runs a command as two ranks on node-a and one on node-b, without MPI.
set -euo pipefail
job=(env MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 WORLD_SIZE=3 CUDA_VISIBLE_DEVICES= "PATH=$PATH" "PYTHONPATH=$PYTHONPATH")
"$ON_NODE_B" node-b "cd ${PWD@Q} && ${job[*]@Q} RANK=2 ${*@Q}" &
other_host=$!
"${job[@]}" RANK=1 "$@" &
same_host=$!
status=0
"${job[@]}" RANK=0 "$@" || status=$?
wait "$same_host" || status=$?
wait "$other_host" || status=$?
exit "$status"
