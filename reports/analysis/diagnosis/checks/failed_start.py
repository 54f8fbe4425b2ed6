"""A server began to start, and gave up before it was ready."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec import Struct

from reports.analysis.diagnosis.checks.restart_signs import SAME_MOMENT_S, SERVER_STATES
from reports.analysis.diagnosis.codes import FindingCode, Ground, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, NotChecked, RuledOut
from telemetry.figures.series import extent
from telemetry.records import Event, EventCode
from telemetry.scrape.counters import IS_READING_SQL


class FailedStart(Struct):
    attempts: int
    error: str | None
    came_back: bool


def check(context: CheckContext) -> Iterator[CheckResult]:
    events = sorted(context.events_of(*SERVER_STATES, EventCode.START_ERROR), key=lambda event: event.subject or "")
    for _, own in itertools.groupby(events, key=lambda event: event.subject):
        downtime: list[Event] = []
        for event in own:
            if event.code == EventCode.SERVER_READY:
                yield from _failed(context, downtime, event.ts)
            downtime = [] if event.code == EventCode.SERVER_READY else [*downtime, event]
        yield from _failed(context, downtime, None)
    if events:
        yield RuledOut(FindingCode.FAILED_START, Ground.NO_FAILED_START)
    elif not context.is_fpga:
        yield NotChecked(FindingCode.FAILED_START, Need.SERVERS_LOG)


def _failed(context: CheckContext, downtime: Sequence[Event], ready_s: float | None) -> Iterator[Finding]:
    """A start failed if it died. One with no word of a death did if nothing was served before the next, or the end."""
    starts = [place for place, event in enumerate(downtime) if event.code == EventCode.SERVER_STARTING]
    errors: list[tuple[Event, Event | None]] = []
    for first, stop in itertools.pairwise([*starts, len(downtime)]):
        start, *rest = downtime[first:stop]
        said = [e for code in (EventCode.START_ERROR, EventCode.SERVER_DIED) for e in rest if e.code == code]
        has_next, during = (
            stop < len(downtime),
            context.during(start.ts, downtime[stop].ts if stop < len(downtime) else None),
        )
        is_suspect = (has_next and not rest) or (bool(said) and (has_next or ready_s is None))
        was_read = f"FROM {during.table('samples')} WHERE replica = ? AND {IS_READING_SQL}"
        if (said and said[-1].code == EventCode.SERVER_DIED) or (
            is_suspect and not context.db.exists(was_read, start.subject)
        ):
            errors.append((start, said[0] if said else None))
    if errors:
        start, error = errors[0][0], next((error for _, error in errors if error), None)
        is_from_a_stop = start is downtime[starts[0]] and start.ts - downtime[0].ts <= context.limits.loop_gap_s
        start_s = downtime[0].ts if is_from_a_stop else start.ts
        end_s = ready_s or (extent(context.db, context.scope) or (0, start.ts))[1]
        yield Finding(
            code=FindingCode.FAILED_START,
            start_s=start_s,
            end_s=end_s,
            subject=start.subject,
            facts=FailedStart(len(errors), error.text if error else None, ready_s is not None),
            query=(
                f"SELECT ts, subject, code, text {context.where('events', start_s, end_s, SAME_MOMENT_S)} ORDER BY ts"
            ),
        )
