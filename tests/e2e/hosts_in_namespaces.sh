#!/usr/bin/env bash
# hosts_in_namespaces.sh MODEL [FLAG...]: runs `sliceway generate` on a Ray cluster whose head and
# two nodes each have a network of their own; first across both nodes, then with the route between
# them cut. Run it in new network and mount namespaces, so that it touches nothing outside.
set -euo pipefail
trap 'cat ~/ray.log >&2' ERR
export RAY_TMPDIR=/run

mount -t tmpfs tmpfs /run
ip link set lo up
ip link add switch type bridge
ip address add 10.77.0.1/24 dev switch
ip link set switch up

start=(ray start --object-store-memory 100000000 --disable-usage-stats)
"${start[@]}" --head --node-ip-address 10.77.0.1 --num-cpus 0 --include-dashboard false \
    >~/ray.log 2>&1
for n in 2 3; do
    ip netns add "host$n"
    ip link add "port$n" type veth peer name eth0 netns "host$n"
    ip link set "port$n" master switch up
    ip -n "host$n" address add "10.77.0.$n/24" dev eth0
    ip -n "host$n" link set eth0 up
    ip -n "host$n" link set lo up
    ip netns exec "host$n" "${start[@]}" --address 10.77.0.1:6379 --node-ip-address "10.77.0.$n" \
        --num-cpus 1 >>~/ray.log 2>&1
done

generate() {
    sliceway generate "Snow is" --ray-address 10.77.0.1:6379 --model "$@" || echo "exit code $?"
}
generate "$@" -tp 2 --devices-per-host 1
ip -n host2 route add blackhole 10.77.0.3
generate "$@" -pp 2 --link-timeout 2
generate "$@" -tp 2 --devices-per-host 1 --link-timeout 2
