"""Typed results as the JSON that is released: what `--json` prints and the Python API returns.

A struct becomes an object with its fields' names, an enum its value, and a moment ISO 8601. The functions below are the
types whose released shape differs from that. Keys may be added here, but never renamed or dropped.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from enum import Enum
from typing import Any

import msgspec
import numpy as np

from reports.analysis.capacity.results import Ceiling, SearchEnd, Step
from reports.analysis.check.results import Check
from reports.analysis.compare.changes import CONFIDENCE, Change
from reports.analysis.compare.runs import Comparison
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.incidents import Incident
from reports.analysis.diagnosis.postmortem import Diagnosis
from reports.analysis.diagnosis.targets import TargetDiagnoses
from reports.analysis.explanation import Explanation, Pause
from reports.analysis.grid import CELL_FIGURES, GRID_CONFIDENCE, Cell, Grid, Repeated
from reports.analysis.nights import JobResult
from reports.analysis.report import Report
from reports.analysis.trends import NightRecord
from reports.documents.ceiling import SEARCH_ENDS, step_gaps, step_reason
from reports.documents.check import changed_words, check_reasons
from reports.documents.comparison import compared_at, comparison_warnings
from reports.documents.explanation import explanation_summary
from reports.documents.generator import generator_reasons
from reports.documents.grid import grid_warnings
from reports.documents.night import BASELINE_NOTES, night_news
from reports.documents.phrases import SOURCE_WORDS, slo_reason
from reports.documents.postmortem.accounts import ground_words, need_words
from reports.documents.postmortem.sentences import incident_sentence, remedy_of, wording
from reports.documents.report import report_notes
from telemetry.records import Probe, Run
from telemetry.results import (
    Figures,
    FigureSource,
    GeneratorFigures,
    KindFigures,
    ListedRun,
    PeakSources,
    ReplicaFigures,
    SloResult,
    Totals,
)
from telemetry.service.spells import Spell
from telemetry.units import iso

JsonObject = dict[str, Any]
_OF_ANY_TRAFFIC = ("limited", "gaps", "interrupted", "cut_replies", "unrecorded_s")


def to_json(result: object) -> Any:
    return _encode(result)


@functools.singledispatch
def _encode(value: object) -> object:
    return value


@_encode.register
def _enum(value: Enum) -> object:
    return value.value


@_encode.register
def _numpy_scalar(value: np.generic) -> object:
    return value.item()


@_encode.register
def _moment(value: datetime) -> str:
    return value.isoformat()


@_encode.register(list)
@_encode.register(tuple)
def _sequence(values: Sequence[object]) -> list[object]:
    return list(map(_encode, values))


@_encode.register(dict)
def _mapping(values: Mapping[Any, object]) -> JsonObject:
    return {str(key): _encode(value) for key, value in values.items()}


@_encode.register
def _struct(value: msgspec.Struct) -> JsonObject:
    return _fields(value)


def _fields(value: msgspec.Struct, *, without: Sequence[str] = (), inlined: Sequence[str] = ()) -> JsonObject:
    """An inlined field's own keys take its place."""
    found: JsonObject = {}
    for name in value.__struct_fields__:
        if name in inlined:
            found |= to_json(getattr(value, name)) or {}
        elif name not in without:
            found[name] = _encode(getattr(value, name))
    return found


def attributes(value: object, *names: str) -> JsonObject:
    return {name: _encode(getattr(value, name)) for name in names}


# Runs and reports


@_encode.register
def _figure_source(source: FigureSource) -> str:
    return SOURCE_WORDS[source]


@_encode.register
def _run(run: Run) -> JsonObject:
    times = {"created_at": run.created_at, "started_at": run.started_at, "ended_at": run.ended_at}
    return _fields(run) | {name: at_s and iso(at_s) for name, at_s in times.items()}


@_encode.register
def _listed_run(listed: ListedRun) -> JsonObject:
    return _fields(listed, inlined=["run"])


@_encode.register
def _totals(totals: Totals) -> JsonObject:
    return _fields(totals, inlined=["shares", "timings"])


@_encode.register
def _peak_sources(sources: PeakSources) -> JsonObject:
    return {figure: source for figure, source in _fields(sources).items() if source}


@_encode.register
def _kind_figures(figures: KindFigures) -> JsonObject:
    return _fields(figures, inlined=["totals", "peaks"])


@_encode.register
def _replica(replica: ReplicaFigures) -> JsonObject:
    return _fields(replica, inlined=["readings"])


@_encode.register
def _generator(generator: GeneratorFigures) -> JsonObject:
    known = _fields(generator, inlined=["health"]) if generator.health else attributes(generator, *_OF_ANY_TRAFFIC)
    return known | {"reasons": generator_reasons(generator.health)}


@_encode.register
def _figures(figures: Figures) -> JsonObject:
    return _fields(figures, without=["peaks_deferred"], inlined=["totals", "peaks"])


@_encode.register
def _slo_result(result: SloResult) -> JsonObject:
    slo = result.slo
    rule = {"slo": slo.text, "limit": slo.limit, "unit": slo.metric.unit.value, "why": slo_reason(result)}
    evidence = {"few_samples": bool(result.more_needed), "more_needed": result.more_needed}
    return rule | _fields(result, without=["rule", "reason"]) | evidence


@_encode.register
def _report(report: Report) -> JsonObject:
    judged = attributes(report, "slos", "goodput", "run_verdict", "verdict")
    own = attributes(report, *(name for name in ("ceiling", "grid", "check") if getattr(report, name)))
    own |= {"now": list(map(_spell, report.present.told))} if report.present else {}
    return {"run": _run(report.run), **_figures(report.figures), **judged, "notes": [*report_notes(report)], **own}


def _spell(spell: Spell) -> JsonObject:
    where = {"model": spell.lane.model or None, "replica": spell.lane.replica}
    return {**attributes(spell, "state", "failed", "held"), **where, "start": iso(spell.start_s)}


# Ceilings


@_encode.register
def _search_end(end: SearchEnd) -> str:
    return SEARCH_ENDS[end]


@_encode.register
def _step(step: Step) -> JsonObject:
    figures = _figures(step.figures)
    del figures["by_kind"]
    figures["generator"]["gaps"] = step_gaps(step)
    own = _fields(step, without=["unit", "level", "figures", "reason", "silent_workers", "workers"])
    return {step.unit.value: step.level, **figures, **own, "why": _encode(step_reason(step))}


@_encode.register
def _ceiling(ceiling: Ceiling) -> JsonObject:
    unit, clean, peak = ceiling.unit.value, ceiling.highest_without_errors, ceiling.throughput_peak
    return {
        "ceiling": ceiling.level,
        "exact": ceiling.is_exact,
        "at_most": ceiling.upper_bound if ceiling.level and math.isfinite(ceiling.upper_bound) else None,
        "slo_ceiling": ceiling.slo_level,
        "highest_without_errors": clean
        and {unit: clean.level, "p95_ms": clean.figures.totals.latency_ms.p95, "requesters": clean.requesters},
        "throughput_peak": peak and {unit: peak.level, "output_tokens_per_s": peak.output_tokens_per_s or 0.0},
        **_fields(ceiling, without=["level", "slo_level", "highest_without_errors", "throughput_peak"]),
    }


# Grids


@_encode.register
def _cell(cell: Cell) -> JsonObject:
    """Each figure is its mean, so that a script need not know of the repeats."""
    found = _fields(cell)
    for name in CELL_FIGURES:
        figure: Repeated = getattr(cell, name)
        found |= {name: figure.mean, f"{name}_interval": _encode(figure.interval), f"{name}_repeats": figure.values}
    return found


@_encode.register
def _grid(grid: Grid) -> JsonObject:
    judged = {"verdict": _encode(grid.verdict), "confidence": GRID_CONFIDENCE, "warnings": list(grid_warnings(grid))}
    return _fields(grid) | judged


# Checks


@_encode.register
def _check(check: Check) -> JsonObject:
    words = {"reasons": list(check_reasons(check)), "changed": list(map(changed_words, check.changes))}
    return _fields(check) | words


@_encode.register
def _probe(probe: Probe) -> JsonObject:
    return _fields(probe) | {"ts": iso(probe.ts)}


# Comparisons and nights


@_encode.register
def _change(change: Change) -> JsonObject:
    return {"metric": change.metric.key} | attributes(change, "a", "b", "change", "interval", "verdict")


@_encode.register
def _comparison(comparison: Comparison) -> JsonObject:
    return attributes(
        comparison,
        "verdict",
        "measured",
        "a",
        "b",
        "min_change",
        "settings_that_differ",
        "ceilings",
        "server_changes",
        "by_kind",
        "by_model",
    ) | {
        "metrics": _encode(comparison.changes),
        "confidence": CONFIDENCE,
        "compared_at": compared_at(comparison),
        "paired": comparison.pairing
        and {
            "requests": comparison.pairing.requests,
            **{
                tally.timing.key: attributes(tally, "slower_in_a", "slower_in_b")
                for tally in comparison.pairing.tallies
            },
        },
        "prediction_errors": _encode(comparison.outturns),
        "warnings": list(comparison_warnings(comparison)),
    }


@_encode.register
def _night_record(night: NightRecord) -> JsonObject:
    told_as_news = ["unmet_slos", "changes", "server_changes", "incidents", "remarks"]
    return _fields(night, without=told_as_news) | {"news": list(night_news(night))}


@_encode.register
def _job_result(job: JobResult) -> JsonObject:
    note = BASELINE_NOTES[job.baseline_state] if job.baseline_state else None
    return _fields(job, without=["baseline_state"]) | {"baseline_note": note}


# Post-mortems


@_encode.register
def _diagnosis(diagnosis: Diagnosis) -> JsonObject:
    numbered = list(enumerate(diagnosis.incidents, 1))
    findings = [(finding, number) for number, incident in numbered for finding in incident.longest_first]
    return {
        "summary": _report(diagnosis.report),
        **attributes(diagnosis, "runs", "impact", "headroom", "doubts"),
        "quiet": diagnosis.is_quiet,
        "incidents": [_incident(diagnosis, incident, number) for number, incident in numbered],
        "findings": [_finding(diagnosis, *pair) for pair in (*findings, *((f, None) for f in diagnosis.caveats))],
        "ruled_out": [{"code": i.code.value, "evidence": ground_words(diagnosis, i)} for i in diagnosis.ruled_out],
        "not_checked": [{"code": i.code.value, "needs": need_words(diagnosis, i)} for i in diagnosis.not_checked],
    }


@_encode.register
def _target_diagnoses(found: TargetDiagnoses) -> JsonObject:
    """As one post-mortem. What cannot be added up, such as availability, is the worst target's."""
    parts = list(map(_diagnosis, found.each))
    incidents, findings = list[JsonObject](), list[JsonObject]()
    for part in parts:
        for item in (*part["incidents"], *part["findings"]):
            item["incident"] = item["incident"] and item["incident"] + len(incidents)
        incidents += part["incidents"]
        findings += part["findings"]
    unchecked = {item["code"]: item for part in parts for item in part["not_checked"]}
    cleared = set.intersection(*({item["code"] for item in part["ruled_out"]} for part in parts))
    counts = ("failed_requests", "slow_requests", "visitors", "visitors_affected")
    known = {name: [part["impact"][name] for part in parts if part["impact"][name] is not None] for name in counts}
    return parts[0] | {
        "summary": _report(found.report),
        "runs": [run for part in parts for run in part["runs"]],
        "impact": parts[0]["impact"] | {name: sum(values) if values else None for name, values in known.items()},
        "doubts": list(dict.fromkeys(doubt for part in parts for doubt in part["doubts"])),
        "quiet": all(part["quiet"] for part in parts),
        "incidents": incidents,
        "findings": findings,
        "ruled_out": [item for item in parts[0]["ruled_out"] if item["code"] in cleared],
        "not_checked": list(unchecked.values()),
        "targets": [{"target": one.target, **attributes(one, "impact", "doubts")} for one in found.each],
    }


def _incident(diagnosis: Diagnosis, incident: Incident, number: int) -> JsonObject:
    return {
        "incident": number,
        "start": iso(incident.start_s),
        "end": iso(incident.end_s),
        "target": diagnosis.target,
        "model": incident.service.model or None,
        "cause": incident.cause.code.value,
        **attributes(incident, "harm", "subject", "confidence", "requests_affected"),
        "causes": [
            {"cause": one.finding.code.value, "subject": one.subject, "share": round(one.share, 3)}
            for one in incident.causes
        ],
        "summary": incident_sentence(diagnosis, incident),
    }


def _finding(diagnosis: Diagnosis, finding: Finding, incident: int | None) -> JsonObject:
    return {
        "code": finding.code.value,
        "incident": incident,
        "start": iso(finding.start_s),
        "end": iso(finding.end_s),
        "duration_s": round(finding.duration_s, 3),
        **attributes(finding, "subject", "query"),
        **attributes(wording(diagnosis, finding), "title", "observed", "inferred"),
        "remedy": remedy_of(diagnosis, finding),
        "evidence": _encode(finding.facts),
    }


# Explanations


@_encode.register
def _explanation(found: Explanation) -> JsonObject:
    return {
        "run": _run(found.run),
        "session_id": found.session_id,
        "summary": explanation_summary(found),
        "fitted_on": found.fitted_on,
        **{f"{pause.value}_ms": found.paused_ms(pause) for pause in Pause},
        "requests": [
            {"sent_at": iso(turn.start_s), **_fields(turn, without=["start_s", "before_first_token_ms"])}
            for turn in found.turns
        ],
    }
