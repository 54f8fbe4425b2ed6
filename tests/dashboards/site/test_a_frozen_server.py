"""Both live pages, while a real llama-server is stopped with SIGSTOP."""

import re
import signal

import psutil
import pytest
from playwright.sync_api import expect

from support.browser import chart, drag, shoot, tile
from support.servers import HELLO, llama_server, scripted
from support.web import fetch, serve

pytestmark = [pytest.mark.e2e, pytest.mark.alone]


def open_both(cli, browser, command, form):
    _, url = serve(cli, command)
    fetch(f"{url}/swarm", form)
    locust = browser.new_page()
    locust.goto(url)
    run = browser.new_page()
    run.goto(locust.get_by_role("link", name="Live charts").get_attribute("href"))
    return locust, run


def test_neither_page_looks_healthy_and_the_reader_keeps_their_place(cli, browser, program, model_file):
    with llama_server(program("llama-server"), model_file) as server:
        (llama,) = [child for child in psutil.Process().children() if child.name() == "llama-server"]
        command = (
            f"ui synthetic --target {server} --replica {server} --prompt-tokens 16 --output-tokens 4 --slo errors<5%"
        )
        locust, run = open_both(cli, browser, command, b"user_count=0&rate=0.7")
        locust.get_by_role("tab", name="Replicas").click()
        expect(tile(run, "Verdict so far")).to_have_text("PASS")
        expect(locust.get_by_role("row", name=re.compile(r"127\.0\.0\.1.* 100%"))).to_be_visible()
        expect(locust.locator("header")).to_contain_text(re.compile(r"RPS(0\.\d|[1-9])"))
        chart(run, "Connections").get_by_role("button", name="connections").click()
        run.get_by_label("From", exact=True).fill("half typed")

        llama.send_signal(signal.SIGSTOP)
        # The banner gives the silence that it had seen, so its promptness is checked without timing this test.
        for banner in (locust.locator("#tidegauge"), run.locator("#alarms")):
            expect(banner).to_contain_text(re.compile(r"Nothing is being answered: no output for ([6-9]|10) s"))
        expect(tile(run, "Verdict so far")).to_have_text("UNKNOWN")
        waiting = int(tile(run, "In flight now").inner_text())
        expect(
            locust.get_by_role("row", name=re.compile(r"127\.0\.0\.1.* down unknown unknown unknown"))
        ).to_be_visible()
        expect(locust.locator("header")).to_contain_text(re.compile(r"RPS0Failures"))
        expect(locust.locator("#tidegauge")).to_contain_text("SLOs: unknown")
        expect(tile(run, "In flight now")).not_to_have_text(str(waiting))
        figure = chart(run, "Connections")
        figure.locator(".plot").press("ArrowLeft")
        assert int(figure.get_by_role("button", name="in flight").locator("b").inner_text()) >= waiting
        expect(figure.get_by_role("button", name="connections")).to_have_attribute("aria-pressed", "false")
        expect(run.get_by_label("From", exact=True)).to_have_value("half typed")
        shoot(locust, "frozen-locust")
        shoot(run, "frozen-run")

        drag(figure, 0.1, 0.9)
        expect(run.get_by_text("Selected:")).to_be_visible()
        heading = run.get_by_role("heading", name="Traffic")
        heading.select_text()
        heading.evaluate("heading => scrollBy(0, heading.getBoundingClientRect().top - 200)")
        address, waiting = run.url, tile(run, "In flight now").inner_text()
        expect(tile(run, "In flight now")).not_to_have_text(waiting)
        assert (run.url, run.evaluate("getSelection().toString()")) == (address, "Traffic")
        assert heading.bounding_box()["y"] == pytest.approx(200, abs=60)

        run.get_by_role("link", name="Whole run").click()
        run.get_by_role("link", name="Post-mortem").click()
        expect(run.get_by_text("requests that have long been open are not counted yet")).to_be_visible()
        run.get_by_role("link", name="Overview").click()
        expect(tile(run, "Now")).to_have_text("not answering")
        expect(tile(run, "Incidents")).to_have_text("open now")
        llama.send_signal(signal.SIGCONT)
        expect(run.locator("#alarms")).not_to_contain_text("Nothing is being answered")


def test_a_first_reply_that_is_still_streaming_is_shown(cli, browser):
    token = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
    with scripted(lambda handler: handler.stream([token] * 900 + [HELLO], gap_s=0.1)) as server:
        locust, run = open_both(
            cli, browser, f"ui synthetic --target {server.url} --slo latency.p95<5s", b"user_count=2"
        )
        expect(tile(run, "In flight now")).to_have_text("2")
        expect(chart(run, "Output").locator(".plot.drawn")).to_be_visible()
        expect(tile(run, "Verdict so far")).to_have_text("FAIL")
        locust.get_by_role("tab", name="SLO").click()
        expect(locust.locator("td[data-verdict=FAIL]").last).to_contain_text("2 overdue now")
        assert run.locator("#alarms").inner_text() == ""
