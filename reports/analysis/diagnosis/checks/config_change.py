"""A server came back from a restart with other facts, or a run found other facts than the one before it."""

import json
from collections.abc import Iterator

from msgspec import Struct

from reports.analysis.diagnosis.codes import FindingCode, Need
from reports.analysis.diagnosis.context import CheckContext
from reports.analysis.diagnosis.findings import CheckResult, Finding, ruled_out_if
from telemetry.records import EventCode
from telemetry.scrape.server_facts import changes
from telemetry.sql import is_one_of


class ConfigChange(Struct):
    changes: str  # such as "slots from 8 to 2"


def check(context: CheckContext) -> Iterator[CheckResult]:
    for event in context.events_of(EventCode.CONFIG_CHANGED):
        query = context.evidence("ts, subject, text", "events", event.ts, event.ts)
        yield _finding(event.ts, event.text, query, event.subject)
    run_ids = {*context.scope.run_ids, *(context.earlier.run_ids if context.earlier else ())}
    known = f"FROM runs WHERE {is_one_of('run_id', sorted(run_ids))} AND server NOT NULL AND started_at NOT NULL"
    runs = context.db.tuples(
        f"SELECT run_id, epoch(started_at), lag(server) OVER (ORDER BY started_at), server {known}"
    )
    own = [run[1:] for run in runs if run[0] in context.scope.run_ids]
    for at_s, before, now in own:
        if before and (changed := changes(json.loads(before), json.loads(now))):
            query = f"SELECT started_at, server {known} ORDER BY started_at"
            yield _finding(at_s, changed, query, None)
    yield ruled_out_if(own and context.readings.has_counters, FindingCode.CONFIG_CHANGE, Need.SERVERS_FACTS)


def _finding(at_s: float, changed: str, query: str, replica: str | None) -> Finding:
    return Finding(FindingCode.CONFIG_CHANGE, at_s, at_s, ConfigChange(changed), query, replica, is_a_risk=False)
