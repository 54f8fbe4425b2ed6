"""One target's timeline, from all of its feeds.

Each feed gives spells, for the whole target, for a model or for a replica. They are then made to agree: what the
requests saw outweighs what a server said, spells of one lane that overlap are one, and a lane's spell gives way to that
of a wider lane. So no request is in two spells. Last, the failures that are in none are searched for bursts.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus

import numpy as np
from msgspec.structs import replace

from telemetry.figures.clients import sender_sql
from telemetry.figures.readings import readings_in
from telemetry.figures.scope import Scope
from telemetry.scan import Floats, Mask, threshold_for
from telemetry.service import agreement, servers
from telemetry.service.canaries import failed_canaries
from telemetry.service.failures import LaneSeconds, down_spells, usual_share
from telemetry.service.requests import Cells, Requests
from telemetry.service.spells import FEWEST_FAILURES, WHOLE, HeldUp, Lane, Limits, Present, Sign, Spell, State
from telemetry.service.waiting import Waiting
from telemetry.spans import join_overlapping
from telemetry.sql import FAILED, LAST_SEEN_US
from telemetry.store.db import Db

# Page's bound counts every request as a chance of a false alarm, but only a rare few can begin one.
_CHANCES_A_REQUEST = 0.02
_SAME_BURST_S = 5  # bursts that are closer are one
_NEAR_AN_OUTAGE_S = 10  # an outage also owns the stray failures this close to it
_STILL_FAILING_S = 15  # a live view shows a burst for this long after its last failure
_FORGOTTEN_AFTER_S = 300  # and a spell that never ended, for this long after its last request
_ONE_SERVICE_SHARE = 0.9  # a burst is one service's if that had this share of its failures


@dataclass
class Timeline:
    spells: list[Spell]  # in time order
    suspected: list[Spell]  # on too little evidence to be reported as incidents
    has_silent_replica: bool  # if only for a moment, or to one request
    held_up: list[HeldUp]
    known_s: list[tuple[float, float]]  # the spans in which requests or readings were being recorded
    usual_failed_share: float
    hanging: set[str]  # the ids of the open requests that have been silent for too long
    requests: Requests

    @property
    def outages(self) -> list[Spell]:
        return [spell for spell in self.spells if spell.is_outage]

    def _down_s(self, scope: Scope | None) -> list[tuple[float, float]]:
        outages = (spell for spell in self.outages if spell.lane.covers_model(scope.model if scope else None))
        return join_overlapping((spell.start_s, spell.end_s) for spell in outages)

    def downtime_s(self, scope: Scope | None = None) -> float:
        """The time in which any model was not served. If the scope has a model, only that one counts."""
        return _length_s(self._down_s(scope), scope)

    def availability(self, scope: Scope | None = None) -> float | None:
        """The share of the known time that had no outage."""
        known_s = _length_s(join_overlapping([*self.known_s, *self._down_s(scope)]), scope)
        return 1 - self.downtime_s(scope) / known_s if known_s else None

    def state(self, at_s: float, lane: Lane = WHOLE) -> State:
        for spell in self.spells:
            if spell.lane.contains(lane) and spell.start_s <= at_s and (at_s <= spell.end_s or not spell.is_over):
                return spell.state
        cells = self.requests.cells
        if (self.requests.on(lane, cells) & (cells.from_s <= at_s) & (at_s <= cells.until_s)).any():
            return State.SERVING
        return State.IDLE if any(start_s <= at_s <= end_s for start_s, end_s in self.known_s) else State.UNKNOWN

    def last_served_s(self, lane: Lane = WHOLE) -> float:
        cells = self.requests.cells
        return float(np.fmax.reduce(cells.last_ended_s[self.requests.on(lane, cells)], initial=-math.inf))

    def present(self, now_s: float) -> Present:
        """The spells that are still going on."""

        def lasts(spell: Spell) -> bool:
            if spell.state is State.FAILING and spell.is_over:
                return now_s - spell.end_s < _STILL_FAILING_S
            # One model that nobody asks for any more must not hang over the others for good.
            return not spell.is_over and (spell.lane.service == WHOLE or now_s - spell.end_s < _FORGOTTEN_AFTER_S)

        def is_suspected(spell: Spell) -> bool:
            is_fresh = now_s - spell.start_s >= Limits().outage_s and now_s - spell.end_s < _FORGOTTEN_AFTER_S
            return lasts(spell) and (spell.state is State.SILENT or is_fresh)

        def worst_first(spell: Spell) -> tuple[bool, bool, float]:
            return not spell.is_outage, spell.state is State.FAILING, spell.start_s

        spells = sorted(filter(lasts, self.spells), key=worst_first)
        suspected = list(filter(is_suspected, self.suspected))
        return Present(at_s=now_s, spells=spells, suspected=suspected, hanging=self.hanging)


def _length_s(spans_s: Sequence[tuple[float, float]], scope: Scope | None) -> float:
    since_s, until_s = (scope and scope.since_s) or -math.inf, (scope and scope.until_s) or math.inf
    return sum(max(0.0, min(end_s, until_s) - max(start_s, since_s)) for start_s, end_s in spans_s)


def timeline_of(db: Db, scope: Scope, limits: Limits | None = None, is_live: bool = False) -> Timeline:
    """A live timeline is made again and again all day, so it needs as much evidence as a whole day's would."""
    return _Builder(db, scope, limits or Limits(), is_live).timeline()


class _Builder:
    def __init__(self, db: Db, scope: Scope, limits: Limits, is_live: bool) -> None:
        self._db, self._scope, self._limits = db, scope, limits
        self._requests, self._readings = Requests(db, scope), readings_in(db, scope)
        self._cells = cells = self._requests.cells
        searches = cells.spans_in_a_day if is_live else 1
        self._threshold = threshold_for(_CHANCES_A_REQUEST * (cells.served + cells.failed).sum() * searches)
        self._usual_share = usual_share(self._seconds(WHOLE), self._threshold, limits)
        self._waiting = Waiting(self._requests, limits)

    def timeline(self) -> Timeline:
        silent, suspected = self._waiting.spells()
        silent = [spell for spell in silent if not self._was_at_work(spell)]
        suspected = [spell for spell in suspected if not self._was_at_work(spell)]
        by_servers = [spell for spell in self._server_spells() if not self._was_serving(spell)]
        brief_hangs = [s for s in by_servers if s.sign is Sign.SERVER_LOG and s.duration_s < servers.CERTAIN_HANG_S]
        by_servers = [spell for spell in by_servers if spell not in brief_hangs]
        spells = agreement.in_agreement(
            [*silent, *self._down(), *by_servers, *self._outages_of_all_replicas(by_servers)], self._limits.outage_s
        )
        # Each failure belongs to one spell. Outages claim theirs first, and what is left is searched for bursts.
        unclaimed = self._cells.failed.copy()
        self._waiting.count_held(spells)
        for spell in sorted(spells, key=lambda spell: not spell.is_outage):
            self._claim_failures(spell, unclaimed)
        spells += self._failing(unclaimed)
        for spell in spells:
            self._claim_nearby_failures(spell, unclaimed)
        suspected += [*brief_hangs, *self._refused_lately()]
        suspected = [spell for spell in suspected if not agreement.is_within(spell, spells)]
        for spell in (*spells, *suspected):
            spell.is_flawed = self._is_flawed(spell)
        spells += failed_canaries(self._db, self._scope)
        return Timeline(
            spells=sorted(spells, key=lambda spell: (spell.start_s, str(spell.lane))),
            suspected=suspected,
            has_silent_replica=self._waiting.has_silent_replica,
            held_up=self._waiting.held_up(),
            known_s=self._known_s(),
            usual_failed_share=self._usual_share,
            hanging=self._waiting.hanging([*spells, *suspected]),
            requests=self._requests,
        )

    def _seconds(self, lane: Lane) -> LaneSeconds:
        return LaneSeconds.of(self._cells, self._requests.on(lane, self._cells), self._cells.failed)

    def _during(self, start_s: float, end_s: float) -> slice:
        seconds = self._cells.second
        return slice(np.searchsorted(seconds, math.floor(start_s)), np.searchsorted(seconds, end_s, "right"))

    def _cells_in(self, during: slice) -> Cells:
        return Cells(**{name: values[during] for name, values in vars(self._cells).items()})

    def _is_flawed(self, spell: Spell) -> bool:
        cells = self._cells_in(self._during(spell.start_s, spell.end_s))
        is_own = self._requests.on(spell.lane, cells)
        return bool(spell.state is not State.SILENT and 2 * cells.flawed[is_own].sum() > cells.failed[is_own].sum())

    def _down(self) -> Iterator[Spell]:
        for lane in (lane for lane in self._requests.lanes if lane.replica is None):
            seconds = self._seconds(lane)
            for spell in down_spells(seconds, lane, seconds.bursts(self._usual_share, self._threshold)):
                cells = self._cells_in(self._during(spell.start_s, spell.end_s))
                is_failed = self._requests.on(lane, cells) & (cells.failed > 0)
                services = np.unique(cells.service[is_failed])
                is_rejection = 2 * cells.rejected[is_failed].sum() > cells.failed[is_failed].sum()
                spell.lane = self._requests.services[services[0]] if len(services) == 1 else lane
                if not (is_rejection and self._would_serve_others(spell)):
                    yield spell

    def _would_serve_others(self, spell: Spell) -> bool:
        """Requests that were too large say nothing of smaller ones, nor one client's wrong key of the other clients.

        But a model that was serving only that client is down when it refuses them.
        """
        sender, own = sender_sql(self._db, self._scope), dataclasses.replace(self._scope, model=spell.lane.model)
        during = own.within(spell.start_s - 1, spell.end_s)
        first, last, status = self._db.values(
            f"SELECT min({sender}), max({sender}), mode(http_status) FROM {during.requests} WHERE {FAILED}"
        )
        served = f"{own.requests} WHERE outcome = 'ok'"
        if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE and self._db.exists(f"FROM {served}"):
            return True
        if first is None or first != last:
            return False
        witnesses = served if self._db.exists(f"FROM {served}") else f"{self._scope.requests} WHERE true"
        return self._db.exists(f"FROM {witnesses} AND {sender} != ?", first)

    def _refused_lately(self) -> Iterator[Spell]:
        """Failures since a lane's last success. Even one refused connection shows that nothing is listening."""
        cells = self._cells
        for lane in self._requests.services:
            is_own = self._requests.on(lane, cells)
            served_s = np.fmax.reduce(cells.last_served_s[is_own], initial=-math.inf)
            since = is_own & (cells.first_failed_s > served_s)
            if cells.unconnected[since].any() or (cells.failed - cells.rejected)[since].sum() >= FEWEST_FAILURES:
                start_s, end_s = float(cells.first_failed_s[since].min()), float(cells.last_failed_s[since].max())
                failed = int(cells.failed[since].sum())
                yield Spell(state=State.DOWN, lane=lane, start_s=start_s, end_s=end_s, failed=failed, is_over=False)

    def _server_spells(self) -> Iterator[Spell]:
        db, scope, readings = self._db, self._scope, self._readings
        own = [spell for spell in servers.unhealthy(db, readings) if not self._was_at_work(spell)]
        own += [*servers.frozen(db, readings, self._limits), *servers.hung_by_its_log(db, scope)]
        for spell in own:
            serving = [s for s in self._requests.services if spell.lane.replica in self._requests.replicas_of(s)]
            if len(serving) == 1:
                yield replace(spell, lane=replace(serving[0], replica=spell.lane.replica))
            else:
                yield spell
        yield from servers.of_fpga_server(db, scope)
        if not len(self._cells.second):
            yield from servers.refused_by_the_proxy(db, scope)

    def _was_serving(self, spell: Spell) -> bool:
        """Whether a request was both sent and served within the spell, which disproves it."""
        lane = spell.lane
        # A replica that no request names may still be the only one, under another name.
        is_named = lane.replica in self._requests.replicas
        is_only_replica = not is_named and len(self._watched(spell.sign)) <= 1 and len(self._requests.replicas) <= 1
        if is_only_replica and spell.state is State.SILENT:
            lane = WHOLE
        margin_s = 1 + (self._readings.step_s if spell.lane.replica else 0)
        cells = self._cells_in(self._during(spell.start_s + margin_s, spell.end_s))
        is_within = (cells.first_served_s > spell.start_s + margin_s) & (cells.first_ended_s < spell.end_s - margin_s)
        return bool((self._requests.on(lane, cells) & is_within).any())

    def _was_at_work(self, spell: Spell) -> bool:
        """Whether the replicas' counters moved during the spell. They do not say which model the work was for."""
        if spell.lane.replica:
            replicas = [spell.lane.replica]
        else:
            is_alone = len(self._requests.services) <= 1
            replicas = self._requests.replicas_of(spell.lane) or (self._readings.replicas if is_alone else [])
        return bool(replicas) and servers.was_at_work(self._db, self._readings, replicas, spell.start_s, spell.end_s)

    def _watched(self, sign: Sign) -> set[str]:
        """The replicas that could have given that sign."""
        scraped = "log_role IS NULL AND (healthy NOT NULL OR running NOT NULL)"
        rows = "log_role NOT NULL" if sign is Sign.SERVER_LOG else scraped
        names = self._db.remembered(f"SELECT DISTINCT replica FROM {self._scope.table('samples')} WHERE {rows}")
        return {name for (name,) in names}

    def _outages_of_all_replicas(self, by_servers: list[Spell]) -> Iterator[Spell]:
        """An outage wherever the servers' spells cover every replica of the target, or of one model, at once."""
        spells = [spell for spell in by_servers if spell.lane.replica]
        for last in spells:  # each is tried as the last of them to begin
            watched = self._watched(last.sign)
            for lane in dict.fromkeys((WHOLE, last.lane.service)):
                replicas = set(self._requests.replicas_of(lane)) if lane != WHOLE else watched
                if len(self._requests.replicas_of(lane)) > len(watched):
                    continue
                together = [s for s in spells if s.lane.replica in replicas and s.start_s <= last.start_s < s.end_s]
                if together and {spell.lane.replica for spell in together} >= replicas:
                    first_over = min(together, key=lambda spell: spell.end_s)
                    spell = replace(
                        last, lane=lane, end_s=first_over.end_s, is_over=any(s.is_over for s in together),
                        counted=last.counted if last.state is State.DOWN else sum(s.counted for s in together),
                    )  # fmt: skip
                    if not self._was_serving(spell):
                        yield spell

    def _claim_failures(self, spell: Spell, unclaimed: Floats) -> None:
        """Moves its failures out of `unclaimed`, with those at its edges, such as streams that a dying replica cut."""
        margin_s = 1 + (0 if spell.sign is Sign.REQUESTS else self._readings.step_s)
        during = self._during(spell.start_s - margin_s, spell.end_s + margin_s)
        cells = self._cells_in(during)
        is_own = self._requests.on(spell.lane, cells, or_unnamed=True)
        if spell.state is State.SILENT and spell.lane.replica:  # a silent replica refuses nobody
            is_own &= self._requests.on(spell.lane, cells) | (cells.longest_silence_s >= self._limits.outage_s)
        spell.failed = int(unclaimed[during][is_own].sum())
        unclaimed[during][is_own] = 0
        is_within = (cells.first_served_s > spell.start_s) & (cells.last_ended_s < spell.end_s)
        spell.served = int(cells.served[self._requests.on(spell.lane.service, cells) & is_within].sum())

    def _claim_nearby_failures(self, spell: Spell, unclaimed: Floats) -> None:
        """Gives an outage the failures just before or after it, which are too few to be a burst of their own."""
        if not spell.is_outage:
            return
        during = self._during(spell.start_s - _NEAR_AN_OUTAGE_S, spell.end_s + _NEAR_AN_OUTAGE_S)
        is_own = self._requests.on(spell.lane, self._cells_in(during))
        spell.failed += int(unclaimed[during][is_own].sum())
        unclaimed[during][is_own] = 0

    def _failing(self, failed: Floats) -> Iterator[Spell]:
        """The bursts among those failures. They are sought overall, in each lane and for each kind of request."""
        cells = self._cells
        if failed.sum() < FEWEST_FAILURES:
            return
        parts: list[Mask] = [self._requests.on(lane, cells) for lane in self._requests.lanes]
        if (kinds := cells.kind.max() + 1) > 1:
            parts += [cells.kind == kind for kind in range(kinds)]
        threshold = self._threshold + math.log(len(parts)) / 2  # each is another chance, though they overlap
        spans_s = []
        for part in parts:
            seconds = LaneSeconds.of(cells, part, failed)
            for first, stop in seconds.bursts(self._usual_share, threshold):
                spans_s.append((float(seconds.second[first]), float(seconds.second[stop - 1]) + 0.999))
        for span_s in join_overlapping(spans_s, _SAME_BURST_S):
            during = self._during(*span_s)
            own, counts = self._cells_in(during), failed[during]
            if counts.sum() >= FEWEST_FAILURES:
                by_service = np.bincount(own.service, counts)
                is_confined = by_service.max() >= _ONE_SERVICE_SHARE * counts.sum()
                lane = self._requests.services[by_service.argmax()] if is_confined else WHOLE
                is_own = self._requests.on(lane, own)
                is_failed = is_own & (counts > 0)
                start_s = float(own.first_failed_s[is_failed].min())
                end_s = max(float(own.last_failed_s[is_failed].max()), start_s + 1)
                yield Spell(
                    state=State.FAILING, lane=lane, start_s=start_s, end_s=end_s, failed=int(counts[is_own].sum()),
                    served=int(own.served[is_own].sum()),
                )  # fmt: skip
                counts[is_own] = 0

    def _known_s(self) -> list[tuple[float, float]]:
        """From each run's first request or scrape to its last. A server's log counts only where there is neither."""
        scope, cells = self._scope, self._cells

        def spans_s(rows: str, first: str = "ts", last: str = "epoch(ts)") -> list[tuple[float, float]]:
            return self._db.tuples(f"SELECT epoch(min({first})), max({last}) FROM {rows} GROUP BY run_id")

        found = spans_s(f"{scope.table('samples')} WHERE log_role IS NULL") + spans_s(scope.table("fpga_samples"))
        if len(scope.run_ids) > 1:
            found += spans_s(scope.requests, "sent_at", f"{LAST_SEEN_US} / 1e6")
        elif len(cells.second):
            found.append((float(cells.from_s.min()), float(cells.until_s.max())))
        return join_overlapping(found or spans_s(scope.table("samples")))
