"""Turns any trace into one file of rows in time order, checked in full before any load is sent."""

import heapq
import math
import zlib
from dataclasses import dataclass
from typing import IO

import msgspec

from loadgen.traffic.traces import Rows, TraceRow
from telemetry.errors import BadInput

REORDER_ROWS = 20_000  # how far out of order a trace may be
COPY_SPREAD_S = 5.0  # copies of a visitor are shifted by up to this, so that they do not type in step


@dataclass
class Spooled:
    rows: int = 0
    last_s: float = 0.0
    without_output: int = 0
    with_prefixes: int = 0
    has_sessions: bool = False
    checksum: int = 0

    @property
    def duration_s(self) -> float:
        """One pass, with a mean gap after the last row so that a loop keeps the rate."""
        return self.last_s * self.rows / (self.rows - 1) if self.last_s and self.rows > 1 else 1.0


def spool(rows: Rows, file: IO[bytes], source: str, from_s: float, to_s: float, copies: int) -> Spooled:
    """`from_s` and `to_s` count from the trace's first row. The first row kept is sent at once."""
    result, start_s = Spooled(), None
    file.seek(0)
    file.truncate()
    kept = _in_range(_in_order(rows, source), from_s, to_s, result)
    if copies > 1:  # each copy is shifted in time, so the rows must be sorted again
        kept = _in_order(_copied(kept, copies), source, REORDER_ROWS * 10)
    for _, row in kept:
        start_s = row.at_s if start_s is None else start_s
        row.at_s = round(row.at_s - start_s, 6)
        result.last_s = max(result.last_s, row.at_s + row.lasted_s)
        if row.block_ids or row.turns or row.session:
            result.with_prefixes += 1
        result.has_sessions |= len(row.session) > 1 or any(turn.subagents for turn in row.session)
        line = msgspec.json.encode(row) + b"\n"
        file.write(line)
        result.rows += 1
        result.checksum = zlib.crc32(line, result.checksum)
    file.flush()
    if not result.rows:
        raise BadInput(f"{source} has no requests to replay{' in that range' if from_s or to_s < math.inf else ''}.")
    return result


def _in_range(rows: Rows, from_s: float, to_s: float, result: Spooled) -> Rows:
    first_s = None
    for place, row in rows:
        first_s = row.at_s if first_s is None else first_s
        if row.at_s - first_s >= to_s:
            return
        if row.at_s - first_s >= from_s:
            if row.output_tokens:
                yield place, row
            else:
                result.without_output += 1


def _in_order(rows: Rows, source: str, window: int = REORDER_ROWS) -> Rows:
    # Rows wait encoded: a window of long prompts' block ids would otherwise take much memory.
    heap: list[tuple[float, int, str, bytes]] = []
    encode, decode = msgspec.json.encode, msgspec.json.Decoder(TraceRow).decode
    released_s = -math.inf
    for number, (place, row) in enumerate(rows):
        if row.at_s < released_s:
            raise BadInput(f"{source}, {place}: over {window:,} rows out of time order. Sort the file by time.")
        heapq.heappush(heap, (row.at_s, number, place, encode(row)))
        if len(heap) > window:
            released_s, _, place, packed = heapq.heappop(heap)
            yield place, decode(packed)
    for _, _, place, packed in sorted(heap):
        yield place, decode(packed)


def _copied(rows: Rows, copies: int) -> Rows:
    for place, row in rows:
        for copy in range(copies):
            shift_s = zlib.crc32(f"{row.visitor or place}/{copy}".encode()) / 2**32 * COPY_SPREAD_S if copy else 0
            visitor = row.visitor and f"{row.visitor}-{copy}"
            yield place, msgspec.structs.replace(row, at_s=row.at_s + shift_s, visitor=visitor, copy=copy)
