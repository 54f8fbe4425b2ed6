"""Locust's web UI in a real browser, and as scripts drive it."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from reports.words import number, percent
from support.browser import settle, shoot
from support.processes import all_gone, children, wait_for
from support.rows import plant
from support.servers import HELLO, free_port, scripted
from support.web import fetch, serve
from telemetry.store.access import writing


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
    expect(page.get_by_role("row", name=re.compile(r"errors<1% PASS: 0% from .* PASS: 0% from"))).to_be_visible()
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
    settle(report)
    expect(report.get_by_role("heading", level=1)).to_have_text("<b>first</b>")
    shoot(report, "run", full_page=True)
    total = locust_stats(url)["stats"][-1]["num_requests"]
    assert total == cli.runs()[0]["requests"]
    box = report.locator(".plot.drawn").first.bounding_box()
    report.mouse.move(box["x"] + 200, box["y"] + 90)
    report.mouse.down()
    report.mouse.move(box["x"] + 400, box["y"] + 90)
    report.mouse.up()
    expect(report).to_have_url(re.compile(r"\?from=\d+.*Z&to="))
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
    report.goto(f"{dashboard}/runs")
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
        ("<b>first</b>", "stopped"),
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
            "stopped",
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


def form_of(page, **values):
    for name, value in values.items():
        field = page.locator(f"[name={name}]")
        (field.select_option if name in ("scenario", "simulator") else field.fill)(value)
    return page.locator("form button")


def started(page, **values):
    form_of(page, **values).click()
    expect(page.locator("#tidegauge")).to_contain_text("running")


@pytest.mark.e2e
def test_edit_offers_only_what_it_changes_stays_open_on_a_refusal_and_is_recorded(cli, browser):
    with scripted(lambda handler: handler.stream([HELLO], gap_s=0.3)) as server:
        _, url = serve(cli, "ui synthetic")
        page, other = browser.new_page(), browser.new_page()
        for tab in (page, other):
            tab.goto(url)
        expect(page.locator("form label").first).to_have_text("Host")
        assert page.locator("form label").all_inner_texts()[1:5] == ["Simulator", "Number of users", "Rate", "Scenario"]
        page.set_viewport_size({"width": 390, "height": 500})
        started(page, simulator="gb10", host=server.url, userCount="2", runTime="9m", slo="'errors<1%'")
        expect(page.locator("#tidegauge")).to_be_in_viewport()
        page.set_viewport_size({"width": 1100, "height": 800})
        expect(page.locator("header")).to_contain_text(server.url)
        wait_for(lambda: server.seen)
        assert f'"host": "{server.url}"' in fetch(f"{url}/stats/report")[1]

        form_of(other, host=server.url, userCount="50").click()
        expect(other.get_by_text("is already going")).to_be_visible()
        assert not json.loads(fetch(f"{url}/swarm", b"user_count=2&spawn_rate=1&slo=errors<9%25")[1])["success"]

        page.get_by_role("button", name="Edit").click()
        expect(page.locator("form label")).to_have_text(["Number of users", "Ramp up"])
        form_of(page, userCount="2000000").click()
        expect(page.get_by_text("Number of users must be a number above 0")).to_be_visible()
        shoot(page, "edit")
        form_of(page, userCount="3").click()
        expect(page.locator("form")).to_have_count(0)
        wait_for(lambda: locust_stats(url)["user_count"] == 3)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#tidegauge")).to_contain_text("stopped")
        report = cli.report()
        assert (report["run"]["status"], report["run"]["settings"]["slo"]) == ("stopped", ["errors<1%"])
        assert "The load was changed by hand: to 3 users after" in report["notes"][0]
        assert cli.sql("SELECT text FROM events WHERE code = 'load_changed'") == [{"text": "load changed to 3 users"}]

        page.get_by_role("button", name="New").click()
        expect(page.locator("[name=runTime]")).to_have_value("9m")
        started(page, userCount="0", rate="2", runTime="")
        page.get_by_role("button", name="Stop").click()
        page.get_by_role("button", name="New").wait_for()
        page.reload()
        page.get_by_role("button", name="New").click()
        expect(page.locator("[name=runTime]")).to_have_value("")
        assert [cli.report()["run"]["settings"][key] for key in ("rate", "users", "duration_s")] == [2, None, None]


@pytest.mark.alone
@pytest.mark.e2e
def test_a_files_stages_are_followed_and_every_reason_for_a_stop_is_shown(cli, browser):
    stages = "".join(f'[[stages]]\nduration = "2s"\nusers = {users}\n' for users in (1, 3))
    (cli.folder / "s.toml").write_text(f'[[mix]]\nkind = "synthetic"\n{stages}')
    with scripted(lambda handler: handler.stream([HELLO], gap_s=0.3)) as server:
        answering = server.script
        process, url = serve(cli, f"ui s.toml --target {server.url} --workers 2")
        page = browser.new_page()
        page.goto(url)
        bar, new = page.locator("#tidegauge"), page.get_by_role("button", name="New")
        form_of(page, slo="ttft<1s").click()
        expect(page.locator(".refusal")).to_contain_text("SLO 'ttft<1s': name a percentile")
        form_of(page, slo="", scenario="chat").click()
        expect(page.locator(".refusal")).to_contain_text("give Number of users (closed load) or Rate (arrivals")
        form_of(page, scenario="s.toml").click()
        expect(bar).to_contain_text("finished")
        assert [stage["end"] for stage in cli.report()["run"]["settings"]["stages"]] == [1, 3]

        server.script = lambda handler: handler.answer(401, b'{"error": "bad key"}')
        new.click()
        form_of(page, userCount="2").click()
        expect(bar).to_contain_text("refused every request (HTTP 401")
        assert (cli.report()["run"]["status"], "HTTP 401" in cli.report()["notes"][0]) == ("interrupted", True)

        server.script = answering
        new.click()
        started(page, slo="errors<1%")
        page.get_by_role("tab", name="SLO").click()
        expect(page.locator("td[data-verdict=PASS]")).to_have_count(2)
        children(process)["tidegauge.swarm worker w1"].kill()
        expect(bar).to_contain_text("Records are missing: worker w1")
        expect(page.locator("td[data-verdict=UNKNOWN]")).to_have_count(2)
        shoot(page, "lost-worker")

        browser.expected_errors.append("ERR_")
        process.kill()
        expect(bar).to_contain_text("The tidegauge command is not answering")


def whole_run(page, tab):
    page.get_by_role("tab", name=tab).click()
    rows = page.locator("tbody tr:visible")
    expect(rows.first).to_be_visible()
    return {cells[0]: cells[-1] for cells in (row.locator("td").all_inner_texts() for row in rows.all())}


@pytest.mark.e2e
def test_a_finished_runs_figures_are_its_reports_though_no_page_was_open(cli, browser, gb10):
    replicas = ", ".join(f'"{url}"' for url in gb10.replicas)
    (cli.folder / "tidegauge.toml").write_text(f'[targets.lab]\nurl = "{gb10.target}"\nreplica = [{replicas}]\n')
    with writing(cli.store) as db:
        plant(db, "earlier", {"name": "sparse"})
    _, url = serve(cli, "ui synthetic --output-tokens 20 --warmup 2s --arrivals constant")
    page = browser.new_page()
    page.goto(url)
    started(page, host="lab", rate="0.6", runTime="8s", slo="throughput>8", runName="sparse")
    expect(page.locator("#tidegauge")).to_contain_text("The one that had it is still there, as earlier")
    page.goto("about:blank")
    wait_for(lambda: cli.runs()[0]["status"] == "finished")
    page.goto(url)
    page.get_by_role("button", name="New").wait_for()
    report = cli.json("report", status=(0, 1, 3))
    expect(page.locator("#tidegauge")).to_contain_text(f"SLOs: {report['verdict']}")
    figures = whole_run(page, "LLM")
    assert figures["Output tokens/s"] == number(report["output_tokens_per_s"])
    assert figures["Requests/s"] == number(report["requests_per_s"])
    assert whole_run(page, "SLO")["throughput>8"].startswith(report["slos"][0]["verdict"].upper())
    assert whole_run(page, "Replicas") == {one["replica"]: percent(one["share"]) for one in report["replicas"]["each"]}


@pytest.mark.e2e
def test_a_ramp_is_edited_from_where_it_is_and_a_stale_tab_undoes_nothing(cli, browser):
    with scripted(lambda handler: handler.stream([HELLO], gap_s=4)) as server:
        _, url = serve(cli, f"ui synthetic --target {server.url}")
        page, other = browser.new_page(), browser.new_page()
        page.goto(url)
        started(page, userCount="100", spawnRate="0.1")
        other.goto(url)

        def edit(tab, **values):
            tab.get_by_role("button", name="Edit").click()
            form_of(tab, **values).click()
            expect(tab.locator("form")).to_have_count(0)

        other.get_by_role("button", name="Edit").click()
        edit(page, userCount="30")
        cli.journalled("load_changed")
        sent = len(server.seen)
        wait_for(lambda: len(server.seen) > sent)
        assert locust_stats(url)["user_count"] < 15
        form_of(other, spawnRate="1").click()
        expect(other.get_by_text("The load was changed elsewhere")).to_be_visible()
        edit(page, spawnRate="100")
        wait_for(lambda: locust_stats(url)["user_count"] == 30)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#tidegauge")).to_contain_text("stopping")
        expect(page.locator("#tidegauge")).to_contain_text("stopped")
