"""What failures have in common: those of a burst, or scattered ones that share a signature."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from reports.analysis.diagnosis.codes import FindingCode, HarmKind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.harms.harm import Harm
from reports.analysis.diagnosis.lanes import grouped
from reports.analysis.diagnosis.thresholds import FEWEST_REQUESTS
from reports.analysis.diagnosis.traffic import UNANSWERED_KIND, Traffic
from telemetry.records import EventCode, Outcome
from telemetry.scan import Floats, Indexes, deviation, median, threshold_for
from telemetry.service.requests import UNNAMED
from telemetry.service.spells import FEWEST_FAILURES, Lane, Spell, State

_CONFINED_SHARE = 0.9  # of the failures, for them to count as having something in common
_CONFINED_BY_CHANCE = 0.05  # the greatest chance that one replica or client had them by luck
_AT_ONCE_MS = 100  # a failure that came so soon was a refusal, and no wait
_ALIKE_SHARE = 0.05  # times that deviate by less of their median were cut by one limit
_LARGER_THAN_PERCENT = 90  # of the served requests, for a refusal to be about size
_EDGE_S = 2
_LONGEST_IDLE_S = 120  # the longest keep-alive timeout that is looked for
_IDLE_WITHIN_S = 0.05


class Pattern(StrEnum):
    """What the failures have in common."""

    IDLE_RESET = "idle_reset"
    RATE_LIMIT = "rate_limit"
    SIZE_LIMIT = "size_limit"
    TIME_LIMIT = "time_limit"
    LOST_BATCHES = "lost_batches"
    NO_ANSWER = "no_answer"
    BAD_REQUEST = "bad_request"
    UNREACHABLE = "unreachable"
    SERVER_ERROR = "server_error"


class EndedBy(StrEnum):
    """Who ended them."""

    PROXY = "proxy"
    SERVER = "server"
    CLIENT = "client"
    UNKNOWN = "unknown"


class Errors(Struct, kw_only=True):
    failed: int
    requests: int
    usual_share: float
    failures: dict[str, int]  # by HTTP status or outcome, the commonest first
    pattern: Pattern
    made_by: EndedBy
    limit_s: float | None  # how long they all took, if they took alike
    replicas: list[str]
    replica: str | None  # if they were confined to one
    client: str | None  # if they were confined to one
    idle_s: float | None = None  # how long after a reply's end they all came, if they came alike
    logged: str | None = None  # the commonest error in the proxy's log then


def pattern_of(harm: Harm) -> Pattern | None:
    return harm.facts.pattern if isinstance(harm.facts, Errors) else None


def failure_kinds(failures: Traffic, rows: Indexes) -> dict[str, int]:
    kinds: Counter[str] = Counter()
    for status, place in zip(failures.http_status[rows].tolist(), failures.outcome[rows].tolist(), strict=True):
        outcome = failures.names["outcome"][place]
        kinds[f"HTTP {status:.0f}" if status >= 400 and outcome != UNANSWERED_KIND else outcome] += failures.stride
    return dict(sorted(kinds.items(), key=lambda item: (-item[1], item[0])))


def errors_harm(context: CheckContext, spell: Spell) -> Harm | None:
    """For a lane that was failing, or a replica that went down with requests in hand."""
    edge_s = _EDGE_S + context.step_s if spell.lane.replica else 0.002
    rows = context.open_in(replace(spell, start_s=spell.start_s - edge_s, end_s=spell.end_s + edge_s), context.failures)
    return _harm(context, rows, spell.lane, spell) if len(rows) else None


def with_refusals_apart(context: CheckContext, harm: Harm) -> list[Harm]:
    """A long wait does not bring a 500 or a 413. So where there were many of each, they are two harms."""
    failures, spell = context.failures, harm.spell
    is_refused = failures.is_refused[harm.failed] & ~failures.is_unreached[harm.failed]
    refused, rest = harm.failed[is_refused], harm.failed[~is_refused]
    if not spell or min(len(refused), failures.is_silent[rest].sum()) < FEWEST_REQUESTS:
        return [harm]
    count = min(len(refused) * failures.stride, spell.failed)
    own_spell = replace(spell, state=State.FAILING, failed=count, held=0, served=spell.served + spell.failed - count)
    own = _harm(context, refused, spell.lane, own_spell)
    is_usual = count < 3 * context.timeline.usual_failed_share * (count + own_spell.served)
    if is_usual or pattern_of(own) in (Pattern.RATE_LIMIT, Pattern.UNREACHABLE):
        return [harm]
    spell = replace(spell, failed=spell.failed - count)
    if harm.kind is HarmKind.ERRORS:
        return [_harm(context, rest, spell.lane, spell), own]
    return [dataclasses.replace(harm, failed=rest, spell=spell), own]


def scattered_failures(context: CheckContext, harms: Sequence[Harm]) -> Iterator[Harm]:
    """Failures of one kind that lie in no other harm, if they point to one replica, or to a limit of some kind."""
    failures, is_left = context.failures, np.ones(len(context.failures), bool)
    for harm in harms:
        rows = failures.open_in(harm.start_s, harm.end_s)
        is_left[harm.failed] = is_left[rows[failures.is_silent[rows] | (harm.kind is not HarmKind.SLOW)]] = False
    for alike in grouped(_kinds(failures), np.flatnonzero(is_left)):
        for rows in (rows for rows in grouped(failures.service, alike) if len(rows) >= FEWEST_REQUESTS):
            harm = _harm(context, rows, context.service_of(failures, int(failures.service[rows[0]])), None)
            pattern = pattern_of(harm)
            is_timed_out = pattern in (Pattern.TIME_LIMIT, Pattern.NO_ANSWER) and _common_limit_s(failures, rows)
            is_one_replicas = harm.replica and len(rows) >= 2 * FEWEST_REQUESTS  # too many to be on one by chance
            if is_timed_out or is_one_replicas or pattern in (Pattern.IDLE_RESET, Pattern.SIZE_LIMIT):
                yield harm


def _kinds(failures: Traffic) -> Indexes:
    """A label for each failure, which is the same where both status and outcome are."""
    return np.nan_to_num(failures.http_status).astype(np.intp) * len(failures.names["outcome"]) + failures.outcome


def _harm(context: CheckContext, rows: Indexes, lane: Lane, spell: Spell | None) -> Harm:
    failures, traffic = context.failures, context.traffic
    start_s, last_s = float(failures.sent_s[rows[0]]), float(failures.sent_s[rows[-1]])
    end_s = max(float(failures.end_s[rows[-1]]), start_s + 1)
    around = context.on_service(lane.service, traffic, traffic.sent_in(start_s, last_s))
    served, failed = around[traffic.is_ok[around]], spell.failed if spell else len(rows) * failures.stride
    pattern, made_by = _pattern(context, rows, served)
    idle_s = _common_idle_s(context, rows, served) if pattern in (Pattern.UNREACHABLE, Pattern.SERVER_ERROR) else None
    if idle_s:
        pattern, made_by = Pattern.IDLE_RESET, EndedBy.SERVER
    replica, client = (confined_to(context, rows, served, label) for label in ("replica", "client"))
    replica = lane.replica or replica
    is_the_requests_doing = pattern in (Pattern.RATE_LIMIT, Pattern.SIZE_LIMIT, Pattern.BAD_REQUEST)
    facts = Errors(
        failed=failed,
        requests=failed + (spell.served if spell else len(served) * traffic.stride),
        usual_share=context.timeline.usual_failed_share,
        failures=failure_kinds(failures, rows),
        pattern=pattern,
        made_by=made_by,
        limit_s=_common_limit_s(failures, rows),
        replicas=[failures.replicas[place] for place in np.unique(failures.replica[rows]) if place != UNNAMED],
        replica=None if client and is_the_requests_doing else replica,
        client=None if replica and not is_the_requests_doing else client,
        idle_s=idle_s,
        logged=_logged(context, start_s, end_s) if idle_s else None,
    )
    table = "other_requests" if failures.is_other[rows].all() else "requests"
    query = (
        f"SELECT outcome, http_status, error, backend, count(*) AS requests, median(latency_ms) AS latency_ms "
        f"{context.where(table, start_s, last_s, 0.5)} GROUP BY ALL ORDER BY requests DESC"
    )
    finding = Finding(FindingCode.ERRORS, start_s, end_s, facts, query, facts.replica or facts.client)
    evident_s = float(np.sort(failures.end_s[rows])[:FEWEST_FAILURES][-1])
    return Harm(HarmKind.ERRORS, lane.service, facts.replica, start_s, end_s, finding, spell, rows, evident_s=evident_s)


def confined_to(context: CheckContext, rows: Indexes, served: Indexes, label: str) -> str | None:
    """The one replica or client that had nearly all the failures, and too few of the requests for that to be chance."""
    failures, traffic = context.failures, context.traffic
    places, counts = np.unique(getattr(failures, label)[rows], return_counts=True)
    place, count = int(places[counts.argmax()]), int(counts.max())
    if place == UNNAMED or count < _CONFINED_SHARE * len(rows):
        return None
    name, names = failures.names[label][place], traffic.names[label]
    own = names.index(name) if name in names else UNNAMED
    others = np.isin(getattr(traffic, label)[served], (own, UNNAMED), invert=True).sum() * traffic.stride
    share = 1 - others / (len(served) * traffic.stride + len(rows) * failures.stride)
    return name if share ** (count - 1) <= _CONFINED_BY_CHANCE else None


def _common_limit_s(failures: Traffic, rows: Indexes) -> float | None:
    middle_ms = median(latencies_ms := failures.latency_ms[rows])
    is_alike = middle_ms > _AT_ONCE_MS and deviation(latencies_ms) < _ALIKE_SHARE * middle_ms
    return round(middle_ms / 1000, 1) if is_alike else None


def _common_idle_s(context: CheckContext, rows: Indexes, served: Indexes) -> float | None:
    """A server closes a kept connection a set time after its last reply, and a request sent just then is reset."""
    failures, traffic = context.failures, context.traffic
    if median(failures.latency_ms[rows]) > _AT_ONCE_MS or len(rows) < FEWEST_REQUESTS or not len(served):
        return None
    ends_s, sent_s = np.sort(traffic.end_s[traffic.is_ok]), failures.sent_s[rows]

    def share_at(idle_s: float, sent_s: Floats) -> float:
        first = np.searchsorted(ends_s, sent_s - idle_s - _IDLE_WITHIN_S)
        stop = np.searchsorted(ends_s, sent_s - idle_s + _IDLE_WITHIN_S)
        return float((stop > first).mean())

    # Servers are given such a time in whole seconds.
    idle_s = max(range(1, _LONGEST_IDLE_S + 1), key=lambda idle_s: share_at(idle_s, sent_s))
    share, by_chance = share_at(idle_s, sent_s), max(share_at(idle_s, traffic.sent_s[served]), 1 / len(served))
    penalty = math.log(2) if share < 1 else 0  # for the failures that do not fit
    score = len(rows) * (share * math.log(max(share, by_chance) / by_chance) - penalty)
    return idle_s if share >= _CONFINED_SHARE and score >= threshold_for(_LONGEST_IDLE_S) else None


def _logged(context: CheckContext, start_s: float, end_s: float) -> str | None:
    events = context.during(start_s - 1, end_s + 1).table("events")
    said: str | None = context.db.value(f"SELECT mode(text) FROM {events} WHERE code = ?", EventCode.UPSTREAM_FAILED)
    return said


def _pattern(context: CheckContext, rows: Indexes, served: Indexes) -> tuple[Pattern, EndedBy]:
    """By the commonest kind of failure."""
    failures, traffic = context.failures, context.traffic
    keys = _kinds(failures)[rows]
    rows = rows[keys == Counter(keys.tolist()).most_common(1)[0][0]]
    status, outcome = failures.http_status[rows[0]], failures.names["outcome"][failures.outcome[rows[0]]]
    reached_a_replica = (failures.replica[rows] != UNNAMED).mean() > 0.5
    if_unreached = EndedBy.PROXY if traffic.replicas else EndedBy.UNKNOWN
    ended_by = EndedBy.SERVER if reached_a_replica else if_unreached
    if status == 504:
        return Pattern.TIME_LIMIT, EndedBy.PROXY
    if context.is_fpga and (failures.is_silent[rows[0]] or outcome == Outcome.EMPTY):
        return Pattern.LOST_BATCHES, EndedBy.SERVER
    if failures.is_silent[rows[0]]:
        return Pattern.NO_ANSWER, EndedBy.CLIENT
    # Whatever the status says, failures that all come after the same long time were cut by a limit.
    limit_s = _common_limit_s(failures, rows) if len(rows) >= FEWEST_FAILURES else None
    if limit_s and (limit_s >= context.limits.stall_s or outcome == Outcome.TRUNCATED):
        return Pattern.TIME_LIMIT, EndedBy.UNKNOWN
    if failures.is_unreached[rows].mean() > 0.5:
        return Pattern.UNREACHABLE, EndedBy.PROXY
    if status == 413 or (status in (400, 422) and _are_the_largest(context, rows, served)):
        return Pattern.SIZE_LIMIT, ended_by
    has_waited = median(failures.latency_ms[rows]) > _AT_ONCE_MS
    if status == 429 or (status == 503 and not reached_a_replica and not has_waited):
        during = context.during(failures.sent_s[rows[0]] - 1, failures.sent_s[rows[-1]] + 1)
        is_logged = context.db.exists(f"FROM {during.table('events')} WHERE code = ?", EventCode.RATE_LIMITED)
        return Pattern.RATE_LIMIT, EndedBy.PROXY if is_logged else ended_by
    if 400 <= status < 500:
        return Pattern.BAD_REQUEST, ended_by
    if outcome == Outcome.CONNECT_ERROR:
        return Pattern.UNREACHABLE, EndedBy.UNKNOWN
    return Pattern.SERVER_ERROR, EndedBy.SERVER if ended_by is EndedBy.UNKNOWN else ended_by


def _are_the_largest(context: CheckContext, rows: Indexes, served: Indexes) -> bool:
    for refused, taken in (
        (context.failures.prompt_tokens[rows], context.traffic.prompt_tokens[served]),
        (context.failures.request_bytes[rows], context.traffic.request_bytes[served]),
    ):
        if not math.isnan(median(taken)) and median(refused) > np.nanpercentile(taken, _LARGER_THAN_PERCENT):
            return True
    return False
