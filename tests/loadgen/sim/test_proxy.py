"""The simulated proxy against the real one."""

import time

import pytest

from loadgen.sim.host import simulator
from support.servers import nginx, post


@pytest.mark.e2e
def test_the_simulated_proxy_bars_upstreams_as_long_as_nginx_does(cli, program):
    with (
        simulator("gb10", speed=100, fail_timeout_s=3, faults=["death@1s+1s"]) as sim,
        nginx(program("nginx"), cli.folder, sim.replicas, fail_timeout_s=3) as real_port,
    ):
        ports, began = (int(sim.target.rpartition(":")[2]), real_port), time.monotonic()
        failures = {port: [] for port in ports}
        while time.monotonic() - began < 6.5:
            for port in ports:
                if (response := post(port)).status == 502:
                    failures[port].append((time.monotonic(), response.headers["X-Upstream"]))
            time.sleep(0.03)
    simulated, real = failures.values()
    assert real[-1][0] - real[0][0] > 2.5  # though the replicas were back after 1 s
    assert simulated[-1][0] == pytest.approx(real[-1][0], abs=1.2)
    assert simulated[-1][1] == real[-1][1] == "vllm"
