"""A real llama-server behind a real nginx."""

import contextlib
import urllib.request

import pytest

from support.processes import wait_for
from support.servers import free_port, nginx, running
from telemetry.scrape.page import read_signals
from telemetry.signals import OUTPUT_TOKENS


def page(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url) as response:
        return response.read().decode()


@pytest.mark.e2e
def test_stored_tokens_equal_the_servers_own_counter(cli, program, model_file):
    port = free_port()
    server = f"http://127.0.0.1:{port}"
    options = f"--host 127.0.0.1 --port {port} -c 4096 -np 2 -t 1 --metrics".split()
    with running([program("llama-server"), "-m", model_file, *options], port):
        wait_for(lambda: page(f"{server}/health"))
        with nginx(program("nginx"), cli.folder, [server]) as front:
            load = f"--users 2 --requests 4 --prompt-tokens 100 --output-tokens 12 --replica {server}"
            report = cli.json(f"run synthetic --target http://127.0.0.1:{front} {load}")
        counted = read_signals(page(f"{server}/metrics"))[OUTPUT_TOKENS]
    assert report["outcomes"] == {"ok": 4}
    assert report["output_tokens"] == counted == 48
    rows = cli.sql("SELECT prompt_tokens, backend FROM requests")
    assert all(95 <= row["prompt_tokens"] <= 105 and row["backend"] == f"127.0.0.1:{port}" for row in rows)
    assert [replica["replica"] for replica in report["replicas"]["each"]] == [f"127.0.0.1:{port}"]
