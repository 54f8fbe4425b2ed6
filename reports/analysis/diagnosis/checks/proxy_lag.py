"""nginx goes on refusing requests after a replica is healthy again."""

import re
from collections.abc import Iterator

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import SCRAPE, CheckContext, CheckResult, Finding, NotChecked, RuledOut, joined
from reports.charts.panels import Panel
from reports.words import clock, count, span
from telemetry.records import Event, EventCode
from telemetry.sql import LAST_SEEN_US, START_US
from telemetry.store.db import SqlRow

CODES = (FindingCode.PROXY_LAG,)
_BAR_S, _MOST_TRIALS = 35, 10
_HEALTHY = re.compile(r"health.*\b(200|ok)\b|\b(healthy|ready|is back|back up)\b", re.IGNORECASE)
_NOT_YET = re.compile(
    r"\b(not|no|never|wait\w*|until|till|becom\w*|will|should|when|if|fail\w*)\b|n't\b", re.IGNORECASE
)
# nginx names the upstream group, which has no port, when it has no server left to try.
_NO_LIVE = "http_status = 502 AND NOT contains(string_split(attempts, ', ')[-1], ':')"


def check(context: CheckContext) -> Iterator[CheckResult]:
    if context.is_fpga:
        return
    events, requests = context.scope.table("events"), context.scope.requests
    refusals = f"SELECT 0 AS subject, epoch(sent_at) AS at_s FROM {requests} WHERE {_NO_LIVE}"
    if not context.has("requests", _NO_LIVE):
        refusals = f"SELECT 0 AS subject, epoch(ts) AS at_s FROM {events} WHERE code = 'no_live_upstreams'"
    if not context.db.first(refusals):
        # Where nothing names the upstream, a 502 that comes at once is taken for the same.
        refusals = f"""SELECT 0 AS subject, epoch(sent_at) AS at_s FROM {requests}
            WHERE http_status = 502 AND attempts IS NULL AND backend IS NULL AND latency_ms < 100"""

    def same_fail_timeout(last: SqlRow, after: SqlRow) -> bool:
        """nginx bars a failed replica for fail_timeout, often 30 s, and lets only a few trials through meanwhile."""
        return bool(
            after["start_s"] - last["end_s"] <= _BAR_S
            and context.served(last["end_s"], after["start_s"])["ok"] < _MOST_TRIALS
        )

    stretches = [stretch for stretch in joined(context.stretches(refusals, 10), same_fail_timeout) if stretch["n"] >= 3]
    for stretch in stretches:
        yield _judge(context, stretch, refusals)
    if stretches:
        return
    if not context.figures.totals.requests or context.has("requests", "http_status = 502 AND latency_ms IS NULL"):
        yield NotChecked(FindingCode.PROXY_LAG, "nginx's error log, or an access log with $upstream_addr")
    elif context.has("requests", "http_status = 502") and context.db.first(
        f"""SELECT 1 FROM {requests} QUALIFY count_if(http_status = 502) OVER (ORDER BY sent_at ROWS 2 PRECEDING) = 3
            LIMIT 1"""
    ):
        yield NotChecked(FindingCode.PROXY_LAG, "nginx's error log, and requests under 35 s apart while the 502s last")
    else:
        yield RuledOut(FindingCode.PROXY_LAG, "there was no run of 502s from a proxy")


def _judge(context: CheckContext, stretch: SqlRow, refusals: str) -> CheckResult:
    first_s, last_s = stretch["start_s"], stretch["end_s"]
    after = context.during(last_s, last_s + 10).requests
    end_s = context.db.value(f"SELECT epoch(min(sent_at)) FROM {after} WHERE outcome = 'ok'") or last_s
    passed = context.db.one(
        f"""SELECT count(*) AS n, min({START_US}) / 1e6 AS first_s, arg_min(backend, sent_at) AS backend,
            count(*) FILTER ({LAST_SEEN_US} / 1e6 < {last_s - 2}) AS finished,
                max(latency_ms) AS longest_ms
            FROM {context.during(first_s, last_s).requests} WHERE outcome = 'ok'"""
    )
    notes = [event for event in context.events if event.code == EventCode.NOTE and _says_healthy(event.text)]
    signs = [(e.ts, None, "the events say") for e in notes if not _refused_later(context, e, last_s)]
    recovered = f"""SELECT epoch(ts) AS at_s, replica FROM {context.scope.table("samples")} WHERE healthy IS NOT NULL
        QUALIFY healthy AND NOT lag(healthy) OVER (PARTITION BY replica ORDER BY ts)"""
    signs += [(row["at_s"], row["replica"], "its /health shows") for row in context.db.rows(recovered)]
    signs = [sign for sign in signs if first_s - 5 <= sign[0] <= end_s and _stayed_up(context, sign, last_s)]
    if passed["n"]:
        signs.append((passed["first_s"], passed["backend"], "a request that it served shows"))
    if not signs and not context.replicas:
        return NotChecked(
            FindingCode.PROXY_LAG,
            f"when a replica was healthy again after {clock(first_s)}: an events file, or {SCRAPE}",
        )
    healthy_s, replica, source = min(signs, key=lambda sign: sign[0], default=(end_s, None, ""))
    if end_s - healthy_s < context.limits.proxy_lag_s:
        return RuledOut(
            FindingCode.PROXY_LAG, f"the 502s ended within {span(context.limits.proxy_lag_s)} of a replica's return"
        )

    refused = context.db.value(f"SELECT count(*) FROM ({refusals}) WHERE at_s BETWEEN {healthy_s} AND {end_s}")
    inferred = "After max_fails failures nginx bars a replica for fail_timeout, and never checks on it meanwhile."
    remedy = (
        "Lower fail_timeout in the upstream block (2s works), or set max_fails=0, "
        "or reload nginx when a replica is back."
    )
    if passed["finished"] >= 2:
        inferred += " Successes were mixed with the 502s, so each nginx worker was keeping its own bar."
        remedy += " Add a 'zone' to the block, so that the workers share one."
    elif passed["n"] and passed["longest_ms"]:
        inferred += (
            f" It then lets one trial request through, and lifts the bar only when that ends; "
            f"here it took {span(passed['longest_ms'] / 1000)}."
        )
    lag = f"{'at least ' * source.startswith('a request')}{span(end_s - healthy_s)}"
    return Finding(
        code=FindingCode.PROXY_LAG,
        start_s=healthy_s,
        end_s=end_s,
        subject=replica,
        stories=("service",),
        rank=70,
        chart=Panel.OUTCOMES,
        title=f"nginx went on refusing requests for {lag} after a replica was healthy",
        observed=(
            f"{replica or 'A replica'} was healthy at {clock(healthy_s)}, as {source}. "
            f"nginx then refused {count(refused, 'more request')}, until {clock(end_s)}."
        ),
        inferred=inferred,
        remedy=remedy,
        evidence={"lag_s": round(end_s - healthy_s, 3), "refused": refused, "served_meanwhile": passed["n"]},
        query=(
            f"SELECT sent_at, http_status, backend, attempts {context.where('requests', healthy_s, end_s)} "
            f"ORDER BY sent_at"
        ),
    )


def _says_healthy(text: str) -> bool:
    return any(_HEALTHY.search(clause) and not _NOT_YET.search(clause) for clause in re.split(r"[,;] |\. ", text))


def _stayed_up(context: CheckContext, sign: tuple[float, str | None, str], until_s: float) -> bool:
    at_s, replica, _ = sign
    return not context.db.first(
        f"FROM {context.during(at_s, until_s).table('samples')} WHERE replica = ? AND NOT healthy", replica
    )


def _refused_later(context: CheckContext, note: Event, until_s: float) -> bool:
    """Whether nginx found the replica that the note names by its port to be down again."""
    events = context.during(note.ts, until_s).table("events")
    named = "contains(?, string_split(subject, ':')[-1])"
    return context.db.first(f"FROM {events} WHERE code = 'upstream_refused' AND {named}", note.text) is not None
