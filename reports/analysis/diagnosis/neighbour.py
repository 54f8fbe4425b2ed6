"""The server was slower because another process shared its GPU."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from reports.analysis.diagnosis.attribution import Attribution
from reports.analysis.diagnosis.causes.lane_span import LaneSpan
from reports.analysis.diagnosis.codes import Confidence, FindingCode
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.harms.harm import Harm, SlowHarm
from reports.analysis.diagnosis.on_record import is_on_lane
from reports.analysis.diagnosis.thresholds import LEAD_S
from telemetry.scrape.counters import gap_s
from telemetry.sql import quote

_IN_STEP_S = 15  # a process that came or left so near a harm's edge did so in step with it
_LEAST_POWER_RISE = 1.2  # a factor
_MODEL_SERVER = re.compile(r"vllm|sglang|llama-server", re.IGNORECASE)


class Contention(NamedTuple):
    finding: Finding
    confidence: Confidence


class Neighbour(Struct):
    host: str
    pid: int
    name: str | None
    memory_bytes: float | None
    came_s: float | None  # None if it was there from the first reading
    left_s: float | None  # None if it was there to the last
    power_w_before: float | None
    power_w_during: float | None


class _GpuProcess(Struct):
    """A process's time on a GPU."""

    host: str
    gpu: int | None
    pid: int
    name: str | None
    memory_bytes: float | None
    start_s: float
    end_s: float
    step_s: float
    is_new: bool
    has_left: bool

    @property
    def came_or_left(self) -> bool:
        return self.is_new or self.has_left


def _was_present(slow: SlowHarm, start_s: float, end_s: float) -> bool:
    """Whether it was there at the slow span's start, or for half of it. A queue may outlast its cause by far."""
    shared_s = min(end_s, slow.last_sent_s) - max(start_s, slow.start_s)
    return start_s - _IN_STEP_S <= slow.start_s < end_s or 2 * shared_s >= slow.last_sent_s - slow.start_s


def neighbour_in(attribution: Attribution | None, slow: Harm) -> Contention | None:
    if not attribution or not isinstance(slow, SlowHarm):
        return None
    span = attribution.span
    processes = [process for process in _processes(span.context) if is_on_lane(span.context, process.host, slow)]
    present = [process for process in processes if _was_present(slow, process.start_s, process.end_s)]
    neighbours = [process for process in present if _is_neighbour(process, present)]
    judged = filter(None, (_judge(span, slow, process) for process in neighbours))
    return min(judged, key=lambda found: list(Confidence).index(found.confidence), default=None)


def _processes(context: CheckContext) -> list[_GpuProcess]:
    """Every process that was seen on a GPU, the latest to come first."""
    rows = context.db.remembered(
        f"""WITH hosts AS (SELECT host, min(ts) AS first_ts, max(ts) AS last_ts,
                    epoch(last_ts - first_ts) / greatest(1, count(DISTINCT ts) - 1) AS step_s
                FROM {context.scope.table("gpu_processes")} GROUP BY host)
            SELECT host, gpu, pid, max(name), max(memory_bytes), epoch(min(ts)) AS start_s, epoch(max(ts)), step_s,
                epoch(min(ts) - first_ts) > step_s / 2, epoch(last_ts - max(ts)) > step_s / 2
            FROM {context.scope.table("gpu_processes")} JOIN hosts USING (host)
            GROUP BY host, gpu, pid, first_ts, last_ts, step_s ORDER BY start_s DESC, pid"""
    )
    return [_GpuProcess(*row) for row in rows]


def _is_neighbour(process: _GpuProcess, present: list[_GpuProcess]) -> bool:
    """The server is the process that came first. Of those that came together, it is the largest or is so named."""

    def claim(one: _GpuProcess) -> tuple[float, ...]:
        return -one.start_s, bool(_MODEL_SERVER.search(one.name or "")), one.memory_bytes or 0

    sharing = [other for other in present if (other.host, other.gpu) == (process.host, process.gpu)]
    is_part_of_server = not process.came_or_left and _MODEL_SERVER.search(process.name or "")
    return process is not max(sharing, key=claim) and not is_part_of_server


def _judge(span: LaneSpan, slow: SlowHarm, process: _GpuProcess) -> Contention | None:
    """A process may hold a GPU without using it. It takes more power, or a stay in step with the harm, to blame it."""
    context, slack_s = span.context, _IN_STEP_S + gap_s(process.step_s)
    before_w = _power_w(context, process, span.baseline.spans_s)
    during_w = _power_w(context, process, [(slow.start_s, slow.last_sent_s)])
    drew_more = bool(before_w and during_w and during_w >= _LEAST_POWER_RISE * before_w)
    has_just_come = process.is_new and slow.start_s - process.start_s <= LEAD_S
    came_in_step = process.is_new and abs(slow.start_s - process.start_s) <= slack_s
    left_in_step = process.has_left and abs(slow.last_sent_s - process.end_s) <= slack_s
    is_in_step = came_in_step or left_in_step
    if not (drew_more or has_just_come or is_in_step):
        return None
    came_s = process.start_s if process.is_new else None
    left_s = process.end_s if process.has_left else None
    facts = Neighbour(process.host, process.pid, process.name, process.memory_bytes, came_s, left_s, before_w, during_w)
    query = (
        "SELECT host, pid, name, min(ts) AS first_seen, max(ts) AS last_seen, max(memory_bytes) AS memory_bytes "
        f"{context.where('gpu_processes', slow.start_s, slow.end_s, LEAD_S)} GROUP BY ALL ORDER BY first_seen"
    )
    finding = Finding(FindingCode.GPU_CONTENTION, slow.start_s, slow.end_s, facts, query, slow.replica)
    is_likely = is_in_step or (process.came_or_left and drew_more)
    return Contention(finding, Confidence.LIKELY if is_likely else Confidence.POSSIBLE)


def _power_w(context: CheckContext, process: _GpuProcess, spans_s: Sequence[tuple[float, float]]) -> float | None:
    """The mean power of its GPU. Two logs may give one machine two names, so if none matches, every GPU counts."""
    own = f"host = {quote(process.host)}" + ("" if process.gpu is None else f" AND gpu = {process.gpu}")
    parts = " UNION ALL ".join(f"FROM {context.during(*span_s).table('gpu_samples')}" for span_s in spans_s)
    mean = f"SELECT coalesce(avg(power_w) FILTER ({own}), avg(power_w)) FROM ({parts})"
    return context.db.value(mean) if spans_s else None
