"""Every kind of source gets every kind of page, however little it holds."""

import pytest

import tidegauge
from reports.analysis.compare.runs import compare_runs
from reports.analysis.diagnosis.postmortem import diagnose
from reports.blocks import Chart
from reports.documents.comparison import comparison_document
from reports.documents.postmortem.document import postmortem_document
from reports.documents.report import report_document
from reports.render.markdown import to_markdown
from support.paths import CAPTURES
from telemetry.figures.scope import Scope
from telemetry.store.access import reading_run
from tidegauge.workflows.reporting import read_report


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
@pytest.mark.e2e
def test_one_file_alone(cli, capture, chart, finding):
    tidegauge.import_files([CAPTURES / capture], cli.store)
    report = report_document(*read_report(None, cli.store, with_charts=True))
    with reading_run(cli.store, None) as (db, run):
        diagnosis = diagnose(db, [run], Scope.of(run))
        documents = [report, postmortem_document(diagnosis), comparison_document(compare_runs(db, run, run))]
    titles = [block.title for block in report.blocks if isinstance(block, Chart)]
    assert any(title.startswith(chart) for title in titles) if chart else not titles
    codes = [found.code for incident in diagnosis.incidents for found in incident.findings]
    assert finding in codes if finding else not codes
    assert not any(item.error for item in diagnosis.not_checked)
    assert not any("None" in to_markdown(document, "chart")[0] for document in documents)
