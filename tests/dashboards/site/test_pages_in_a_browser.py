"""The dashboard's pages, and saved ones, as a reader uses them."""

import re

import pytest
from playwright.sync_api import expect

from reports.words import ms
from support.browser import chart, drag, settle, shoot, spot, tile
from support.commands import Cli
from support.lab import NIGHTS, REGRESSED, TARGET, make_lab
from support.served import A, B
from support.web import serve

pytestmark = pytest.mark.e2e
SMALLEST_TEXT_PX = """() => Math.min(...[...document.querySelectorAll("svg text")]
    .filter((text) => text.textContent).map((text) => text.getBoundingClientRect())
    .map((box) => Math.max(box.width, box.height)))"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("lab"))
    make_lab(cli.folder)
    cli.url = serve(cli, "dashboard")[1]
    yield cli
    cli.close()


@pytest.fixture
def visit(lab, browser):
    page = browser.new_page()

    def visit(path):
        page.goto(lab.url + path)
        settle(page)
        return page

    return visit


def colour_of(figure, name):
    return figure.get_by_role("button", name=name).locator("i").evaluate("swatch => swatch.style.borderColor")


def test_one_crosshair_reads_every_chart_and_a_legend_hides_a_line(visit):
    page = visit("/runs/day")
    output, cache = chart(page, "Output by replica"), chart(page, "KV cache use")
    page.mouse.move(*spot(output, 0.75))
    assert len(set(page.locator(".moment").all_inner_texts())) == 1
    expect(page.locator(".moment:visible")).to_have_count(page.locator("figure").count())
    expect(output.locator(".moment")).to_have_text(re.compile(r"2026-12-23 04:37:5\d\.\d{3} UTC"))
    expect(output.locator(".legend button")).to_have_text([f"{A} 50", "all 100", f"{B} 50"])
    expect(cache.locator(".legend")).to_have_text(f"{B} 40 % used")
    expect(chart(page, "Latency of each request").locator(".legend")).to_have_text(re.compile(r"ok \d+, from .* ms"))
    shoot(page, "crosshair")
    assert colour_of(cache, B) == colour_of(output, B) != colour_of(output, A)
    lines = output.locator(".mark-line path")
    assert len({line.get_attribute("stroke-dasharray") for line in lines.all()}) == 2  # A and B are equal
    output.get_by_role("button", name=B).click()
    expect(lines).to_have_count(2)
    output.get_by_role("button", name=B).click()
    expect(lines).to_have_count(3)


def test_a_drag_fetches_the_span_without_a_reload_and_its_command_gives_the_same_figures(visit, lab):
    page = visit("/runs/day")
    page.evaluate("window.isTheSamePage = true")
    expect(chart(page, "Latency of ok requests")).to_contain_text("in 16 s windows")
    drag(chart(page, "Latency of ok requests"), 0.445, 0.575)
    expect(chart(page, "Latency of ok requests")).to_contain_text("in 2 s windows")
    settle(page)
    expect(page.get_by_role("row", name=f"replica {B} median latency")).to_be_visible()
    expect(page.get_by_role("row", name=f"replica {A}")).to_have_count(0)
    command = page.get_by_text("The same figures:").locator("..").inner_text().partition("tidegauge ")[2]
    assert page.get_by_label("From", exact=True).input_value() in command
    report = lab.json(command)
    assert tile(page, "Requests").inner_text() == str(report["requests"])
    assert tile(page, "Whole reply p95").inner_text() == ms(report["latency_ms"]["p95"])
    shoot(page, "zoomed", full_page=True)
    page.go_back()
    expect(tile(page, "Requests")).to_have_text("900")
    assert page.evaluate("window.isTheSamePage")


def test_a_span_can_be_typed_or_chosen_by_keys_touch_or_a_link(visit, browser):
    page = visit("/runs/day")
    since, until = page.get_by_label("From", exact=True), page.get_by_label("To", exact=True)

    def zoom_out():
        page.get_by_role("button", name="Zoom out").click()
        expect(tile(page, "Requests")).to_have_text("900")
        settle(page)

    browser.expected_errors.append("404")
    since.fill("soon")
    since.press("Enter")
    expect(page.locator("form.span output")).to_contain_text("From: 'soon' is not a time")
    since.fill("+60s")
    until.fill("2026-12-23 04:30")
    until.press("Enter")
    expect(page).to_have_url(re.compile(r"from=2026-12-23T04:27:40.000Z&to=2026-12-23T04:30:00.000Z$"))
    expect(since).to_have_value("2026-12-23T04:27:40.000Z")
    expect(page.get_by_text("by no more than chance")).to_be_visible()
    zoom_out()

    plot = page.locator(".plot").first
    plot.focus()
    for key in ["ArrowRight"] * 4 + ["Shift+ArrowRight"] * 8 + ["Enter"]:
        page.keyboard.press(key)
    expect(page).to_have_url(re.compile(r"from=2026-12-23T04:27:4.*&to=2026-12-23T04:29:4"))
    expect(plot).to_be_focused()
    zoom_out()

    touch, figure = browser.new_cdp_session(page), page.locator("figure").first
    for kind, share in (("Start", 0.2), ("Move", 0.3), ("Move", 0.5), ("End", None)):
        points = [dict(zip("xy", spot(figure, share), strict=True))] if share else []
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    expect(page).to_have_url(re.compile(r"from=2026-12-23T04:29:.*&to=2026-12-23T04:34:"))
    zoom_out()

    worst = tile(page, "Worst 30 s p95").inner_text()
    tile(page, "Worst 30 s p95").get_by_role("link").click()
    expect(tile(page, "Whole reply p95")).to_have_text(worst)
    zoom_out()
    page.get_by_role("link", name="Post-mortem").click()
    page.get_by_role("link", name=f"replies from {B} took").click()
    expect(page).to_have_url(re.compile(r"/runs/day\?from="))


def test_values_read_by_keys_stay_when_the_page_slides_from_under_the_mouse(visit):
    page = visit("/runs/day")
    figure = chart(page, "Requests")
    value, plot = figure.locator(".legend b").first, figure.locator(".plot")
    page.mouse.move(*spot(figure, 0.5))
    expect(value).not_to_be_empty()
    plot.dispatch_event("pointerleave", {"pointerType": "mouse"})
    expect(value).to_be_empty()
    plot.press("ArrowLeft")
    plot.dispatch_event("pointerleave", {"pointerType": "mouse"})
    assert value.inner_text()


def test_a_saved_page_works_offline_and_shows_its_charts_without_scripts(lab, browser, tmp_path):
    lab("postmortem day --html", saved := tmp_path / "postmortem.html")
    page = browser.new_page()
    page.goto(saved.as_uri())
    figure = chart(page, "Latency of ok requests")
    drag(figure, 0.2, 0.3)
    expect(page.get_by_label("From", exact=True)).to_have_value(re.compile("2026-12-23T04:29:"))
    expect(figure.locator("svg")).to_contain_text("04:30:00")
    page.get_by_role("link", name=f"replies from {B} took").click()
    expect(figure.locator("svg")).to_contain_text("04:34:00")
    page.mouse.move(*spot(figure, 0.5))
    expect(figure.locator(".legend")).to_have_text(re.compile(r"p50 [\d,]+ ms.*p99 [\d,]+ ms"))

    plain = browser.browser.new_context(java_script_enabled=False, viewport={"width": 390, "height": 800}).new_page()
    plain.goto(saved.as_uri())
    assert plain.locator("figure svg").count() == plain.locator("figure").count() == 3
    assert plain.get_by_text("time (UTC)").first.bounding_box()["height"] >= 9
    expect(plain.locator("form")).to_be_hidden()


def test_the_front_page_and_the_lists_show_bad_news(visit):
    page = visit("/")
    card = page.locator("section").first
    expect(card.get_by_role("heading")).to_have_text(TARGET)
    shown = [tile(card, label).inner_text() for label in ("Now", "Incidents", "Last night", "Headroom")]
    assert shown == ["unknown", "1", "FAIL", "23.3 times"]
    expect(card).to_contain_text(REGRESSED)
    expect(card).to_contain_text(f"replies from {B} took")
    expect(card.locator("td:first-child")).to_have_text(["batch", "<b>alice</b>"])
    expect(page.get_by_role("row", name=f"night{NIGHTS - 1}")).to_contain_text("failby the nightly")

    card.get_by_role("link", name=REGRESSED).click()
    nights = page.locator("tr:has(td)")
    expect(nights).to_have_count(NIGHTS)
    expect(nights.nth(3)).to_contain_text("unknownCannot connect.")
    expect(nights.nth(6)).to_contain_text("The job's settings changed")
    trend = chart(page, "night by night")
    expect(trend.locator(".mark-rule.role-mark line")).to_have_count(3)
    expect(trend.locator(".mark-line path")).to_have_count(3)  # broken at the new settings, and the unknown night
    page.mouse.move(*spot(trend, 1))
    expect(trend).to_contain_text(re.compile("2,000 ms.*fail"))
    expect(trend.locator("svg")).to_contain_text(re.compile(r"\d\d [A-Z][a-z]{2}"))
    nights.first.get_by_role("link").click()
    expect(tile(page, "Verdict")).to_have_text("FAIL")
    page.get_by_role("link", name="Nights of chat").click()
    expect(nights).to_have_count(NIGHTS)

    expect(visit("/ceilings").get_by_role("row", name=re.compile(r"limit\d.* 23.3 times"))).to_have_count(7)


def test_search_keeps_ticks_and_a_comparison_goes_by_the_time_of_the_traffic(visit):
    page = visit("/runs")

    def search(text):
        page.get_by_label("Search").fill(text)
        with page.expect_navigation():
            page.get_by_label("Search").press("Enter")
        return page.locator("tr td:nth-child(2) a").all_inner_texts()

    assert (search("qwen-lab"), search("interrupted"), search("2026-12-24")) == (["day"], ["killed"], ["tuesday"])
    page.get_by_label("Compare tuesday").check()
    assert search("monday") == ["tuesday", "monday"]
    page.get_by_label("Compare monday").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_text("B is worse than A")).to_be_visible()
    expect(page.get_by_role("row", name="Failed")).to_contain_text("+0.0 points to")
    page.get_by_role("link", name="Swap A and B").click()
    expect(page.get_by_text("B is better than A")).to_be_visible()
    expect(page.get_by_role("link", name="A: tuesday")).to_be_visible()

    figures = visit("/compare?run=ceiling-long&run=ceiling-rate").locator("figure").all_inner_texts()
    assert {("users" in text, "arrivals/s" in text) for text in figures} == {(True, False), (False, True)}


@pytest.mark.parametrize(
    "path", ["/", "/runs/day", "/runs/day/postmortem", "/ceilings", "/nights", "/compare?run=before&run=after"]
)
def test_a_page_fits_a_phone_and_its_charts_can_be_read(visit, browser, path):
    browser.pages[0].set_viewport_size({"width": 390, "height": 800})
    page = visit(path)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate(SMALLEST_TEXT_PX) >= 11
