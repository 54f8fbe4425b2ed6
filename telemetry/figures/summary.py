"""Every figure of a report, gathered under its JSON key."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec

from telemetry.errors import CannotMeasure
from telemetry.figures import behaviour, day, overlap, replicas, totals, verdicts, visitors, windows
from telemetry.figures.generator import generator
from telemetry.figures.scope import Scope
from telemetry.records import Run
from telemetry.slo import Slo, parse_slo
from telemetry.store.access import list_runs, pruning_of
from telemetry.store.db import Db, Row
from telemetry.units import iso


def describe_run(run: Run) -> Row:
    fields = msgspec.structs.asdict(run)
    return fields | {key: fields[key] and iso(fields[key]) for key in ("created_at", "started_at", "ended_at")}


def run_listing(db: Db) -> list[Row]:
    counts = dict(db.connection.execute("SELECT run_id, count(*) FROM requests GROUP BY run_id").fetchall())
    return [describe_run(run) | {"requests": counts.get(run.run_id, 0)} for run in list_runs(db)]


def own_slos(run: Run) -> list[Slo]:
    return list(map(parse_slo, (run.settings or {}).get("slo") or ()))


def run_report(db: Db, run: Run, scope: Scope, slos: Sequence[Slo] = (), peaks: bool = True) -> Row:
    """Without `slos`, the run's own are judged. `peaks` are the figures that take longest on a large run."""
    settings = run.settings or {}
    notes = list(settings.get("notes", ()))
    pruned = pruning_of(db, run.run_id)
    if pruned and pruned.figures and scope.run_ids == (run.run_id,):
        if slos or scope != Scope.of(run):
            raise CannotMeasure(f"The rows of {run.run_id} were pruned. Only its plain report is left.")
        kept = pruned.figures
        return kept | {"notes": [*kept["notes"], "The rows were pruned; this is the report kept then."]}
    if pruned and (scope.since_s or 0) < pruned.ts:
        notes.append(f"Rows from before {iso(round(pruned.ts))} were pruned, and are not counted.")
    if warmup_s := settings.get("warmup_s"):
        left_out = db.value(f"SELECT count(*) FROM {Scope(scope.run_ids, None, Scope.of(run).since_s).requests}")
        notes.append(
            f"The {left_out:,} requests of the {warmup_s:g} s warm-up are stored, and left out of the figures."
        )
    if db.unavailable:
        notes.append(f"{db.unavailable} This report comes from the run's journal, which a later command will load.")
    return {"run": describe_run(run), **summarize(db, scope, slos or own_slos(run), peaks=peaks), "notes": notes}


def summarize(db: Db, scope: Scope, slos: Sequence[Slo] = (), by_kind: bool = True, peaks: bool = True) -> Row:
    figures = _totals_and_peaks if peaks else totals.totals
    summary = figures(db, scope)
    if by_kind:
        kinds = totals.kinds(db, scope)
        parts = {kind: dict(summary) if len(kinds) == 1 else figures(db, replace(scope, kind=kind)) for kind in kinds}
        summary["by_kind"] = {kind: part | totals.rates_within(part, summary) for kind, part in parts.items()}
    strain = generator(db, scope)
    judged = [verdicts.judge(db, scope.requests, slo, strain) for slo in slos]
    return summary | {
        "generator": strain,
        "errors": totals.commonest_errors(db, scope),
        "still_open": db.value(f"SELECT count(*) FROM {scope.table('open_requests')}"),
        "typing": behaviour.typing(db, scope),
        "agents": behaviour.agents(db, scope),
        "prompts": behaviour.prompts(db, scope),
        "replicas": replicas.replicas(db, scope, summary["duration_s"]),
        "drift": day.drift(db, scope),
        "server_totals": day.server_totals(db, scope),
        "slos": judged,
        "verdict": verdicts.overall(slo["verdict"] for slo in judged),
        "goodput": verdicts.goodput(db, scope, slos, summary["duration_s"]) if slos else None,
    }


def _totals_and_peaks(db: Db, scope: Scope) -> Row:
    # Percentiles and running sums each end on one core, so the costliest figures are worked out side by side.
    with ThreadPoolExecutor(1) as helper:
        sums = helper.submit(db.beside, totals.totals, scope)
        in_flight = helper.submit(db.beside, overlap.peak_in_flight, scope)
        worst = windows.window_figures(db, scope)
        callers, half_hour_source = visitors.visitor_figures(db, scope, worst["worst_window"])
        service, service_source = overlap.service(db, scope)
        connections, connections_source = overlap.peak_connections(db, scope)
    sources = {key: service_source for key in service if service[key] is not None}
    sources |= {"peak_connections": connections_source, "busiest_half_hour": half_hour_source}
    return {
        **sums.result(),
        **worst,
        "peak_in_flight": in_flight.result(),
        **service,
        "peak_connections": connections,
        **callers,
        "sources": {key: source for key, source in sources.items() if source},
    }
