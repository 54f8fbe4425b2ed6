"""Scraping, recording, and the simulated proxy against the real one."""

import asyncio
import csv
import json
import resource
import signal
import time
import urllib.error
import urllib.request

import aiohttp
import pytest

from loadgen.sim.host import simulator
from reports.postmortem.inquiry import investigate
from support.paths import CAPTURES
from support.processes import wait_for
from support.rows import T0, plant
from support.servers import HELLO, event, free_port, listening, nginx, scripted
from telemetry.figures.replicas import replicas
from telemetry.figures.scope import Scope
from telemetry.records import Sample
from telemetry.scrape.vocabulary import read_metrics
from telemetry.store.access import writing


def test_vllm_and_llama_cpp_share_one_vocabulary():
    page = (CAPTURES / "openai/vllm-metrics-busy.prom").read_text()
    values = read_metrics(page)
    names = (
        "running",
        "waiting",
        "output_tokens_total",
        "prefix_hits_total",
        "accepted_tokens_total",
        "requests_total",
    )
    assert [values[name] for name in names] == [11, 2, 596, 256, 82, 31]
    assert (
        read_metrics(page.replace("vllm:kv_cache", "vllm:gpu_cache").replace("vllm:prefix", "vllm:gpu_prefix"))
        == values
    )
    llama = read_metrics((CAPTURES / "openai/llamacpp-metrics-after.prom").read_text())
    assert llama == {"running": 0, "waiting": 0, "prompt_tokens_total": 525, "output_tokens_total": 292}


def test_a_restart_makes_no_spike_and_a_failed_scrape_is_no_zero(db):
    def reading(second, replica, tokens, started):
        return Sample(T0 + second, replica, process_started_s=started, output_tokens_total=tokens)

    gappy = [Sample(T0 + n, "a", error="timeout") if 20 < n < 60 else reading(n, "a", 10 * n, 1) for n in range(101)]
    restarted = [
        reading(n, "b", 5000 + 30 * n, 1) if n <= 50 else reading(n, "b", 30 * (n - 51), 99) for n in range(101)
    ]
    plant(db, samples=gappy + restarted)
    found = replicas(db, Scope(("run",)), None)
    assert [(row["output_tokens_per_s"], row["restarts"]) for row in found["each"]] == [(10, 0), (29.7, 1)]
    assert (found["sum"]["output_tokens_per_s"], found["proxied"]) == (39.7, [])


def test_the_captured_scrapes_through_a_proxy_are_never_one_replica(db):
    rows = csv.DictReader((CAPTURES / "openai/vllm-scrapes-through-proxy.csv").read_text().splitlines())
    names = ("unix_time", "process_start_time_seconds", "vllm:generation_tokens_total")
    readings = ([float(row[name]) for name in names] for row in rows)
    run = plant(
        db, samples=[Sample(ts, "p", process_started_s=start, output_tokens_total=n) for ts, start, n in readings]
    )
    found = replicas(db, Scope(("run",)), None)
    assert (found["each"], found["proxied"]) == ([], ["p"])
    assert [incident[0].code for incident in investigate(db, [run], Scope(("run",))).incidents] == ["mixed_counters"]


def test_watch_reads_replicas_hosts_and_stats_and_warns_of_a_proxy(cli, gb10, fpga):
    urls = (
        f"--replica {gb10['replicas'][0]}/metrics --replica {gb10['target']} --node {gb10['nodes'][0]} --target {fpga}"
    )
    result = cli(f"watch {urls} --replica http://127.0.0.1:{free_port()} --duration 2.5s --json")
    report = json.loads(result.out)
    assert "is a proxy" in result.err
    assert [row["replica"] for row in report["replicas"]["each"]] == [gb10["replicas"][0][7:]]
    assert (report["run"]["simulated"], report["server_totals"]["source"]) == (
        True,
        "between its first and last stats frames",
    )
    assert cli.sql("SELECT max(memory_total_bytes) AS b, count(running) FILTER (NOT healthy) AS n FROM samples") == [
        {"b": 128 << 30, "n": 0}
    ]


def test_backends_come_from_nginxs_log_by_request_id(cli, gb10, program):
    with nginx(program("nginx"), cli.folder, gb10["replicas"]) as port:
        cli(f"run synthetic --target http://127.0.0.1:{port} --users 4 --requests 12 --output-tokens 9 --name load")
    from_header = cli.sql("SELECT request_id, backend FROM requests ORDER BY 1")
    with writing(cli.store) as db:
        db.execute("UPDATE requests SET backend = NULL")
    cli("import access.log --into load")
    assert cli.sql("SELECT request_id, backend FROM requests ORDER BY 1") == from_header
    assert len({row["backend"] for row in from_header}) == 2


def recorder(cli, target, flags="", **options):
    port = free_port()
    process = cli.start(f"record --target {target} --port {port} --json {flags}", **options)
    wait_for(lambda: listening(port))
    return process, port


def stop(cli, process, status=0):
    process.send_signal(signal.SIGINT)
    return json.loads(cli.finish(process, status).out or "null")


def post(port, body=b'{"messages": [{"role": "user", "content": "my secret"}], "max_tokens": 1}', **headers):
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/chat/completions", body, headers)
    try:
        return urllib.request.urlopen(request, timeout=20)
    except urllib.error.HTTPError as error:
        return error


def test_record_passes_http_through_unchanged_and_keeps_no_text_or_address(cli):
    scripts = iter(
        [
            lambda h: h.stream([event({"content": "first"}), HELLO], gap_s=1),
            lambda h: h.answer(400, b'{"error": "bad: my secret"}'),
            lambda h: h.stream([event({"content": "a"})], end=False),
            lambda h: h.stream([event({"content": "a"})], gap_s=30),
        ]
    )
    with scripted(lambda handler: next(scripts)(handler)) as server:
        process, port = recorder(cli, server.url)
        response = post(port, **{"X-Forwarded-For": "203.0.113.9", "Authorization": "Bearer secret"})
        first, began = response.read1(), time.monotonic()
        assert first + response.read() == event({"content": "first"}) + HELLO
        assert time.monotonic() - began > 0.5  # the first event did not wait for the rest
        assert post(port).read() == b'{"error": "bad: my secret"}'
        with pytest.raises(Exception, match="IncompleteRead"):
            post(port).read()
        with post(port) as left_early:
            left_early.read1()
    wait_for(lambda: not listening(server.server_port))
    assert post(port).status == 502
    assert server.seen[0]["headers"]["X-Forwarded-For"] == "203.0.113.9"
    report = stop(cli, process)
    assert report["outcomes"] == {"ok": 1, "http_error": 1, "truncated": 1, "cancelled": 1, "connect_error": 1}
    assert report["busiest_half_hour"]["visitors"] == 2
    assert not any(text in cli("export").out for text in ("secret", "203.0.113", "Hello"))


def test_record_sees_what_the_visitors_saw_and_passes_on_a_close(cli, fpga):
    process, port = recorder(cli, fpga, "--name day --keep-text")
    (cli.folder / "s.toml").write_text('[[mix]]\nkind="chat"\nkey_gap_s=0.05\nthink_s=0.1\nlurker_share=0')
    sent = cli.json(f"run s.toml --target ws://127.0.0.1:{port} --users 5 --duration 2s")

    async def close_code():
        async with aiohttp.ClientSession() as session, session.ws_connect(f"ws://127.0.0.1:{port}") as socket:
            await socket.send_str("[]")
            async for _ in socket:
                pass
            return socket.close_code

    assert asyncio.run(close_code()) == 1011
    seen = stop(cli, process)
    assert (seen["outcomes"], seen["output_tokens"]) == (sent["outcomes"], sent["output_tokens"])
    assert (seen["typing"] or {}).get("blits") == (sent["typing"] or {}).get("blits")
    assert cli.sql("SELECT count(prompt) AS n FROM requests") == [{"n": seen["requests"]}]


def test_record_keeps_the_connections_that_a_dead_server_refuses(cli):
    async def refusal(port):
        async with aiohttp.ClientSession() as session:
            with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
                await session.ws_connect(f"ws://127.0.0.1:{port}")
        return refused.value.status

    with simulator("fpga", max_clients=0) as sim:
        process, port = recorder(cli, sim["target"])
        assert asyncio.run(refusal(port)) == 503
    assert asyncio.run(refusal(port)) == 502
    assert stop(cli, process)["by_kind"]["connect"]["outcomes"] == {"http_error": 1, "connect_error": 1}


def test_traffic_flows_when_the_recorders_disk_is_full(cli):
    with scripted() as server:
        process, port = recorder(cli, server.url)
        cli.journalled('"running"')
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
        for _ in range(30):
            assert post(port).read() == HELLO
            time.sleep(0.03)
    stop(cli, process, status=3)
    assert "Traffic still flows" in process.err
    assert cli.runs()[0]["status"] == "interrupted"


def test_the_simulated_proxy_bars_upstreams_as_long_as_nginx_does(cli, program):
    with (
        simulator("gb10", speed=100, fail_timeout_s=3, faults=["death@1s+1s"]) as sim,
        nginx(program("nginx"), cli.folder, sim["replicas"], fail_timeout_s=3) as real_port,
    ):
        ports, began = (int(sim["target"].rpartition(":")[2]), real_port), time.monotonic()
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
