#!/bin/sh
# One model split over both machines, against two copies, each through a restart of one machine. Simulated.
set -eu
port="${PORT:-8100}"

through_a_restart() {
    name=$1
    shift
    tidegauge sim gb10 --port "$port" --fail-timeout 2s --fault death:0@6s+4s "$@" > /dev/null &
    simulator=$!
    trap 'kill $simulator' EXIT
    sleep 2
    tidegauge run synthetic --target "http://127.0.0.1:$port" --users 16 --duration 13s --name "$name" > /dev/null
    trap - EXIT
    kill $simulator
    wait $simulator
}

# Split, the two machines act as one faster copy, which stops when either does.
through_a_restart split --replicas 1 --max-sequences 16 --speed 24
through_a_restart two-copies --replicas 2 --speed 20
tidegauge compare split two-copies
