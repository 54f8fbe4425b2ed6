"""The silences of every lane, and which of them are a model's and which a replica's.

1. The counts by the second show when a lane may have been silent. Single requests are read only around those times,
   with an even sample of the rest from which to learn what is usual.
2. `silences.py` finds each lane's silences among them.
3. A silence is given to the replica or the model that the evidence points to. It is confirmed if it lasted and held
   enough requests, or if it is one of a train of pauses. With less evidence it is only suspected.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from telemetry.scan import Mask, median
from telemetry.service.patience import FEWEST_SERVED, Phase, long_prompt_tokens, waits_of
from telemetry.service.requests import UNNAMED, Requests, Rows
from telemetry.service.silences import (
    ENOUGH_EVIDENCE,
    FAR_OVERDUE,
    SAME_PAUSE_SHARE,
    Silence,
    covered,
    may_be_silent,
    silences,
    touches,
)
from telemetry.service.spells import HeldUp, Lane, Limits, Spell, State
from telemetry.spans import join_neighbours

_TYPICAL_REQUESTS = 3000  # of each model, to learn from
_TRAIN_EVIDENCE = 7  # brief silences that recur are confirmed once their evidence adds up to this
_PAUSES_APART = 10  # a silence recurs if it comes within this many of its own lengths after the last
_FALSE_BLAME_CHANCE = 0.01  # that a healthy replica happened to get none of the requests that were served
_SAME_SILENCE_S = 1  # a lone sign of life, such as a stream that a client broke off, does not end one
_LOST_TIMES = 5  # an open request is lost once it has waited this many times as long as any that was served
_FEWEST_OVERTAKING = 20  # and this many later requests were served


class Waiting:
    def __init__(self, requests: Requests, limits: Limits) -> None:
        self._requests, self._limits, cells = requests, limits, requests.cells
        self._found: list[tuple[Lane, Silence]] = []
        is_suspect = np.isin(cells.second, [math.floor(request.sent_at) for request in requests.still_open])
        is_suspect &= cells.longest_silence_s >= limits.outage_s
        for lane in requests.lanes:
            is_own, may_be_own = requests.on(lane, cells), requests.on(lane, cells, or_unnamed=True)
            is_suspect |= may_be_silent(cells, is_own, may_be_own, limits.outage_s)
        self._has_rows = bool(is_suspect.any())
        if not self._has_rows:
            return
        suspect_s = covered(cells.from_s[is_suspect], cells.until_s[is_suspect])
        is_near = touches(cells.from_s, cells.until_s, *suspect_s)
        strides = np.maximum(1, np.bincount(cells.service, cells.served) // _TYPICAL_REQUESTS)
        self._rows = rows = requests.rows(cells.second[is_near | (cells.second % strides[cells.service] == 0)])
        self._waits = waits_of(rows, (rows.second % strides[rows.service] == 0) & ~_in_worst_gap(rows), limits)
        # Only in the suspect times is every sign of life among the rows.
        waits = self._waits[touches(self._waits.from_s, self._waits.to_s, *suspect_s)]
        for lane in requests.lanes:
            found = silences(rows, waits, requests.on(lane, rows), requests.on(lane, rows, or_unnamed=True), limits)
            self._found += [(lane, silence) for silence in found]

    @property
    def has_silent_replica(self) -> bool:
        return any(lane.replica for lane, _ in self._found)

    def spells(self) -> tuple[list[Spell], list[Spell]]:
        """The confirmed spells, and those that are only suspected."""
        confirmed, suspected = list[Spell](), list[Spell]()
        for lane in reversed(self._requests.lanes):  # the replicas first
            own = [one for where, one in self._found if where == lane and one.busy_with_row is None]
            own = [silence for silence in own if self._belongs_to(lane, silence, confirmed)]
            for train in self._trains(lane, own):
                evidence = sum(one.evidence for one in train)
                is_recurring = len(train) > 1 and evidence >= _TRAIN_EVIDENCE
                for silence, following in zip(train, [*train[1:], train[-1]], strict=True):
                    spell = Spell(
                        state=State.SILENT, lane=self._narrowed(lane, silence), start_s=silence.start_s,
                        end_s=silence.end_s, is_over=silence.is_over,
                        recurs_at_s=following.start_s if is_recurring else 0,
                    )  # fmt: skip
                    is_long = silence.end_s - silence.start_s >= self._limits.stall_s
                    if is_recurring or (is_long and silence.evidence >= ENOUGH_EVIDENCE):
                        confirmed.append(spell)
                    elif self._is_suspected(silence, evidence):
                        spell.held = len(silence.held)
                        suspected.append(spell)
        return confirmed, suspected

    def _is_suspected(self, silence: Silence, train_evidence: float) -> bool:
        """For a silence that was too brief, or held too few requests, to be confirmed."""
        lasted_s, limits = silence.end_s - silence.start_s, self._limits
        if not silence.is_over:
            holds_an_open_request = bool(self._rows.is_cut[silence.overdue].any())
            return lasted_s >= limits.stall_s and (holds_an_open_request or silence.evidence >= FAR_OVERDUE)
        return train_evidence >= (FAR_OVERDUE if lasted_s >= limits.hung_s else ENOUGH_EVIDENCE)

    def _belongs_to(self, lane: Lane, silence: Silence, confirmed: Sequence[Spell]) -> bool:
        rows, replicas = self._rows, self._requests.replicas_of(lane.service)
        if lane.replica:
            is_named = silence.named_evidence >= min(silence.evidence, ENOUGH_EVIDENCE)
            return is_named or self._had_the_unnamed(lane, silence)
        if len(replicas) <= 1:
            return True
        # With one replica stalled, the others may only have been idle.
        named = set(rows.replica[silence.overdue].tolist())
        stalled = {
            spell.lane.replica
            for spell in confirmed
            if spell.lane.replica in replicas and spell.overlaps(silence.start_s, silence.end_s)
        }
        if len(stalled) >= len(replicas):
            return True
        if stalled:
            return len(named - {UNNAMED}) > len(stalled)
        is_on_one_replica = UNNAMED not in named and len(named) == 1
        return not is_on_one_replica

    def _had_the_unnamed(self, lane: Lane, silence: Silence) -> bool:
        """Requests that name no replica were this one's, if the others served too many for it to have had none."""
        cells = self._requests.cells
        is_own, is_services = (self._requests.on(part, cells) for part in (lane, lane.service))
        is_during = (cells.first_served_s > silence.start_s) & (cells.last_ended_s < silence.end_s)
        share = cells.served[is_own].sum() / max(cells.served[is_services & ~is_during].sum(), 1)
        return bool((1 - min(share, 1)) ** cells.served[is_services & is_during].sum() < _FALSE_BLAME_CHANCE)

    def _narrowed(self, lane: Lane, silence: Silence) -> Lane:
        """The one service whose requests were overdue, if there is one. The others may only have been idle."""
        services = np.unique(self._rows.service[silence.overdue])
        return self._requests.services[services[0]] if len(services) == 1 and lane.replica is None else lane

    def _trains(self, lane: Lane, own: list[Silence]) -> Iterator[list[Silence]]:
        """The silences, in trains of pauses. Most are alone in theirs."""

        def recurs(earlier: list[Silence], later: list[Silence]) -> bool:
            return later[0].start_s - earlier[-1].end_s <= _PAUSES_APART * (later[0].end_s - later[0].start_s)

        own = join_neighbours(own, lambda first, second: second.start_s - first.end_s < _SAME_SILENCE_S, _joined)
        for train in join_neighbours([[one] for one in own], recurs, list.__add__):
            if len(train) > 1 and self._is_quick_between(lane, train):
                yield train
            else:
                yield from ([one] for one in train)

    def _is_quick_between(self, lane: Lane, train: list[Silence]) -> bool:
        """A lane that is only slow, or overloaded, keeps its requests waiting all the time."""
        waits, (starts_s, ends_s) = self._waits, np.array([(one.start_s, one.end_s) for one in train]).T
        is_between = (waits.from_s > starts_s[0]) & (waits.to_s < ends_s[-1]) & (waits.phase != Phase.PAUSE)
        is_between &= self._requests.on(lane, self._rows)[waits.row]
        is_between &= ~touches(waits.from_s, waits.to_s, starts_s, ends_s)
        between = waits[is_between]
        return len(between.row) >= len(train) and bool(np.median(between.length_s / between.work_s) < 1)

    def held_up(self) -> list[HeldUp]:
        """The silences that one long prompt explains. Each is given once, for the narrowest lane that had it."""
        found: dict[int, HeldUp] = {}
        for lane, one in self._found:
            if (row := one.busy_with_row) is None or one.evidence < ENOUGH_EVIDENCE:
                continue
            rows = self._rows
            usual = median(rows.prompt_size[rows.is_ok & (rows.service == rows.service[row])])
            is_prefill = not rows.first_s[row] < one.end_s - _SAME_SILENCE_S
            is_long_prompt = rows.prompt_size[row] >= long_prompt_tokens(usual)
            if is_prefill and is_long_prompt and one.end_s - one.start_s >= self._limits.hung_s:
                found[row] = HeldUp(
                    lane=self._narrowed(lane, one), start_s=one.start_s, end_s=one.end_s,
                    held=len(np.setdiff1d(one.held, row)), sent_s=float(rows.sent_s[row]),
                    prompt_tokens=round(rows.prompt_size[row]), usual_prompt_tokens=round(usual),
                )  # fmt: skip
        return list(found.values())

    def count_held(self, spells: Sequence[Spell]) -> None:
        """Sets `held` on each spell. A request counts once, in the first spell that held it."""
        if not self._has_rows:
            return
        rows, waits = self._rows, self._waits
        is_uncounted = ~rows.is_failed
        for spell in sorted(spells, key=lambda spell: spell.start_s):
            held = np.unique(waits.row[self._waited_through(spell) & is_uncounted[waits.row]])
            spell.held, is_uncounted[held] = len(held), False

    def _waited_through(self, spell: Spell) -> Mask:
        """A mask of the waits. A pause was this spell's only if it was about as long."""
        waits = self._waits
        within_s = np.minimum(waits.to_s, spell.end_s) - np.maximum(waits.from_s, spell.start_s)
        is_own = self._requests.on(spell.lane, self._rows)
        if spell.state is State.SILENT:
            is_own |= self._requests.on(spell.lane, self._rows, or_unnamed=True) & ~self._rows.is_ok
        is_late = (waits.length_s > waits.patience_s) | (spell.state is State.SILENT)
        is_through: Mask = (
            is_own[waits.row] & is_late & (within_s > 0) & (waits.length_s >= SAME_PAUSE_SHARE * within_s)
        )
        return is_through

    def hanging(self, spells: Sequence[Spell]) -> set[str]:
        """The open requests that a silence holds, and those that were lost while many later ones were served."""
        if not (self._has_rows and self._requests.still_open):
            return set()
        rows, waits, cells = self._rows, self._waits, self._requests.cells
        longest_s = waits.length_s[rows.is_ok[waits.row]].max(initial=0)
        served_from = np.append(np.cumsum(cells.served[::-1])[::-1], 0)
        is_overtaken = served_from[np.searchsorted(cells.second, waits.from_s)] >= _FEWEST_OVERTAKING
        is_hanging = is_overtaken & (waits.length_s > np.maximum(waits.patience_s, _LOST_TIMES * longest_s))
        is_hanging &= waits.length_s >= self._limits.hung_s
        for spell in (spell for spell in spells if spell.state is State.SILENT and not spell.is_over):
            is_hanging |= self._waited_through(spell)
        places = rows.open_place[waits.row[is_hanging & (waits.to_s >= rows.end_s[waits.row])]]
        return {self._requests.still_open[place].request_id for place in places[places != UNNAMED]}


def _in_worst_gap(rows: Rows) -> Mask:
    """The served requests that waited through the costliest gap between replies. They cannot say if it was usual."""
    found = np.zeros(len(rows.sent_s), bool)
    for service in np.unique(rows.service[rows.is_ok]):
        own = np.flatnonzero(rows.is_ok & (rows.service == service))
        ends_s = np.sort(rows.end_s[own])
        waiting = np.searchsorted(rows.sent_s[own], ends_s) - np.arange(len(own))
        at_s = ends_s[np.argmax(waiting * np.diff(ends_s, prepend=rows.sent_s[own[0]]))]
        is_through = (rows.sent_s[own] < at_s) & (rows.end_s[own] >= at_s)
        found[own] = is_through & (is_through.sum() <= len(own) - FEWEST_SERVED)
    return found


def _joined(first: Silence, second: Silence) -> Silence:
    return Silence(
        start_s=first.start_s,
        end_s=second.end_s,
        evidence=max(first.evidence, second.evidence),
        named_evidence=max(first.named_evidence, second.named_evidence),
        busy_with_row=None,
        overdue=np.union1d(first.overdue, second.overdue),
        held=np.union1d(first.held, second.held),
        is_over=second.is_over,
    )
