#!/bin/sh
# One model split over both machines, against two copies, each through a restart of one machine. Simulated.
set -eu
addresses=$(mktemp)

through_a_restart() {
    name=$1
    shift
    : > "$addresses"
    tidegauge sim gb10 --port 0 --json --fail-timeout 2s --fault death:0@6s+4s "$@" > "$addresses" &
    simulator=$!
    trap 'kill $simulator' EXIT
    until [ -s "$addresses" ]; do kill -0 $simulator; sleep 0.1; done
    target=$(cut -d '"' -f 4 "$addresses")
    tidegauge run synthetic --target "$target" --users 16 --duration 13s --name "$name" > /dev/null
    trap - EXIT
    kill $simulator
    wait $simulator
}

# Split, the two machines act as one faster copy, which stops when either does.
through_a_restart split --replicas 1 --max-sequences 16 --speed 24
through_a_restart two-copies --replicas 2 --speed 20
rm "$addresses"
tidegauge compare split two-copies
