"""Every figure of a scope, gathered."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from telemetry.figures import behaviour, flaws, overlap, totals, visitors, windows
from telemetry.figures.cache_misses import cache_misses
from telemetry.figures.clients import usage_by_client, usage_by_model
from telemetry.figures.drift import latency_drift
from telemetry.figures.fpga_server import server_totals
from telemetry.figures.generator import generator_figures
from telemetry.figures.gpus import gpu_figures, joules_per_output_token
from telemetry.figures.hidden import hidden_failures
from telemetry.figures.replicas import replica_figures
from telemetry.figures.scope import Scope
from telemetry.records import ResultKind
from telemetry.results import Figures, KindFigures, ListedRun, Peaks, PeakSources
from telemetry.store.access import list_runs
from telemetry.store.db import Db


def run_listing(db: Db) -> list[ListedRun]:
    pruned = {run_id for (run_id,) in db.tuples("SELECT run_id FROM results WHERE kind = ?", ResultKind.PRUNED)}
    counts = dict(db.tuples("SELECT run_id, count(*) FROM requests GROUP BY run_id"))
    return [ListedRun(run, counts.get(run.run_id, 0), run.run_id in pruned) for run in list_runs(db)]


def summarize(db: Db, scope: Scope, by_kind: bool = True, with_peaks: bool = True) -> Figures:
    def measure(part: Scope) -> KindFigures:
        return _totals_and_peaks(db, part) if with_peaks else KindFigures(totals.totals(db, part), Peaks())

    whole, kinds = measure(scope), totals.kinds(db, scope) if by_kind else []
    parts = {kind: whole if len(kinds) == 1 else measure(replace(scope, kind=kind)) for kind in kinds}
    replicas, gpus = replica_figures(db, scope, whole.totals.duration_s), gpu_figures(db, scope)
    checked_replies, flaw_counts = flaws.flaw_counts(db, scope)
    return Figures(
        totals=whole.totals,
        peaks=whole.peaks,
        peaks_deferred=not with_peaks,
        by_kind=parts,
        by_client=usage_by_client(db, scope) if by_kind else {},
        by_model=usage_by_model(db, scope) if by_kind else {},
        generator=generator_figures(db, scope),
        errors=totals.commonest_errors(db, scope),
        still_open=db.value(f"SELECT count(*) FROM {scope.table('open_requests')}"),
        typing=behaviour.typing(db, scope),
        agents=behaviour.agents(db, scope),
        prompts=behaviour.prompts(db, scope),
        replies=behaviour.replies(db, scope),
        checked_replies=checked_replies,
        flaws=flaw_counts,
        cut_prompts=flaws.cut_prompts(db, scope),
        other_names=flaws.other_names(db, scope),
        canaries=flaws.canaries(db, scope),
        unread_posts=behaviour.unread_posts(db, scope),
        cache_misses=cache_misses(db, scope) if by_kind and with_peaks else [],
        replicas=replicas,
        gpus=gpus,
        joules_per_output_token=joules_per_output_token(db, scope, gpus, whole.totals, replicas),
        hidden_failures=hidden_failures(db, scope),
        drift=latency_drift(db, scope),
        server_totals=server_totals(db, scope),
    )


def _totals_and_peaks(db: Db, scope: Scope) -> KindFigures:
    # Percentiles and running sums each end on one core, so the costliest figures are worked out side by side.
    with ThreadPoolExecutor(1) as helper:
        sums = helper.submit(db.beside, totals.totals, scope)
        in_flight = helper.submit(db.beside, overlap.peak_in_flight, scope)
        worst = windows.window_figures(db, scope)
        callers = visitors.visitor_figures(db, scope, worst.worst_p95)
        service = overlap.service_load(db, scope)
        connections, connections_source = overlap.peak_connections(db, scope)
    sent = sums.result()
    peaks = Peaks(
        worst_window=worst.worst_p95,
        worst_window_min20=worst.worst_p95_of_enough,
        worst_error_window=worst.most_failed,
        peak_requests_per_s=worst.peak_requests_per_s,
        peak_in_flight=in_flight.result(),
        peak_inferences=service.peak_inferences,
        queue_empty_share=service.queue_empty_share,
        peak_connections=connections,
        busiest_half_hour=callers.busiest_half_hour,
        heaviest_burst=callers.heaviest_burst,
        sources=PeakSources(
            peak_inferences=None if service.peak_inferences is None else service.source,
            queue_empty_share=None if service.queue_empty_share is None else service.source,
            peak_connections=connections_source,
            busiest_half_hour=callers.half_hour_source,
        ),
    )
    return KindFigures(sent, peaks)
