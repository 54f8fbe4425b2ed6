"""Signs of failures that the count of failed requests lacks.

A stream's 200 goes out before its first token, so most access logs show a stream that died as answered. What they do
show is its size. A reply is short if it is in the shortest quarter of those that its client got from that replica, and
a spell is a stretch with more short ones than chance would put anywhere in a log of that length.
"""

import math
from dataclasses import replace

from telemetry.figures.scope import Scope
from telemetry.records import Cancellation, EventCode, Flaw, LogRole
from telemetry.results import HiddenFailures, ShortReplies
from telemetry.sql import FAILED, FROM_ACCESS_LOG, is_one_of, quote, second_of
from telemetry.store.db import Db
from telemetry.units import utc

_SHORT_SHARE = 0.25  # of replies are short in ordinary times, by definition
_SHORT_SHARE_IN_A_SPELL = 0.75  # the share that the search takes a spell to have
_FALSE_SPELL_CHANCE = 0.001  # for a whole log
_FEWEST_CLIENTS = 3  # where the log has so many, since one client may simply ask for short replies for a while
_MOST_SPELLS = 5


def hidden_failures(db: Db, scope: Scope) -> HiddenFailures:
    broken_off = f"SELECT count(*) FROM {scope.requests} WHERE error = ? AND NOT {FAILED}"
    is_unverified = _unverified_sql(db, scope)
    return HiddenFailures(
        broken_off=db.value(broken_off, Cancellation.BY_EITHER_SIDE),
        logged_by_servers=_only_in_logs(db, scope, EventCode.SERVER_ERROR, FAILED),
        unverified=db.value(f"SELECT count(*) FROM {scope.requests} WHERE {is_unverified}") if is_unverified else 0,
        short_replies=short_replies(db, scope),
        cut_prompts=_only_in_logs(db, scope, EventCode.PROMPT_CUT, f"flaw = {quote(Flaw.PROMPT_CUT)}"),
    )


def _only_in_logs(db: Db, scope: Scope, code: EventCode, is_counted: str) -> int:
    """How many more events the servers logged than there are requests to account for them.

    An event names no model or kind of request, so the requests of all of them count.
    """
    logged: int = db.value(f"SELECT count(*) FROM {scope.table('events')} WHERE code = ?", code)
    if not logged:
        return 0
    requests = replace(scope, kind=None, model=None, service=None).requests
    counted: int = db.value(f"SELECT count(*) FROM {requests} WHERE {is_counted}")
    return max(0, logged - counted)


def _unverified_sql(db: Db, scope: Scope) -> str | None:
    """SQL for the requests that are ok only by a log that would hide a dead stream. None if no run has such a log.

    A proxy's error log settles the doubt, and an empty file is taken for an error log with no errors.
    """
    errors = quote(LogRole.PROXY_ERRORS)
    runs = db.remembered(
        f"""SELECT run_id FROM imports WHERE {scope.runs} GROUP BY run_id
            HAVING bool_or(hides_dead_streams) AND NOT bool_or(coalesce(log_role = {errors}, true))
            EXCEPT SELECT run_id FROM events WHERE {scope.runs} AND log_role = {errors} ORDER BY run_id"""
    )
    if not runs:
        return None
    return f"{is_one_of('run_id', (run_id for (run_id,) in runs))} AND {FROM_ACCESS_LOG} AND outcome = 'ok'"


def short_replies(db: Db, scope: Scope) -> list[ShortReplies]:
    """The longest spells that touch the span. They are sought in the whole runs, so that zooming in hides none."""
    if not (is_unverified := _unverified_sql(db, scope)):
        return []
    spells = [
        ShortReplies(utc(start_s), utc(end_s), replica, requests)
        for start_s, end_s, replica, requests in db.remembered(_spells_sql(is_unverified))
        if start_s < (scope.until_s or math.inf) and end_s > (scope.since_s or 0)
    ]
    return spells[:_MOST_SPELLS]


def _spells_sql(is_unverified: str) -> str:
    """A CUSUM for each replica: the log of the odds for a spell, which starts again whenever it falls to zero."""
    if_short = math.log(_SHORT_SHARE_IN_A_SPELL / _SHORT_SHARE)
    if_not = math.log((1 - _SHORT_SHARE_IN_A_SPELL) / (1 - _SHORT_SHARE))
    return f"""
        WITH replies AS NOT MATERIALIZED (
            SELECT {second_of("sent_at")} AS second, coalesce(backend, '') AS replica,
                coalesce(visitor, '') AS visitor, body_bytes
            FROM requests WHERE {is_unverified} AND body_bytes NOT NULL),
        usual AS (SELECT replica, visitor, quantile_disc(body_bytes, {_SHORT_SHARE}) AS short_below, count(*) AS n
            FROM replies GROUP BY ALL),
        marked AS NOT MATERIALIZED (
            SELECT *, body_bytes < short_below AS is_short FROM replies JOIN usual USING (replica, visitor)),
        summed AS (SELECT replica, second,
                sum(sum(if(is_short, {if_short}, {if_not}))) OVER (PARTITION BY replica ORDER BY second) AS total
            FROM marked GROUP BY replica, second),
        floored AS (SELECT *, least(0, min(total) OVER (PARTITION BY replica ORDER BY second)) AS floor FROM summed),
        spells AS (SELECT replica, min(second) AS start_s, arg_max(second, total) + 1 AS end_s
            FROM floored WHERE total > floor GROUP BY replica, floor
            HAVING max(total) - floor > (SELECT ln(sum(n) / {_FALSE_SPELL_CHANCE}) FROM usual))
        SELECT start_s, end_s, nullif(s.replica, ''), count(*) AS requests FROM spells s
        JOIN marked m ON m.replica = s.replica AND is_short AND second >= start_s AND second < end_s
        GROUP BY start_s, end_s, s.replica
        HAVING count(DISTINCT visitor) >= (SELECT least({_FEWEST_CLIENTS}, count(DISTINCT visitor)) FROM usual)
        ORDER BY requests DESC, start_s"""
