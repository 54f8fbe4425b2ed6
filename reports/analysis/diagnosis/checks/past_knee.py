"""More concurrency gives less throughput."""

import itertools
import math
from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.capacity.ceiling import has_fallen
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, ruled_out_if
from telemetry.sql import second_of

_STANDARD_ERRORS = 4


class PastKnee(Struct):
    best_running: float
    best_tokens_per_s: float
    running: float
    tokens_per_s: float


class _Level(Struct):
    replica: str
    running: float
    tokens_per_s: float
    variance: float
    start_s: float
    end_s: float


def check(context: CheckContext) -> Iterator[CheckResult]:
    seconds, table = f"SELECT replica, at_s, running, output_tokens / span_s AS rate FROM {context.growth}", "samples"
    if not context.readings.has_counters:
        table = "ticks"
        seconds = f"""SELECT 'the server' AS replica, at_s, sum(running) AS running, sum(rate) AS rate FROM (
            SELECT {second_of("ts")} AS at_s, avg(in_flight) AS running,
                sum(output_tokens) * 1000 / sum(span_ms) AS rate
            FROM {context.scope.table("ticks")} GROUP BY at_s, worker) GROUP BY at_s"""
    # Seconds with no output at all are left out, since they show an outage and not a knee.
    levels = context.db.structs(
        _Level,
        f"""SELECT replica, round(avg(running)) AS running, avg(rate) AS tokens_per_s,
                var_samp(rate) / count(*) AS variance, min(at_s) AS start_s, max(at_s) AS end_s
            FROM ({seconds}) WHERE running >= 1 AND rate > 0 GROUP BY replica, round(2 * log2(greatest(running, 1)))
            HAVING count(*) >= greatest(2, {context.limits.sustained_s}) ORDER BY replica, 2""",
    )
    by_replica = [list(own) for _, own in itertools.groupby(levels, key=lambda level: level.replica)]
    for own in by_replica:
        best = max(own, key=lambda level: level.tokens_per_s)
        if worse := [level for level in own if level.running > best.running and _is_lower(context, level, best)]:
            yield _finding(context, best, worse, table)
    yield ruled_out_if(len(levels) > len(by_replica), FindingCode.PAST_KNEE, Need.LEVELS_OF_LOAD)


def _is_lower(context: CheckContext, level: _Level, best: _Level) -> bool:
    by_chance = _STANDARD_ERRORS * math.sqrt(best.variance + level.variance)
    is_beyond_chance = best.tokens_per_s - level.tokens_per_s > by_chance
    return is_beyond_chance and has_fallen(level.tokens_per_s, best.tokens_per_s, context.limits.knee_drop)


def _finding(context: CheckContext, best: _Level, worse: list[_Level], table: str) -> Finding:
    start_s, end_s, top = min(w.start_s for w in worse), max(w.end_s for w in worse), worse[-1]
    columns = (
        "ts, replica, running, output_tokens_total" if table == "samples" else "ts, in_flight, output_tokens, span_ms"
    )
    query = context.evidence(columns, table, min(start_s, best.start_s), max(end_s, best.end_s))
    facts = PastKnee(best.running, round(best.tokens_per_s, 1), top.running, round(top.tokens_per_s, 1))
    return Finding(FindingCode.PAST_KNEE, start_s, end_s, facts, query, best.replica)
