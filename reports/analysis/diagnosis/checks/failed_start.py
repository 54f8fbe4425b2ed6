"""A server began to start, and gave up before it was ready."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec import Struct

from reports.analysis.diagnosis.checks.restart_signs import SERVER_STATES
from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, ruled_out_if
from reports.analysis.diagnosis.thresholds import SAME_MOMENT_S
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
                downtime = []
            else:
                downtime.append(event)
        yield from _failed(context, downtime, None)
    if events or not context.is_fpga:
        yield ruled_out_if(events, FindingCode.FAILED_START, Need.SERVERS_LOG)


def _failed(context: CheckContext, downtime: Sequence[Event], ready_s: float | None) -> Iterator[Finding]:
    """The failed starts among one server's events, from going down to being ready, as one finding.

    A start failed if its log says that it died. It also failed if it logged an error or was followed straight by
    another start, and the server gave no reading meanwhile.
    """
    starts = [place for place, event in enumerate(downtime) if event.code == EventCode.SERVER_STARTING]
    errors: list[tuple[Event, Event | None]] = []
    for first, stop in itertools.pairwise([*starts, len(downtime)]):
        start, *rest = downtime[first:stop]
        said = [e for code in (EventCode.START_ERROR, EventCode.SERVER_DIED) for e in rest if e.code == code]
        has_next = stop < len(downtime)
        during = context.during(start.ts, downtime[stop].ts if has_next else None)
        has_died = any(event.code == EventCode.SERVER_DIED for event in said)
        is_suspect = (has_next and not rest) or (bool(said) and (has_next or ready_s is None))
        was_read = f"FROM {during.table('samples')} WHERE replica = ? AND {IS_READING_SQL}"
        if has_died or (is_suspect and not context.db.exists(was_read, start.subject)):
            errors.append((start, said[0] if said else None))
    if errors:
        start, error = errors[0][0], next((error for _, error in errors if error), None)
        is_from_a_stop = start is downtime[starts[0]] and start.ts - downtime[0].ts <= context.limits.loop_gap_s
        start_s = downtime[0].ts if is_from_a_stop else start.ts
        end_s = ready_s or (extent(context.db, context.scope) or (0, start.ts))[1]
        facts = FailedStart(len(errors), error.text if error else None, ready_s is not None)
        query = context.evidence("ts, subject, code, text", "events", start_s, end_s, margin_s=SAME_MOMENT_S)
        yield Finding(FindingCode.FAILED_START, start_s, end_s, facts, query, start.subject)
