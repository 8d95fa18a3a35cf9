#!/usr/bin/env bash
# Runs a command on the host node-a, from which mpirun can reach node-b. Each is a network namespace
# with a name of its own. `ip link set wire down` cuts the link, and `$ON_NODE_B node-b COMMAND` runs
# a command over there. All of it ends with the command. The status is 77 where namespaces cannot be made.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

if [[ ${1:-} != --inside ]]; then
  namespaces=(unshare --map-root-user --net --uts --mount --pid --fork --mount-proc --kill-child)
  if ! "${namespaces[@]}" ip link add wire type veth 2>/dev/null; then
    echo "skipped: this needs namespaces, and iproute2" >&2
    exit 77
  fi
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  "${namespaces[@]}" "$0" --inside "$folder" "$@"
  exit
fi
folder=$2
shift 2

printf '%s\n' '127.0.0.1 localhost' '192.0.2.1 node-a' '192.0.2.2 node-b' >"$folder/hosts"
mount --bind "$folder/hosts" /etc/hosts
unshare --net --uts sh -c "hostname node-b && touch '$folder/ready' && exec sleep infinity" &
holder=$!
until [[ -e $folder/ready ]]; do sleep 0.01; done

hostname node-a
ip link add wire type veth peer name wire netns "$holder"
bring_up='ip link set lo up && ip link set wire up && ip address add dev wire'
sh -c "$bring_up 192.0.2.1/24"
nsenter --target "$holder" --net sh -c "$bring_up 192.0.2.2/24"

export MOCK_NCCL_SOCKETS=$folder
# As ssh does, it starts with a bare environment, but for what the sanitizers and the mock GPUs need.
kept=$(env | grep -E '^([A-Z]+SAN_OPTIONS|UCX_MEM_EVENTS|LD_PRELOAD|MOCK_[A-Z_]+)=' | xargs || true)
export ON_NODE_B=$folder/remote-shell
cat >"$ON_NODE_B" <<SCRIPT
#!/bin/sh
[ "\$1" = node-b ] || { echo "no route to host \$1" >&2 && exit 255; }
shift
exec nsenter --target $holder --net --uts env -i $kept PATH=/usr/bin:/bin HOME='$folder' TMPDIR='$folder' sh -c "\$*"
SCRIPT
chmod +x "$ON_NODE_B"
export PRTE_MCA_plm_ssh_agent=$ON_NODE_B OMPI_MCA_plm_rsh_agent=$ON_NODE_B TMPDIR=$folder
# Process ids repeat from one namespace to the next, and MPI names its files by them.
mount -t tmpfs tmpfs /dev/shm
"$@"
