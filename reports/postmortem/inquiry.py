"""Runs every check, and joins the findings into incidents."""

import functools
import importlib
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

from reports.ceiling import headroom, latest_ceiling
from reports.postmortem import checks
from reports.postmortem.case import Case, Finding, NotChecked, RuledOut, Thresholds, Verdict, overlaps
from telemetry.errors import CannotMeasure
from telemetry.figures.scope import FAILED, Scope
from telemetry.figures.series import extent
from telemetry.figures.summary import describe_run, run_report
from telemetry.figures.totals import ratio, spread
from telemetry.records import Run
from telemetry.store.db import Db, Row
from telemetry.units import iso

SAME_INCIDENT_S = 5


@dataclass
class Inquiry:
    case: Case
    runs: Sequence[Run]
    span_s: tuple[float, float]
    incidents: list[list[Finding]]  # worst first, each led by its main finding
    ruled_out: list[RuledOut]
    not_checked: list[NotChecked]

    @functools.cached_property
    def ceiling(self) -> Row | None:
        targets = {run.target for run in self.runs if run.source != "ceiling"} - {None}
        return latest_ceiling(self.case.db, targets.pop()) if len(targets) == 1 else None

    @functools.cached_property
    def impact(self) -> Row:
        case, (start_s, end_s) = self.case, self.span_s
        spans = [bounds(incident) for incident in self.incidents]
        inside = " OR ".join(f"epoch(sent_at) BETWEEN {a} AND {b}" for a, b in spans[:200]) or "false"
        outside = f"{case.scope.requests} WHERE outcome = 'ok' AND NOT ({inside})"
        usual = spread(case.db, "latency_ms", outside) if spans else None
        usual = usual if usual and usual["count"] else case.summary["latency_ms"]
        # Slow is well past the median, and past what the slower requests take outside the incidents.
        slow_ms = max(case.limits.slow_factor * usual["p50"], usual["p99"]) if usual["count"] else None
        unanswered = "outcome = 'cancelled' AND ttft_ms IS NULL"
        too_long = f"coalesce(latency_ms > {slow_ms or 'NULL'}, {unanswered})"
        slow = f"({inside}) AND (outcome = 'ok' OR {unanswered}) AND {too_long}"
        touched = case.db.one(
            f"""SELECT coalesce(sum(slow), 0) AS slow, count(visitor) AS visitors,
                count(visitor) FILTER (slow > 0 OR failed) AS affected FROM (
                SELECT visitor, count(*) FILTER ({slow}) AS slow, bool_or({FAILED}) AS failed
                FROM {case.scope.requests} GROUP BY visitor)"""
        )
        downtime_s = sum(
            finding.duration_s for incident in self.incidents for finding in incident if finding.code == "outage"
        )
        known = not any(item.code == "outage" for item in self.not_checked)
        return {
            "failed_requests": case.summary["failed"] if case.summary["requests"] else None,
            "slow_requests": touched["slow"] if slow_ms else None,
            "slow_above_ms": slow_ms,
            "visitors": touched["visitors"] or None,
            "visitors_affected": touched["affected"] if touched["visitors"] else None,
            "downtime_s": downtime_s if known else None,
            "availability": max(0.0, 1 - (ratio(downtime_s, end_s - start_s) or 0)) if known else None,
        }

    def figures(self) -> Row:
        """What `postmortem --json` prints."""
        return {
            "runs": list(map(describe_run, self.runs)),
            "summary": self.case.summary,
            "impact": self.impact,
            "headroom": self.ceiling and headroom(self.ceiling, self.case.summary),
            "findings": [_plain(f, number) for number, incident in enumerate(self.incidents, 1) for f in incident],
            "ruled_out": [vars(item) for item in self.ruled_out],
            "not_checked": [vars(item) for item in self.not_checked],
        }


def _plain(finding: Finding, incident: int) -> Row:
    times = {"start": iso(finding.start_s), "end": iso(finding.end_s), "duration_s": round(finding.duration_s, 3)}
    told = ("subject", "title", "observed", "inferred", "remedy", "evidence", "query")
    return {"code": finding.code, "incident": incident, **times, **{key: getattr(finding, key) for key in told}}


def bounds(incident: Sequence[Finding]) -> tuple[float, float]:
    return min(finding.start_s for finding in incident), max(finding.end_s for finding in incident)


def all_checks() -> list[ModuleType]:
    return [
        importlib.import_module(f"{checks.__name__}.{module.name}") for module in pkgutil.iter_modules(checks.__path__)
    ]


def investigate(db: Db, runs: Sequence[Run], scope: Scope, limits: Thresholds | None = None) -> Inquiry:
    if (span_s := extent(db, scope)) is None:
        raise CannotMeasure("There is nothing to explain: no requests, readings or events in that run or span.")
    is_fpga = all(run.protocol == "fpga" for run in runs if run.protocol) and any(run.protocol for run in runs)
    case = Case(db, scope, run_report(db, runs[0], scope), is_fpga, limits or Thresholds())
    verdicts: list[Verdict] = []
    for module in all_checks():
        try:
            verdicts += list(module.check(case))
        except Exception as error:  # a broken check must cost only itself, and must never count as ruled out
            verdicts += [
                NotChecked(code, f"a mended check: it crashed with {type(error).__name__}: {error}"[:300])
                for code in module.CODES
            ]
    findings = [verdict for verdict in verdicts if isinstance(verdict, Finding)]
    found = {finding.code for finding in findings}
    found |= {"restart"} if "restart_loop" in found else set()
    unchecked = {v.code: v for v in verdicts if isinstance(v, NotChecked) and v.code not in found}
    cleared = {v.code: v for v in verdicts if isinstance(v, RuledOut) and v.code not in found | unchecked.keys()}
    return Inquiry(case, runs, span_s, _incidents(findings), list(cleared.values()), list(unchecked.values()))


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
        return -sum(f.duration_s for f in incident if f.code == "outage"), -incident[0].rank, -incident[0].duration_s

    return sorted(incidents, key=harm)
