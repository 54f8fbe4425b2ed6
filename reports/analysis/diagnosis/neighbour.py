"""The server was slower because another process shared its GPU."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from reports.analysis.diagnosis.attribution import Attribution
from reports.analysis.diagnosis.causes.case import Case
from reports.analysis.diagnosis.codes import Confidence, FindingCode
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import Finding
from reports.analysis.diagnosis.harms.harm import Harm, SlowHarm
from reports.analysis.diagnosis.on_record import LEAD_S, is_on_lane
from telemetry.scrape.counters import gap_s
from telemetry.sql import quote

_IN_STEP_S = 15
_LEAST_POWER_RISE = 1.2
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


class _Stay(Struct):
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
    def is_visit(self) -> bool:
        return self.is_new or self.has_left


def _fills(slow: SlowHarm, start_s: float, end_s: float) -> bool:
    """Whether it was there at the slow span's start, or for half of it. A queue may outlast its cause by far."""
    shared_s = min(end_s, slow.last_sent_s) - max(start_s, slow.start_s)
    return start_s - _IN_STEP_S <= slow.start_s < end_s or 2 * shared_s >= slow.last_sent_s - slow.start_s


def neighbour_in(attribution: Attribution | None, slow: Harm) -> Contention | None:
    if not attribution or not isinstance(slow, SlowHarm):
        return None
    case = attribution.case
    stays = [stay for stay in _stays(case.context) if is_on_lane(case.context, stay.host, slow)]
    present = [stay for stay in stays if _fills(slow, stay.start_s, stay.end_s)]
    judged = [found for stay in present if _is_neighbour(stay, present) and (found := _judge(case, slow, stay))]
    return min(judged, key=lambda found: list(Confidence).index(found.confidence), default=None)


def _stays(context: CheckContext) -> list[_Stay]:
    """The latest to come is first."""
    rows = context.db.remembered(
        f"""WITH hosts AS (SELECT host, min(ts) AS first_ts, max(ts) AS last_ts,
                    epoch(last_ts - first_ts) / greatest(1, count(DISTINCT ts) - 1) AS step_s
                FROM {context.scope.table("gpu_processes")} GROUP BY host)
            SELECT host, gpu, pid, max(name), max(memory_bytes), epoch(min(ts)) AS start_s, epoch(max(ts)), step_s,
                epoch(min(ts) - first_ts) > step_s / 2, epoch(last_ts - max(ts)) > step_s / 2
            FROM {context.scope.table("gpu_processes")} JOIN hosts USING (host)
            GROUP BY host, gpu, pid, first_ts, last_ts, step_s ORDER BY start_s DESC, pid"""
    )
    return [_Stay(*row) for row in rows]


def _is_neighbour(stay: _Stay, present: list[_Stay]) -> bool:
    """The server is the process that came first. Of those that came together, it is the largest or is so named."""

    def claim(one: _Stay) -> tuple[float, ...]:
        return -one.start_s, bool(_MODEL_SERVER.search(one.name or "")), one.memory_bytes or 0

    sharing = [other for other in present if (other.host, other.gpu) == (stay.host, stay.gpu)]
    is_part_of_server = not stay.is_visit and _MODEL_SERVER.search(stay.name or "")
    return stay is not max(sharing, key=claim) and not is_part_of_server


def _judge(case: Case, slow: SlowHarm, stay: _Stay) -> Contention | None:
    """A process may hold a GPU without using it. It takes more power, or a stay in step with the harm, to blame it."""
    context, slack_s = case.context, _IN_STEP_S + gap_s(stay.step_s)
    before_w = _power_w(context, stay, case.calm.spans_s)
    during_w = _power_w(context, stay, [(slow.start_s, slow.last_sent_s)])
    drew_more = bool(before_w and during_w and during_w >= _LEAST_POWER_RISE * before_w)
    has_just_come = stay.is_new and slow.start_s - stay.start_s <= LEAD_S
    is_in_step = (stay.is_new and abs(slow.start_s - stay.start_s) <= slack_s) or (
        stay.has_left and abs(slow.last_sent_s - stay.end_s) <= slack_s
    )
    if not (drew_more or has_just_come or is_in_step):
        return None
    came_s, left_s = stay.start_s if stay.is_new else None, stay.end_s if stay.has_left else None
    finding = Finding(
        code=FindingCode.GPU_CONTENTION,
        start_s=slow.start_s,
        end_s=slow.end_s,
        subject=slow.replica,
        facts=Neighbour(stay.host, stay.pid, stay.name, stay.memory_bytes, came_s, left_s, before_w, during_w),
        query=(
            "SELECT host, pid, name, min(ts) AS first_seen, max(ts) AS last_seen, max(memory_bytes) AS memory_bytes "
            f"{context.where('gpu_processes', slow.start_s, slow.end_s, LEAD_S)} GROUP BY ALL ORDER BY first_seen"
        ),
    )
    is_likely = is_in_step or (stay.is_visit and drew_more)
    return Contention(finding, Confidence.LIKELY if is_likely else Confidence.POSSIBLE)


def _power_w(context: CheckContext, stay: _Stay, spans_s: Sequence[tuple[float, float]]) -> float | None:
    """Two logs of one machine may go by two names. Then every GPU counts."""
    own = f"host = {quote(stay.host)}" + ("" if stay.gpu is None else f" AND gpu = {stay.gpu}")
    parts = " UNION ALL ".join(f"FROM {context.during(*span_s).table('gpu_samples')}" for span_s in spans_s)
    mean = f"SELECT coalesce(avg(power_w) FILTER ({own}), avg(power_w)) FROM ({parts})"
    return context.db.value(mean) if spans_s else None
