"""The requests that a live run has open, and whether anything is being answered.

Figures of ended requests stand still when the server hangs, so every live view asks here too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from telemetry.records import FAILURES, Batch, Cancellation, EventCode, Outcome, Request

SILENT_S = 6.0
_FEWEST_FAILURES = 3
_OVER_THE_LONGEST_WAIT = 2


@dataclass(frozen=True)
class Silence:
    """No token has come, though some were asked for."""

    lasting_s: float
    waiting: int
    failed: int
    are_unstreamed: bool  # such a reply is silent until it ends


def _end_s(request: Request) -> float:
    return request.sent_at + (request.latency_ms or 0) / 1000


class OpenRequests:
    def __init__(self) -> None:
        self._open: dict[str, Request] = {}  # each as it was last told
        self._unseen: set[str] = set()  # open since before the journal was trimmed
        self._heard_s: dict[str | None, float] = {}  # by worker
        self._answered_s = self._longest_wait_s = 0.0
        self._failed, self._failing_from_s, self._failed_at_s = 0, math.inf, 0.0  # since the last answer

    def __len__(self) -> int:
        return len(self._open) + len(self._unseen)

    def start_from(self, request_ids: set[str]) -> None:
        self._open, self._unseen = {}, set(request_ids)

    def kind_of(self, request_id: str) -> str | None:
        return request.kind if (request := self._open.get(request_id)) else None

    def add(self, batch: Batch) -> None:
        told = [*batch.progress, *(batch.ongoing or ())]
        for request in (*batch.opened, *told):
            self._open[request.request_id] = request
            self._unseen.discard(request.request_id)
        self._heard_s |= {tick.worker: tick.ts for tick in batch.ticks}
        answers_s = [tick.ts for tick in batch.ticks if tick.output_tokens > 0]
        answers_s += [_end_s(request) for request in told if request.outcome == Outcome.OK]
        for request in batch.requests:
            self._open.pop(request.request_id, None)
            self._unseen.discard(request.request_id)
            if request.outcome == Outcome.OK:
                answers_s.append(_end_s(request))
                waited_ms = max(request.ttft_ms or request.latency_ms or 0, request.max_gap_ms or 0)
                self._longest_wait_s = max(self._longest_wait_s, waited_ms / 1000)
            elif request.outcome in FAILURES:
                self._failed, self._failed_at_s = self._failed + 1, _end_s(request)
                self._failing_from_s = min(self._failing_from_s, request.sent_at)
        if lost := {event.subject for event in batch.events if event.code == EventCode.WORKER_LOST}:
            self._open = {key: request for key, request in self._open.items() if request.worker not in lost}
        if answers_s:
            self._answered_s, self._failed, self._failing_from_s = max(self._answered_s, *answers_s), 0, math.inf

    def unheard_workers(self, now_s: float) -> dict[str, float]:
        """For how long. One that has nothing open may simply have done its share."""
        busy = {request.worker for request in self._open.values()}
        quiet_s = {worker: now_s - heard_s for worker, heard_s in self._heard_s.items() if worker in busy}
        return {worker: for_s for worker, for_s in quiet_s.items() if worker and for_s > SILENT_S / 2}

    def silence(self, now_s: float) -> Silence | None:
        unheard = self.unheard_workers(now_s)
        waiting = [request for request in self._open.values() if request.worker not in unheard]
        asked_s = min((request.sent_at for request in waiting), default=math.inf)
        if self._failed >= _FEWEST_FAILURES or asked_s - self._failed_at_s < SILENT_S:
            asked_s = min(asked_s, self._failing_from_s)
        if (lasting_s := now_s - max(asked_s, self._answered_s)) < SILENT_S:
            return None
        are_unstreamed = bool(waiting) and all(request.streamed is False for request in waiting)
        return Silence(lasting_s, len(waiting), self._failed, are_unstreamed)

    def as_if_cut(self, now_s: float) -> Iterator[Request]:
        """Those that have been open for a while, as they would be stored if the run ended now.

        A run's end gives them some grace first, so one counts as hanging only after an unusual silence.
        """
        patience_s = max(SILENT_S, _OVER_THE_LONGEST_WAIT * self._longest_wait_s)
        for told in self._open.values():
            if told.latency_ms is None:
                continue
            until_s = max(_end_s(told), min(now_s, self._heard_s.get(told.worker, now_s)))
            cut = msgspec.structs.replace(told, outcome=Outcome.CANCELLED, error=Cancellation.OPEN_AT_STOP)
            cut.latency_ms = (until_s - told.sent_at) * 1000
            if told.outcome != Outcome.OK:
                cut.error = Cancellation.STALLED_AT_STOP if until_s - _silent_from_s(told) > patience_s else cut.error
            elif told.output_tokens and told.ttft_ms is not None and told.latency_ms > told.ttft_ms:
                # It is told again only if it falls silent, so it has kept its pace.
                grown = (cut.latency_ms - told.ttft_ms) / (told.latency_ms - told.ttft_ms)
                cut.output_tokens = round(told.output_tokens * grown)
            yield cut


def _silent_from_s(told: Request) -> float:
    return told.sent_at + ((told.ttft_ms or 0) + (told.tpot_ms or 0) * (told.output_tokens or 0)) / 1000
