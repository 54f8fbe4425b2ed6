"""A busy GPU's clock is held down: by heat, by power, by a setting, or with no reason flagged."""

from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, ruled_out_if
from telemetry.figures.stretches import Stretch
from telemetry.records import BUSY_GPU_SHARE, Throttle
from telemetry.scrape.counters import gap_s
from telemetry.sql import percentile, quote

_HEAT = Throttle.SOFTWARE_THERMAL | Throttle.HARDWARE_THERMAL
_ALARMS = _HEAT | Throttle.HARDWARE_SLOWDOWN | Throttle.POWER_BRAKE
_CAPPED_SHARE = 0.75  # of its usual clock: a healthy GPU at full load sits at its power cap, a little below its best
_LONGEST_PAUSE_S = 30
_IS_BUSY = f"busy_share >= {BUSY_GPU_SHARE} AND clock_mhz > 0"


class HeldBy(StrEnum):
    HEAT = "heat"
    POWER = "power"
    SETTING = "setting"
    NO_FLAG = "no_flag"
    UNKNOWN = "unknown"  # the flags were not read


class LowClock(Struct):
    host: str
    gpu: int
    held_by: HeldBy
    clock_mhz: float
    usual_clock_mhz: float | None  # None if it was never seen higher
    busy_share: float
    power_w: float | None
    temperature_c: float | None
    may_be_gb10: bool


class _Gpu(Struct):
    host: str
    gpu: int
    usual_mhz: float
    step_s: float
    may_be_gb10: bool


def check(context: CheckContext) -> Iterator[CheckResult]:
    # A log may lack the name. Only a GB10 has no memory figure, but a log may lack that too.
    gpus = context.db.structs(
        _Gpu,
        f"""SELECT host, gpu, {percentile("clock_mhz", 95)} AS usual_mhz,
                coalesce(avg(span_s), 1) AS step_s,
                coalesce(max(name) ILIKE '%GB10%', count(memory_total_bytes) + count(memory_used_bytes) = 0)
                    AS may_be_gb10
            FROM {context.scope.table("gpu_samples")} WHERE {_IS_BUSY} GROUP BY host, gpu ORDER BY host, gpu""",
    )
    for gpu in gpus:
        yield from _held_down(context, gpu)
    lowest_mhz = min((gpu.usual_mhz for gpu in gpus), default=None)
    yield ruled_out_if(gpus, FindingCode.GPU_THROTTLED, Need.GPU_CLOCKS, lowest_mhz)


def _held_down(context: CheckContext, gpu: _Gpu) -> Iterator[Finding]:
    """A GB10 may be stuck from the first reading on, so it has a floor of its own."""
    limits, own = context.limits, f"host = {quote(gpu.host)} AND gpu = {gpu.gpu}"
    floor_mhz = limits.clock_share * gpu.usual_mhz
    if gpu.may_be_gb10:
        floor_mhz = max(floor_mhz, limits.stuck_clock_mhz)
    is_low = f"""(clock_mhz < {floor_mhz} OR throttle_reasons & {_ALARMS.value} > 0
        OR (throttle_reasons & {Throttle.POWER_CAP.value} > 0 AND clock_mhz < {_CAPPED_SHARE * gpu.usual_mhz}))"""
    low = f"""SELECT 0 AS subject, epoch(ts) AS at_s, * FROM {context.scope.table("gpu_samples")}
        WHERE {own} AND {_IS_BUSY} AND {is_low}"""
    means = ("median(clock_mhz)", "avg(busy_share)", "avg(power_w)", "max(temperature_c)", "bit_or(throttle_reasons)")
    for stretch in context.stretches(low, max(_LONGEST_PAUSE_S, gap_s(gpu.step_s)), *means):
        if stretch.moments == 1 or stretch.moments * gpu.step_s < limits.sustained_s:
            continue
        where = f"{context.where('gpu_samples', stretch.start_s, stretch.end_s, 0)} AND {own}"
        if 2 * stretch.moments >= context.db.value(f"SELECT count(*) {where} AND {_IS_BUSY}"):
            yield _finding(context, gpu, stretch, own)


def _finding(context: CheckContext, gpu: _Gpu, stretch: Stretch, own: str) -> Finding:
    clock_mhz, busy_share, power_w, temperature_c, flags = stretch.aggregates
    usual_mhz = gpu.usual_mhz if clock_mhz < 0.95 * gpu.usual_mhz else None
    start_s, end_s = stretch.start_s - gpu.step_s, stretch.end_s
    columns = "ts, clock_mhz, busy_share, power_w, temperature_c, throttle_reasons"
    query = f"SELECT {columns} {context.where('gpu_samples', start_s, end_s, 30)} AND {own} ORDER BY ts"
    facts = LowClock(
        gpu.host, gpu.gpu, _held_by(flags), clock_mhz, usual_mhz, busy_share, power_w, temperature_c, gpu.may_be_gb10
    )
    return Finding(FindingCode.GPU_THROTTLED, start_s, end_s, facts, query, context.replica_on(gpu.host) or gpu.host)


def _held_by(flags: float | None) -> HeldBy:
    if flags is None:
        return HeldBy.UNKNOWN
    reasons = {
        HeldBy.HEAT: _HEAT,
        HeldBy.POWER: Throttle.POWER_CAP | Throttle.POWER_BRAKE | Throttle.HARDWARE_SLOWDOWN,
        HeldBy.SETTING: Throttle.CLOCK_SETTING,
    }
    return next((reason for reason, bits in reasons.items() if int(flags) & bits), HeldBy.NO_FLAG)
