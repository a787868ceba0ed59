#!/bin/sh
# Runs cuembed.torch.check_sharding on CPU ranks that are joined by rate-limited links.
#
#     benchmarks/slow_links.sh MACHINES RANKS_PER_MACHINE MBIT_PER_RANK [option...]
#
# Each machine is a network namespace, whose ranks share one link to a bridge. The bridge is in a
# namespace too, so the host's network is not touched. It needs root, ip and tc.
set -eu
if [ "${CUEMBED_IN_NAMESPACE:-}" != 1 ]; then
  CUEMBED_IN_NAMESPACE=1 exec unshare --net --mount sh "$0" "$@"
fi
machines=$1 local=$2 limit="tbf rate $(($2 * $3))mbit burst 16kb latency 2s"
shift 3

# The namespaces' names are then private too, and all goes when this script ends.
mkdir -p /run/netns
mount -t tmpfs none /run/netns
ip link add name switch type bridge
ip link set switch up
for m in $(seq "$machines"); do
  ip netns add "m$m"
  ip link add name "port$m" type veth peer name card netns "m$m"
  ip link set "port$m" master switch up
  ip -n "m$m" address add "10.0.0.$m/24" dev card
  ip -n "m$m" link set card up
  ip -n "m$m" link set lo up
  # shellcheck disable=SC2086
  tc qdisc add dev "port$m" root $limit && tc -n "m$m" qdisc add dev card root $limit
done

export MASTER_ADDR=10.0.0.1 MASTER_PORT=29500 WORLD_SIZE=$((machines * local))
export GLOO_SOCKET_IFNAME=card OMP_NUM_THREADS=1 CUEMBED_NUM_THREADS=1 TORCH_CPP_LOG_LEVEL=ERROR
ranks=
for rank in $(seq 0 $((WORLD_SIZE - 1))); do
  RANK=$rank ip netns exec "m$((rank / local + 1))" \
    python -m cuembed.torch.check_sharding --device cpu --ranks-per-machine "$local" "$@" &
  ranks="$ranks $!"
done
for process in $ranks; do wait "$process"; done
