"""`tidegauge record`, from the installed command."""

import asyncio
import contextlib
import http.client
import json
import resource
import time

import aiohttp
import pytest

from loadgen.sim.host import simulator
from support.processes import wait_for
from support.servers import HELLO, event, listening, post, recorder, scripted, stop, words


@pytest.mark.e2e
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


@pytest.mark.e2e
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


@pytest.mark.e2e
def test_record_keeps_the_connections_that_a_dead_server_refuses(cli):
    async def refusal(port):
        async with aiohttp.ClientSession() as session:
            with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
                await session.ws_connect(f"ws://127.0.0.1:{port}")
        return refused.value.status

    with simulator("fpga", max_clients=0) as sim:
        process, port = recorder(cli, sim.target)
        assert asyncio.run(refusal(port)) == 503
    assert asyncio.run(refusal(port)) == 502
    assert stop(cli, process)["by_kind"]["connect"]["outcomes"] == {"http_error": 1, "connect_error": 1}


@pytest.mark.e2e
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


@pytest.mark.e2e
def test_a_client_that_gives_up_on_silence_is_a_failure_and_one_that_stops_a_reply_is_not(cli):
    scripts = iter(
        [
            lambda h: h.stream([HELLO]),
            lambda h: h.server.closing.wait(9),
            lambda h: h.stream([b": headers, and then nothing\n\n"], gap_s=9),
            lambda h: h.stream(words(90), gap_s=0.1),
        ]
    )
    with scripted(lambda handler: next(scripts)(handler)) as server:
        process, port = recorder(cli, server.url)
        post(port).read()
        for _ in range(3):
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as client:
                client.request("POST", "/v1/chat/completions", b'{"messages": [], "stream": true}')
                time.sleep(2.5)
        cli.journalled('"cancelled"', 3)
        report = stop(cli, process)
    assert (report["outcomes"], report["unanswered"]) == ({"ok": 1, "cancelled": 3}, 2)
    assert [row["unanswered"] for row in cli.sql("FROM requests ORDER BY sent_at")] == [None, True, True, False]


@pytest.mark.e2e
def test_odd_and_long_headers_pass_and_recording_goes_on(cli):
    def answer(handler):
        whole = b'{"choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}]}'
        handler.answer(200, whole, [("X-Upstream", "caf\xe9:80"), ("Set-Cookie", "c" * 20_000)])

    with scripted(answer) as server:
        process, port = recorder(cli, server.url, "--keep-addresses")
        for headers in ({"X-Forwarded-For": "caf\xe9"}, {"Authorization": "a" * 20_000}, {}):
            response = post(port, **headers)
            assert (response.status, len(response.headers["Set-Cookie"]), bool(response.read())) == (200, 20_000, True)
        assert stop(cli, process)["outcomes"] == {"ok": 3}
    assert len(server.seen[1]["headers"]["Authorization"]) == 20_000


@pytest.mark.e2e
def test_a_long_prompt_is_hashed_and_an_unknown_post_is_told(cli):
    with scripted() as server:
        process, port = recorder(cli, server.url)
        post(port, json.dumps({"messages": [{"role": "user", "content": "word " * 500_000}]}).encode()).read()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/infill?key=secret", b"{}")
            assert connection.getresponse().status == 404
        report = stop(cli, process)
    assert len(cli.sql("FROM requests")[0]["prefix_hashes"]) > 3000
    assert report["notes"][-1:] == ["1 POST to /infill could not be read, and 1 of them failed. The figures lack them."]
    assert ("/infill" in process.err, "unread_failures" in cli.json("postmortem")["doubts"]) == (True, True)


@pytest.mark.e2e
def test_an_empty_chat_reply_is_a_failure_on_a_path_without_v1(cli):
    path = "/api/v3/chat/completions"
    with scripted(lambda handler: handler.stream([event({"role": "assistant"})]), path=path) as server:
        process, port = recorder(cli, server.url)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", path, b"{}")
            connection.getresponse().read()
        assert stop(cli, process, status=(0, 3))["outcomes"] == {"empty": 1}
