"""Runs every check, and joins the findings into incidents.

Each check looks for one kind of fault, and gives findings, or says why that fault is ruled out or could not be checked.
Findings that lie near each other in time and share a story become one incident, led by the one of highest rank.
"""

import importlib
import itertools
import math
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import msgspec

from reports.analysis.capacity.ceiling import headroom
from reports.analysis.capacity.results import Ceiling, Headroom
from reports.analysis.capacity.stored import latest_ceiling
from reports.analysis.diagnosis import checks
from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import (
    CheckContext,
    CheckResult,
    Finding,
    NotChecked,
    RuledOut,
    Thresholds,
    overlaps,
)
from reports.analysis.report import Report, run_report
from telemetry.errors import CannotMeasure
from telemetry.figures.scope import Scope
from telemetry.figures.series import Series, extent
from telemetry.figures.totals import spread
from telemetry.records import Run, RunSource, ServerProtocol
from telemetry.results import Spread
from telemetry.sql import FAILED
from telemetry.store.db import Db
from telemetry.units import ratio

SAME_INCIDENT_S = 5
_MOST_SPANS_COUNTED = 200


class Impact(msgspec.Struct, kw_only=True):
    failed_requests: int | None
    slow_requests: int | None
    slow_above_ms: float | None
    visitors: int | None
    visitors_affected: int | None
    downtime_s: float | None
    availability: float | None


@dataclass
class Diagnosis:
    context: CheckContext
    runs: Sequence[Run]
    report: Report
    incidents: list[list[Finding]]  # worst first, each led by its main finding
    ruled_out: list[RuledOut]
    not_checked: list[NotChecked]
    impact: Impact
    ceiling: Ceiling | None  # the latest of the runs' target

    @property
    def span_s(self) -> tuple[float, float]:
        return self.context.span_s

    @property
    def headroom(self) -> Headroom | None:
        return headroom(self.ceiling, self.report.figures.peaks) if self.ceiling else None

    def series(self, start_s: float, end_s: float, margin_s: float = math.inf) -> Series:
        """For a chart of that span, from the rows within `margin_s` of it."""
        scope = self.context.scope
        near = scope if margin_s == math.inf else scope.within(start_s - margin_s, end_s + margin_s)
        return Series(self.context.db, near, start_s, end_s)


def bounds(incident: Sequence[Finding]) -> tuple[float, float]:
    return min(finding.start_s for finding in incident), max(finding.end_s for finding in incident)


def all_checks() -> list[ModuleType]:
    return [
        importlib.import_module(f"{checks.__name__}.{module.name}") for module in pkgutil.iter_modules(checks.__path__)
    ]


def diagnose(db: Db, runs: Sequence[Run], scope: Scope, limits: Thresholds | None = None) -> Diagnosis:
    if (span_s := extent(db, scope)) is None:
        raise CannotMeasure("There is nothing to explain: no requests, readings or events in that run or span.")
    is_fpga = all(run.protocol == ServerProtocol.FPGA for run in runs if run.protocol) and any(
        run.protocol for run in runs
    )
    report = run_report(db, runs[0], scope)
    context = CheckContext(db, scope, span_s, report.figures, is_fpga, limits or Thresholds())
    results: list[CheckResult] = []
    for module in all_checks():
        try:
            results += list(module.check(context))
        except Exception as error:  # a broken check must cost only itself, and must never count as ruled out
            results += [
                NotChecked(code, f"a mended check: it crashed with {type(error).__name__}: {error}"[:300])
                for code in module.CODES
            ]
    findings = [result for result in results if isinstance(result, Finding)]
    found = {finding.code for finding in findings}
    found |= {FindingCode.RESTART} if FindingCode.RESTART_LOOP in found else set()
    unchecked = {v.code: v for v in results if isinstance(v, NotChecked) and v.code not in found}
    cleared = {v.code: v for v in results if isinstance(v, RuledOut) and v.code not in found | unchecked.keys()}
    incidents = _incidents(findings)
    targets = {run.target for run in runs if run.source is not RunSource.CEILING} - {None}
    return Diagnosis(
        context=context,
        runs=runs,
        report=report,
        incidents=incidents,
        ruled_out=list(cleared.values()),
        not_checked=list(unchecked.values()),
        impact=_impact(context, incidents, downtime_known=FindingCode.OUTAGE not in unchecked),
        ceiling=latest_ceiling(db, targets.pop()) if len(targets) == 1 else None,
    )


def _incidents(findings: list[Finding]) -> list[list[Finding]]:
    """Each finding joins the highest-ranked one near it in time that shares a story."""
    incidents: list[list[Finding]] = []
    for finding in sorted(findings, key=lambda f: (-f.rank, f.start_s, f.subject or "")):
        for incident in incidents:
            if incident[0].stories[0] in finding.stories and overlaps(
                finding.start_s, finding.end_s, incident, SAME_INCIDENT_S
            ):
                incident.append(finding)
                break
        else:
            incidents.append([finding])

    def harm(incident: list[Finding]) -> tuple[float, ...]:
        return (
            -sum(f.duration_s for f in incident if f.code == FindingCode.OUTAGE),
            -incident[0].rank,
            -incident[0].duration_s,
        )

    return sorted(incidents, key=harm)


def _impact(context: CheckContext, incidents: list[list[Finding]], downtime_known: bool) -> Impact:
    db, requests, totals = context.db, context.scope.requests, context.figures.totals
    spans = [bounds(incident) for incident in incidents[:_MOST_SPANS_COUNTED]]
    inside = " OR ".join(f"epoch(sent_at) BETWEEN {start_s} AND {end_s}" for start_s, end_s in spans) or "false"
    usual = spread(db, "latency_ms", f"{requests} WHERE outcome = 'ok' AND NOT ({inside})") if spans else Spread()
    usual = usual if usual.count else totals.latency_ms
    # Slow is well past the median, and past what the slower requests take outside the incidents.
    slow_ms = max(context.limits.slow_factor * (usual.p50 or 0), usual.p99 or 0) if usual.count else None
    unanswered = "outcome = 'cancelled' AND ttft_ms IS NULL"
    too_long = f"coalesce(latency_ms > {slow_ms or 'NULL'}, {unanswered})"
    is_slow = f"({inside}) AND (outcome = 'ok' OR {unanswered}) AND {too_long}"
    slow, visitors, affected = db.values(
        f"""SELECT coalesce(sum(slow), 0), count(visitor), count(visitor) FILTER (slow > 0 OR failed) FROM (
            SELECT visitor, count(*) FILTER ({is_slow}) AS slow, bool_or({FAILED}) AS failed
            FROM {requests} GROUP BY visitor)"""
    )
    findings = itertools.chain.from_iterable(incidents)
    downtime_s = sum(finding.duration_s for finding in findings if finding.code is FindingCode.OUTAGE)
    return Impact(
        failed_requests=totals.failed if totals.requests else None,
        slow_requests=slow if slow_ms else None,
        slow_above_ms=slow_ms,
        visitors=visitors or None,
        visitors_affected=affected if visitors else None,
        downtime_s=downtime_s if downtime_known else None,
        availability=max(0.0, 1 - (ratio(downtime_s, context.span_s[1] - context.span_s[0]) or 0))
        if downtime_known
        else None,
    )
