"""A run as it happens, from its batches.

Each second has a tally over all workers. One that leaves the last 30 s is added to a tally for all earlier time.
"""

from collections import deque
from collections.abc import Sequence

from reports.analysis.slo_verdict import judge_counts, while_unanswered
from telemetry.live.open_requests import OpenRequests
from telemetry.live.tally import Tally
from telemetry.metrics import OUTPUT_RATE
from telemetry.records import ALERT_CODES, GAP_CODES, Batch, Event, EventCode, Request, Run, RunStatus, Sample, Trimmed
from telemetry.results import SloResult
from telemetry.scrape.counters import MEAN_GAP_S, growth, is_reading
from telemetry.service.open_requests import known_until_s
from telemetry.service.spells import Present, Spell
from telemetry.signals import OUTPUT_TOKENS
from telemetry.slo import Slo
from telemetry.units import Quotient, pooled

LIVE_WINDOW_S = 30
_SHORTEST_RATE_SPAN_S = 0.2  # a rate over less time would be mostly noise


class LiveReplica:
    """One scraped URL, which may be a host's."""

    def __init__(self, sample: Sample) -> None:
        self.latest = sample
        self.measured_tokens = 0.0  # after the warm-up
        self._is_replica = False
        self._last_reading: Sample | None = None
        self._recent: deque[Quotient] = deque(maxlen=LIVE_WINDOW_S)  # for each sample, tokens over seconds

    def add(self, sample: Sample, measured_from_s: float) -> None:
        self.latest = sample
        earlier = self._last_reading
        step = Quotient(0, 0)
        self._is_replica |= sample.healthy is not None or is_reading(sample)
        if is_reading(sample):
            self._last_reading = sample
            if earlier and (tokens := growth(OUTPUT_TOKENS, earlier, sample, MEAN_GAP_S)) is not None:
                step = Quotient(tokens, sample.ts - earlier.ts)
        if earlier and earlier.ts >= measured_from_s:
            self.measured_tokens += step.part
        self._recent.append(step)

    @property
    def is_up(self) -> bool | None:
        """By its health check, or with none by its metrics. None for a host."""
        if not self._is_replica:
            return None
        return is_reading(self.latest) if self.latest.healthy is None else self.latest.healthy

    @property
    def recent_tokens_per_s(self) -> float | None:
        """Unknown while it cannot be read, whatever it did before."""
        return pooled(self._recent) if is_reading(self.latest) else None


class LiveStats:
    def __init__(self, slos: Sequence[Slo] = ()) -> None:
        self.slos = slos
        self.run: Run | None = None
        self.now_s = 0.0
        self.open = OpenRequests()
        self.present = Present()  # set by whoever has the run's recent rows
        self.proxied: set[str] = set()
        self.gaps: list[Event] = []
        self.alerts: dict[str | None, Event] = {}  # each one's latest event, by its number
        self._replicas: dict[str, LiveReplica] = {}
        self._seconds: dict[int, Tally] = {}
        self._earlier = Tally()
        self._measured = Tally(slos)  # all but the warm-up
        self._measured_from_s = 0.0

    def add(self, batch: Batch) -> None:
        if run := batch.run:
            self.run = run
            self._measured_from_s = (run.started_at or 0) + run.known_settings.warmup_s
        if batch.trimmed:
            self._skip_to(batch.trimmed, has_requests=batch.run is not None)
        ends_s = (known_until_s(request) for request in batch.requests[-1:])
        self.now_s = max(self.now_s, *ends_s, *(t.ts for t in batch.ticks), *(s.ts for s in batch.samples), 0)
        from_s = self._measured_from_s if self._has_warmup else 0
        for sample in batch.samples:
            self._replicas.setdefault(sample.replica, LiveReplica(sample)).add(sample, from_s)
        self.proxied.update(event.subject or "" for event in batch.events if event.code == EventCode.PROXIED_SCRAPE)
        self.alerts |= {event.subject: event for event in batch.events if event.code in ALERT_CODES}
        self.gaps += [event for event in batch.events if event.code in GAP_CODES]
        if batch.requests or batch.ticks or batch.tool_calls or batch.tasks:
            self._count(batch, self._this_second(), 0)
            if self.slos or self._has_warmup:
                self._count(batch, self._measured, from_s)
        self.open.add(batch)

    @property
    def _has_warmup(self) -> bool:
        return bool(self.run and self._measured_from_s > (self.run.started_at or 0))

    def _this_second(self) -> Tally:
        second = int(self.now_s)
        for old in [old for old in self._seconds if old <= second - LIVE_WINDOW_S]:
            self._earlier.add(self._seconds.pop(old))
        if second not in self._seconds:
            self._seconds[second] = Tally(self.slos)
        return self._seconds[second]

    def _count(self, batch: Batch, tally: Tally, from_s: float) -> None:
        for tick in batch.ticks:
            if tick.ts >= from_s:
                tally.count_tick(tick)
        for request in batch.requests:
            if request.sent_at >= from_s:
                tally.count_request(request)
        if not batch.ticks:  # the recorder has none, so its tokens count when their request ends
            tally.output_tokens += sum(request.output_tokens or 0 for request in batch.requests)
        if calls := [call for call in batch.tool_calls if call.ts >= from_s]:
            ended = {request.request_id: request for request in batch.requests}
            for call in calls:
                for slo in tally.slos:
                    slo.count_call(call, ended.get(call.request_id) or self.open.told.get(call.request_id))
        for task in batch.tasks:
            if task.ts >= from_s:
                for slo in tally.slos:
                    slo.count_task(task)

    def _skip_to(self, trimmed: Trimmed, has_requests: bool) -> None:
        self.proxied |= trimmed.proxied
        if has_requests:
            self._seconds, self._earlier = {}, Tally()
            self.open.start_from(trimmed.open_request_ids)
            self._earlier.outcomes.update(trimmed.outcomes)
            self._earlier.output_tokens = trimmed.output_tokens

    @property
    def replicas(self) -> dict[str, LiveReplica]:
        """Without the URLs that proved to be a proxy."""
        return {name: replica for name, replica in self._replicas.items() if name not in self.proxied}

    @property
    def in_flight(self) -> int:
        return len(self.open)

    @property
    def is_running(self) -> bool:
        return bool(self.run and self.run.status is RunStatus.RUNNING)

    @property
    def unserved(self) -> Spell | None:
        return self.present.unserved if self.is_running else None

    @property
    def has_incident(self) -> bool:
        is_troubled = self.is_running and bool(self.unserved or self.present.spells)
        return is_troubled or any(event.code == EventCode.INCIDENT_FIRING for event in self.alerts.values())

    @property
    def unheard_workers(self) -> dict[str, float]:
        return self.open.unheard_workers(self.now_s)

    @property
    def elapsed_s(self) -> float:
        return max(0.0, self.now_s - (self.run.started_at or self.now_s)) if self.run else 0.0

    def tallies(self) -> tuple[Tally, Tally]:
        """The last 30 s, and the whole run."""
        recent, whole = Tally(self.slos), Tally()
        for second, tally in self._seconds.items():
            (recent if second > int(self.now_s) - LIVE_WINDOW_S else whole).add(tally)
        whole.add(self._earlier)
        whole.add(recent)
        return recent, whole

    def measured(self) -> Tally:
        """The run without its warm-up, as its report will count it."""
        tally = Tally(self.slos)
        tally.add(self._measured if self.slos or self._has_warmup else self.tallies()[1])
        return tally

    def span_s(self, recent: bool) -> float | None:
        """The length of the last 30 s so far, or of the measured run."""
        if recent:
            span_s = min(self.elapsed_s, LIVE_WINDOW_S - 1 + self.now_s % 1)
        else:
            span_s = self.now_s - self._measured_from_s if self.run else 0
        return span_s if span_s > _SHORTEST_RATE_SPAN_S else None

    def per_s(self, amount: float, recent: bool) -> float | None:
        return amount / span_s if (span_s := self.span_s(recent)) else None

    def cut_now(self) -> list[Request]:
        """The open requests, as the rows that they would be if the run ended now."""
        return list(self.open.cut_now(self.present.hanging))

    def slo_results(self, recent: bool) -> list[SloResult]:
        """With the requests that are still open, as if the run ended now."""
        tally = self.tallies()[0] if recent else self.measured()
        still_open = [cut for cut in self.cut_now() if recent or cut.sent_at >= self._measured_from_s]
        is_limited = bool(tally.health.limits())
        lacks_records = bool(self.gaps or self.unheard_workers)
        results = []
        for own in tally.slos:
            for request in still_open:
                own.count(request)
            counts = own.counts(self.span_s(recent))
            if recent and own.slo.metric is OUTPUT_RATE and not own.slo.is_narrowed and counts.value is not None:
                # A long reply's tokens belong to the seconds that they came in.
                counts.value = counts.value_if_stalled_failed = self.per_s(tally.output_tokens, recent)
            results.append(judge_counts(own.slo, counts, is_limited, lacks_records))
        return list(map(while_unanswered, results)) if self.unserved else results
