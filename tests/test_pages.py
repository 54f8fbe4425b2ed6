"""Every kind of source gets every kind of page, however little it holds."""

import pytest

import tidegauge
from dashboards.live import LiveStats
from reports.compare import compare_document, compare_runs
from reports.document import Chart
from reports.pages import report_page
from reports.postmortem.document import postmortem_document
from reports.postmortem.inquiry import investigate
from reports.render.markdown import to_markdown
from support.paths import CAPTURES
from support.rows import T0, plant, request
from telemetry.figures.generator import generator
from telemetry.figures.scope import Scope
from telemetry.records import OUR_FAULT, Batch, Tick
from telemetry.store.access import reading_run


@pytest.mark.parametrize(
    ("capture", "chart", "finding"),
    [
        ("nginx/quick-restart-access-combined.log", "Requests by outcome", "outage"),
        ("nginx/quick-restart-access-timing.log", "Latency of ok requests", "outage"),
        ("nginx/quick-restart-error.log", None, "outage"),
        ("nginx/quick-restart-events.csv", None, None),
        ("fpga/telemetry.jsonl", "Jobs, by the server's own log", "restart"),
        ("fpga/telemetry.rollup.jsonl", "Latency, by the server's own rollups", None),
        ("fpga/rotation-events.synthetic.jsonl", None, "rotation"),
    ],
)
def test_one_file_alone(cli, capture, chart, finding):
    tidegauge.import_files([CAPTURES / capture], cli.store)
    with reading_run(cli.store, None) as (db, run):
        _, report = report_page(db, run, Scope.of(run), (), charts=True)
        inquiry = investigate(db, [run], Scope.of(run))
        documents = [report, postmortem_document(inquiry), compare_document(compare_runs(db, run, run))]
    titles = [block.title for block in report.blocks if isinstance(block, Chart)]
    assert any(title.startswith(chart) for title in titles) if chart else not titles
    codes = [found.code for incident in inquiry.incidents for found in incident]
    assert finding in codes if finding else not codes
    assert not any("crashed" in item.needs for item in inquiry.not_checked)
    assert not any("None" in to_markdown(document, "chart")[0] for document in documents)


@pytest.mark.parametrize(
    ("fields", "busy_workers"),
    [({}, 0), ({}, 1), ({"doubt_ms": 6}, 0), ({"doubt_ms": 4}, 0), ({"late_ms": 26}, 0), ({"error": OUR_FAULT}, 0)],
)
def test_the_live_view_and_the_report_agree_on_the_generator(db, fields, busy_workers):
    rows = [request(n, ttft_ms=100, **{"late_ms": 1} | fields) for n in range(20)]
    ticks = [Tick(f"w{w}", T0 + n, 250, float(w < busy_workers), 1, 0, 1, True) for n in range(20) for w in range(8)]
    plant(db, requests=rows, ticks=ticks)
    live = LiveStats()
    live.add(Batch(requests=rows, ticks=ticks))
    reasons = generator(db, Scope(("run",)))["reasons"]
    assert live.tallies()[1].strain_reasons() == reasons
    assert bool(reasons) == (bool(busy_workers) or fields not in ({}, {"doubt_ms": 4}))
