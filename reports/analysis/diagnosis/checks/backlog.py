"""The server's own gauges show a backlog. Requests show one by their waits, which is `harms.slow`'s business."""

from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Ground, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, RuledOut
from telemetry.figures.fpga_server import fpga_seconds
from telemetry.figures.stretches import Stretch

FEWEST_FOR_A_QUEUE = 30  # requests
_BUSY, _NEARLY_BUSY = 0.8, 0.7


class LoadFrom(Struct):
    visitor: str  # the busiest
    share: float
    visitors: int
    burst_share: float  # of the visitor with the run's heaviest burst


class Saturation(Struct, kw_only=True):
    """What each source says of a queue. It does not say why there was one."""

    requests: int | None = None
    usual_wait_ms: float | None = None
    wait_ms: float | None = None
    most_waiting: float | None = None
    busy_share: float | None = None
    typists: float | None = None
    best_rollup_ms: float | None = None
    worst_rollup_ms: float | None = None
    load_from: LoadFrom | None = None
    heaviest_burst_was_the_cause: bool | None = None


def check(context: CheckContext) -> Iterator[CheckResult]:
    yield from (f for f in (*_queued(context), *_busy_board(context)) if f.duration_s >= context.limits.sustained_s)
    if context.expectations and context.traffic.is_ok.sum() >= FEWEST_FOR_A_QUEUE:
        yield RuledOut(FindingCode.SATURATION, Ground.WAITS_STAYED_SHORT)
    elif context.db.exists(f"FROM {context.readings.rows} WHERE waiting NOT NULL") or context.has("fpga_samples"):
        yield RuledOut(FindingCode.SATURATION, Ground.GAUGES_CLEAR)
    else:
        yield NotChecked(FindingCode.SATURATION, Need.TIMED_REQUESTS_OR_GAUGES)


def _finding(context: CheckContext, stretch: Stretch, facts: Saturation, columns: str, table: str) -> Finding:
    query = f"SELECT {columns} {context.where(table, stretch.start_s, stretch.end_s, 10)} ORDER BY 1"
    return Finding(code=FindingCode.SATURATION, start_s=stretch.start_s, end_s=stretch.end_s, facts=facts, query=query)


def _queued(context: CheckContext) -> Iterator[Finding]:
    moments = f"""SELECT 0 AS subject, at_s, sum(waiting) AS waiting FROM (
        SELECT {context.readings.moment}::DOUBLE AS at_s, max(waiting) AS waiting FROM {context.readings.rows}
        WHERE waiting > 0 GROUP BY at_s, replica) GROUP BY at_s HAVING sum(waiting) >= 2"""
    for stretch in context.stretches(moments, 2 * context.step_s, "max(waiting)"):
        if stretch.moments == 1:  # it may have been an instant, however long it was until the next reading
            continue
        stretch.end_s += context.step_s
        facts = Saturation(most_waiting=stretch.aggregates[0])
        yield _finding(context, stretch, facts, "ts, replica, running, waiting", "samples")


def _busy_board(context: CheckContext) -> Iterator[Finding]:
    """The FPGA server's `queue_depth` stays at 0 long after it is full, so the sign is a board that is never idle."""
    seconds = f"""SELECT 0 AS subject, epoch(ts) AS at_s, * FROM {fpga_seconds(context.scope)}
        WHERE busy_share >= {_NEARLY_BUSY}"""
    for stretch in context.stretches(seconds, 2.5, "avg(busy_share)", "max(active_users)"):
        busy_share, typists = stretch.aggregates
        if busy_share >= _BUSY:
            stretch.start_s -= 1
            best_ms, worst_ms = context.db.values(
                f"""SELECT min(lat_p50), max(lat_p50) FILTER (epoch(ts) BETWEEN ? AND ? + window_s)
                    FROM {context.scope.table("fpga_rollups")}""",
                stretch.start_s,
                stretch.end_s,
            )
            facts = Saturation(busy_share=busy_share, typists=typists, best_rollup_ms=best_ms, worst_rollup_ms=worst_ms)
            yield _finding(context, stretch, facts, "ts, busy_share, slot_fill_share, active_users", "fpga_samples")
