"""The server was slower because another process shared its GPU."""

import math
import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from reports.analysis.diagnosis.causes.lane_span import LaneSpan
from reports.analysis.diagnosis.codes import Confidence, FindingCode
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.harms.harm import SlowHarm
from reports.analysis.diagnosis.on_record import is_on_lane
from reports.analysis.diagnosis.thresholds import LEAD_S
from telemetry.scrape.counters import gap_s
from telemetry.sql import quote

_IN_STEP_S = 15  # a process that came or left so near a harm's edge did so in step with it
_LEAST_POWER_RISE = 1.2  # a factor
_MODEL_SERVER = re.compile(r"vllm|sglang|llama-server", re.IGNORECASE)


class Neighbour(Struct):
    host: str
    gpu: int | None
    pid: int
    name: str | None
    memory_bytes: float | None
    came_s: float | None  # None if it was there from the first reading
    left_s: float | None  # None if it was there to the last
    step_s: float  # between readings
    power_w_before: float | None = None
    power_w_during: float | None = None


def neighbours(span: LaneSpan, slow: SlowHarm) -> Iterator[tuple[Finding, Confidence]]:
    """A process may hold a GPU without using it. It takes more power, or a stay in step with the harm, to blame it."""
    context = span.context
    present = [one for one in _processes(context) if is_on_lane(context, one.host, slow) and _was_present(one, slow)]
    for one in (one for one in present if not _is_the_server(one, present)):
        one.power_w_before = before_w = _power_w(context, one, span.baseline.spans_s)
        one.power_w_during = during_w = _power_w(context, one, [(slow.start_s, slow.last_sent_s)])
        drew_more = before_w and during_w and during_w >= _LEAST_POWER_RISE * before_w
        lead_s, lag_s = slow.start_s - (one.came_s or -math.inf), (one.left_s or math.inf) - slow.last_sent_s
        is_in_step = min(abs(lead_s), abs(lag_s)) <= _IN_STEP_S + gap_s(one.step_s)
        if drew_more or is_in_step or lead_s <= LEAD_S:
            columns = "host, pid, name, min(ts) AS first_seen, max(ts) AS last_seen, max(memory_bytes) AS memory_bytes"
            rows = context.where("gpu_processes", slow.start_s, slow.end_s, LEAD_S)
            query = f"SELECT {columns} {rows} GROUP BY ALL ORDER BY first_seen"
            finding = Finding(FindingCode.GPU_CONTENTION, slow.start_s, slow.end_s, one, query, slow.replica)
            is_likely = is_in_step or (drew_more and (one.came_s or one.left_s))
            yield finding, Confidence.LIKELY if is_likely else Confidence.POSSIBLE


def _processes(context: CheckContext) -> list[Neighbour]:
    """Every process that was seen on a GPU, the latest to come first."""
    rows = context.db.remembered(
        f"""WITH hosts AS (SELECT host, min(ts) AS first_ts, max(ts) AS last_ts,
                    epoch(last_ts - first_ts) / greatest(1, count(DISTINCT ts) - 1) AS step_s
                FROM {context.scope.table("gpu_processes")} GROUP BY host)
            SELECT host, gpu, pid, max(name), max(memory_bytes),
                if(epoch(min(ts) - first_ts) > step_s / 2, epoch(min(ts)), NULL),
                if(epoch(last_ts - max(ts)) > step_s / 2, epoch(max(ts)), NULL), step_s
            FROM {context.scope.table("gpu_processes")} JOIN hosts USING (host)
            GROUP BY host, gpu, pid, first_ts, last_ts, step_s ORDER BY min(ts) DESC, pid"""
    )
    return [Neighbour(*row) for row in rows]


def _was_present(process: Neighbour, slow: SlowHarm) -> bool:
    """Whether it was there at the slow span's start, or for half of it. A queue may outlast its cause by far."""
    came_s, left_s = process.came_s or -math.inf, process.left_s or math.inf
    shared_s = min(left_s, slow.last_sent_s) - max(came_s, slow.start_s)
    return came_s - _IN_STEP_S <= slow.start_s < left_s or 2 * shared_s >= slow.last_sent_s - slow.start_s


def _is_the_server(process: Neighbour, present: list[Neighbour]) -> bool:
    """The server is the process that came first. Of those that came together, it is the largest or is so named."""

    def claim(one: Neighbour) -> tuple[float, ...]:
        return -(one.came_s or 0), bool(_MODEL_SERVER.search(one.name or "")), one.memory_bytes or 0

    sharing = [other for other in present if (other.host, other.gpu) == (process.host, process.gpu)]
    is_a_part_of_it = not (process.came_s or process.left_s) and _MODEL_SERVER.search(process.name or "")
    return process is max(sharing, key=claim) or bool(is_a_part_of_it)


def _power_w(context: CheckContext, process: Neighbour, spans_s: Sequence[tuple[float, float]]) -> float | None:
    """The mean power of its GPU. Two logs may give one machine two names, so if none matches, every GPU counts."""
    own = f"host = {quote(process.host)}" + ("" if process.gpu is None else f" AND gpu = {process.gpu}")
    parts = " UNION ALL ".join(f"FROM {context.during(*span_s).table('gpu_samples')}" for span_s in spans_s)
    mean = f"SELECT coalesce(avg(power_w) FILTER ({own}), avg(power_w)) FROM ({parts})"
    return context.db.value(mean) if spans_s else None
