"""Each GPU's energy, use, clock and heat, and the energy that went into a token."""

from telemetry.figures.readings import readings_in
from telemetry.figures.replicas import replica_figures
from telemetry.figures.scope import Scope
from telemetry.results import GpuFigures, Replicas, Totals
from telemetry.sql import END_US, percentile
from telemetry.store.db import Db
from telemetry.units import ratio

_LEAST_COVERED_SHARE = 0.9  # of the time, that each GPU must have been metered for
_SAME_SPAN_SHARE = 0.99  # if the GPUs were read for less of the serving time, the tokens' rate is worked out again
_LEAST_COUNTED_SHARE = 0.99  # of the ok replies, that must have a count of tokens


def gpu_figures(db: Db, scope: Scope) -> list[GpuFigures]:
    return db.structs(
        GpuFigures,
        f"""SELECT host, gpu AS index, max(name) AS name, sum(energy_j) AS energy_j, avg(busy_share) AS busy_share,
                {percentile("clock_mhz", 50)} AS clock_mhz_p50, max(temperature_c) AS temperature_c_max,
                sum(span_s) FILTER (energy_j NOT NULL) AS metered_s
            FROM {scope.table("gpu_samples")} GROUP BY host, gpu ORDER BY host, gpu""",
    )


def joules_per_output_token(
    db: Db, scope: Scope, gpus: list[GpuFigures], totals: Totals, replicas: Replicas | None
) -> float | None:
    """The GPUs' power over the rate of tokens, in the time when both are known. Idle time's energy is in it."""
    if not gpus or len(gpus) < len(replicas.each if replicas else ()):
        return None
    has_token_counters = bool(replicas and readings_in(db, scope).has_counters and replicas.sum.output_tokens_per_s)
    if not has_token_counters and not totals.output_tokens:
        return None
    if has_token_counters:
        times = f"SELECT epoch(min(ts)), epoch(max(ts)) FROM {readings_in(db, scope).rows_by_block}"
    else:
        times = f"SELECT epoch(min(sent_at)), max({END_US}) / 1e6 FROM {scope.requests}"
    served_from_s, served_to_s = db.values(times)
    read_from_s, read_to_s = db.values(f"SELECT epoch(min(ts)), epoch(max(ts)) FROM {scope.table('gpu_samples')}")
    start_s, end_s = max(served_from_s, read_from_s), min(served_to_s or 0, read_to_s)
    if end_s <= start_s:
        return None
    both = scope.within(start_s, end_s + 0.001)
    if not has_token_counters:
        tokens_per_s = ratio(_tokens_in_replies(db, scope, start_s, end_s), end_s - start_s)
    else:
        if end_s - start_s < _SAME_SPAN_SHARE * (served_to_s - served_from_s):
            replicas = replica_figures(db, both, None)
        tokens_per_s = replicas.sum.output_tokens_per_s if replicas else None
    return ratio(_power_w(db, both, len(gpus), end_s - start_s), tokens_per_s)


def _power_w(db: Db, scope: Scope, gpus: int, length_s: float) -> float | None:
    """Unknown unless every GPU was metered for nearly all of the time."""
    metered, power_w = db.values(
        f"""SELECT count(*), sum(power_w) FROM (
            SELECT sum(energy_j) / sum(span_s) AS power_w FROM {scope.table("gpu_samples")} WHERE energy_j NOT NULL
            GROUP BY host, gpu HAVING sum(span_s) >= {_LEAST_COVERED_SHARE * length_s})"""
    )
    return float(power_w) if metered == gpus else None


def _tokens_in_replies(db: Db, scope: Scope, start_s: float, end_s: float) -> float | None:
    """A reply that reaches past either end counts for its share of time inside."""
    inside_s = f"least(({END_US}) / 1e6, {end_s}) - greatest(epoch(sent_at), {start_s})"
    tokens, counted_share = db.values(
        f"""SELECT sum(output_tokens * least(1, ({inside_s}) * 1000 / latency_ms)),
                avg((output_tokens NOT NULL)::INT) FILTER (outcome = 'ok')
            FROM {scope.requests} WHERE latency_ms > 0 AND {inside_s} > 0"""
    )
    return float(tokens) if tokens and (counted_share or 0) >= _LEAST_COUNTED_SHARE else None
