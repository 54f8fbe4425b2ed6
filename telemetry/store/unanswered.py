"""Which cancelled requests were failures: those whose client gave up after an unusually long silence.

Someone who stops a flowing reply, or leaves at once, was not failed. What is unusual depends on the run's other
requests, so a run is marked afresh whenever it gains rows. Whole replies are silent for longer, and are judged apart.
"""

from telemetry.sql import CUT_OFF, percentile

_LEAST_SILENCE_MS = 2000  # a shorter silence never counts, however quick the server usually is
# So long a silence counts however slow the server usually is. A stream is expected to begin sooner than a whole reply.
_LONG_SILENCE_IN_A_STREAM_MS = 10_000
_LONG_SILENCE_MS = 30_000
_TIMES_THE_MEDIAN = 5  # this bounds the p95, which a long freeze would otherwise raise

_LEFT_BY_CLIENT = f"outcome = 'cancelled' AND NOT {CUT_OFF}"
_NOTHING_CAME = "ttft_ms IS NULL AND coalesce(body_bytes, 0) = 0 AND coalesce(output_tokens, 0) = 0"
_CAME_AT_ONCE = "output_tokens = 1 OR (chunks NOT NULL AND tpot_ms IS NULL)"
_LAST_OUTPUT_MS = f"ttft_ms + if({_CAME_AT_ONCE}, 0, tpot_ms * (output_tokens - 1))"


def _unusual_above(wait_ms: str) -> str:
    return f"least({percentile(wait_ms, 95)}, {_TIMES_THE_MEDIAN} * {percentile(wait_ms, 50)})"


def _limit(usual_ms: str, long_ms: object) -> str:
    return f"greatest({_LEAST_SILENCE_MS}, least({usual_ms}, {long_ms}))"


def mark_unanswered_sql(runs: str, table: str = "requests") -> str:
    """A statement for the rows that meet `runs`. Where a log does not say how long a client waited, it counts."""
    long_ms = f"if(http_status = 200, {_LONG_SILENCE_IN_A_STREAM_MS}, {_LONG_SILENCE_MS})"
    gap_limit_ms = _limit("gap_ms_above", _LONG_SILENCE_IN_A_STREAM_MS)
    return f"""UPDATE {table} r SET unanswered = if({_NOTHING_CAME},
            coalesce(latency_ms >= {_limit("wait_ms_above", long_ms)}, true),
            coalesce(latency_ms - ({_LAST_OUTPUT_MS}) >= {gap_limit_ms}, false))
        FROM (SELECT run_id AS id, is_whole, {_unusual_above("waited_ms")} AS wait_ms_above,
                {_unusual_above("gap_ms")} AS gap_ms_above
            FROM (SELECT run_id, streamed IS FALSE AS is_whole,
                    if(outcome = 'ok', coalesce(ttft_ms, header_ms, latency_ms), NULL) AS waited_ms,
                    if(outcome = 'ok', max_gap_ms, NULL) AS gap_ms FROM {table}
                WHERE run_id IN (SELECT run_id FROM {table} WHERE {runs} AND {_LEFT_BY_CLIENT}))
            GROUP BY run_id, is_whole)
        WHERE r.run_id = id AND (r.streamed IS FALSE) = is_whole AND {_LEFT_BY_CLIENT}"""
