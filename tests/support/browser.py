"""A real browser, in which an error on the console or a request to another host fails the test."""

import contextlib
import os
import re

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=40_000)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@contextlib.contextmanager
def chromium(binary):
    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=binary, args=QUIET)
        context = browser.new_context(viewport={"width": 1100, "height": 800}, has_touch=True)
        context.set_default_timeout(60_000)
        context.expected_errors = []
        context.on("console", lambda message: message.type == "error" and problems.append(message.text))
        context.on("weberror", lambda error: problems.append(str(error.error)))
        context.on("request", lambda r: re.match(r"http://127\.0\.0\.1:|data:|file:", r.url) or problems.append(r.url))
        yield context
    assert [problem for problem in problems if not any(part in problem for part in context.expected_errors)] == []


def shoot(page, name, **options):
    if folder := os.environ.get("TIDEGAUGE_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", **options)


def settle(page):
    """Until a dashboard's page has all its findings, and every chart is drawn."""
    page.wait_for_selector("#state[data-settled]", state="attached")
    expect(page.locator(".plot:not(.drawn)")).to_have_count(0)


def tile(page, label):
    return page.locator(f'.tiles > [data-key="{label}"] dd').first


def chart(page, title):
    return page.locator("figure", has_text=title).first


def spot(figure, share):
    """The place on the screen that is that far along a time chart's axis."""
    plot = figure.locator(".plot.drawn")
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    return box["x"] + 60 + share * (box["width"] - 76), box["y"] + 80


def drag(figure, from_share, to_share):
    mouse = figure.page.mouse
    mouse.move(*spot(figure, from_share))
    mouse.down()
    mouse.move(*spot(figure, to_share), steps=3)
    mouse.up()
