"""`tidegauge run synthetic`, through real Locust processes."""

import itertools
import json
import os
import pty
import resource
import signal
import socket
import ssl
import struct
import time

import pytest
import trustme

import tidegauge
from loadgen.sim.host import simulator
from support.processes import all_gone, children
from support.servers import HELLO, event, free_port, nginx, scripted


def run(url, flags="--users 1 --requests 1"):
    return f"run synthetic --target {url} {flags}"


@pytest.fixture
def authority(tmp_path):
    made = trustme.CA()
    made.cert_pem.write_to_path(tmp_path / "ca.pem")
    made.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")


@pytest.mark.e2e
def test_https_keep_alive_key_headers_and_body_from_a_folder_with_clashing_names(cli, authority):
    for name in ("telemetry", "loadgen"):
        (cli.folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cli.folder / "server.pem")
    with scripted(tls=context) as server:
        assert "--ca-cert" in cli.error(run(server.url), status=3)
        report = cli.json(
            run(
                f"{server.url}/v1", "--users 2 --requests 21 --ca-cert ca.pem --tag a=b --seed 7 --prompt-tokens 90000"
            ),
            *("--header", "X-Team: ${TEAM}", "--header", "X-Plain: plain-secret"),
            *("--extra-body", '{"top_k": 3, "ignore_eos": null, "user": [{"token": "body-secret"}]}'),
            env={"TIDEGAUGE_API_KEY": "sk-very-secret", "TEAM": "team-secret"},
        )
    assert (report["outcomes"], report["output_tokens"], report["peak_connections"]) == ({"ok": 21}, 42, 2)
    assert (report["run"]["tags"], report["run"]["seed"], report["run"]["model"]) == ({"a": "b"}, 7, "scripted")
    assert (len(server.seen), len({seen["peer"] for seen in server.seen})) == (21, 2)
    headers, body = server.seen[0]["headers"], server.seen[0]["body"]
    assert (headers["Authorization"], headers["X-Team"]) == ("Bearer sk-very-secret", "team-secret")
    assert (body["top_k"], "ignore_eos" in body) == (3, False)
    stored = {row["request_id"] for row in cli.sql("SELECT request_id FROM requests")}
    assert stored == {seen["headers"]["X-Request-Id"] for seen in server.seen}
    assert "-secret" not in json.dumps(report)
    assert b"-secret" not in cli.store.read_bytes()


@pytest.mark.e2e
def test_wss_through_nginx_stores_batches_and_connections(cli, fpga, program, authority):
    tls = "ssl; ssl_certificate server.pem; ssl_certificate_key server.pem"
    upgrade = "proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;"
    with nginx(program("nginx"), cli.folder, [fpga], listen=tls, location=upgrade) as port:
        report = cli.json(run(f"wss://127.0.0.1:{port}", "--users 40 --requests 400 --ca-cert ca.pem --workers 2"))
    assert (report["outcomes"], report["output_tokens"], report["peak_connections"]) == ({"ok": 400}, 40_000, 40)
    assert cli.sql("SELECT max(infer_ms) AS most FROM requests") == [{"most": 75.12}]
    assert cli.sql("SELECT count(closed_at) AS closed FROM connections") == [{"closed": 40}]
    assert report["run"]["simulated"]


@pytest.mark.e2e
def test_a_dead_board_is_empty_when_streamed_and_a_timeout_when_batched(cli):
    with simulator("fpga", faults=["dead-board@0s+1h"]) as sim:
        assert cli.json(run(sim.target), status=3)["outcomes"] == {"empty": 1}
        assert "timeout" in cli.json(run(sim.target, "--users 30 --requests 30 --timeout 1"), status=3)["outcomes"]


@pytest.mark.alone
@pytest.mark.e2e
def test_refused_visitors_and_late_replies_to_a_repeated_prompt_are_failures(cli):
    with simulator("fpga", max_clients=1) as sim:
        report = cli.json(f"run chat --target {sim.target} --users 3 --duration 1s --grace 0 --seed 1", status=3)
    assert report["by_kind"]["connect"]["outcomes"] == {"http_error": 2}
    (cli.folder / "s.toml").write_text('[[mix]]\nkind = "synthetic"\nprompts = ["again"]')
    with simulator("fpga", chars_per_s=150) as sim:  # 0.67 s a reply
        report = cli.json(f"run s.toml --target {sim.target} --users 1 --requests 3 --timeout 0.4", status=3)
    assert report["outcomes"] == {"timeout": 3}


@pytest.mark.e2e
def test_every_way_of_failing_gets_its_outcome(cli):
    def reset(handler):
        handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        os.close(handler.connection.detach())

    token = event({"content": "a"})
    scripts = [
        ("connect_error", reset),
        ("connect_error", lambda h: h.wfile.write(b"SSH-2.0-server\r\n")),
        ("http_error", lambda h: h.answer(500, b'{"error": {"message": "bad key sk-very-secret"}}')),
        ("stream_error", lambda h: h.stream([token, b'data: {"error": "boom"}\n\n'])),
        ("stream_error", lambda h: h.stream(itertools.repeat(b"data: " + b"x" * 65536, 2000))),
        ("truncated", lambda h: h.stream([HELLO], end=False)),
        ("empty", lambda h: h.stream([b"data: [DONE]\n\n"])),
        ("timeout", lambda h: h.stream([token], gap_s=30)),
        ("timeout", lambda h: h.stream(itertools.repeat(b": drip\n\n", 200), gap_s=0.1)),
        ("ok", lambda h: h.stream([HELLO + b"data: [DONE]\n\n"], gap_s=30)),
        ("ok", lambda h: h.stream([token] * 7 + [HELLO], gap_s=0.2)),
        ("ok", lambda h: (h.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + HELLO), h.connection.shutdown(socket.SHUT_WR))),
    ]
    remaining = iter(scripts)
    with scripted(lambda handler: next(remaining)[1](handler)) as server:
        flags = f"--users 1 --requests {len(scripts)} --timeout 1 --max-time 3"
        cli(run(server.url, flags), env={"TIDEGAUGE_API_KEY": "sk-very-secret"})
    rows = cli.sql("SELECT outcome, error FROM requests ORDER BY sent_at")
    assert [row["outcome"] for row in rows] == [outcome for outcome, _ in scripts]
    assert rows[2]["error"] == "bad key [secret]"


@pytest.mark.e2e
def test_a_server_that_closes_each_connection_unannounced_gets_each_request_once(cli):
    def close_after(handler):
        handler.stream([HELLO])
        handler.close_connection = True

    with scripted(close_after) as server:
        assert cli.json(run(server.url, "--users 2 --requests 60"))["outcomes"] == {"ok": 60}
    assert len(server.seen) == 60


@pytest.mark.alone
@pytest.mark.e2e
def test_many_streams_at_once_keep_their_own_timing(cli):
    """Past 64 connections, streams are read in batches."""
    paused = [event({"content": "a"}), b": wait\n\n", event({"content": "b"}), HELLO]
    with scripted(lambda handler: handler.stream(paused, gap_s=0.3)) as server:
        report = cli.json(run(server.url, "--users 90 --requests 180 --keep-text"))
    assert (report["outcomes"], report["peak_connections"]) == ({"ok": 180}, 90)
    assert cli.sql("SELECT DISTINCT reply FROM requests") == [{"reply": "abHello!"}]
    assert 550 < report["max_gap_ms"]["p50"] < 850


@pytest.mark.alone
@pytest.mark.e2e
def test_a_full_fpga_server_refuses_and_users_follow_their_stages(cli):
    stages = "".join(f'[[stages]]\nduration = "{s}s"\nusers = {n}\n' for s, n in ((1.5, 3), (2, 1)))
    (cli.folder / "s.toml").write_text(f'[[mix]]\nkind = "synthetic"\n{stages}')
    with simulator("fpga", max_clients=2) as sim:
        report = cli.json(f"run s.toml --target {sim.target}")
    assert (report["peak_connections"], report["errors"][0]["http_status"]) == (2, 503)
    late = tidegauge.report(store=cli.store, since="+2.8s")
    assert (
        late["peak_in_flight"]
        == 1
        == len(cli.sql(f"SELECT DISTINCT visitor FROM requests WHERE sent_at >= '{late['start']}'"))
    )


@pytest.mark.e2e
def test_open_load_keeps_arriving_while_the_server_freezes(cli):
    """wrk2's experiment: a closed loop would send one slow request, and its percentiles would hide the freeze."""
    began = []

    def freezing(handler):
        began.append(time.monotonic())
        if 1 <= began[-1] - began[0] < 2.4:
            time.sleep(began[0] + 2.4 - began[-1])
        handler.stream([HELLO])

    with scripted(freezing) as server:
        report = cli.json(run(server.url, "--rate 50 --arrivals constant --duration 4s"))
    assert report["outcomes"] == {"ok": 200}
    assert report["latency_ms"]["p50"] < 500 < 1000 < report["latency_ms"]["p95"]
    assert report["peak_in_flight"] > 55


@pytest.mark.alone
@pytest.mark.e2e
def test_a_hung_server_is_cut_after_the_grace_and_fails_its_slo(cli):
    with scripted(lambda handler: handler.stream([b": hi\n\n"], gap_s=60)) as server:
        report = cli.json(run(server.url, "--users 2 --duration 1s --grace 1s --slo ttft.p95<1s"), status=1)
    assert (report["outcomes"], report["slos"][0]["open_past_limit"]) == ({"cancelled": 2}, 2)


@pytest.mark.alone
@pytest.mark.e2e
def test_slo_exit_codes_and_warm_up(cli, gb10):
    report = cli.json(run(gb10.target, "--users 2 --duration 2s --warmup 1s --output-tokens 20 --name first"))
    assert 0 < report["requests"] < cli.runs()[0]["requests"]
    assert "PASS" in cli("report first --slo latency.p95<30s --slo errors<5%").out
    assert "FAIL" in cli("report --slo latency.p50<1ms", status=1).out
    assert "Did you mean 'first'" in cli.error("report frist")


@pytest.mark.e2e
def test_the_store_can_be_read_during_a_run_and_ctrl_c_gives_a_report(cli, gb10):
    process = cli.start(run(gb10.target, "--users 2 --duration 100s --output-tokens 20 --json"))
    cli.journalled('"requests":[')
    assert cli.json("runs")[0]["status"] == "running"
    assert cli.json("sql", "SELECT count(*) > 0 AS any_yet FROM requests") == [{"any_yet": True}]
    assert len(cli("export").out.splitlines()) > 1
    assert "in flight" in process.stderr.readline()
    family = children(process).values()
    process.send_signal(signal.SIGINT)
    report = json.loads(cli.finish(process).out)
    assert (report["run"]["status"], list(report["outcomes"])) == ("stopped", ["ok"])
    assert cli.sql("SELECT count(DISTINCT request_id) AS n FROM requests") == [{"n": report["requests"]}]
    assert all_gone(family)


@pytest.mark.e2e
def test_a_terminal_gets_the_live_panel(cli, gb10):
    ours, theirs = pty.openpty()
    process = cli.start(run(gb10.target, "--users 2 --duration 2s"), stderr=theirs, env={"TERM": "xterm"})
    process.communicate()
    shown = os.read(ours, 1 << 16).decode(errors="replace")
    assert "last 30 s" in shown
    assert "p99" in shown


@pytest.mark.e2e
def test_a_starved_worker_is_reported_as_the_limit(cli, gb10):
    process = cli.start(run(gb10.target, "--rate 40 --duration 3s --output-tokens 5 --slo latency.p99<60s"))
    cli.journalled('"requests":[')
    worker = children(process)["tidegauge.swarm worker w0"]
    worker.suspend()
    time.sleep(1)
    worker.resume()
    assert "Generator-limited" in cli.finish(process, 3).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--users 1 --requests 1 --slo tftt.p95<1s", "Did you mean 'ttft'"),
        ("--users 1 --requests 1 --slo synthetc:errors<1%", "Did you mean 'synthetic'"),
        ("--users 1 --requests 1 --slo ttft.p95<500", "needs a unit"),
        ("--users 1 --requests 1 --model simulated-gb1", "Did you mean 'simulated-gb10'"),
        ("--users 1 --rate 1 --requests 1", "not both"),
        ("--users 1", "--duration"),
        ("--rate nan --duration 1s", "--rate"),
        ("--users 1 --duration soon", "--duration"),
        ("--users 1 --requests 1 --header X:${UNSET_NAME}", "UNSET_NAME"),
        ("--users 1 --requests 1 --store no/such/folder.duckdb", "does not exist"),
    ],
)
def test_bad_flags(cli, gb10, flags, message):
    assert message in cli.here(run(gb10.target, flags), status=2).err


def test_wrong_targets(cli, gb10, fpga):
    for url, status, message in (
        (f"http://127.0.0.1:{free_port()}", 3, "connection refused"),
        (gb10.target.replace("http", "ws"), 3, "use http://"),
        (fpga.replace("ws", "http"), 3, "use ws://"),
        ("http://me:hunter2@127.0.0.1:1", 2, "holds a password"),
    ):
        said = cli.here(run(url), status=status).err
        assert message in said
        assert "hunter2" not in said
    assert not cli.store.exists()


@pytest.mark.parametrize(
    "pages", [{}, {"/v1/models": (401, b"")}], ids=["found by the first requests", "found at once"]
)
@pytest.mark.e2e
def test_a_wrong_key(cli, pages):
    with scripted(lambda handler: handler.answer(401, b"no"), **pages) as server:
        assert "TIDEGAUGE_API_KEY" in cli.error(run(server.url, "--users 1 --duration 100s"))


@pytest.mark.e2e
def test_the_open_file_limit_is_raised_or_explained(cli, fpga):
    def limit(hard):
        return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, hard))

    assert cli.json(run(fpga, "--users 150 --requests 300"), preexec_fn=limit(1000))["outcomes"] == {"ok": 300}
    assert "ulimit -n" in cli.error(run(fpga, "--users 150 --requests 300"), preexec_fn=limit(100))


@pytest.mark.e2e
def test_a_run_in_which_most_requests_fail_is_no_pass_whatever_its_slo_allows(cli):
    numbers = itertools.count()
    with scripted(lambda h: h.answer(500, b"no") if next(numbers) % 3 else h.stream([HELLO])) as server:
        shown = cli(run(server.url, "--users 1 --requests 3 --slo errors<90%"), status=3).out
    assert "Most requests failed or hung" in shown
