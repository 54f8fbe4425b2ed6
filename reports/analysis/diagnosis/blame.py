"""Shares the harms of one time among their causes.

The harms are taken in the order in which they began. Each weighs as much as the requests that it harmed:

1. A wait is replayed, and each change that explains enough of it takes its share of the weight.
2. What is left goes to an earlier harm that led to this one, or else to the harm itself. A refusal is its own cause.
3. Each cause is then named more exactly if something on record accounts for it, such as a restart.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.attribution import Attribution
from reports.analysis.diagnosis.causes import WORKLOAD_CODES
from reports.analysis.diagnosis.causes.lane_span import REAL_SCORE, LaneSpan, Suspect
from reports.analysis.diagnosis.checks.backlog import queue_in
from reports.analysis.diagnosis.codes import Confidence, FindingCode, HarmKind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding, overlaps
from reports.analysis.diagnosis.harms.errors import EndedBy, Errors, Pattern, pattern_of
from reports.analysis.diagnosis.harms.harm import Harm, SlowHarm
from reports.analysis.diagnosis.harms.unserved import Stall, Unserved
from reports.analysis.diagnosis.lanes import Measure
from reports.analysis.diagnosis.neighbour import neighbours
from reports.analysis.diagnosis.on_record import RECORDS, SLOW_THE_SERVER, is_at_the_onset, on_record
from reports.analysis.diagnosis.thresholds import SAME_MOMENT_S
from telemetry.service.spells import FEWEST_FAILURES, State

_MOST_UNSAMPLED = 5  # the slow harms that are read again in full, in traffic so heavy that it was sampled
_PLAIN_SCORE = 5 * REAL_SCORE  # a change in the workload that is this sure is named without a replay
_LIMITS_ON_WAITING = (Pattern.TIME_LIMIT, Pattern.NO_ANSWER, Pattern.RATE_LIMIT, Pattern.LOST_BATCHES)
# Work that we could not see is mistaken for these. Once that work is found, they are not told as its symptoms.
_OF_THE_SERVER = (FindingCode.SLOWDOWN, FindingCode.NETWORK_DELAY)
SILENCES = (FindingCode.STALL, FindingCode.OUTAGE)
_INFERRED = (Pattern.LOST_BATCHES, Pattern.RATE_LIMIT, Pattern.IDLE_RESET)  # and not stated by any failure


class Unexplained(Struct):
    explained_share: float  # by all that was seen to change


@dataclass
class Blame:
    finding: Finding
    subject: str | None  # a replica or a client
    confidence: Confidence
    weight: float  # the requests that it harmed. A slow one counts for the share of its time that was lost
    harms: list[Harm]  # the one that it weighs most in comes first
    symptoms: list[Finding] = field(default_factory=list)
    share: float = 1  # of its incident


@dataclass
class Blamer:
    context: CheckContext
    harms: Sequence[Harm]  # all that were found
    findings: Sequence[Finding]
    guarded: Callable[[Callable[[Harm], Iterator[Blame]], Harm], list[Blame]]  # runs a replay that may break
    attributions: dict[Harm, Attribution] = field(default_factory=dict)

    def __post_init__(self) -> None:
        slow = sorted((one for one in self.harms if isinstance(one, SlowHarm)), key=lambda one: -len(one.delayed))
        self._worst = slow[:_MOST_UNSAMPLED]

    def blames(self, group: Sequence[Harm]) -> list[Blame]:
        own = {id(harm.finding): harm.finding for harm in group if harm.finding}
        records = [one for one in (*self.findings, *own.values()) if one.code in RECORDS]
        found: list[Blame] = []
        for harm in sorted(group, key=lambda one: (any(_is_bad_luck(one, other) for other in group), one.evident_s)):
            blames = self.guarded(self._by_what_if, harm)
            if (left := self._weight(harm) - sum(blame.weight for blame in blames)) > 1e-9:
                blames += self._of_the_rest(harm, left, blames, found)
            found += [self._named(blame, harm, records) for blame in blames]
        return found

    def merged(self, blames: Sequence[Blame]) -> list[Blame]:
        """One for each cause and subject, the largest first. What their shares leave over is the model's own error."""
        groups: dict[tuple[FindingCode, str | None], list[Blame]] = {}
        for blame in sorted(blames, key=lambda one: -one.weight):
            groups.setdefault((blame.finding.code, blame.subject), []).append(blame)
        total, found = sum(map(self._weight, {harm for blame in blames for harm in blame.harms})), []
        is_delay_explained = any(code in (*_OF_THE_SERVER, *SLOW_THE_SERVER, *WORKLOAD_CODES) for code, _ in groups)
        for (code, _), own in groups.items():
            weight, symptoms = sum(one.weight for one in own), [symptom for one in own for symptom in one.symptoms]
            harms = list(dict.fromkeys(harm for one in own for harm in one.harms))
            found.append(replace(own[0], weight=weight, share=weight / total, harms=harms, symptoms=symptoms))
            # A server that is slow enough, or busy enough, looks silent now and then.
            if is_delay_explained and code in SILENCES and any(is_a_wait(self.context, harm) for harm in harms):
                found[-1].confidence = Confidence.POSSIBLE
        return sorted(found, key=lambda blame: -blame.weight)

    def _weight(self, harm: Harm) -> float:
        stride, spell = self.context.traffic.stride, harm.spell
        if isinstance(harm, SlowHarm):
            return len(harm.delayed) * stride * (1 - 1 / max(harm.factor, math.sqrt(2)))
        return max(1, spell.failed + spell.held if spell else len(harm.failed) + len(harm.delayed) * stride)

    def _by_what_if(self, harm: Harm) -> Iterator[Blame]:
        attribution = self._of_slowness(harm) if isinstance(harm, SlowHarm) else self._of_timeouts(harm)
        if not attribution:
            return
        for one in attribution.causes:
            brought = (suspect for suspect in one.brought if suspect.code not in _OF_THE_SERVER)
            finding, *symptoms = (self._finding(harm, suspect) for suspect in (one.suspect, *brought))
            confidence = Confidence.LIKELY if attribution.stands_out(one) else Confidence.POSSIBLE
            yield Blame(finding, finding.subject, confidence, one.share * self._weight(harm), [harm], symptoms)
        self.attributions[harm] = attribution

    def _of_slowness(self, harm: SlowHarm) -> Attribution:
        lane, start_s = harm.lane, harm.lead_in_s
        if lane.traffic.stride > 1 and harm in self._worst:
            early, _, late = np.array_split(harm.rows, 3)
            if harm.felt.has_crept(early, late):
                start_s = float(lane.traffic.sent_s[late[0]])
            lane = self.context.unsampled_lane(lane, harm.lead_in_s, start_s) or lane
        span = LaneSpan(self.context, lane, start_s, harm.last_sent_s, self.harms)
        near = Attribution(span, harm.felt.measure, harm.replica)
        if near.is_clear or lane.traffic.stride > 1:
            return near
        # Its cause may have been there for long, and have made a queue only now.
        far = Attribution(replace(span, looks_far=True, noisy_client=None), near.measure, harm.replica)
        return far if far.is_clear else near

    def _of_timeouts(self, harm: Harm) -> Attribution | None:
        context = self.context
        if not harm.spell or context.traffic.stride > 1:
            return None
        if 2 * context.failures.is_silent[harm.failed].sum() < len(harm.failed):  # most failed without a wait
            return None
        # Those who give up may try again, so only what was sent before the first of them did can be the cause.
        for lane in context.lanes_in(harm.service):
            traffic = lane.traffic
            rows = traffic.on_replica(harm.replica, traffic.open_in(harm.start_s, harm.end_s))
            if len(rows := rows[traffic.is_held[rows] | traffic.is_silent[rows]]):
                span = LaneSpan(context, lane, traffic.sent_s[rows[0]], traffic.end_s[rows].min(), self.harms)
                return Attribution(span, Measure.REPLY, harm.replica, rows)
        return None

    def _finding(self, harm: Harm, suspect: Suspect) -> Finding:
        query = self.context.in_steps(suspect.columns, harm.start_s, harm.end_s)
        return Finding(suspect.code, harm.start_s, harm.end_s, suspect.facts, query, suspect.subject)

    def _of_the_rest(self, harm: Harm, weight: float, own: list[Blame], earlier: list[Blame]) -> list[Blame]:
        if before := [one for one in earlier if _led_to(self.context, one, harm)]:
            total = sum(one.weight for one in before)
            return [replace(one, weight=weight * one.weight / total, harms=[harm], symptoms=[]) for one in before]
        attribution = self.attributions.get(harm)
        # The model knows only the loads at which requests were served, so it may miss what a far greater one does.
        suspects = attribution.suspects if attribution and not own else []
        if plain := [one for one in suspects if one.code in WORKLOAD_CODES and one.score >= _PLAIN_SCORE]:
            suspect = max(plain, key=lambda one: one.score)
            return [Blame(self._finding(harm, suspect), suspect.subject, Confidence.POSSIBLE, weight, [harm])]
        if harm.finding:
            return [Blame(harm.finding, harm.finding.subject, _own_confidence(harm.finding), weight, [harm])]
        return [] if own else [Blame(self._without_cause(harm), harm.replica, Confidence.POSSIBLE, weight, [harm])]

    def _without_cause(self, harm: Harm) -> Finding:
        """A queue that the requests' own waits show, or else the server's gauges. Failing both, it is unexplained."""
        attribution, start_s, end_s = self.attributions.get(harm), harm.start_s, harm.end_s
        gauged = (
            one for one in self.findings if one.code is FindingCode.SATURATION and overlaps(start_s, end_s, [one])
        )
        if queue := (attribution and queue_in(attribution)) or next(gauged, None):
            return queue
        facts = Unexplained(sum(one.share for one in attribution.shares if one.suspect.is_real) if attribution else 0)
        columns = "backend, count(*) AS requests, median(latency_ms) AS p50_ms, max(latency_ms) AS max_ms"
        query = self.context.in_steps(columns, start_s, end_s)
        return Finding(FindingCode.UNEXPLAINED, start_s, end_s, facts, query, harm.replica)

    def _named(self, blame: Blame, harm: Harm, records: Sequence[Finding]) -> Blame:
        context, code, symptoms = self.context, blame.finding.code, [*blame.symptoms, blame.finding]
        # A replica that took no work was not the one that was slow.
        at = replace(harm, replica=blame.subject) if code is FindingCode.LOST_CAPACITY else harm
        if record := on_record(context, code, at, records):
            alike = (
                one for one in records if one.code is record.code and is_at_the_onset(harm, one.start_s, one.end_s)
            )
            subjects = {subject_of(context, one) for one in (record, *alike)}
            subject = subjects.pop() if len(subjects) == 1 else None
            subject = subject or (harm.replica if code is FindingCode.SLOWDOWN else None)
            if code is FindingCode.UNEXPLAINED or (code in _OF_THE_SERVER and record.code not in SLOW_THE_SERVER):
                symptoms = blame.symptoms
            return Blame(record, subject, _own_confidence(record), blame.weight, blame.harms, symptoms)
        if code is FindingCode.SLOWDOWN and isinstance(harm, SlowHarm) and harm in self.attributions:
            sharing = neighbours(self.attributions[harm].span, harm)
            named = (replace(blame, finding=one, confidence=sure, symptoms=symptoms) for one, sure in sharing)
            return min(named, key=lambda one: list(Confidence).index(one.confidence), default=blame)
        return blame


def subject_of(context: CheckContext, finding: Finding) -> str | None:
    """A record's subject may be a model, a unit or a host. An incident's is only ever a replica or a client."""
    is_a_client = finding.code is FindingCode.LONG_PREFILL
    return finding.subject if is_a_client or not finding.subject else context.replica_on(finding.subject)


def is_a_wait(context: CheckContext, harm: Harm) -> bool:
    is_silent = context.failures.is_silent[harm.failed]
    return bool(harm.spell and harm.spell.state is State.SILENT) or 2 * int(is_silent.sum()) > len(is_silent)


def _is_bad_luck(harm: Harm, errors: Harm) -> bool:
    """Where many requests fail, now and then a few in a row do, which looks like an outage."""
    if not (isinstance(harm.facts, Unserved) and isinstance(errors.facts, Errors)):
        return False
    has_same_commonest = next(iter(harm.facts.failures), None) == next(iter(errors.facts.failures), None)
    return has_same_commonest and 4 * (harm.end_s - harm.start_s) < errors.end_s - errors.start_s


def _led_to(context: CheckContext, blame: Blame, harm: Harm) -> bool:
    """Whether an earlier cause brought this harm too: a backlog after a silence, or timeouts after a long delay."""
    if _is_bad_luck(harm, first := blame.harms[0]):
        return True
    was_refused = first.kind is HarmKind.ERRORS and blame.finding.code is not FindingCode.BAD_REPLIES
    if was_refused or harm.start_s > first.reach_s + SAME_MOMENT_S:  # refused requests leave no backlog
        return False
    if isinstance(harm, SlowHarm):
        return not isinstance(first, SlowHarm)
    if not harm.spell or first.replica not in (None, harm.replica or first.replica):
        return False
    if pattern := pattern_of(harm):
        return pattern in _LIMITS_ON_WAITING and not _is_bad_luck(first, harm)
    return isinstance(first, SlowHarm) and first.last_sent_s > harm.start_s and is_a_wait(context, harm)


def _own_confidence(finding: Finding) -> Confidence:
    match facts := finding.facts:
        case Stall() if not facts.failed_scrapes:
            return Confidence.LIKELY if facts.held >= FEWEST_FAILURES else Confidence.POSSIBLE
        case Errors(pattern=Pattern.NO_ANSWER):  # that clients gave up says nothing of why they had to wait
            return Confidence.POSSIBLE
        case Errors() if facts.made_by is EndedBy.UNKNOWN or facts.pattern in _INFERRED:
            return Confidence.LIKELY
    return RECORDS[finding.code].confidence if finding.code in RECORDS else Confidence.CERTAIN
