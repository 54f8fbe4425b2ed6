"""`tidegauge record` in front of production: stops, restarts and clients that misbehave."""

import asyncio
import configparser
import contextlib
import http.client
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time

import aiohttp
import pytest

from support.paths import BIN, ROOT
from support.processes import wait_for
from support.servers import HELLO, event, free_port, listening, post, recorder, scripted, stop, webhook, words

pytestmark = pytest.mark.e2e
STREAMED = b'{"messages": [], "stream": true}'
PIECES = [event({"content": "a"})] * 10 + [HELLO]
WHOLE = b"".join(PIECES)


def streaming(gap_s):
    return scripted(lambda handler: handler.stream(PIECES, gap_s))


@contextlib.contextmanager
def streaming_load(port, users=8):
    """Gives each reply's body, or its error. Half of the users keep their connections, and none tries again."""
    stopping, replies = threading.Event(), []

    async def ask(keeps_connection):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=not keeps_connection)) as session:
            while not stopping.is_set():
                try:
                    async with session.post(f"http://127.0.0.1:{port}/v1/chat/completions", data=STREAMED) as reply:
                        replies.append(await reply.read())
                except aiohttp.ClientError as error:
                    replies.append(error)
                    await asyncio.sleep(0.1)

    async def everyone():
        await asyncio.gather(*(ask(user % 2) for user in range(users)))

    thread = threading.Thread(target=lambda: asyncio.run(everyone()))
    thread.start()
    try:
        yield replies
    finally:
        stopping.set()
        thread.join()


def until_serving(process):
    assert any("Recording, as run" in line for line in process.stderr)
    return process


def assert_one_whole_history(cli, replies, runs):
    assert set(replies) == {WHOLE}
    assert [(run["name"], run["status"]) for run in cli.runs()] == [("production", "finished")] * runs
    assert cli.json("report production")["outcomes"] == {"ok": len(replies)}
    assert cli.sql("SELECT count(DISTINCT run_id) AS runs FROM requests") == [{"runs": runs}]


def test_ten_restarts_under_streaming_load_fail_no_request_and_lose_none(cli):
    with streaming(0.05) as server:
        port = free_port()
        command = f"record --target {server.url} --port {port} --name production"
        process = until_serving(cli.start(command))
        with streaming_load(port) as replies:
            for _ in range(10):
                replaced, process = process, until_serving(cli.start(command))
                assert "taken over the port" in cli.finish(replaced).err
        process.terminate()
        cli.finish(process)
    assert len(replies) == len(server.seen) > 100
    assert_one_whole_history(cli, replies, runs=11)
    assert cli.json("postmortem production")["incidents"] == []


def test_a_successor_that_cannot_start_or_records_something_else_leaves_the_port_alone(cli):
    with scripted() as server:
        process, port = recorder(cli, server.url, "--name production")
        cli.journalled('"running"')
        wait_for(lambda: post(port).read())
        assert "--slo-window" in cli.error(f"record --target {server.url} --port {port} --slo-window 0")
        assert "Another recording" in cli.error(f"record --target http://127.0.0.1:{free_port()} --port {port}")
        assert post(port).read() == HELLO
        assert stop(cli, process)["outcomes"] == {"ok": 2}
    assert len(cli.runs()) == 1


def unit(name):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string((ROOT / "examples" / name).read_text().replace("\\\n", ""))
    return parser


def test_systemd_accepts_the_units(program, tmp_path):
    for example in (ROOT / "examples").glob("tidegauge-*.*"):
        (tmp_path / example.name).write_text(example.read_text().replace("/opt/tidegauge/.venv/bin", str(BIN)))
    checked = subprocess.run([program("systemd-analyze"), "verify", *tmp_path.iterdir()], capture_output=True)
    assert (checked.returncode, checked.stderr) == (0, b"")


def service_command(cli, target):
    line = unit("tidegauge-record.service")["Service"]["ExecStart"].replace("${TARGET}", target)
    return shlex.split(
        line.replace("/opt/tidegauge/.venv/bin", str(BIN)).replace("/var/lib/tidegauge", str(cli.folder))
    )


def test_the_units_command_serves_on_the_socket_that_systemd_gives_it(cli, program):
    with scripted() as server, webhook() as hook:
        port, activate = free_port(), program("systemd-socket-activate")
        flags = f"--listen 127.0.0.1:{port} --setenv WEBHOOK_URL={hook.url}"
        process = cli.start(flags, *service_command(cli, server.url), program=activate)
        wait_for(lambda: listening(port))
        assert post(port).read() == HELLO
        process.terminate()
        assert f"http://127.0.0.1:{port}" in cli.finish(process).err
    assert cli.json("report production")["outcomes"] == {"ok": 1}


# As systemd starts a service: the socket is descriptor 3, and the variables name the process that it is meant for.
ON_A_HELD_SOCKET = """import os, sys
os.dup2(int(sys.argv[1]), 3)
os.execve(sys.argv[2], sys.argv[2:], os.environ | {"LISTEN_FDS": "1", "LISTEN_PID": str(os.getpid())})"""


def test_while_the_socket_is_held_a_stop_and_then_a_start_refuse_no_client(cli):
    with streaming(0.05) as server, webhook() as hook, socket.create_server(("127.0.0.1", 0)) as held:

        def start():
            arguments = ("-c", ON_A_HELD_SOCKET, held.fileno(), *service_command(cli, server.url))
            options = {"pass_fds": [held.fileno()], "env": {"WEBHOOK_URL": hook.url}}
            return until_serving(cli.start(*arguments, program=sys.executable, **options))

        process = start()
        with streaming_load(held.getsockname()[1]) as replies:
            for _ in range(3):
                served = len(replies)
                wait_for(lambda served=served: len(replies) > served + 10)
                process.terminate()
                cli.finish(process)
                process = start()
        process.terminate()
        cli.finish(process)
    assert_one_whole_history(cli, replies, runs=4)
    assert hook.heard == []


@pytest.mark.parametrize("flags", ["", "--duration 3s"])
def test_an_open_reply_finishes_at_a_sigterm_and_at_the_end_of_the_duration(cli, flags):
    with streaming(0.4) as server:
        process, port = recorder(cli, server.url, flags)
        with post(port, STREAMED) as reply:
            if not flags:
                process.terminate()
            wait_for(lambda: not listening(port))
            assert reply.read() == WHOLE
        assert json.loads(cli.finish(process).out)["outcomes"] == {"ok": 1}
    assert "1 open request may take" in process.err


def test_a_reply_that_outlasts_the_grace_is_a_failure_of_ours(cli):
    with streaming(1) as server:
        process, port = recorder(cli, server.url, "--grace 1s")
        with post(port, STREAMED) as reply:
            process.terminate()
            with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
                reply.read()
        report = json.loads(cli.finish(process, status=3).out)
    assert (report["outcomes"], report["failed"]) == ({"truncated": 1}, 1)
    postmortem = cli.json("postmortem")
    assert "cut_by_recorder" in postmortem["doubts"] and "It was quiet" not in cli("postmortem").out


def test_a_closed_terminal_does_not_end_a_recording(cli):
    terminal, its_other_end = os.openpty()
    with scripted() as server:
        process, port = recorder(cli, server.url, stderr=its_other_end)
        assert post(port).read() == HELLO
        os.close(its_other_end)
        os.close(terminal)
        process.send_signal(signal.SIGHUP)
        time.sleep(2)  # for the status line to be drawn on the terminal that is gone
        assert post(port).read() == HELLO
        process.terminate()
        assert json.loads(process.communicate(timeout=60)[0])["outcomes"] == {"ok": 2}
    assert process.returncode == 0


@pytest.mark.parametrize(("pieces", "outcome"), [(1_500, "ok"), (8_000, "cancelled")])
def test_a_client_that_stops_reading_is_not_the_servers_failure(cli, pieces, outcome):
    long_reply = [*words(pieces, padding="x" * 4_000), HELLO]
    with scripted(lambda handler: handler.stream(long_reply)) as server, socket.socket() as client:
        process, port = recorder(cli, server.url, "--grace 1s")
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", port))
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(STREAMED)
        client.sendall(head + STREAMED)
        cli.journalled(f'"{outcome}"')
        report = stop(cli, process)
    assert (report["outcomes"], report["unanswered"]) == ({outcome: 1}, 0)
    assert cli.json("postmortem")["incidents"] == []


def test_an_oversized_header_is_refused_without_a_traceback(cli):
    with scripted() as server:
        process, port = recorder(cli, server.url)
        with contextlib.suppress(OSError):  # the refusal may come before the whole header has been sent
            assert post(port, Cookie="c" * 300_000).status == 400
        assert post(port).read() == HELLO
        assert stop(cli, process)["outcomes"] == {"ok": 1}
    assert "ccc" not in process.err


def test_keep_raw_drops_old_rows_while_the_recording_goes_on(cli):
    with scripted() as server:
        process, port = recorder(cli, server.url, "--keep-raw 8s")
        for _ in range(5):
            post(port).read()
        cli.journalled('"ok"', 5)
        wait_for(lambda: not cli.sql("FROM requests"))
        post(port).read()
        assert stop(cli, process)["outcomes"] == {"ok": 1}


def test_a_server_that_closes_its_connection_just_after_a_stream_fails_no_client(cli):
    def as_llama_cpp_does(handler):
        handler.stream([HELLO])
        time.sleep(0.2)
        handler.close_connection = True

    with scripted(as_llama_cpp_does) as server:
        record, port = recorder(cli, server.url)
        assert [b"Hello" in post(port).read() for _ in range(5)] == [True] * 5
        assert stop(cli, record)["failed"] == 0
