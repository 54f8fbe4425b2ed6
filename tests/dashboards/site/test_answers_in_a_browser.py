"""From a page to its explanation, its timeline and a prediction; and a store that changes under the reader."""

import re
import shlex

import pytest
from playwright.sync_api import expect

from reports.words import ms
from support.browser import chart, drag, settle, shoot, spot, tile
from support.commands import Cli
from support.rows import T0, plant, request
from support.served import A, B, served
from support.web import fetch, serve
from telemetry.records import Event
from telemetry.store.access import writing
from telemetry.units import DAY_S

pytestmark = pytest.mark.e2e
LONG_NAME = "a_very_long_name_" * 6
NOTE = "Raised max-num-seqs to 12 and moved the batch client to the second box, until Friday"
SPIKE_S = 12 * 3600


def two_models():
    """The big one is down for a minute, and a few of the small one's replies loop."""
    for n in range(600):
        is_down, flaw = 200 <= n < 260, "repetition" if n in (30, 330, 530) else None
        yield request(n, 1, "http_error", http_status=503, model="big") if is_down else request(n, 900, model="big")
        yield request(n, 100, "flawed" if flaw else "ok", model="small", checked=True, flaw=flaw)


def turns():
    """Sessions of three turns. For a while they find nothing cached."""
    rows = served(lambda job, _: {"slower": 4} if job["replica"] == B else None)
    for n, row in enumerate(rows):
        row.session_id = f"s{n // 6}-{n % 2}"
        row.cached_tokens = 0 if n in range(100, 200) else row.cached_tokens
    return rows


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("answers"))
    with writing(cli.store) as db:

        def recorded(name, length_s, target, **tables):
            run = {"name": name, "source": "record", "target": target, "ended_at": T0 + length_s}
            plant(db, name[:9], run, **tables)

        recorded("agents", 900, "http://a:8000", requests=turns(), events=[Event(T0 + 50, "you", "note", NOTE)])
        recorded("gateway", 600, "http://g:8000", requests=list(two_models()))
        day = [request(s, 17_000 if SPIKE_S <= s < SPIKE_S + 40 else 1000 + s % 9) for s in range(0, DAY_S - 60, 4)]
        recorded("long", DAY_S - 60, "http://l:8000", requests=day)
        recorded(LONG_NAME, 30, "http://n:8000", requests=[request(n) for n in range(30)])
    cli.url = serve(cli, "dashboard")[1]
    yield cli
    cli.close()


@pytest.fixture
def visit(site, browser):
    page = browser.new_page()

    def visit(path, url=None):
        page.goto((url or site.url) + path)
        settle(page)
        return page

    return visit


def zoom(page, since, until):
    page.get_by_label("From", exact=True).fill(since)
    page.get_by_label("To", exact=True).fill(until)
    page.get_by_role("button", name="Zoom", exact=True).click()


def test_a_slow_request_and_a_point_on_a_chart_lead_to_the_explanation_and_the_session(visit, site):
    page = visit("/runs/agents")
    expect(page.get_by_role("row", name=NOTE)).to_be_visible()
    (slowest,) = site.sql("SELECT * FROM requests WHERE run_id = 'agents' ORDER BY latency_ms DESC LIMIT 1")
    page.get_by_role("link", name=slowest["request_id"]).click()
    expect(page.get_by_text(f"it took {ms(slowest['latency_ms'])}")).to_be_visible()
    page.get_by_role("link", name="Its session").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"Session {slowest['session_id']}")
    page.get_by_role("link", name="Charts of that time").click()
    expect(page.get_by_text("Selected:")).to_be_visible()

    figure = chart(visit("/runs/agents"), "Latency of ok requests")
    page.mouse.click(*spot(figure, 0.52))
    shoot(page, "point", full_page=True)
    link = page.get_by_role("link", name="Explain the slowest request at 04:34:")
    since, until = (text.replace("%3A", ":") for text in re.findall(r"=([^&]+)", link.get_attribute("href")))
    link.click()
    then = f"FROM requests WHERE run_id = 'agents' AND sent_at >= '{since}' AND sent_at < '{until}'"
    (expected,) = site.sql(f"SELECT arg_max(request_id, latency_ms) AS id {then}")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"Request {expected['id']}")


def test_each_model_and_replica_has_a_strip_and_a_filter_lasts_through_a_zoom(visit, site):
    expect(chart(visit("/runs/agents"), "State of service").locator("svg")).to_contain_text(f"the target{A}{B}")
    page = visit("/runs/gateway")
    strip = chart(page, "State of service")
    page.mouse.move(*spot(strip, 0.38))
    expect(strip.locator(".legend button")).to_contain_text(["serving small", "down big"])
    shoot(page, "strips")
    page.get_by_role("link", name="Only small").click()
    settle(page)
    expect(tile(page, "Requests")).to_have_text("600")
    expect(chart(page, "State of service")).not_to_contain_text("big")
    drag(chart(page, "Latency of ok requests"), 0.3, 0.5)
    expect(page).to_have_url(re.compile(r"\?model=small&from="))
    report = site.json(page.get_by_text("The same figures:").locator("..").inner_text().partition("tidegauge ")[2])
    assert (tile(page, "Requests").inner_text(), report["failed"]) == (str(report["requests"]), 0)
    assert fetch(f"{site.url}/runs/gateway?model=huge")[0] == 404


def test_the_what_if_page_stores_nothing_and_its_command_gives_the_same_prediction(visit, site):
    page, before = visit("/runs/agents"), site.runs()
    page.get_by_role("link", name="What if").last.click()
    page.get_by_label("Fit on").select_option("agents")
    page.get_by_label("max_seqs").fill("1,2,3,4,5,6,7")
    page.get_by_role("button", name="Predict").click()
    expect(page.get_by_text("That is 7 settings, and this page tries 6")).to_be_visible()
    page.get_by_label("max_seqs").fill("1,6")
    page.get_by_role("button", name="Predict").click()
    label, measured, one, six = page.get_by_role("row", name="Latency p50").first.locator("td").all_inner_texts()
    shoot(page, "what-if", full_page=True)
    assert (label, measured) == ("Latency p50", ms(site.json("report agents")["latency_ms"]["p50"]))
    assert (one != six, " to " in six, site.runs()) == (True, True, before)
    expect(page.get_by_text("Start the server with --max-num-seqs 6")).to_be_visible()
    expect(page.get_by_text("tidegauge run replay --from-run agents --target http://a:8000")).to_be_visible()
    command = shlex.split(page.get_by_text("tidegauge predict replay").inner_text())
    assert six.split(" (")[0] in site("", *command[1:]).out
    for traffic, said in (("scenario:/etc/evil.py", "There is no scenario"), ("scenario:chat", "No stored run is of")):
        assert said in fetch(f"{site.url}/what-if?fit=agents&traffic={traffic}&users=2")[1]


def test_the_front_page_shows_flaws_and_cache_misses_and_the_list_is_searched_by_what_it_shows(visit, site):
    page = visit("/")
    gateway, agents = (page.locator(f'section[data-key="http://{host}:8000"]') for host in "ga")
    assert [tile(gateway, label).inner_text() for label in ("Flaws", "Last check")] == ["3", "none"]
    lost_ms = sum(miss["lost_ms"] for miss in site.json("report agents")["cache_misses"])
    assert [tile(agents, label).inner_text() for label in ("Flaws", "Lost to cache misses")] == ["unknown", ms(lost_ms)]
    shoot(page, "front", full_page=True)
    shown = page.locator('tr[data-key="gateway"]').inner_text()
    assert re.search(r"incidents?\s+outage", shown)
    for word in shown.split():
        assert 'data-key="gateway"' in fetch(f"{site.url}/runs?q={word.replace('%', '%25')}")[1], word
    assert visit("/runs?q=outage").locator("tr td:nth-child(2) a").all_inner_texts() == ["gateway"]


def test_a_log_that_is_added_later_shows_on_the_front_page(cli, visit):
    def table(name, seconds, down):
        rows = "".join(f"{T0 + s},100,{503 if s in down else 200}\n" for s in seconds)
        (cli.folder / name).write_text(f"sent_at,latency_ms,http_status\n{rows}")

    table("late.csv", range(600, 1200), ())
    table("early.csv", range(600), range(200, 260))
    cli("import late.csv --name day")
    url = serve(cli, "dashboard")[1]
    expect(tile(visit("/", url), "Incidents")).to_have_text("none")
    cli("import early.csv --into day")
    page = visit("/", url)
    expect(tile(page, "Incidents")).to_have_text("1")
    expect(page.get_by_role("row", name="day")).to_contain_text("1,200")


def test_a_point_of_a_day_long_chart_is_of_the_window_that_its_title_names(site, browser, visit, tmp_path):
    site("report long --html", saved := tmp_path / "long.html")
    page = browser.new_page()
    page.goto(saved.as_uri())
    figure = chart(page, "Latency of ok requests, in 360 s windows")
    zoom(page, "16:26:40", "Dec 23 16:30:00")
    expect(figure.locator("svg")).to_contain_text("16:28:00")
    page.mouse.move(*spot(figure, 0.8))
    expect(figure.locator(".legend")).to_have_text(re.compile(r"p50 1,00\d ms.*worst 30 s p95 17,000 ms"))

    page = visit("/runs/long/postmortem")
    zoom(page, "16:26:00", "16:30:00")
    expect(chart(page, "Latency of ok requests")).to_contain_text("in 4 s windows")
    expect(page).to_have_url(re.compile(r"postmortem\?from=2026-12-23T16:26:00.000Z&to=2026-12-23T16:30"))


@pytest.mark.parametrize("path", ["/runs/gateway", "/runs/gateway/postmortem"])
def test_a_span_with_no_rows_keeps_its_form(visit, path):
    page = visit(path)
    zoom(page, "06:00:00", "07:00:00")
    expect(page.get_by_text(re.compile("Nothing was recorded|nothing to explain"))).to_be_visible()
    page.get_by_role("button", name="Zoom out").click()
    expect(page.locator("figure").first).to_be_visible()


def test_times_across_midnight_have_their_date_and_a_long_name_hides_no_verdict(visit):
    page = visit("/runs/long")
    expect(page.locator('section[data-key="Slowest requests"] td').first).to_have_text(re.compile(r"Dec 23 16:2"))
    page.set_viewport_size({"width": 390, "height": 800})
    for cell in visit("/runs").locator("tr td:last-child").all():
        assert cell.bounding_box()["x"] + cell.bounding_box()["width"] <= 390
    shoot(page, "narrow")
    assert visit(f"/runs/{LONG_NAME}").evaluate("document.documentElement.scrollWidth") <= 390
