"""What the recorder has seen, on its way to the journal.

Records gather in a batch, which is encoded four times a second and written from a thread, so that a slow or full disk
never holds up traffic. Batches that cannot be written wait in memory up to a limit, and any loss is noted as an event.
"""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

import msgspec
from aiohttp import web

from telemetry.errors import TidegaugeError
from telemetry.journal import JournalWriter
from telemetry.privacy import MOST_CLIENT_CHARS, Pseudonyms
from telemetry.records import Batch, Event, EventCode, Outcome, Request
from telemetry.units import UnixClock
from telemetry.wire.fpga import StatsFilter
from telemetry.wire.reply import Reply

ReadRequest = Callable[[], dict[str, Any] | None]  # fills in what a request asked for, and gives its body's fields
FLUSH_S = 0.25
_ONGOING_AFTER_S = 2.0  # a request that has been open for this long is journalled as far as it has got
_ONGOING_EVERY_S = 1.0
_MOST_ONGOING = 500  # only the oldest are journalled
MAX_UNWRITTEN_BYTES = 32 << 20
_MOST_PATH_CHARS = 100
_MOST_WARNED_PATHS = 10
_UNENCODABLE = (ValueError, TypeError, OverflowError, RecursionError, msgspec.EncodeError)


def as_text(header: str) -> str:
    """aiohttp keeps a byte that is not UTF-8 as half of a character, which no journal could hold."""
    return header.encode(errors="replace").decode()


def _can_encode(row: object) -> bool:
    with contextlib.suppress(*_UNENCODABLE):
        return bool(msgspec.json.encode(row))
    return False


class LossReporter(Protocol):
    """It tells the user when records cannot be written, and when they can again."""

    def began(self, text: str) -> None:
        """Called again for as long as it lasts."""

    def ended(self) -> None: ...


class RecordBuffer:
    def __init__(
        self,
        run_id: str,
        pseudonyms: Pseudonyms,
        keep_text: bool,
        warn: Callable[[str], None],
        losses: LossReporter,
        keep_addresses: bool = False,
        checks_replies: bool = True,
    ) -> None:
        self._warn, self._losses, self._warned_paths = warn, losses, set[str]()
        self.batch, self.keep_text, self.checks_replies = Batch(), keep_text, checks_replies
        self.sweeps: set[Callable[[float], None]] = set()  # each is called with the time, before a batch is taken
        self.simulated = False
        self.stats_filter = StatsFilter()
        self._run_id, self.pseudonyms, self._keep_addresses = run_id, pseudonyms, keep_addresses
        self._unix_clock, self._numbers = UnixClock(), itertools.count(1)
        self._unannounced: dict[str, Request] = {}
        self._followed: dict[str, tuple[Reply, ReadRequest]] = {}
        self._reported_ongoing_s, self._had_ongoing = 0.0, False
        self._unwritten: deque[tuple[bytes, int]] = deque()
        self._unwritten_bytes = self._dropped = 0

    def unix_s(self, monotonic_s: float) -> float:
        return round(monotonic_s + self._unix_clock.offset_s, 6)

    def new_id(self) -> str:
        return f"{self._run_id}-{next(self._numbers)}"

    def visitor_of(self, request: web.Request, client: str | None = None) -> str:
        """Two clients at one address are two visitors."""
        forwarded = request.headers.get("X-Forwarded-For", "").partition(",")[0].strip()
        address = request.headers.get("CF-Connecting-IP") or forwarded or request.remote or ""
        if self._keep_addresses:
            return as_text(address)[:MOST_CLIENT_CHARS]
        return self.pseudonyms.visitor(f"{as_text(address)} {client or ''}")

    def open(self, kind: str, at_s: float, visitor: str, session_id: str | None = None) -> Request:
        record = Request(self.new_id(), self.unix_s(at_s), kind, Outcome.CANCELLED, session_id, visitor)
        self._unannounced[record.request_id] = record
        return record

    def follow(self, reply: Reply, read_request: ReadRequest = lambda: None) -> None:
        """If the reply stays open, its progress is journalled in `Batch.ongoing`."""
        self._followed[reply.record.request_id] = reply, read_request

    def reader_of(self, reply: Reply) -> ReadRequest | None:
        """None if its row is finished already."""
        return followed[1] if (followed := self._followed.get(reply.record.request_id)) else None

    def finished(self, reply: Reply) -> None:
        self._followed.pop(reply.record.request_id, None)
        self._unannounced.pop(reply.record.request_id, None)
        self.batch.requests.append(reply.record)

    def passed_unread(self, path: str, status: int | None) -> None:
        path = as_text(path)[:_MOST_PATH_CHARS]
        self.batch.events.append(
            Event(self._unix_clock.now(), "tidegauge", EventCode.UNREAD_POST, str(status or ""), path)
        )
        if path not in self._warned_paths and len(self._warned_paths) < _MOST_WARNED_PATHS:
            self._warned_paths.add(path)
            self._warn(f"A POST to {path} is in no API that tidegauge reads. Such requests are passed on and counted.")

    async def keep_writing(self, journal: JournalWriter, stopping: asyncio.Event) -> bool:
        """Returns whether everything was written."""
        try:
            return await self._keep_writing(journal, stopping)
        except Exception as error:
            journal.mark_behind(True)
            self._losses.began(
                f"Recording has stopped ({type(error).__name__}: {error}). Traffic still flows. Restart it."
            )
            with contextlib.suppress(TidegaugeError):
                journal.append(Batch(events=[self._loss("the recorder stopped writing, while traffic flowed on")]))
        while not stopping.is_set():  # so that memory stays flat
            await asyncio.sleep(FLUSH_S)
            self.batch, self._unannounced = Batch(), {}
        return False

    def _loss(self, text: str) -> Event:
        return Event(self._unix_clock.now(), "tidegauge", EventCode.RECORDS_DROPPED, text)

    async def _keep_writing(self, journal: JournalWriter, stopping: asyncio.Event) -> bool:
        last = False
        while not last:
            await asyncio.sleep(FLUSH_S)
            last = stopping.is_set()
            self._take_batch()
            try:
                await asyncio.to_thread(self._write, journal)
            except TidegaugeError as error:
                self._losses.began(f"{error} Traffic still flows; rows wait in memory, and the oldest go past 32 MiB.")
                journal.mark_behind(True)
            else:
                self._losses.ended()
                journal.mark_behind(False)
        if lost := self._dropped + sum(requests for _, requests in self._unwritten):
            self._warn(f"{lost:,} requests could not be recorded.")
            with contextlib.suppress(TidegaugeError):  # then the journal's mark says that some are missing
                journal.append(Batch(events=[self._disk_was_full(lost)]))
                journal.mark_behind(False)
        return not lost

    def _disk_was_full(self, requests: int) -> Event:
        return self._loss(f"{requests:,} requests were not recorded while the disk was full")

    def _take_batch(self) -> None:
        for sweep in list(self.sweeps):
            sweep(monotonic())
        batch, self.batch = self.batch, Batch()
        batch.opened, self._unannounced = list(self._unannounced.values()), {}
        batch.ongoing = self._ongoing(monotonic())
        if batch != Batch():
            self._unwritten.append((line := self._encoded(batch), len(batch.requests)))
            self._unwritten_bytes += len(line)
        while self._unwritten_bytes > MAX_UNWRITTEN_BYTES:
            self._dropped += self._pop()

    def _ongoing(self, now_s: float) -> list[Request] | None:
        """The requests that have been open for a while. None means that the last list still stands."""
        if now_s - self._reported_ongoing_s < _ONGOING_EVERY_S:
            return None
        self._reported_ongoing_s, found = now_s, []
        for reply, read_request in itertools.islice(self._followed.values(), _MOST_ONGOING):
            if now_s - reply.sent_s > _ONGOING_AFTER_S:
                read_request()
                found.append(reply.so_far(now_s))
        has_news, self._had_ongoing = bool(found) or self._had_ongoing, bool(found)
        return found if has_news else None

    def _encoded(self, batch: Batch) -> bytes:
        """A row that cannot be encoded costs only itself."""
        with contextlib.suppress(*_UNENCODABLE):
            return msgspec.json.encode(batch)
        tables = {name: rows for name, rows in msgspec.structs.asdict(batch).items() if isinstance(rows, list)}
        kept = {name: list(filter(_can_encode, rows)) for name, rows in tables.items()}
        text = f"{sum(map(len, tables.values())) - sum(map(len, kept.values())):,} records could not be encoded"
        self._warn(f"{text}, and were left out.")
        kept["events"].append(self._loss(text))
        return msgspec.json.encode(msgspec.structs.replace(batch, **kept))

    def _write(self, journal: JournalWriter) -> None:
        if self._dropped:
            journal.append(Batch(events=[self._disk_was_full(self._dropped)]))
            self._dropped = 0
        while self._unwritten:
            journal.append_encoded(self._unwritten[0][0])
            self._pop()

    def _pop(self) -> int:
        line, requests = self._unwritten.popleft()
        self._unwritten_bytes -= len(line)
        return requests
