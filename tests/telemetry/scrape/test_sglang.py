"""SGLang answers /health through its engine, and counts a reply's tokens in two ways."""

import time

import pytest

from support.servers import Handler, scripted
from telemetry.scrape.page import read_signals
from telemetry.signals import OUTPUT_TOKENS


def page(used, decoded):
    return (
        f"sglang:num_running_reqs 1\nsglang:token_usage {used}\nsglang:generation_tokens_total 7\n"
        f'sglang:realtime_tokens_total{{mode="decode"}} {decoded}\nsglang:realtime_tokens_total{{mode="prefill"}} 900\n'
    )


def test_tokens_are_counted_as_they_are_made():
    assert read_signals(page(0.1, 40))[OUTPUT_TOKENS] == 40


@pytest.mark.e2e
@pytest.mark.parametrize("is_prefill", [True, False], ids=["a long prompt", "a long reply"])
def test_a_busy_engine_is_no_outage_and_is_read_each_second(cli, is_prefill):
    began_s, health_checks = time.monotonic(), []

    class Busy(Handler):
        def do_GET(self):
            for_s = time.monotonic() - began_s
            if self.path == "/health":
                health_checks.append(for_s)
                self.server.closing.wait(12 if is_prefill else 1)
            text = page(round(for_s / 50, 2), 0) if is_prefill else page(0.1, round(40 * for_s))
            self.answer(200, text.encode() if self.path == "/metrics" else b"{}")

    with scripted() as server:
        server.RequestHandlerClass = Busy
        watch = cli(f"watch --replica {server.url} --duration 15s")
    assert "FIRING" not in watch.err and cli.json("postmortem")["incidents"] == []
    [read] = cli.sql("SELECT count(*) AS readings, bool_and(healthy) AS healthy FROM samples")
    assert (read["readings"] >= 14, read["healthy"], len(health_checks)) == (True, True, 1)
