import re

import pytest

from reports.analysis.diagnosis.postmortem import diagnose
from reports.blocks import Chart, Heading
from reports.documents.postmortem.document import postmortem_document
from reports.render.files import write_document
from reports.render.html import vega_script
from reports.render.markdown import to_markdown
from reports.render.vega_lite import spec_of
from support.rows import T0, plant, request
from telemetry.figures.scope import Scope
from telemetry.records import Event, Sample


@pytest.mark.e2e
def test_outside_text_stays_text_and_a_long_run_stays_small_with_its_spike(db, tmp_path):
    nasty = "<script>alert(1)</script> [x](http://e) ![i](u) **b** | `c`\n# h"
    rows = [request(n * 20, 91_234 if n == 2000 else 100, ttft_ms=9, visitor=nasty, kind=nasty) for n in range(4320)]
    samples = [Sample(T0 + n, nasty, running=1, output_tokens_total=n % 5) for n in range(9)]
    run = plant(db, run={"name": nasty}, requests=rows, samples=samples, events=[Event(T0, "events", "note", nasty)])
    document = postmortem_document(diagnose(db, [run], Scope(("run",))))
    html, markdown = (path.read_text() for path in write_document(document, tmp_path / "p.html", tmp_path / "p.md"))
    html = html.replace(vega_script(), "")
    assert (html.count("<script"), "<script>alert" in html) == (2, False)  # Vega, and ours
    assert "<script" not in markdown + "".join(path.read_text() for path in tmp_path.glob("*.svg"))
    assert not re.search(r"(?<!\\)\[[xi]\]|\*\*b|^# h", markdown, re.MULTILINE)
    assert len(html) < 300_000
    latency = next(block for block in document.blocks if "Latency of" in getattr(block, "title", ""))
    assert 91_234 in [point["y"] for point in spec_of(latency.data)["layer"][-1]["data"]["values"]]


def told(db, **tables):
    document = postmortem_document(diagnose(db, [plant(db, **tables)], Scope(("run",))))
    return document, to_markdown(document, "chart")[0]


def slow_between(start_s, end_s, seconds, offset_s=0):
    return [request(offset_s + n, 2000 if start_s <= n < end_s else 400) for n in range(seconds)]


def test_an_incident_is_a_sentence_then_one_chart_a_table_and_one_remedy(db):
    document, markdown = told(db, requests=slow_between(200, 260, 600))
    assert document.blocks[0].text.startswith("From 04:30:00 to 04:30:59, replies took 4.9 times as long as usual, ")
    headings = [n for n, block in enumerate(document.blocks) if isinstance(block, Heading)]
    chart, table, *_ = section = document.blocks[headings[0] + 1 : headings[1]]
    assert [(mark.start_s - T0, mark.end_s - T0) for mark in chart.data.marks] == [pytest.approx((200, 260), abs=1)]
    assert (list(chart.data.lines), sum(isinstance(block, Chart) for block in section)) == (["observed", "expected"], 1)
    assert ["Whole reply, median", "400 ms", "2 s"] in table.rows
    assert (markdown.count("Remedy"), "quiet" in markdown) == (1, False)


def test_times_carry_their_date_across_midnight(db):
    document, _ = told(db, requests=slow_between(200, 260, 600, offset_s=-T0 % 86_400 - 230))
    assert document.blocks[0].text.startswith("From Dec 23 23:59:30 to Dec 24 00:00:29, ")


def test_a_short_run_has_no_busiest_half_hour(db):
    _, markdown = told(db, requests=[request(n / 10, visitor="v") for n in range(200)])
    assert ("It was quiet" in markdown, "half hour" in markdown.lower()) == (True, False)


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"requests": [request(n) for n in range(6)]}, "too few requests"),
        ({"requests": [request(n, None) for n in range(200)]}, "have no times"),
        ({"samples": [Sample(T0 + n, "a:1", healthy=True) for n in range(60)]}, "there are no requests"),
        ({"requests": [request(n, outcome="ok" if n % 60 else "empty") for n in range(3000)]}, "50 requests"),
        (
            {
                "requests": [
                    *(request(n, model="busy") for n in range(3000)),
                    *(request(30 * n + 0.5, outcome="ok" if n % 40 else "empty", model="rare") for n in range(100)),
                ]
            },
            "3 requests for the model rare (3%) failed",
        ),
    ],
    ids=["few requests", "no times", "readings alone", "scattered failures", "those of one model"],
)
def test_what_could_not_be_seen_is_said_in_place_of_quiet(db, tables, words):
    document, markdown = told(db, **tables)
    assert words in document.blocks[0].text
    assert "quiet" not in markdown
