#!/usr/bin/env bash
# in_namespaces.sh NODES COMMAND [ARG...]: runs COMMAND beside a Ray cluster at 10.77.0.1:6379 whose
# nodes each have a network of their own. A node's namespace is named after its address, from
# 10.77.0.2 up. Nothing in here can reach outside, and it all ends with COMMAND. `ray` must be on
# PATH, and any model must be downloaded already. With --no-ray before NODES, it makes only the
# networks.
set -euo pipefail

if [ $$ != 1 ]; then
    as_root=$([ "$(id -u)" = 0 ] || echo --map-root-user)
    exec unshare $as_root --net --mount --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi
with_ray=true
if [ "$1" = --no-ray ]; then
    with_ray=false
    shift
fi
nodes=$1
shift

mount -t tmpfs tmpfs /run
ip link set lo up
ip link add switch type bridge
ip address add 10.77.0.1/24 dev switch
ip link set switch up

# A home of its own, where the file that Ray looks for stops its cloud metadata probes.
export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache} HOME=/run/home RAY_TMPDIR=/run
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1 HF_HUB_OFFLINE=1
mkdir "$HOME"
echo "max_workers: 0" >~/ray_bootstrap_config.yaml

for n in $(seq 2 $((nodes + 1))); do
    node=10.77.0.$n
    ip netns add "$node"
    ip link add "port$n" type veth peer name eth0 netns "$node"
    ip link set "port$n" master switch up
    ip -n "$node" address add "$node/24" dev eth0
    ip -n "$node" link set eth0 up
    ip -n "$node" link set lo up
done

if $with_ray; then
    trap 'cat ~/ray.log >&2' ERR
    ray get-auth-token --generate >/dev/null 2>~/ray.log
    start=(ray start --object-store-memory 100000000)
    "${start[@]}" --head --node-ip-address 10.77.0.1 --num-cpus 0 --include-dashboard false \
        &>~/ray.log
    for node in $(seq -f 10.77.0.%g 2 $((nodes + 1))); do
        ip netns exec "$node" "${start[@]}" --address 10.77.0.1:6379 --node-ip-address "$node" \
            --num-cpus 1 &>~/ray.log
    done
    trap - ERR
fi

"$@"
