import pytest

from support.rows import plant, request
from telemetry.store.access import writing

REPORT = """
import sys, tidegauge.cli
sys.argv = ["tidegauge", "report", "--json"]
try:
    tidegauge.cli.main()
finally:
    print("reports.analysis_json" in sys.modules, file=sys.stderr)
"""


def test_a_finished_runs_report_loads_no_numpy(cli):
    """It would add a tenth to the CPU of a short load test."""
    modules = "tidegauge.workflows.reporting, reports.to_json, reports.documents.report"
    assert cli("-c", f"import sys, {modules}; print('numpy' in sys.modules)", program="python").out.strip() == "False"


@pytest.mark.e2e
def test_nor_does_its_json_load_the_diagnosis(cli):
    with writing(cli.store) as db:
        plant(db, requests=[request(0)])
    assert cli("-c", REPORT, program="python").err.strip() == "False"
