"""SLOs judged on what a user would feel, and goodput."""

import math
from collections.abc import Iterable, Sequence

from telemetry.figures.scope import FAILED, STALLED, Scope
from telemetry.figures.totals import percentile, ratio
from telemetry.records import ON_PURPOSE
from telemetry.slo import Slo
from telemetry.store.db import Db, Row, quote

_FELT_MS = {
    "ttft": "coalesce(wait_ms, 0) + ttft_ms",
    "latency": "coalesce(wait_ms, 0) + latency_ms",
    "tpot": "tpot_ms",
}
# For a request cut off at the stop: the least that it would have come to.
_AT_LEAST_MS = {
    "ttft": "coalesce(wait_ms, 0) + coalesce(ttft_ms, latency_ms)",
    "latency": _FELT_MS["latency"],
    "tpot": "(latency_ms - ttft_ms) / greatest(output_tokens, 1)",
}
_CUT_OFF = f"outcome = 'cancelled' AND error IS DISTINCT FROM {quote(ON_PURPOSE)}"


def overall(verdicts: Iterable[str]) -> str | None:
    found = set(verdicts)
    return next((verdict for verdict in ("fail", "unknown", "pass") if verdict in found), None)


def judge(db: Db, source: str, slo: Slo, generator: Row) -> Row:
    """`source` is a subquery of requests. `value` is None where the percentile falls on a failure."""
    if slo.kind:
        source = f"(FROM {source} WHERE kind = {quote(slo.kind)})"
    row = _errors(db, source) if slo.percent is None else _timing(db, source, slo, slo.percent)
    value, pessimistic = row.pop("value"), row.pop("pessimistic")
    why: str | None
    if generator["limited"]:
        verdict, why = "unknown", "the generator was the limit"
    elif not row["measured"] and not (value is not None and row["samples"] == row["judged"]):
        verdict, why = "unknown", f"no request has a {slo.metric}" if row["judged"] else "no samples"
    elif not slo.allows(value):
        verdict, why = "fail", "failed or unfinished requests fill the percentile" if math.isinf(value) else None
    elif not slo.allows(pessimistic):
        verdict, why = "unknown", "requests were hanging at the stop"
    elif generator["gaps"]:
        verdict, why = "unknown", "records are missing"
    else:
        verdict, why = "pass", None
    return {
        "slo": slo.text,
        "verdict": verdict,
        "why": why,
        "value": value if value is not None and math.isfinite(value) else None,
        "limit": slo.limit,
        "unit": "share" if slo.percent is None else "ms",
        "samples": row["samples"],
        "missed": row["missed"],
        "few_samples": row["samples"] * slo.allowed_share < 1 - 1e-9 and slo.allowed_share > 0,
        "open_past_limit": row["open_past_limit"] or 0,
        "oldest_open_ms": row["oldest_open_ms"],
    }


def _timing(db: Db, source: str, slo: Slo, percent: float) -> Row:
    past = f"{_CUT_OFF} AND {_AT_LEAST_MS[slo.metric]} {'>' if slo.inclusive else '>='} {slo.limit}"
    felt = f"CASE WHEN outcome = 'ok' THEN {_FELT_MS[slo.metric]} WHEN {FAILED} OR {past} THEN 'inf'::DOUBLE END"
    hung = f"coalesce(felt, if({STALLED}, 'inf'::DOUBLE, NULL))" if slo.metric == "tpot" else "felt"
    return db.one(
        f"""SELECT {percentile("felt", percent)} AS value, {percentile(hung, percent)} AS pessimistic,
            count(felt) AS samples, count(*) FILTER (felt > {slo.limit}) AS missed,
            count(felt) FILTER (outcome = 'ok') AS measured,
            count(*) FILTER (outcome = 'ok' OR felt IS NOT NULL) AS judged,
            count_if({past}) AS open_past_limit, max(latency_ms) FILTER ({past}) AS oldest_open_ms
            FROM (SELECT *, {felt} AS felt FROM {source})"""
    )


def _errors(db: Db, source: str) -> Row:
    row = db.one(
        f"""SELECT count(*) FILTER ({FAILED}) AS failed, count(*) FILTER (outcome = 'ok' OR {FAILED}) AS samples,
            count(*) FILTER ({STALLED}) AS open_past_limit, max(latency_ms) FILTER ({STALLED}) AS oldest_open_ms
            FROM {source}"""
    )
    stalled = row["open_past_limit"]
    return row | {
        "value": ratio(row["failed"], row["samples"]),
        "pessimistic": ratio(row["failed"] + stalled, row["samples"] + stalled),
        "missed": row["failed"],
        "measured": row["samples"],
        "judged": row["samples"],
    }


def goodput(db: Db, scope: Scope, slos: Sequence[Slo], duration_s: float | None) -> Row:
    """Requests that were ok and, each by itself, within every timing limit."""
    within = ["outcome = 'ok'"]
    for slo in slos:
        if slo.percent is not None:
            other_kind = f"kind != {quote(slo.kind)} OR " if slo.kind else ""
            no_later_tokens = "tpot_ms IS NULL OR " if slo.metric == "tpot" else ""
            test = f"{_FELT_MS[slo.metric]} {'<=' if slo.inclusive else '<'} {slo.limit}"
            within.append(f"({other_kind}{no_later_tokens}{test})")
    row = db.one(
        f"""SELECT count(*) FILTER (good) AS good, count(*) FILTER (good IS NULL) AS unknown, count(*) AS ended
            FROM (SELECT {" AND ".join(within)} AS good FROM {scope.requests} WHERE outcome = 'ok' OR {FAILED})"""
    )
    good = None if row["unknown"] else row["good"]
    return {"requests": good, "share": ratio(good, row["ended"]), "requests_per_s": ratio(good, duration_s)}
