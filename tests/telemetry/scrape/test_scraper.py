import json

import pytest

from support.servers import free_port


@pytest.mark.e2e
def test_watch_reads_replicas_hosts_and_stats_and_warns_of_a_proxy(cli, gb10, fpga):
    urls = f"--replica {gb10.replicas[0]}/metrics --replica {gb10.target} --node {gb10.nodes[0]} --target {fpga}"
    result = cli(f"watch {urls} --replica http://127.0.0.1:{free_port()} --duration 2.5s --json")
    report = json.loads(result.out)
    assert "is a proxy" in result.err
    assert [row["replica"] for row in report["replicas"]["each"]] == [gb10.replicas[0][7:]]
    assert (report["run"]["simulated"], report["server_totals"]["source"]) == (
        True,
        "between its first and last stats frames",
    )
    assert cli.sql("SELECT max(memory_total_bytes) AS b, count(running) FILTER (NOT healthy) AS n FROM samples") == [
        {"b": 128 << 30, "n": 0}
    ]
