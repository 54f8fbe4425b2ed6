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

from reports.analysis.diagnosis.attribution import REAL_SHARE, Attribution
from reports.analysis.diagnosis.causes import WORKLOAD_CODES
from reports.analysis.diagnosis.causes.lane_span import REAL_SCORE, LaneSpan, Suspect, strongest
from reports.analysis.diagnosis.checks.backlog import queue_in
from reports.analysis.diagnosis.codes import Confidence, FindingCode, HarmKind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding, overlaps
from reports.analysis.diagnosis.harms.errors import EndedBy, Errors, Pattern
from reports.analysis.diagnosis.harms.harm import Harm, SlowHarm
from reports.analysis.diagnosis.harms.unserved import Stall, Unserved
from reports.analysis.diagnosis.lanes import Measure
from reports.analysis.diagnosis.neighbour import neighbour_in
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


# What a replay leaves over beside a cause is the model's own error.
_MODEL_ERROR = Finding(code=FindingCode.UNEXPLAINED, start_s=0, end_s=0, facts=Unexplained(0), query="")


@dataclass
class Blame:
    finding: Finding
    subject: str | None  # a replica or a client
    confidence: Confidence
    weight: float  # the requests that it harmed. A slow one counts for the share of its time that was lost
    harms: list[Harm]  # the one that it weighs most in comes first
    share: float = 0  # of its incident
    symptoms: list[Finding] = field(default_factory=list)


@dataclass
class Blamer:
    context: CheckContext
    harms: Sequence[Harm]  # all that were found
    findings: Sequence[Finding]
    on_error: Callable[[Exception], None]  # a replay that breaks must cost only itself
    attributions: dict[Harm, Attribution] = field(default_factory=dict)
    unsure: set[Harm] = field(default_factory=set)  # slow, and no cause of it stood out

    def __post_init__(self) -> None:
        slow = sorted((one for one in self.harms if isinstance(one, SlowHarm)), key=lambda one: -len(one.delayed))
        self._worst = slow[:_MOST_UNSAMPLED]
        self.suspect_s = [(harm.start_s, harm.end_s) for harm in self.harms]

    def blames(self, group: Sequence[Harm]) -> list[Blame]:
        own = {id(harm.finding): harm.finding for harm in group if harm.finding}
        records = [one for one in (*self.findings, *own.values()) if one.code in RECORDS]
        found: list[Blame] = []
        for harm in sorted(group, key=lambda harm: _began_s(harm, group)):
            try:
                blames = list(self._by_what_if(harm))
            except Exception as error:
                self.on_error(error)
                blames = []
            if (left := self._weight(harm) - sum(blame.weight for blame in blames)) > 1e-9:
                blames += self._of_the_rest(harm, left, blames, found)
            found += [self._named(blame, harm, records) for blame in blames]
        if any(blame.finding.code is FindingCode.SLOWDOWN for blame in found):
            # A server that is slow enough looks silent now and then.
            for blame in found:
                if blame.finding.code in SILENCES and is_a_wait(self.context, blame.harms[0]):
                    blame.confidence = Confidence.POSSIBLE
        return found

    def _weight(self, harm: Harm) -> float:
        stride, spell = self.context.traffic.stride, harm.spell
        if isinstance(harm, SlowHarm):
            return len(harm.delayed) * stride * (1 - 1 / max(harm.factor, math.sqrt(2)))
        harmed = spell.failed + spell.held if spell else len(harm.failed) + len(harm.delayed) * stride
        return max(1, harmed)

    def _by_what_if(self, harm: Harm) -> Iterator[Blame]:
        attribution = self._of_slowness(harm) if isinstance(harm, SlowHarm) else self._of_timeouts(harm)
        if not attribution:
            return
        for one in (one for one in attribution.shares if one.is_real and one.share >= REAL_SHARE):
            brought = (suspect for suspect in one.brought if suspect.code not in _OF_THE_SERVER)
            finding, *symptoms = (self._finding(harm, suspect) for suspect in (one.suspect, *brought))
            confidence = Confidence.LIKELY if attribution.stands_out(one) else Confidence.POSSIBLE
            yield Blame(finding, finding.subject, confidence, one.share * self._weight(harm), [harm], symptoms=symptoms)
        if isinstance(harm, SlowHarm) and not attribution.is_clear:
            self.unsure.add(harm)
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
        if near.is_clear:
            return near
        # Its cause may have been there for long, and have made a queue only now.
        far = Attribution(replace(span, looks_far=True, noisy_clients=set()), near.measure, harm.replica)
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
        return self._of_span(harm, suspect.code, suspect.facts, suspect.columns, suspect.subject)

    def _of_span(self, harm: Harm, code: FindingCode, facts: Struct, columns: str, subject: str | None) -> Finding:
        query = self.context.in_steps(columns, harm.start_s, harm.end_s)
        return Finding(code, harm.start_s, harm.end_s, facts, query, subject)

    def _of_the_rest(self, harm: Harm, weight: float, own: list[Blame], earlier: list[Blame]) -> list[Blame]:
        before = [one for one in earlier if _led_to(self.context, one, harm)]
        if before:
            total = sum(one.weight for one in before)
            return [replace(one, weight=weight * one.weight / total, harms=[harm], symptoms=[]) for one in before]
        attribution = self.attributions.get(harm)
        # The model knows only the loads at which requests were served, so it may miss what a far greater one does.
        suspects = attribution.suspects if attribution else []
        plain = (one for one in suspects if one.code in WORKLOAD_CODES and one.score >= _PLAIN_SCORE)
        if not own and (suspect := strongest(plain)):
            return [Blame(self._finding(harm, suspect), suspect.subject, Confidence.POSSIBLE, weight, [harm])]
        if harm.finding:
            return [Blame(harm.finding, harm.finding.subject, _own_confidence(harm.finding), weight, [harm])]
        if own:
            return [replace(own[0], weight=weight, finding=_MODEL_ERROR, symptoms=[])]
        finding = self._queue_behind(harm) or self._unexplained(harm)
        return [Blame(finding, harm.replica, Confidence.POSSIBLE, weight, [harm])]

    def _queue_behind(self, harm: Harm) -> Finding | None:
        """A queue that the requests' own waits show, or failing that the server's gauges."""
        attribution = self.attributions.get(harm)
        if attribution and (queue := queue_in(attribution)):
            return queue
        queues = (one for one in self.findings if one.code is FindingCode.SATURATION)
        return next((one for one in queues if overlaps(harm.start_s, harm.end_s, [one])), None)

    def _unexplained(self, harm: Harm) -> Finding:
        shares = self.attributions[harm].shares if harm in self.attributions else []
        facts = Unexplained(sum(one.share for one in shares if one.is_real))
        columns = "backend, count(*) AS requests, median(latency_ms) AS p50_ms, max(latency_ms) AS max_ms"
        return self._of_span(harm, FindingCode.UNEXPLAINED, facts, columns, harm.replica)

    def _named(self, blame: Blame, harm: Harm, findings: Sequence[Finding]) -> Blame:
        context, code = self.context, blame.finding.code
        if blame.finding is _MODEL_ERROR:
            return blame
        # A replica that took no work was not the one that was slow.
        at = replace(harm, replica=blame.subject) if code is FindingCode.LOST_CAPACITY else harm
        if record := on_record(context, code, at, findings):
            alike = (
                one for one in findings if one.code is record.code and is_at_the_onset(harm, one.start_s, one.end_s)
            )
            subjects = {subject_of(context, one) for one in (record, *alike)}
            subject = subjects.pop() if len(subjects) == 1 else None
            if not subject and code is FindingCode.SLOWDOWN:
                subject = harm.replica
            only_looked_slower = code in _OF_THE_SERVER and record.code not in SLOW_THE_SERVER
            symptoms = [*blame.symptoms]
            if code is not FindingCode.UNEXPLAINED and not only_looked_slower:
                symptoms.append(blame.finding)
            return Blame(record, subject, _own_confidence(record), blame.weight, blame.harms, 0, symptoms)
        if code is FindingCode.SLOWDOWN and (found := neighbour_in(self.attributions.get(harm), harm)):
            symptoms = [*blame.symptoms, blame.finding]
            return replace(blame, finding=found.finding, confidence=found.confidence, symptoms=symptoms)
        return blame


def merged(blames: Sequence[Blame]) -> list[Blame]:
    """One for each cause and subject, the largest first."""
    groups: dict[tuple[FindingCode, str | None], list[Blame]] = {}
    for blame in sorted((one for one in blames if one.finding is not _MODEL_ERROR), key=lambda one: -one.weight):
        groups.setdefault((blame.finding.code, blame.subject), []).append(blame)
    total, found = sum(blame.weight for blame in blames), []
    for first, *rest in groups.values():
        weight = first.weight + sum(one.weight for one in rest)
        harms = list(dict.fromkeys(harm for one in (first, *rest) for harm in one.harms))
        symptoms = [symptom for one in (first, *rest) for symptom in one.symptoms]
        found.append(replace(first, weight=weight, share=weight / total, harms=harms, symptoms=symptoms))
    return sorted(found, key=lambda blame: -blame.weight)


def subject_of(context: CheckContext, finding: Finding) -> str | None:
    """A record's subject may be a model, a unit or a host. An incident's is only ever a replica or a client."""
    is_a_client = finding.code is FindingCode.LONG_PREFILL
    return finding.subject if is_a_client or not finding.subject else context.replica_on(finding.subject)


def _began_s(harm: Harm, group: Sequence[Harm]) -> float:
    """Orders the harms. A spell is moved earlier, since the requests that it holds look slow before it is seen."""
    if any(_is_a_run_of_bad_luck(harm, other) for other in group):
        return math.inf
    return harm.evident_s - SAME_MOMENT_S if harm.spell else harm.evident_s


def is_a_wait(context: CheckContext, harm: Harm) -> bool:
    is_silent = context.failures.is_silent[harm.failed]
    return bool(harm.spell and harm.spell.state is State.SILENT) or 2 * int(is_silent.sum()) > len(is_silent)


def _is_a_run_of_bad_luck(harm: Harm, errors: Harm) -> bool:
    """Where many requests fail, now and then a few in a row do, which looks like an outage."""
    own, others = harm.finding and harm.finding.facts, errors.finding and errors.finding.facts
    if not (isinstance(own, Unserved) and isinstance(others, Errors)):
        return False
    has_same_commonest = next(iter(own.failures), None) == next(iter(others.failures), None)
    return has_same_commonest and 4 * (harm.end_s - harm.start_s) < errors.end_s - errors.start_s


def _led_to(context: CheckContext, blame: Blame, harm: Harm) -> bool:
    """Whether an earlier cause brought this harm too: a backlog after a silence, or timeouts after a long delay."""
    first, facts = blame.harms[0], harm.finding and harm.finding.facts
    if _is_a_run_of_bad_luck(harm, first):
        return True
    if harm.start_s > max(first.end_s, first.reach_s) + SAME_MOMENT_S or blame.finding is _MODEL_ERROR:
        return False
    if first.kind is HarmKind.ERRORS and blame.finding.code is not FindingCode.BAD_REPLIES:
        return False  # refused requests leave no backlog
    if isinstance(harm, SlowHarm):
        return not isinstance(first, SlowHarm)
    is_long = not isinstance(first, SlowHarm) or first.factor >= context.limits.slow_factor
    if not (harm.spell and is_long and first.replica in (None, harm.replica or first.replica)):
        return False
    if isinstance(facts, Errors):
        return facts.pattern in _LIMITS_ON_WAITING and not _is_a_run_of_bad_luck(first, harm)
    is_within = isinstance(first, SlowHarm) and first.last_sent_s > harm.start_s
    return is_within and bool(len(harm.failed)) and is_a_wait(context, harm)


def _own_confidence(finding: Finding) -> Confidence:
    match facts := finding.facts:
        case Stall() if not facts.failed_scrapes:
            return Confidence.LIKELY if facts.held >= FEWEST_FAILURES else Confidence.POSSIBLE
        case Errors(pattern=Pattern.NO_ANSWER):  # that clients gave up says nothing of why they had to wait
            return Confidence.POSSIBLE
        case Errors() if facts.made_by is EndedBy.UNKNOWN or facts.pattern in _INFERRED:
            return Confidence.LIKELY
    return RECORDS[finding.code].confidence if finding.code in RECORDS else Confidence.CERTAIN
