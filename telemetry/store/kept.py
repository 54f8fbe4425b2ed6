"""Reading back the results that the store keeps as JSON: a ceiling's steps, nights, and the reports of pruned runs.

They are kept exactly as `--json` prints them, so this undoes what `reports/to_json.py` does. A key that an earlier
release did not write, such as a newer metric's, reads as unknown.
"""

from typing import Any

import msgspec
from msgspec import Struct, convert

from telemetry.metrics import REQUEST_SHARES, TIMINGS
from telemetry.records import Result, ResultKind
from telemetry.results import Figures, FigureSource, Goodput, SloReason, SloResult, Verdict
from telemetry.slo import parse_slo
from telemetry.store.db import Db

JsonObject = dict[str, Any]


class KeptReport(Struct):
    figures: Figures
    slos: list[SloResult]
    goodput: Goodput | None
    notes: list[str]


class Pruning(Struct):
    before_s: float  # rows from before this are gone
    report: KeptReport | None  # kept if that was all of them


def results_of(db: Db, kind: ResultKind, run_id: str | None = None) -> list[Result]:
    """Oldest first; of one run, or of all."""
    rows = db.tuples(
        "SELECT epoch(ts), figures FROM results WHERE kind = ? AND coalesce(run_id = ?, true) ORDER BY ts", kind, run_id
    )
    return [Result(ts, kind, msgspec.json.decode(figures)) for ts, figures in rows]


def pruning_of(db: Db, run_id: str) -> Pruning | None:
    if not (results := results_of(db, ResultKind.PRUNED, run_id)):
        return None
    kept = results[-1].figures
    return Pruning(results[-1].ts, _report_from_json(kept) if kept else None)


def _report_from_json(kept: JsonObject) -> KeptReport:
    slos = list(map(slo_result_from_json, kept["slos"]))
    return KeptReport(
        figures_from_json(kept), slos, kept["goodput"] and convert(kept["goodput"], Goodput), kept["notes"]
    )


def figures_from_json(kept: JsonObject) -> Figures:
    generator = kept["generator"]
    nested = {
        "totals": _totals(kept),
        "peaks": kept,
        "by_kind": {kind: {"totals": _totals(part), "peaks": part} for kind, part in kept.get("by_kind", {}).items()},
        "generator": generator | {"health": None if generator["limited"] is None else generator},
        "replicas": kept["replicas"] and _replicas(kept["replicas"]),
    }
    return convert(kept | nested, Figures)


def _totals(kept: JsonObject) -> JsonObject:
    return kept | {
        "shares": {share.key: kept.get(share.key) for share in REQUEST_SHARES},
        "timings": {timing.key: kept.get(timing.key, {}) for timing in TIMINGS},
    }


def _replicas(kept: JsonObject) -> JsonObject:
    was_scraped = kept["source"] == FigureSource.REPLICA_COUNTERS
    return kept | {"each": [replica | {"readings": replica if was_scraped else None} for replica in kept["each"]]}


def slo_result_from_json(kept: JsonObject) -> SloResult:
    slo = parse_slo(kept["slo"])
    reasons = {reason.format(metric=slo.figure): reason for reason in SloReason}
    counts = {name: kept[name] for name in SloResult.__struct_fields__ if name not in ("slo", "verdict", "reason")}
    return SloResult(slo=slo, verdict=Verdict(kept["verdict"]), reason=reasons.get(kept["why"]), **counts)
