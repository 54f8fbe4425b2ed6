"""What only a run's rows taken together can say: which streams died, and which clients gave up."""

from telemetry.files.times import RepeatedTime
from telemetry.importers.staging import ImportTally
from telemetry.records import Cancellation, EventCode
from telemetry.sql import END_US, FROM_ACCESS_LOG, LAST_SEEN_US, quote, second_of
from telemetry.store.db import Db
from telemetry.store.unanswered import mark_unanswered_sql

_FAILS_AGAIN_WITHIN_S = 5  # a replica that is seen to be down this soon after a stream broke is blamed for it


def settle_outcomes(db: Db, run_id: str) -> None:
    """Call it once all files are merged."""
    _mark_dead_streams(db, run_id)
    _blame_broken_streams(db, run_id)
    for table in ("requests", "other_requests"):
        db.execute(mark_unanswered_sql(f"run_id = {quote(run_id)}", table))


def _mark_dead_streams(db: Db, run_id: str) -> None:
    """A proxy logs a stream that died as a 200. Only its error log, to the second, says otherwise."""
    db.execute(
        f"""UPDATE requests SET outcome = 'truncated', unanswered = NULL,
                error = format('the upstream died mid-stream ({{}} error log)', source)
            FROM (
                WITH deaths AS (
                    SELECT {second_of("ts")} AS second, subject, any_value(source) AS source, count(*) AS n FROM events
                    WHERE run_id = $1 AND code = {quote(EventCode.STREAM_DIED)} GROUP BY ALL)
                SELECT request_id AS dead_id, source FROM requests JOIN deaths
                    ON second = {LAST_SEEN_US} // 1000000 AND coalesce(backend = subject, true)
                WHERE run_id = $1 AND {FROM_ACCESS_LOG} AND http_status = 200
                QUALIFY row_number() OVER (PARTITION BY second, subject
                    ORDER BY outcome != 'truncated', outcome = 'ok', {END_US} DESC, request_id) <= n)
            WHERE run_id = $1 AND outcome IN ('ok', 'cancelled') AND request_id = dead_id""",
        run_id,
    )


def _blame_broken_streams(db: Db, run_id: str) -> None:
    """Where a proxy does not say which side broke a stream off, it was the replica if that was down just then."""
    db.execute(
        f"""UPDATE requests SET outcome = 'truncated', error = 'the upstream died mid-stream (it was down just after)'
            FROM (SELECT DISTINCT second - unnest(range(-1, {_FAILS_AGAIN_WITHIN_S})) AS second, replica FROM (
                SELECT {LAST_SEEN_US} // 1000000 AS second, coalesce(backend, attempts) AS replica FROM requests
                    WHERE run_id = $1 AND http_status = 502
                UNION SELECT {second_of("ts")}, subject FROM events WHERE run_id = $1 AND code = $3)) down
            WHERE run_id = $1 AND error = $2 AND down.second = {LAST_SEEN_US} // 1000000
                AND coalesce(backend = down.replica, true)""",
        run_id,
        Cancellation.BY_EITHER_SIDE,
        EventCode.SERVER_DIED,
    )


def place_repeated_deaths(db: Db, run_id: str, tally: ImportTally) -> None:
    """Mends the times of dead streams in an hour that came twice because the clock was put back.

    The error log's local time could be either of two. An event is moved to the other if a request ended then, and no
    request is left to match it where it is.
    """
    events, ends = tally.staged("events"), f"SELECT {LAST_SEEN_US} // 1000000 AS second, backend FROM"
    repeated: dict[int, RepeatedTime] = {int(time.first_s): time for time in tally.repeated_times}
    if not repeated:
        return
    db.execute(
        f"""WITH twins AS (SELECT unnest($2::BIGINT[]) AS second, unnest($3::BIGINT[]) AS other),
            ends AS ({ends} requests WHERE run_id = $1 AND http_status = 200
                UNION ALL {ends} {tally.staged("requests")} ANTI JOIN requests USING (request_id)
                WHERE http_status = 200),
            deaths AS (SELECT rowid AS id, subject, second, other,
                    row_number() OVER (PARTITION BY second, subject ORDER BY rowid) AS nth
                FROM {events} JOIN twins ON second = {second_of("ts")} WHERE code = $4)
            UPDATE {events} SET ts = to_timestamp(d.other) FROM deaths d WHERE {events}.rowid = d.id
                AND EXISTS (FROM ends e WHERE e.second = d.other AND coalesce(e.backend = d.subject, true))
                AND d.nth > (SELECT count(*) FROM ends e
                    WHERE e.second = d.second AND coalesce(e.backend = d.subject, true))""",
        run_id,
        [int(at_s) for time in repeated.values() for at_s in (time.first_s, time.second_s)],
        [int(at_s) for time in repeated.values() for at_s in (time.second_s, time.first_s)],
        EventCode.STREAM_DIED,
    )
