def test_a_finished_runs_report_loads_no_numpy(cli):
    """It would add a tenth to the CPU of a short load test."""
    modules = "tidegauge.workflows.reporting, reports.to_json, reports.documents.report"
    assert cli("-c", f"import sys, {modules}; print('numpy' in sys.modules)", program="python").out.strip() == "False"
