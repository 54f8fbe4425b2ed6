"""A log reads the same inside any envelope."""

import gzip
import json
import subprocess
from datetime import UTC, datetime

import pytest

from support.paths import CAPTURES
from support.rows import T0

ACCESS = (
    '10.0.0.{n} - - [23/Dec/2026:04:26:4{n} +0000] "POST /v1/chat/completions HTTP/1.1" {status} 900 "-" "curl" '
    "rt=1.5 upstream=10.1.0.1:8000"
)
LINES = [
    "/docker-entrypoint.sh: Configuration complete; ready for start up",
    "2026/12/23 04:26:39 [notice] 1#1: start worker processes",
    *(ACCESS.format(n=n, status=status) for n, status in enumerate([200, 200, 500, 200])),
]
STAMP = "2026-12-23T04:26:45.123456789Z"


def docker_json(line):
    pieces = (line[:30], line[30:] + "\n")
    return "\n".join(json.dumps({"log": piece, "stream": "stdout", "time": STAMP}) for piece in pieces)


def journal_json(line):
    entry = {"__REALTIME_TIMESTAMP": str(T0 * 10**6), "_HOSTNAME": "box", "_SYSTEMD_UNIT": "nginx.service"}
    return json.dumps(entry | {"MESSAGE": line})


ENVELOPES = {
    "none": lambda line: line,
    "docker's JSON": docker_json,
    "docker logs -t": lambda line: f"{STAMP} {line}",
    "compose": lambda line: f"proxy-1  | {line}",
    "compose in colour, with times": lambda line: f"\x1b[36mproxy-1  | \x1b[0m{STAMP} {line}",
    "kubectl --prefix": lambda line: f"[pod/proxy-5d9/nginx] {line}",
    "a kubelet's file": lambda line: f"{STAMP} stdout P {line[:30]}\n{STAMP} stdout F {line[30:]}",
    "journalctl": lambda line: f"Dec 23 04:26:45 box nginx[12]: {line}",
    "journalctl -o short-iso": lambda line: f"2026-12-23T04:26:45+0000 box nginx[12]: {line}",
    "journalctl -o json": journal_json,
}


@pytest.mark.parametrize("wrap", ENVELOPES.values(), ids=ENVELOPES)
def test_an_access_log_with_chatter(load, wrap):
    load.write("log", "".join(f"{wrap(line)}\n" for line in LINES))
    assert load("log")["files"][0]["bad"] == 0
    assert load.sql("SELECT epoch(sent_at), http_status, backend FROM requests ORDER BY 1") == [
        (T0 + n - 1.5, status, "10.1.0.1:8000") for n, status in enumerate([200, 200, 500, 200])
    ]


def test_a_damaged_access_line_among_chatter_is_bad_and_not_passed_over(load):
    lines = [*LINES, LINES[-1][:70], LINES[-1]]
    load.write("log", "".join(f"{STAMP} {line}\n" for line in lines))
    (file,) = load("log")["files"]
    assert (file["rows"], file["bad"]) == (5, 1)


def test_one_compose_log_holds_a_proxy_and_two_servers(load):
    def reading(second, waiting):
        at = datetime.fromtimestamp(T0 + second, UTC)
        return (
            f"{at:%Y-%m-%dT%H:%M:%S}Z INFO {at:%m-%d %H:%M:%S} [loggers.py:1] Engine 000: Avg prompt throughput: "
            f"1.0 tokens/s, Running: 2 reqs, Waiting: {waiting} reqs, GPU KV cache usage: 50.0%"
        )

    lines = [f"proxy-1  | {STAMP} {line}" for line in LINES]
    lines += [f"vllm-{n}  | {reading(second, n)}" for second in (0, 10) for n in (1, 2)]
    load.write("log", "\n".join(lines))
    assert load("log")["files"][0]["bad"] == 0
    assert load.sql("SELECT count(*) FROM requests") == [(4,)]
    assert load.sql("SELECT replica, sum(waiting) FROM samples GROUP BY 1 ORDER BY 1") == [("vllm-1", 2), ("vllm-2", 4)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.e2e
def test_a_dash_reads_standard_input(cli, pack):
    (path := cli.folder / "piped").write_bytes(pack((CAPTURES / "files/vllm-server.log").read_bytes()))
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as source:
        assert cli.json("import - --host gb10-a", stdin=source.stdout)["files"][0]["rows"] == 7
    assert cli.sql("SELECT replica, count(*) AS n FROM samples GROUP BY 1") == [{"replica": "gb10-a", "n": 5}]


def test_empty_standard_input_is_refused(cli):
    assert "nothing to import in stdin" in cli.error("import -", stdin=subprocess.DEVNULL)
