import json

import pytest

from support.servers import free_port, scripted, stop, wait_for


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


@pytest.mark.e2e
def test_a_replicas_facts_are_read_again_when_it_is_back(cli):
    def pages(slots):
        props = json.dumps({"total_slots": slots, "build_info": "b1"}).encode()
        return {"/metrics": (200, b"llamacpp:requests_processing 0\n"), "/health": (200, b"{}"), "/props": (200, props)}

    with scripted(**pages(8)) as server:
        process = cli.start(f"watch --replica {server.url} --json")
        for state in (pages(8), {"/metrics": (503, b""), "/health": (503, b"")}, pages(2)):
            server.pages = seen = Counted(state)
            wait_for(lambda seen=seen: seen.asked.count("/metrics") >= 4)
        stop(cli, process)
    assert cli.sql("SELECT text FROM events WHERE code = 'config_changed'") == [{"text": "slots from 8 to 2"}]


class Counted(dict):
    def __init__(self, pages):
        super().__init__(pages)
        self.asked = []

    def get(self, path, default):
        self.asked.append(path)
        return super().get(path, default)
