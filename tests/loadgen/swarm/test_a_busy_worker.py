"""A real worker with so many tokens that it reads its streams seldom."""

import itertools
import ssl
import statistics
import time

import pytest
import trustme

from loadgen.sim.host import simulator
from support.servers import event, scripted, words
from telemetry.wire.apis import APIS

pytestmark = [pytest.mark.e2e, pytest.mark.alone]
GAP_S, TOKENS, STALL_S = 0.02, 100, 0.5
WORDS = words(TOKENS)
BUSY = f"--rate 70 --arrivals constant --duration 5s --output-tokens {TOKENS}"


def noting(sent_s):
    """Each fifth reply stalls, and each seventh stops short. `sent_s` gets the times of a reply's tokens."""
    numbers = itertools.count()

    def script(handler):
        number, times_s = next(numbers), sent_s.setdefault(handler.headers["X-Request-Id"], [])

        def pieces():
            time.sleep(0.3)
            for place in range(TOKENS - 30 * (number % 7 == 6)):
                time.sleep(STALL_S if number % 5 == 0 and place == 10 + number % 50 else 0)
                times_s.append(time.monotonic())
                yield WORDS[place]
            yield event({}, "stop")

        handler.stream(pieces(), GAP_S)

    return script


@pytest.mark.parametrize("has_tls", [False, True])
def test_tokens_paces_and_stalls_are_as_the_server_sent_them(cli, has_tls):
    sent_s, authority, tls = {}, trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(cli.folder / "ca.pem")
    with scripted(noting(sent_s), tls if has_tls else None) as server:
        report = cli.json(f"run synthetic --target {server.url} {BUSY}" + " --ca-cert ca.pem" * has_tls)
    pairs = [(row, sent_s[row["request_id"]]) for row in cli.sql("FROM requests")]
    assert [(row["outcome"], row["chunks"]) for row, _ in pairs] == [("ok", len(times_s)) for _, times_s in pairs]
    coarse = [(row, times_s) for row, times_s in pairs if row["gap_doubt_ms"]]
    assert report["generator"]["coarse_gaps"]["replies"] == len(coarse) > len(pairs) / 2
    assert "Gaps between tokens" in cli("report").out

    # The server is Python too, and is now and then held up between noting a time and writing.
    paces = [row["tpot_ms"] / 1000 * (len(times_s) - 1) / (times_s[-1] - times_s[0]) for row, times_s in coarse]
    gaps = [(row["max_gap_ms"] / 1000, max(b - a for a, b in itertools.pairwise(times_s))) for row, times_s in coarse]
    assert statistics.median(abs(share - 1) for share in paces) < 0.005
    assert statistics.median(abs(ours / true - 1) for ours, true in gaps if true > STALL_S) < 0.02
    assert statistics.median(abs(ours - true) for ours, true in gaps if true < STALL_S) < 0.015


def test_a_cancel_keeps_its_own_token_and_a_request_with_tools_is_read_seldom(cli):
    (cli.folder / "users.py").write_text(
        """
from locust import task
from tidegauge import OpenAIUser

TOOLS = [{"type": "function", "function": {"name": "f"}}]

class Busy(OpenAIUser):
    @task(8)
    def plain(self):
        self.chat("hi", kind="plain", max_tokens=100, ignore_eos=True)
    @task
    def cancel(self):
        self.chat("hi", kind="cancel", max_tokens=100, ignore_eos=True, cancel_after_tokens=50)
    @task
    def tools(self):
        self.chat("hi", kind="tools", max_tokens=100, ignore_eos=True, tools=TOOLS)
"""
    )
    with scripted(lambda h: h.stream([*WORDS[:99], event({"content": "."}, "length")], GAP_S)) as s:
        cli(f"run users.py --target {s.url} --rate 80 --duration 6s --seed 1", status=(0, 3))
    figures = "median(output_tokens) AS tokens, count(gap_doubt_ms) / count(*) AS coarse"
    kinds = {row["kind"]: row for row in cli.sql(f"SELECT kind, {figures} FROM requests GROUP BY ALL")}
    assert {kind: row["tokens"] for kind, row in kinds.items()} == {"plain": 100, "cancel": 50, "tools": 100}
    assert min(kinds["plain"]["coarse"], kinds["tools"]["coarse"]) > kinds["cancel"]["coarse"]


@pytest.mark.parametrize("api", [api.name for api in APIS if api.generates and api.is_versioned])  # as vLLM has
def test_every_api_has_the_servers_count(cli, api):
    with simulator("gb10", speed=25) as sim:
        flags = f"--api {api} --users 24 --requests 72 --output-tokens 400 --prompt-tokens 20"
        report = cli.json(f"run synthetic --target {sim.target} {flags}")
    assert (report["outcomes"], report["requests_with_estimated_tokens"]) == ({"ok": 72}, 0)
    assert report["tpot_ms"]["p50"] == pytest.approx(
        (report["latency_ms"]["p50"] - report["ttft_ms"]["p50"]) / (report["output_tokens"] / 72), rel=0.25
    )
    assert report["generator"]["coarse_gaps"]
