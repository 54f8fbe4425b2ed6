"""A proxy goes on refusing requests after a replica is healthy again.

The refusals are joined into stretches. For each, the earliest sign that a replica was back is taken from notes, health
checks, the server's log or a request that it served. The lag runs from that sign until service returned.
"""

import re
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, RuledOut, ruled_out_if
from telemetry.figures.stretches import Stretch, joined
from telemetry.records import NO_LIVE_UPSTREAMS, Event, EventCode
from telemetry.scrape.counters import gap_s
from telemetry.service.servers import logged_refusals
from telemetry.sql import LAST_SEEN_US, START_US, is_one_of, quote

_BAR_S = 35  # a little over nginx's usual fail_timeout
_MOST_TRIALS = 10  # requests that it may let through meanwhile
_HEALTHY = re.compile(r"health.*\b(200|ok)\b|\b(healthy|ready|is back|back up)\b", re.IGNORECASE)
_NOT_YET = re.compile(
    r"\b(not|no|never|wait\w*|until|till|becom\w*|will|should|when|if|fail\w*)\b|n't\b", re.IGNORECASE
)
# nginx names the upstream group, which has no port, when it has no server left to try.
_NO_LIVE = f"""(error = {quote(NO_LIVE_UPSTREAMS)}
    OR (http_status = 502 AND NOT contains(string_split(attempts, ', ')[-1], ':')))"""


class HealthSign(StrEnum):
    NOTE = "note"
    HEALTH_CHECK = "health_check"
    SERVER_LOG = "server_log"
    SERVED_REQUEST = "served_request"  # it may have been healthy for longer


class ProxyLag(Struct):
    lag_s: float
    refused: int
    served_meanwhile: int
    finished_meanwhile: int
    longest_meanwhile_ms: float | None
    healthy_by: HealthSign
    by_nginx: bool  # the other proxies refuse with a 503


class _Recovery(NamedTuple):
    at_s: float
    replica: str | None
    sign: HealthSign


def check(context: CheckContext) -> Iterator[CheckResult]:
    requests = context.scope.requests
    refusals = f"SELECT 0 AS subject, epoch(sent_at) AS at_s FROM {requests} WHERE {_NO_LIVE}"
    if not context.has("requests", _NO_LIVE):
        refusals = logged_refusals(context.scope)
    if not context.db.first(refusals):
        # Where nothing names the upstream, a 502 that comes at once is taken for the same.
        refusals = f"""SELECT 0 AS subject, epoch(sent_at) AS at_s FROM {requests}
            WHERE http_status = 502 AND attempts IS NULL AND backend IS NULL AND latency_ms < 100"""

    def same_fail_timeout(last: Stretch, after: Stretch) -> bool:
        """nginx bars a failed replica for fail_timeout, often 30 s, and lets only a few trials through meanwhile."""
        return after.start_s - last.end_s <= _BAR_S and context.served(last.end_s, after.start_s).ok < _MOST_TRIALS

    stretches = [s for s in joined(context.stretches(refusals, 10), same_fail_timeout) if s.moments >= 3]
    yield from (_judge(context, stretch, refusals) for stretch in stretches)
    if not stretches:
        is_timed = context.has("requests") and not context.has("requests", "http_status = 502 AND latency_ms IS NULL")
        yield ruled_out_if(is_timed, FindingCode.PROXY_LAG, Need.PROXY_LOGS)
        in_a_row = f"FROM {requests} QUALIFY count_if(http_status = 502) OVER (ORDER BY sent_at ROWS 2 PRECEDING) = 3"
        if context.has("requests", "http_status = 502") and context.db.exists(in_a_row):
            yield NotChecked(FindingCode.PROXY_LAG, Need.CLOSER_REQUESTS)


def _judge(context: CheckContext, stretch: Stretch, refusals: str) -> CheckResult:
    first_s, last_s = stretch.start_s, stretch.end_s
    after = context.during(last_s, last_s + 10).requests
    end_s = context.db.value(f"SELECT epoch(min(sent_at)) FROM {after} WHERE outcome = 'ok'") or last_s
    served, first_served_s, served_by, finished, longest_ms = context.db.values(
        f"""SELECT count(*), min({START_US}) / 1e6, arg_min(backend, sent_at),
                count(*) FILTER ({LAST_SEEN_US} / 1e6 < {last_s - 2}), max(latency_ms)
            FROM {context.during(first_s, last_s).requests} WHERE outcome = 'ok'"""
    )
    notes = [event for event in context.events if event.code == EventCode.NOTE and _says_healthy(event.text)]
    signs = [_Recovery(e.ts, None, HealthSign.NOTE) for e in notes if not _refused_later(context, e, last_s)]
    near = context.during(first_s - _BAR_S - gap_s(context.step_s), end_s + 1)
    recovered = f"""SELECT epoch(ts), replica FROM {near.table("samples")} WHERE healthy IS NOT NULL
        QUALIFY healthy AND NOT lag(healthy) OVER (PARTITION BY replica ORDER BY ts)"""
    signs += [_Recovery(at_s, replica, HealthSign.HEALTH_CHECK) for at_s, replica in context.db.tuples(recovered)]
    signs += [_Recovery(e.ts, e.subject, HealthSign.SERVER_LOG) for e in context.events_of(EventCode.SERVER_READY)]
    signs = [sign for sign in signs if first_s - 5 <= sign.at_s <= end_s and _stayed_up(context, sign, last_s)]
    if served:
        signs.append(_Recovery(first_served_s, served_by, HealthSign.SERVED_REQUEST))
    if not signs and not context.readings.has_counters:
        return NotChecked(FindingCode.PROXY_LAG, Need.RECOVERY_TIME, at_s=first_s)
    healthy = min(signs, key=lambda sign: sign.at_s, default=None)
    if healthy is None or end_s - healthy.at_s < context.limits.proxy_lag_s:
        return RuledOut(FindingCode.PROXY_LAG)
    refused = context.db.value(f"SELECT count(*) FROM ({refusals}) WHERE at_s BETWEEN {healthy.at_s} AND {end_s}")
    by_nginx = not context.db.exists(f"FROM {near.requests} WHERE http_status = 503 AND {_NO_LIVE}")
    facts = ProxyLag(round(end_s - healthy.at_s, 3), refused, served, finished, longest_ms, healthy.sign, by_nginx)
    columns = "sent_at, http_status, backend, attempts"
    query = context.evidence(columns, "requests", healthy.at_s, end_s, order="sent_at")
    return Finding(FindingCode.PROXY_LAG, healthy.at_s, end_s, facts, query, healthy.replica)


def _says_healthy(text: str) -> bool:
    return any(_HEALTHY.search(clause) and not _NOT_YET.search(clause) for clause in re.split(r"[,;] |\. ", text))


def _stayed_up(context: CheckContext, sign: _Recovery, until_s: float) -> bool:
    at_s, replica, _ = sign
    later, ends = context.during(at_s, until_s), (EventCode.SERVER_DIED, EventCode.SERVER_STOPPING)
    return not (
        context.db.exists(f"FROM {later.table('samples')} WHERE replica = ? AND NOT healthy", replica)
        or context.db.exists(f"FROM {later.table('events')} WHERE subject = ? AND {is_one_of('code', ends)}", replica)
    )


def _refused_later(context: CheckContext, note: Event, until_s: float) -> bool:
    """Whether nginx found the replica that the note names by its port to be down again."""
    events = context.during(note.ts, until_s).table("events")
    named = "contains(?, string_split(subject, ':')[-1])"
    return context.db.exists(f"FROM {events} WHERE {named} AND code = ?", note.text, EventCode.UPSTREAM_REFUSED)
