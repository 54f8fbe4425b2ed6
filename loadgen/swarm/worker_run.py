"""One worker's part in one run: its clock, its allowance of requests and what it has to report."""

import itertools
import math
from collections.abc import Callable, Iterator
from time import monotonic, process_time
from typing import Protocol

import msgspec
from locust.env import Environment
from locust.exception import CatchResponseError, StopUser

from loadgen.plan import Assignment
from loadgen.swarm.endpoint import KERNEL_STAMPS, Endpoint
from loadgen.swarm.read_batcher import read_batcher
from loadgen.traffic.arrivals import share_of
from telemetry.records import FAILURES, Batch, Cancellation, Connection, LoadModel, Outcome, Request, Tick
from telemetry.units import to_ms
from telemetry.wire.fpga import StatsFilter
from telemetry.wire.reply import Reply

STALLED_AFTER_S = 1.0  # an open request that has been silent for this long counts as stalled
_MOST_PROGRESS_RECORDS = 200  # so that a freeze of thousands of streams does not stall this loop


class Socket(Protocol):
    def sweep(self, now_s: float) -> None: ...
    def cut(self) -> None: ...


class WorkerRun:
    current: "WorkerRun | None" = None

    def __init__(
        self, environment: Environment, name: str, assignment: Assignment, skew_s: Callable[[], float]
    ) -> None:
        """`skew_s` gives the master's monotonic clock less ours."""
        self.environment, self.name, self.assignment, self.plan = environment, name, assignment, assignment.plan
        self.target = self.plan.target
        self.endpoint = Endpoint(self.target)
        self.headers = self.target.sent_headers()
        self.is_closed_loop = self.plan.model in (LoadModel.USERS, LoadModel.LOCUST)
        self._protocol_name = self.target.protocol.value
        self.salt = assignment.run_id[-6:]
        self.batch = Batch()
        self.out_of_work = False
        self.open: dict[str, Reply] = {}
        self.sockets: set[Socket] = set()
        self.stats_filter = StatsFilter()
        self.start_s = assignment.start_s - skew_s()
        self.stop_s = self.start_s + (self.plan.duration_s or math.inf)
        self.cut_s = self.stop_s + self.plan.grace_s
        self._allowance: float = math.inf
        if self.plan.requests is not None:
            self._allowance = share_of(self.plan.requests, assignment.index, assignment.workers)
            if not self._allowance:
                self.stop(0)
        self._skew_s = skew_s
        self._numbers = itertools.count(1)
        self._unannounced: dict[str, Reply] = {}
        self._was_flowing: dict[str, bool] = {}  # for each open request, as it was last reported
        self._ended_tokens = self._reported_tokens = self._counted_tokens = self._counted_chunks = 0
        self._ticked_s, self._cpu_s = monotonic(), process_time()

    def unix_s(self, local_s: float) -> float:
        return round(local_s + self._skew_s() + self.assignment.unix_offset_s, 6)

    def new_id(self, letter: str) -> str:
        return f"{self.assignment.run_id}-{self.assignment.index}{letter}{next(self._numbers)}"

    def stop(self, grace_s: float) -> None:
        """Start nothing more, and cut what is still open after the grace."""
        self.stop_s = min(self.stop_s, monotonic())
        self.cut_s = min(self.cut_s, monotonic() + grace_s)

    def admit(self, kind: str, planned_s: float, session_id: str, visitor: str) -> Request:
        """The record of a request that may start. Past the run's end, this ends the user instead."""
        if not self._allowance or planned_s >= self.stop_s:
            raise StopUser
        self._allowance -= 1
        if not self._allowance:
            self.stop(self.plan.grace_s)
        now_s = monotonic()
        late_ms = to_ms(max(0.0, now_s - planned_s))
        return Request(
            self.new_id("r"), self.unix_s(now_s), kind, Outcome.CANCELLED, session_id, visitor,
            wait_ms=late_ms, late_ms=late_ms, worker=self.name,
        )  # fmt: skip

    def opened(self, reply: Reply) -> None:
        self.open[reply.record.request_id] = self._unannounced[reply.record.request_id] = reply

    def sending(self, reply: Reply, planned_s: float) -> None:
        """Call just before the write."""
        reply.record.wait_ms = to_ms(max(0.0, monotonic() - planned_s))
        reply.sent_s = monotonic()

    def finished(self, reply: Reply) -> None:
        record = reply.record
        record.sent_at = self.unix_s(reply.sent_s)
        if record.error == Cancellation.OPEN_AT_STOP and self._had_stalled(reply):
            record.error = Cancellation.STALLED_AT_STOP
        elif record.outcome in FAILURES and record.error:
            record.error = self.target.scrub(record.error)
        if record.reply:
            record.reply = self.target.scrub(record.reply)
        del self.open[record.request_id]
        self._unannounced.pop(record.request_id, None)
        self._was_flowing.pop(record.request_id, None)
        self._ended_tokens += record.output_tokens or 0
        if record.chunks and not record.tokens_estimated:
            self._counted_tokens += reply.tokens
            self._counted_chunks += reply.chunks
        self.batch.requests.append(record)
        failed = record.outcome in FAILURES
        self.environment.events.request.fire(
            request_type=self._protocol_name,
            name=record.kind,
            response_time=record.latency_ms if failed or record.outcome == Outcome.OK else None,
            response_length=record.output_tokens or 0,
            exception=CatchResponseError(f"{record.outcome} {record.http_status or ''}".strip()) if failed else None,
            context={},
        )

    def _had_stalled(self, reply: Reply) -> bool:
        """Whether it sent nothing during the grace, and has been silent for long enough to count as stalled."""
        heard_s = max(reply.last_s, reply.sent_s)
        return heard_s <= min(self.stop_s, monotonic() - STALLED_AFTER_S)

    def connected(self, socket: Socket, visitor: str | None) -> Connection:
        connection = Connection(self.new_id("c"), self.unix_s(monotonic()), visitor)
        self.sockets.add(socket)
        self.batch.connections.append(connection)
        return connection

    def disconnected(self, socket: Socket, connection: Connection, why: str) -> None:
        self.sockets.discard(socket)
        closed = msgspec.structs.replace(connection, closed_at=self.unix_s(monotonic()), close_reason=why)
        self.batch.connections.append(closed)

    def take_batch(self) -> Batch:
        """What has happened since the last batch, with a tick of this worker's own state."""
        now_s, cpu_s, batcher = monotonic(), process_time(), read_batcher()
        for socket in list(self.sockets):
            socket.sweep(now_s)
        batch, self.batch = self.batch, Batch()
        for reply in self._unannounced.values():
            reply.record.sent_at = self.unix_s(reply.sent_s)
            batch.opened.append(reply.record)
        self._unannounced = {}
        batch.progress = list(itertools.islice(self._progress(now_s), _MOST_PROGRESS_RECORDS))
        # Until a server gives its count, a chunk is taken to hold as many tokens as its chunks have so far.
        per_chunk = self._counted_tokens / self._counted_chunks if self._counted_chunks else 1
        tokens = self._ended_tokens + round(sum(reply.likely_tokens(per_chunk) for reply in self.open.values()))
        span_s = now_s - self._ticked_s
        tick = Tick(
            worker=self.name,
            ts=self.unix_s(now_s),
            span_ms=to_ms(span_s),
            cpu_share=round((cpu_s - self._cpu_s) / span_s, 3),
            lag_ms=to_ms(batcher.worst_lag_s),
            output_tokens=tokens - self._reported_tokens,
            in_flight=len(self.open),
            kernel_stamps=KERNEL_STAMPS and batcher.stamp_votes >= 0,
        )
        batch.ticks.append(tick)
        batcher.observe(tick.output_tokens / span_s)
        self._ticked_s, self._cpu_s, self._reported_tokens = now_s, cpu_s, tokens
        batcher.worst_lag_s = batcher.stamp_votes = 0
        return batch

    def _progress(self, now_s: float) -> Iterator[Request]:
        """The records so far of open requests that have begun to flow, or have stalled, since their last report."""
        for request_id, reply in self.open.items():
            is_flowing = reply.is_flowing(now_s)
            if now_s - reply.sent_s < STALLED_AFTER_S or is_flowing is self._was_flowing.get(request_id):
                continue
            if not is_flowing or now_s - reply.first_s > STALLED_AFTER_S / 2:  # so that it has a pace to tell
                self._was_flowing[request_id] = is_flowing
                so_far = reply.so_far(now_s)
                so_far.sent_at, so_far.reply = self.unix_s(reply.sent_s), None
                yield so_far
