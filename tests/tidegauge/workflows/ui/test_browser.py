"""Locust's web UI and the dashboard, in a real browser."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from support.processes import all_gone, children, wait_for
from support.servers import HELLO, free_port, scripted
from support.web import fetch, serve

expect.set_options(timeout=30_000)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture
def browser(program):
    problems = []
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET).new_context(
            viewport={"width": 1100, "height": 800}
        )
        context.on("console", lambda message: message.type == "error" and problems.append(message.text))
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("request", lambda r: re.match(r"http://127\.0\.0\.1:|data:", r.url) or problems.append(r.url))
        yield context
    assert problems == []


def shoot(page, name, **options):
    if folder := os.environ.get("TIDEGAUGE_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", **options)


def locust_stats(url):
    return json.loads(fetch(f"{url}/stats/requests")[1])


@pytest.mark.alone
@pytest.mark.e2e
def test_from_the_start_form_to_a_comparison(cli, browser):
    process, url = serve(cli, "ui --output-tokens 20", env={"TIDEGAUGE_API_KEY": "sk-very-secret"})
    page = browser.new_page()
    page.goto(url)
    assert "sk-very-secret" not in page.content()
    start = page.get_by_role("button", name="Start")
    start.click()
    expect(page.get_by_text("There is no default target")).to_be_visible()
    page.locator("[name=simulator]").select_option("gb10")
    page.locator("[name=userCount]").fill("6")
    page.locator("[name=spawnRate]").fill("6")
    page.locator("[name=slo]").fill("tft.p95<5s")
    start.click()
    expect(page.get_by_text("Did you mean 'ttft'")).to_be_visible()
    page.locator("[name=slo]").fill("ttft.p95<5s, errors<1%")
    page.locator("[name=runName]").fill("<b>first</b>")
    shoot(page, "form", full_page=True)
    start.click()

    page.get_by_role("tab", name="Replicas").click()
    expect(page.get_by_role("row", name=re.compile(r"127\.0\.0\.1.*%"))).to_have_count(2)
    page.get_by_role("tab", name="SLO").click()
    expect(page.get_by_role("row", name="errors<1% pass pass")).to_be_visible()
    page.get_by_role("tab", name="LLM").click()
    expect(page.get_by_role("row", name=re.compile(r"Outcomes \d+ ok"))).to_be_visible()
    with browser.expect_page() as opened:
        page.get_by_role("link", name="Live charts").click()
    live = opened.value
    requests = live.get_by_role("row", name=re.compile(r"^Requests \d"))
    expect(requests).not_to_have_text(requests.inner_text(), use_inner_text=True)
    shoot(page, "locust")
    dashboard = live.url.split("/runs/")[0]
    assert re.search(r'tidegauge_requests_total\{.*outcome="ok".*\} [1-9]', fetch(f"{dashboard}/metrics")[1])
    live.close()

    page.get_by_role("button", name="Stop").click()
    with browser.expect_page() as opened:
        page.get_by_role("link", name="Report", exact=True).click()
    report = opened.value
    report.wait_for_selector("#state[data-settled]")
    expect(report.get_by_role("heading", level=1)).to_have_text("<b>first</b>")
    shoot(report, "run", full_page=True)
    total = locust_stats(url)["stats"][-1]["num_requests"]
    assert total == cli.runs()[0]["requests"]
    box = report.locator("figure svg").first.bounding_box()
    report.mouse.move(box["x"] + 300, box["y"] + 90)
    report.mouse.down()
    report.mouse.move(box["x"] + 600, box["y"] + 90)
    report.mouse.up()
    expect(report).to_have_url(re.compile(r"\?from=\d+.*&to="))
    expect(report.get_by_text("Selected:")).to_be_visible()
    report.get_by_role("link", name="Post-mortem of this span").click()
    expect(report.get_by_role("heading", name="Not checked")).to_be_visible()

    page.get_by_role("button", name="New").click()
    page.locator("[name=rate]").fill("4")
    page.locator("[name=runName]").fill("second")
    page.get_by_role("button", name="Start").click()
    cli.journalled('"requests":[', 3)
    report.emulate_media(color_scheme="dark")
    report.set_viewport_size({"width": 400, "height": 800})
    report.goto(dashboard)
    for box in report.get_by_role("checkbox").all():
        box.check()
    shoot(report, "runs-narrow")
    report.get_by_role("button", name="Compare").click()
    expect(report.get_by_text("The workloads differ")).to_be_visible()
    assert report.evaluate("document.documentElement.scrollWidth") <= 400
    browser.pages[0].close()
    family = children(process).values()
    process.send_signal(signal.SIGINT)
    cli.finish(process)
    assert [(run["name"], run["status"]) for run in cli.runs()] == [
        ("second", "stopped"),
        ("<b>first</b>", "finished"),
    ]
    assert all_gone(family)


@pytest.mark.e2e
def test_scripts_can_drive_locust_with_a_remote_worker_and_other_sites_cannot(cli, fpga):
    listen = f"127.0.0.1:{free_port()}"
    cli.start(f"worker {listen}")
    _, url = serve(cli, f"ui synthetic --target {fpga} --remote-workers 1 --listen {listen}")
    form = b"user_count=2&spawn_rate=50"
    assert fetch(f"{url}/swarm", form, Origin="http://elsewhere.example")[0] == 403
    assert fetch(f"{url}/stats/requests", Host="rebound.example")[0] == 403
    assert not json.loads(fetch(f"{url}/swarm", form + b"&scenario=/etc/evil.py")[1])["success"]
    assert cli.runs() == []
    for _ in range(2):
        assert json.loads(fetch(f"{url}/swarm", form)[1])["success"]
        fetch(f"{url}/swarm", form.replace(b"=2", b"=6"))
        wait_for(lambda: locust_stats(url)["user_count"] == 6)
        cli.journalled('"opened_at"', 6)  # a user counts before it has connected
        assert fetch(f"{url}/stop", b"")[0] == 200
        report = cli.report()
        assert (report["peak_connections"], report["generator"]["workers"], report["run"]["status"]) == (
            6,
            2,
            "finished",
        )
    assert len(cli.runs()) == 2


@pytest.mark.e2e
def test_locusts_page_is_never_told_a_state_that_would_end_its_polling(cli):
    with scripted(lambda handler: handler.stream([HELLO], gap_s=0.8)) as server, ThreadPoolExecutor() as pool:
        _, url = serve(cli, f"ui synthetic --target {server.url}")
        assert locust_stats(url)["state"] == "ready"
        fetch(f"{url}/swarm", b"user_count=1&spawn_rate=1")
        states = [locust_stats(url)["state"]]
        wait_for(lambda: server.seen)
        stop = pool.submit(fetch, f"{url}/stop", b"")
        wait_for(lambda: states.append(locust_stats(url)["state"]) or stop.done())
        assert list(dict.fromkeys([*states, locust_stats(url)["state"]])) == ["running", "stopped"]
