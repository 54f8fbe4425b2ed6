"""When nothing was served. A time with no traffic is not an outage."""

import math
from dataclasses import dataclass, replace

from telemetry.figures.scope import FAILED, LAST_SEEN_US, START_US, WAITED_MS, Scope
from telemetry.figures.totals import percentile
from telemetry.records import ON_PURPOSE, OUR_FAULT
from telemetry.store.db import Db, Row

SHORTEST_S, HUNG_S = 2.0, 10.0
FEWEST_FAILURES = 3
_FEWEST_UNTIMED = 10  # of clients that left after a wait that the log does not give
_LEAST_QUIET_S = 120
_NEXT_SUCCESS_S = 10  # a success this soon after the last failure marks the end


@dataclass
class Outage:
    start_s: float
    end_s: float
    denied: int
    stray_successes: int
    earliest_start_s: float  # the last success before it
    latest_end_s: float | None  # the first success after it
    last_denial_s: float

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s


def _denial_rule(db: Db, scope: Scope, hung_s: float) -> str:
    """SQL for a request that the server failed or left hanging. A client's own mistake (4xx) is neither."""
    theirs = f"coalesce(http_status, 0) NOT BETWEEN 400 AND 499 AND NOT starts_with(coalesce(error, ''), '{OUR_FAULT}')"
    gave_up = f"(error = '{ON_PURPOSE}' OR http_status = 499) AND ttft_ms IS NULL"
    rules = [f"{FAILED} AND {theirs}", f"{gave_up} AND coalesce(latency_ms > {hung_s * 1000}, true)"]
    if db.first(f"SELECT 1 FROM {scope.requests} WHERE greatest(latency_ms, ttft_ms) > {hung_s * 1000} LIMIT 1"):
        usual_ms = db.value(f"SELECT {percentile(WAITED_MS, 50)} FROM {scope.requests} WHERE outcome = 'ok'") or 0
        rules.append(f"{WAITED_MS} > {max(hung_s * 1000, 10 * usual_ms)} AND outcome != 'superseded'")
    return f"coalesce(({') OR ('.join(rules)}), false)"


def outages(db: Db, scope: Scope, shortest_s: float = SHORTEST_S, hung_s: float = HUNG_S) -> list[Outage]:
    """Times when no reply ended, and times when every new request was turned away while older ones drained."""
    denied = _denial_rule(db, scope, hung_s)
    refused = f"({denied} AND outcome IN ('http_error', 'connect_error'))"
    joined: list[Outage] = []
    for outage in sorted(
        (*_search(db, scope, denied, LAST_SEEN_US), *_search(db, scope, refused, START_US)), key=lambda o: o.start_s
    ):
        if joined and outage.start_s < joined[-1].end_s:
            first = joined.pop()
            last = max(first, outage, key=lambda o: o.end_s)
            denials = max(first.denied, outage.denied)
            outage = replace(last, start_s=first.start_s, earliest_start_s=first.earliest_start_s, denied=denials)
        joined.append(outage)
    clipped = (replace(outage, end_s=min(outage.end_s, scope.until_s or math.inf)) for outage in joined)
    return [outage for outage in clipped if outage.duration_s >= shortest_s]


def _search(db: Db, scope: Scope, denied: str, served_us: str) -> list[Outage]:
    if not db.first(f"SELECT 1 FROM {scope.requests} WHERE {denied} LIMIT 1"):
        return []
    stretches, totals = _unserved_stretches(db, _moments(scope, denied, served_us))
    merged = _joined_across_strays(stretches, totals["quiet_s"] / 4)
    # Where requests fail now and then anyway, some will fail in a row by chance.
    background = totals["failed"] - sum(stretch["failed"] for stretch in merged if stretch["failed"] >= 10)
    usual_share = background / (background + totals["served"] or 1)

    def beyond_chance(stretch: Row) -> bool:
        if stretch["failed"] >= 1000 or not totals["served"]:
            return True
        chance: float = usual_share ** stretch["failed"] * totals["served"]
        return (
            chance <= 0.01 and _failed_share_around(db, scope, stretch) ** stretch["failed"] * totals["served"] <= 0.01
        )

    found = ((_with_edges(db, scope, denied, stretch), stretch) for stretch in merged if beyond_chance(stretch))
    return [outage for outage, stretch in found if stretch["lost"] or not _kept_streaming(db, scope, outage)]


def _kept_streaming(db: Db, scope: Scope, outage: Outage) -> bool:
    """Long waits while other replies stream at their usual pace are a queue, not a freeze."""
    streamed_ms, half_ms = "latency_ms - ttft_ms", outage.duration_s * 500
    usual_ms = f"(SELECT {percentile(streamed_ms, 50)} FROM {scope.requests} WHERE outcome = 'ok')"
    middle_us = round((outage.start_s + outage.end_s) * 5e5)
    return bool(
        db.first(
            f"""SELECT 1 FROM {scope.within(outage.start_s - 3600, outage.end_s).requests}
                WHERE outcome = 'ok' AND {middle_us} BETWEEN {START_US} + ttft_ms * 1000 AND {LAST_SEEN_US}
                AND coalesce(max_gap_ms, {streamed_ms} - {usual_ms}) < {half_ms} LIMIT 1"""
        )
    )


def _failed_share_around(db: Db, scope: Scope, stretch: Row) -> float:
    """In the minute before or the minute after, whichever went better."""
    sides = ((stretch["first_s"] - 60, stretch["first_s"]), (stretch["until_s"], stretch["until_s"] + 60))
    return float(
        min(db.value(f"SELECT avg(({FAILED})::INT) FROM {scope.within(*side).requests}") or 0 for side in sides)
    )


def _moments(scope: Scope, denied: str, served_us: str = LAST_SEEN_US) -> str:
    """A denial is placed where service stopped for that request, and a success at `served_us`. A late one is both."""
    last_output_us = f"{START_US} + (1000 * (ttft_ms + coalesce(tpot_ms * (output_tokens - 1), 0)))::BIGINT"
    return f"""SELECT CASE
                WHEN outcome IN ('truncated', 'stream_error') THEN end_us
                WHEN outcome = 'timeout' THEN least(end_us, coalesce({last_output_us}, {START_US}))
                ELSE {START_US} END AS at_us,
            CASE WHEN outcome = 'cancelled' AND latency_ms IS NULL THEN 'left'
                WHEN outcome = 'ok' AND ttft_ms IS NULL THEN 'long'
                WHEN outcome = 'ok' THEN 'late' ELSE 'denied' END AS what, end_us
        FROM (SELECT *, {LAST_SEEN_US} AS end_us FROM {scope.requests} WHERE {denied})
        UNION ALL SELECT {served_us} AS at_us, 'served', at_us FROM {scope.requests} WHERE outcome = 'ok'"""


def _unserved_stretches(db: Db, moments: str) -> tuple[list[Row], Row]:
    """Runs of seconds with denials and no success; and the whole's `served`, `failed` and `quiet_s`."""
    db.execute(
        f"""CREATE OR REPLACE TEMP TABLE _seconds AS
            SELECT *, sum(served) OVER w AS served_by, second - lag(second) OVER w AS gap_s FROM (
                SELECT at_us // 1000000 AS second, count_if(what = 'served') AS served, count(*) - served AS failed,
                    count_if(what IN ('denied', 'late')) AS sure, count_if(what = 'left') AS gone,
                    count_if(what IN ('denied', 'left')) AS lost,
                    min(at_us) / 1e6 AS first_s, max(at_us) / 1e6 AS last_s,
                    min(end_us) / 1e6 AS first_end_s, max(end_us) / 1e6 AS until_s
                FROM ({moments}) GROUP BY ALL) WINDOW w AS (ORDER BY second)"""
    )
    # After a silence far longer than this traffic's usual, nobody knows whether the outage went on.
    totals = db.one(
        f"""SELECT sum(served) AS served, sum(failed) AS failed,
            greatest({_LEAST_QUIET_S}, 4 * {percentile("gap_s", 90)}) AS quiet_s FROM _seconds"""
    )
    earlier = "OVER (ORDER BY second ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
    # Without a first token, a late reply may be just a long one. A freeze shows in that all of them end together.
    thawed = (
        f"sum(failed) >= {FEWEST_FAILURES} AND max(last_s) - min(first_s) > 1 + 2 * (max(until_s) - min(first_end_s))"
    )
    stretches = db.rows(
        f"""SELECT served_by, min(first_s) AS first_s, max(last_s) AS last_s, max(until_s) AS until_s,
                sum(failed) AS failed, sum(lost) AS lost,
                if(sum(sure + gone) = 0, min(first_end_s), NULL) AS thawed_s
            FROM (SELECT *, sum(resumed::INT) OVER (ORDER BY second) AS part FROM (
                SELECT *, coalesce(first_s - max(until_s) {earlier} > {totals["quiet_s"]}, false) AS resumed
                FROM _seconds WHERE served = 0))
            GROUP BY served_by, part
            HAVING sum(sure) >= {FEWEST_FAILURES} OR sum(gone) >= {_FEWEST_UNTIMED} OR ({thawed}) ORDER BY first_s"""
    )
    db.execute("DROP TABLE _seconds")
    return stretches, totals


def _joined_across_strays(stretches: list[Row], gap_s: float) -> list[Row]:
    merged = [stretch | {"strays": 0} for stretch in stretches[:1]]
    for stretch in stretches[1:]:
        last = merged[-1]
        strays, failed = stretch["served_by"] - last["served_by"], last["failed"] + stretch["failed"]
        if strays <= max(2, 0.1 * failed) and stretch["first_s"] - last["until_s"] <= gap_s:
            sums = {"failed": failed, "lost": last["lost"] + stretch["lost"], "strays": last["strays"] + strays}
            last |= stretch | sums | {"first_s": last["first_s"]}
        else:
            merged.append(stretch | {"strays": 0})
    return merged


def _with_edges(db: Db, scope: Scope, denied: str, stretch: Row) -> Outage:
    first_us, last_us = round(stretch["first_s"] * 1e6), round(stretch["last_s"] * 1e6)
    near = scope.within(stretch["first_s"] - 3600, None)
    edges = db.one(
        f"""SELECT max(end_us) FILTER (end_us < {first_us}) / 1e6 AS before_s,
                min(if(output_us > {last_us}, output_us, end_us)) FILTER (end_us > {last_us}) / 1e6 AS after_s
            FROM (SELECT *, {LAST_SEEN_US} AS end_us, {START_US} + (1000 * coalesce(ttft_ms, 0))::BIGINT AS output_us
                  FROM {near.requests})
            WHERE outcome = 'ok' AND (output_us > {last_us} OR NOT {denied} OR ttft_ms IS NULL)"""
    )
    after_s = stretch["thawed_s"] or edges["after_s"]
    end_s = after_s if after_s is not None and after_s <= stretch["until_s"] + _NEXT_SUCCESS_S else stretch["until_s"]
    # The first denials may share a second with the last successes.
    since_us = max(first_us - 10**6, round((edges["before_s"] or 0) * 1e6))
    first = db.one(
        f"""SELECT min(at_us) / 1e6 AS s, count(*) AS n FROM ({_moments(near.within(None, stretch["first_s"]), denied)})
            WHERE what != 'served' AND at_us BETWEEN {since_us} AND {first_us - 1}"""
    )
    start_s = first["s"] or stretch["first_s"]
    denials = stretch["failed"] + first["n"]
    return Outage(start_s, end_s, denials, stretch["strays"], edges["before_s"] or start_s, after_s, stretch["last_s"])
