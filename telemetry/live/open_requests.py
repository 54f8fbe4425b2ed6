"""The requests that a live run has open, each as its latest record has it."""

from collections.abc import Collection, Iterator

from telemetry.records import Batch, EventCode, Request
from telemetry.service.open_requests import as_if_cut

_UNHEARD_AFTER_S = 3  # a worker ticks four times a second, so one that is quiet for longer is in trouble


class OpenRequests:
    def __init__(self) -> None:
        self.told: dict[str, Request] = {}
        self._unseen: set[str] = set()  # open since before the journal was trimmed
        self._heard_s: dict[str | None, float] = {}  # by worker

    def __len__(self) -> int:
        return len(self.told) + len(self._unseen)

    def start_from(self, request_ids: set[str]) -> None:
        self.told, self._unseen = {}, set(request_ids)

    def add(self, batch: Batch) -> None:
        for request in batch.still_open:
            self.told[request.request_id] = request
            self._unseen.discard(request.request_id)
        for request in batch.requests:
            self.told.pop(request.request_id, None)
            self._unseen.discard(request.request_id)
        self._heard_s |= {tick.worker: tick.ts for tick in batch.ticks}
        if lost := {event.subject for event in batch.events if event.code == EventCode.WORKER_LOST}:
            self.told = {key: request for key, request in self.told.items() if request.worker not in lost}

    def unheard_workers(self, now_s: float) -> dict[str, float]:
        """How long each quiet worker has been quiet. One with nothing open may have finished, and is left out."""
        busy = {request.worker for request in self.told.values()}
        quiet_s = {worker: now_s - heard_s for worker, heard_s in self._heard_s.items() if worker in busy}
        return {worker: for_s for worker, for_s in quiet_s.items() if worker and for_s > _UNHEARD_AFTER_S}

    def cut_now(self, hanging: Collection[str] = ()) -> Iterator[Request]:
        """Each as it would be stored if the run ended now. One that is too new to have a latency is left out."""
        for key, told in self.told.items():
            if told.latency_ms is not None:
                yield as_if_cut(told, self._heard_s.get(told.worker, 0), key in hanging)
