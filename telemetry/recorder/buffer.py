"""What the recorder has seen, on its way to the journal.

Records gather in a batch, which is encoded four times a second and written from a thread, so that a slow or full disk
never holds up traffic. Batches that cannot be written wait in memory up to a limit, and any loss is noted as an event.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from time import monotonic

import msgspec
from aiohttp import web

from telemetry.errors import TidegaugeError
from telemetry.journal import JournalWriter
from telemetry.privacy import visitor_key
from telemetry.records import Batch, Cancellation, Event, EventCode, Outcome, Request
from telemetry.units import Timeline
from telemetry.wire.fpga import StatsFilter
from telemetry.wire.reply import Reply

FLUSH_S = 0.25
MAX_UNWRITTEN_BYTES = 32 << 20


class RecordBuffer:
    def __init__(self, run_id: str, salt: str | None, keep_text: bool) -> None:
        self.batch, self.keep_text = Batch(), keep_text
        self.sweeps: set[Callable[[float], None]] = set()
        self.simulated = False
        self.why_cut: Cancellation | None = (
            None  # set once we are stopping, so that what we cut is not put down to visitors
        )
        self.stats_filter = StatsFilter()
        self._run_id, self._salt = run_id, salt
        self._timeline, self._numbers = Timeline(), itertools.count(1)
        self._unannounced: dict[str, Request] = {}
        self._unwritten: deque[tuple[bytes, int]] = deque()
        self._unwritten_bytes = self._dropped = 0

    def unix_s(self, monotonic_s: float) -> float:
        return round(monotonic_s + self._timeline.offset_s, 6)

    def new_id(self) -> str:
        return f"{self._run_id}-{next(self._numbers)}"

    def visitor_of(self, request: web.Request) -> str:
        forwarded = request.headers.get("X-Forwarded-For", "").partition(",")[0].strip()
        return visitor_key(request.headers.get("CF-Connecting-IP") or forwarded or request.remote or "", self._salt)

    def open(self, kind: str, at_s: float, visitor: str, session_id: str | None = None) -> Request:
        record = Request(self.new_id(), self.unix_s(at_s), kind, Outcome.CANCELLED, session_id, visitor)
        self._unannounced[record.request_id] = record
        return record

    def finished(self, reply: Reply) -> None:
        self._unannounced.pop(reply.record.request_id, None)
        self.batch.requests.append(reply.record)

    async def keep_writing(self, journal: JournalWriter, warn: Callable[[str], None], stopping: asyncio.Event) -> bool:
        """Returns whether everything was written."""
        warned = last = False
        while not last:
            await asyncio.sleep(FLUSH_S)
            last = stopping.is_set()
            self._take_batch()
            try:
                await asyncio.to_thread(self._write, journal)
            except TidegaugeError as error:
                if not warned:
                    warn(f"{error} Traffic still flows; rows wait in memory, and the oldest go past 32 MiB.")
                warned = True
        if lost := self._dropped + sum(requests for _, requests in self._unwritten):
            warn(f"{lost:,} requests could not be recorded.")
        return not lost

    def _take_batch(self) -> None:
        for sweep in list(self.sweeps):
            sweep(monotonic())
        batch, self.batch = self.batch, Batch()
        batch.opened, self._unannounced = list(self._unannounced.values()), {}
        if batch != Batch():
            self._unwritten.append((line := msgspec.json.encode(batch), len(batch.requests)))
            self._unwritten_bytes += len(line)
        while self._unwritten_bytes > MAX_UNWRITTEN_BYTES:
            self._dropped += self._pop()

    def _write(self, journal: JournalWriter) -> None:
        if self._dropped:
            text = f"{self._dropped:,} requests were not recorded while the disk was full"
            journal.append(Batch(events=[Event(self._timeline.now(), "tidegauge", EventCode.RECORDS_DROPPED, text)]))
            self._dropped = 0
        while self._unwritten:
            journal.append_encoded(self._unwritten[0][0])
            self._pop()

    def _pop(self) -> int:
        line, requests = self._unwritten.popleft()
        self._unwritten_bytes -= len(line)
        return requests
