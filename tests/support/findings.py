"""Reading a post-mortem's findings in a test."""

from datetime import datetime

import pytest

from reports.analysis.diagnosis.postmortem import diagnose
from reports.to_json import to_json
from support.rows import T0, plant
from telemetry.figures.scope import Scope


def spans(report, origin_s=T0):
    assert not [item for item in report["not_checked"] if "crashed" in item["needs"]]
    return [
        (f["code"], *(datetime.fromisoformat(f[edge]).timestamp() - origin_s for edge in ("start", "end")))
        for f in report["findings"]
    ]


def near(*findings, within_s=2):
    return [(code, *(pytest.approx(edge, abs=within_s) for edge in edges)) for code, *edges in findings]


def explain(db, **tables):
    report = to_json(diagnose(db, [plant(db, **tables)], Scope(("run",))))
    assert all(db.rows(finding["query"]) for finding in report["findings"])
    return report
