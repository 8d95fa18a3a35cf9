#!/usr/bin/env bash
# Runs a command under a Slurm of one node, in namespaces of its own that have only loopback. All of
# it ends with the command. The status is 77 where Slurm is not installed, or cannot be run.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [[ ${1:-} != --inside ]]; then
  namespaces=(unshare --net --uts --mount --pid --fork --mount-proc --kill-child)
  if ! command -v slurmctld slurmd srun >/dev/null || ! "${namespaces[@]}" ip link set lo up 2>/dev/null; then
    echo "skipped: this needs root, iproute2, slurmctld, slurmd and slurm-client" >&2
    exit 77
  fi
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  "${namespaces[@]}" "$0" --inside "$folder" "$@"
  exit
fi
folder=$2
shift 2

hostname localhost
ip link set lo up
# Slurm resolves names only for the kinds of address that the machine has beside 127.0.0.1.
ip address add 192.0.2.1/32 dev lo
export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
NodeName=localhost CPUs=4
PartitionName=all Nodes=localhost Default=YES
CONF
slurmctld -D &>"$folder/log" &
slurmd -D &>>"$folder/log" &
for _ in $(seq 100); do
  [[ $(sinfo --noheader --format=%T 2>/dev/null) != idle ]] || exec "$@"
  sleep 0.2
done
cat "$folder/log" >&2
exit 1
