"""Shares the harms of one time among their causes.

A refusal is its own cause. A wait is replayed, and what the replay leaves over goes to a harm that came before it, or
to the wait itself. Each cause then weighs as much as the requests that it harmed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import Struct

from reports.analysis.diagnosis.attribution import REAL_SHARE, Attribution
from reports.analysis.diagnosis.causes import WORK
from reports.analysis.diagnosis.causes.case import REAL_SCORE, Case, Suspect, strongest
from reports.analysis.diagnosis.checks.backlog import queue_in
from reports.analysis.diagnosis.codes import Confidence, FindingCode, HarmKind
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding, overlaps
from reports.analysis.diagnosis.harms.errors import Errors, Maker, Pattern
from reports.analysis.diagnosis.harms.harm import Harm, SlowHarm
from reports.analysis.diagnosis.harms.unserved import Stall, Unserved
from reports.analysis.diagnosis.lanes import Measure
from reports.analysis.diagnosis.neighbour import neighbour_in
from reports.analysis.diagnosis.on_record import CLOCKS_APART_S, RECORDS, SLOWERS, is_at_the_onset, on_record
from telemetry.service.spells import FEWEST_FAILURES, State

_MOST_CLOSE_UPS = 5  # in traffic so heavy that it was sampled
_PLAIN_SCORE = 5 * REAL_SCORE
_LIMITS_ON_WAITING = (Pattern.TIME_LIMIT, Pattern.NO_ANSWER, Pattern.RATE_LIMIT, Pattern.LOST_BATCHES)
# Work that we could not see looks like these, which are then no symptom of it.
_OF_THE_SERVER = (FindingCode.SLOWDOWN, FindingCode.NETWORK_DELAY)
SILENCES = (FindingCode.STALL, FindingCode.OUTAGE)
_INFERRED = (Pattern.LOST_BATCHES, Pattern.RATE_LIMIT, Pattern.IDLE_RESET)


class Unexplained(Struct):
    explained_share: float  # by all that was seen to change


# What a replay leaves over beside a cause is the model's own error.
_NOBODYS = Finding(code=FindingCode.UNEXPLAINED, start_s=0, end_s=0, facts=Unexplained(0), query="")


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
        self._worst, self.suspect_s = slow[:_MOST_CLOSE_UPS], [(harm.start_s, harm.end_s) for harm in self.harms]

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
            for blame in (
                one for one in found if one.finding.code in SILENCES and is_a_wait(self.context, one.harms[0])
            ):
                blame.confidence = Confidence.POSSIBLE
        return found

    def _weight(self, harm: Harm) -> float:
        stride, spell = self.context.traffic.stride, harm.spell
        if isinstance(harm, SlowHarm):
            return len(harm.delayed) * stride * (1 - 1 / max(harm.factor, math.sqrt(2)))
        return max(1, spell.failed + spell.held if spell else len(harm.failed) + len(harm.delayed) * stride)

    def _by_what_if(self, harm: Harm) -> Iterator[Blame]:
        if not (attribution := self._attribution(harm)):
            return
        for one in (one for one in attribution.shares if one.is_real and one.share >= REAL_SHARE):
            brought = (suspect for suspect in one.brought if suspect.code not in _OF_THE_SERVER)
            finding, *symptoms = (self._finding(harm, suspect) for suspect in (one.suspect, *brought))
            confidence = Confidence.LIKELY if attribution.stands_out(one) else Confidence.POSSIBLE
            yield Blame(finding, finding.subject, confidence, one.share * self._weight(harm), [harm], symptoms=symptoms)
        if isinstance(harm, SlowHarm) and not attribution.is_clear:
            self.unsure.add(harm)
        self.attributions[harm] = attribution

    def _attribution(self, harm: Harm) -> Attribution | None:
        context = self.context
        if isinstance(harm, SlowHarm):
            lane, start_s, end_s = harm.lane, harm.lead_in_s, harm.last_sent_s
            if lane.traffic.stride > 1 and harm in self._worst:
                thirds = np.array_split(harm.rows, 3)
                is_creep = harm.felt.factor(thirds[0]) ** 2 < harm.felt.factor(thirds[-1])
                start_s = float(lane.traffic.sent_s[thirds[-1][0]]) if is_creep else start_s
                lane = context.close_up(lane, harm.lead_in_s, start_s) or lane
            near = Attribution(Case(context, lane, start_s, end_s, self.harms), harm.felt.measure, harm.replica)
            if near.is_clear:
                return near
            # Its cause may have been there for long, and have made a queue only now.
            far = Attribution(replace(near.case, looks_far=True, accused=set()), near.measure, harm.replica)
            return far if far.is_clear else near
        if (
            not harm.spell
            or context.traffic.stride > 1
            or 2 * context.failures.is_silent[harm.failed].sum() < len(harm.failed)
        ):
            return None
        # Those who give up may try again, so only what was sent before the first of them did can be the cause.
        for lane in (lane for lane in context.lanes if harm.service.contains(lane.service)):
            traffic = lane.traffic
            rows = lane.on(harm.replica, traffic.open_in(harm.start_s, harm.end_s))
            if len(rows := rows[traffic.is_held[rows] | traffic.is_silent[rows]]):
                case = Case(context, lane, traffic.sent_s[rows[0]], traffic.end_s[rows].min(), self.harms)
                return Attribution(case, Measure.REPLY, harm.replica, rows)
        return None

    def _finding(self, harm: Harm, suspect: Suspect) -> Finding:
        return self._of_span(harm, suspect.code, suspect.facts, suspect.columns, suspect.subject)

    def _of_span(self, harm: Harm, code: FindingCode, facts: Struct, columns: str, subject: str | None) -> Finding:
        query = self.context.in_steps(columns, harm.start_s, harm.end_s)
        return Finding(code=code, start_s=harm.start_s, end_s=harm.end_s, subject=subject, facts=facts, query=query)

    def _of_the_rest(self, harm: Harm, weight: float, own: list[Blame], earlier: list[Blame]) -> list[Blame]:
        before = [one for one in earlier if _led_to(self.context, one, harm)]
        if before:
            total = sum(one.weight for one in before)
            return [replace(one, weight=weight * one.weight / total, harms=[harm], symptoms=[]) for one in before]
        attribution = self.attributions.get(harm)
        # The model knows only the loads at which requests were served, so it may miss what a far greater one does.
        plain = (
            (one for one in attribution.suspects if one.code in WORK and one.score >= _PLAIN_SCORE)
            if attribution
            else ()
        )
        if not own and (suspect := strongest(iter(plain))):
            return [Blame(self._finding(harm, suspect), suspect.subject, Confidence.POSSIBLE, weight, [harm])]
        if harm.finding:
            return [Blame(harm.finding, harm.finding.subject, _own_confidence(harm.finding), weight, [harm])]
        if own:
            return [replace(own[0], weight=weight, finding=_NOBODYS, symptoms=[])]
        facts = Unexplained(sum(one.share for one in attribution.shares if one.is_real) if attribution else 0)
        columns = "backend, count(*) AS requests, median(latency_ms) AS p50_ms, max(latency_ms) AS max_ms"
        queues = (one for one in self.findings if one.code is FindingCode.SATURATION)
        finding = (queue_in(attribution) if attribution else None) or next(
            (one for one in queues if overlaps(harm.start_s, harm.end_s, [one])), None
        )
        finding = finding or self._of_span(harm, FindingCode.UNEXPLAINED, facts, columns, harm.replica)
        return [Blame(finding, harm.replica, Confidence.POSSIBLE, weight, [harm])]

    def _named(self, blame: Blame, harm: Harm, findings: Sequence[Finding]) -> Blame:
        context, code = self.context, blame.finding.code
        if blame.finding is _NOBODYS:
            return blame
        # A replica that took no work was not the one that was slow.
        at = replace(harm, replica=blame.subject) if code is FindingCode.LOST_CAPACITY else harm
        if record := on_record(context, code, at, findings):
            alike = (
                one for one in findings if one.code is record.code and is_at_the_onset(harm, one.start_s, one.end_s)
            )
            subjects = {subject_of(context, one) for one in (record, *alike)}
            subject = subjects.pop() if len(subjects) == 1 else None
            subject = subject or (harm.replica if code is FindingCode.SLOWDOWN else None)
            was_mistaken = code is FindingCode.UNEXPLAINED or (code in _OF_THE_SERVER and record.code not in SLOWERS)
            symptoms = [*blame.symptoms, *[blame.finding] * (not was_mistaken)]
            return Blame(record, subject, RECORDS[record.code].confidence, blame.weight, blame.harms, 0, symptoms)
        if code is FindingCode.SLOWDOWN and (found := neighbour_in(self.attributions.get(harm), harm)):
            return replace(blame, finding=found.finding, confidence=found.confidence)
        return blame


def merged(blames: Sequence[Blame]) -> list[Blame]:
    """One for each cause and subject, the largest first."""
    groups: dict[tuple[FindingCode, str | None], list[Blame]] = {}
    for blame in sorted((one for one in blames if one.finding is not _NOBODYS), key=lambda one: -one.weight):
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
    """A silence is seen a little after it begins, and what it holds looks slow a little before."""
    if any(_is_a_run_of_bad_luck(harm, other) for other in group):
        return math.inf
    return harm.evident_s - CLOCKS_APART_S * (harm.spell is not None)


def is_a_wait(context: CheckContext, harm: Harm) -> bool:
    is_silent = context.failures.is_silent[harm.failed]
    return bool(harm.spell and harm.spell.state is State.SILENT) or 2 * int(is_silent.sum()) > len(is_silent)


def _is_a_run_of_bad_luck(harm: Harm, errors: Harm) -> bool:
    """Where many requests fail, now and then a few in a row do, which looks like an outage."""
    own, others = harm.finding and harm.finding.facts, errors.finding and errors.finding.facts
    is_alike = (
        isinstance(own, Unserved) and isinstance(others, Errors) and [*own.failures][:1] == [*others.failures][:1]
    )
    return is_alike and 4 * (harm.end_s - harm.start_s) < errors.end_s - errors.start_s


def _led_to(context: CheckContext, blame: Blame, harm: Harm) -> bool:
    """A backlog follows a silence. Failures at a limit on waiting follow a delay that reached it."""
    first, facts = blame.harms[0], harm.finding and harm.finding.facts
    if _is_a_run_of_bad_luck(harm, first):
        return True
    if harm.start_s > max(first.end_s, first.reach_s) + CLOCKS_APART_S or blame.finding is _NOBODYS:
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
    return is_within and bool(len(harm.failed) and context.failures.is_silent[harm.failed].all())


def _own_confidence(finding: Finding) -> Confidence:
    match facts := finding.facts:
        case Stall() if not facts.failed_scrapes:
            return Confidence.LIKELY if facts.held >= FEWEST_FAILURES else Confidence.POSSIBLE
        case Errors(pattern=Pattern.NO_ANSWER):  # that clients gave up says nothing of why they had to wait
            return Confidence.POSSIBLE
        case Errors() if facts.made_by is Maker.UNKNOWN or facts.pattern in _INFERRED:
            return Confidence.LIKELY
    return RECORDS[finding.code].confidence if finding.code in RECORDS else Confidence.CERTAIN
