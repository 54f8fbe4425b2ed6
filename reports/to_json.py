"""Typed results as the JSON that is released: what `--json` prints and the Python API returns.

A struct becomes an object with its fields' names, an enum its value, and a moment ISO 8601. The functions below are the
types whose released shape differs from that. Keys may be added here, but never renamed or dropped.
"""

import functools
import importlib
import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from enum import Enum
from typing import Any, cast

import msgspec

from reports.analysis.capacity.results import Ceiling, SearchEnd, Step
from reports.analysis.check.results import Check
from reports.analysis.grid import CELL_FIGURES, GRID_CONFIDENCE, Cell, Grid, Repeated
from reports.analysis.report import Report
from reports.documents.ceiling import SEARCH_ENDS, step_gaps, step_reason
from reports.documents.check import changed_words, check_reasons
from reports.documents.generator import generator_reasons
from reports.documents.grid import grid_warnings
from reports.documents.phrases import SOURCE_WORDS, slo_reason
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
_GENERATOR_KEYS_OF_ANY_RUN = ("limited", "gaps", "interrupted", "cut_replies", "unrecorded_s")


def to_json(result: object) -> Any:
    # Importing `analysis_json` registers the other results' encoders.
    # Every load test ends with its report, which should not wait for NumPy and the diagnosis to load.
    if not isinstance(result, Report) or result.present:
        importlib.import_module("reports.analysis_json")
    return encode(result)


@functools.singledispatch
def encode(value: object) -> object:
    return value


@encode.register
def _enum(value: Enum) -> object:
    return value.value


@encode.register
def _moment(value: datetime) -> str:
    return value.isoformat()


@encode.register(list)
@encode.register(tuple)
def _sequence(values: Sequence[object]) -> list[object]:
    return list(map(encode, values))


@encode.register(dict)
def _mapping(values: Mapping[Any, object]) -> JsonObject:
    return {str(key): encode(value) for key, value in values.items()}


@encode.register
def _struct(value: msgspec.Struct) -> JsonObject:
    return fields(value)


def fields(value: msgspec.Struct, *, without: Sequence[str] = (), inlined: Sequence[str] = ()) -> JsonObject:
    """An inlined field's own keys take its place."""
    found: JsonObject = {}
    for name in value.__struct_fields__:
        if name in inlined:
            found |= cast(JsonObject | None, encode(getattr(value, name))) or {}
        elif name not in without:
            found[name] = encode(getattr(value, name))
    return found


def attributes(value: object, *names: str) -> JsonObject:
    return {name: encode(getattr(value, name)) for name in names}


# Runs and reports


@encode.register
def _figure_source(source: FigureSource) -> str:
    return SOURCE_WORDS[source]


@encode.register
def _run(run: Run) -> JsonObject:
    times = {"created_at": run.created_at, "started_at": run.started_at, "ended_at": run.ended_at}
    return fields(run) | {name: at_s and iso(at_s) for name, at_s in times.items()}


@encode.register
def _listed_run(listed: ListedRun) -> JsonObject:
    return fields(listed, inlined=["run"])


@encode.register
def _totals(totals: Totals) -> JsonObject:
    return fields(totals, inlined=["shares", "timings"])


@encode.register
def _peak_sources(sources: PeakSources) -> JsonObject:
    return {figure: source for figure, source in fields(sources).items() if source}


@encode.register
def _kind_figures(figures: KindFigures) -> JsonObject:
    return fields(figures, inlined=["totals", "peaks"])


@encode.register
def _replica(replica: ReplicaFigures) -> JsonObject:
    return fields(replica, inlined=["readings"])


@encode.register
def _generator(generator: GeneratorFigures) -> JsonObject:
    if generator.health:
        known = fields(generator, inlined=["health"])
    else:
        known = attributes(generator, *_GENERATOR_KEYS_OF_ANY_RUN)
    return known | {"reasons": generator_reasons(generator.health)}


@encode.register
def _figures(figures: Figures) -> JsonObject:
    return fields(figures, without=["peaks_deferred"], inlined=["totals", "peaks"])


@encode.register
def _slo_result(result: SloResult) -> JsonObject:
    slo = result.slo
    rule = {"slo": slo.text, "limit": slo.limit, "unit": slo.metric.unit.value, "why": slo_reason(result)}
    evidence = {"few_samples": bool(result.more_needed), "more_needed": result.more_needed}
    return rule | fields(result, without=["rule", "reason"]) | evidence


@encode.register
def _report(report: Report) -> JsonObject:
    judged = attributes(report, "slos", "goodput", "run_verdict", "verdict")
    own = attributes(report, *(name for name in ("ceiling", "grid", "check") if getattr(report, name)))
    if report.present:
        own["now"] = list(map(_spell, report.present.told))
    return {"run": _run(report.run), **_figures(report.figures), **judged, "notes": [*report_notes(report)], **own}


def _spell(spell: Spell) -> JsonObject:
    where = {"model": spell.lane.model or None, "replica": spell.lane.replica}
    return {**attributes(spell, "state", "failed", "held"), **where, "start": iso(spell.start_s)}


# Ceilings


@encode.register
def _search_end(end: SearchEnd) -> str:
    return SEARCH_ENDS[end]


@encode.register
def _step(step: Step) -> JsonObject:
    figures = _figures(step.figures)
    del figures["by_kind"]
    figures["generator"]["gaps"] = step_gaps(step)
    own = fields(step, without=["unit", "level", "figures", "reason", "silent_workers", "workers"])
    return {step.unit.value: step.level, **figures, **own, "why": encode(step_reason(step))}


@encode.register
def _ceiling(ceiling: Ceiling) -> JsonObject:
    unit = ceiling.unit.value
    error_free = peak = None
    if step := ceiling.highest_without_errors:
        error_free = {unit: step.level, "p95_ms": step.figures.totals.latency_ms.p95, "requesters": step.requesters}
    if step := ceiling.throughput_peak:
        peak = {unit: step.level, "output_tokens_per_s": step.output_tokens_per_s or 0.0}
    return {
        "ceiling": ceiling.level,
        "exact": ceiling.is_exact,
        "at_most": ceiling.upper_bound if ceiling.level and math.isfinite(ceiling.upper_bound) else None,
        "slo_ceiling": ceiling.slo_level,
        "highest_without_errors": error_free,
        "throughput_peak": peak,
        **fields(ceiling, without=["level", "slo_level", "highest_without_errors", "throughput_peak"]),
    }


# Grids


@encode.register
def _cell(cell: Cell) -> JsonObject:
    """Each figure is its mean, so that a script need not know of the repeats."""
    found = fields(cell)
    for name in CELL_FIGURES:
        figure: Repeated = getattr(cell, name)
        found |= {name: figure.mean, f"{name}_interval": encode(figure.interval), f"{name}_repeats": figure.values}
    return found


@encode.register
def _grid(grid: Grid) -> JsonObject:
    judged = {"verdict": encode(grid.verdict), "confidence": GRID_CONFIDENCE, "warnings": list(grid_warnings(grid))}
    return fields(grid) | judged


# Checks


@encode.register
def _check(check: Check) -> JsonObject:
    words = {"reasons": list(check_reasons(check)), "changed": list(map(changed_words, check.changes))}
    return fields(check) | words


@encode.register
def _probe(probe: Probe) -> JsonObject:
    return fields(probe) | {"ts": iso(probe.ts)}
