"""Moving staged rows into a run, so that nothing is there twice and each source adds what it knows."""

from telemetry.figures.scope import END_US, LAST_SEEN_US, second_of
from telemetry.importers.nginx import WRITER
from telemetry.importers.staging import TABLES, Account
from telemetry.importers.table_rows import COLUMNS
from telemetry.records import Run
from telemetry.store.access import pruning_of
from telemetry.store.db import Db, quote
from telemetry.store.schema import TIME_COLUMNS

_FROM_LOG = f"starts_with(worker, '{WRITER} ')"
_R_LOGGED, _N_LOGGED = (f"coalesce(starts_with({side}.worker, '{WRITER} '), false)" for side in "rn")
_APART_S = "abs(epoch(r.sent_at) - epoch(n.sent_at))"
# Whether a stored row `r` is the new row `n`. Clients count from 0 and retry under one id, so an id alone proves
# little. Our own ids are sure; so is a log's own key; a client and nginx see one request by two clocks.
_SAME_REQUEST = f"""split_part(r.request_id, '~', 1) = split_part(n.request_id, '~', 1) AND (
    ({_APART_S} < 1 AND abs(coalesce(r.latency_ms - n.latency_ms, 0)) < 1 AND coalesce(r.visitor = n.visitor, true))
    OR CASE WHEN r.late_ms NOT NULL THEN r.request_id = n.request_id
        WHEN {_R_LOGGED} AND {_N_LOGGED} THEN r.worker = n.worker
        ELSE r.request_id = n.request_id AND {_APART_S} < 300
            AND ({_R_LOGGED} OR {_N_LOGGED} OR length(r.request_id) >= 16) END)"""


def merge(db: Db, run: Run, account: Account, from_access_log: bool) -> int:
    """Returns how many rows are new."""
    pruned = pruning_of(db, run.run_id)

    def unpruned(table: str) -> str:
        """A file that has grown still holds the rows that were pruned."""
        since = f" WHERE epoch({TIME_COLUMNS[table]}) >= {pruned.ts}" if pruned else ""
        return f"(FROM {account.staged(table)}{since})"

    added, staged = 0, unpruned("requests")
    if pruned and any(db.first(f"FROM {unpruned(table)} LIMIT 1") for table in TABLES.values()):
        # The run goes on after all, so the report that was kept no longer stands for it.
        db.execute("UPDATE results SET figures = '{}' WHERE run_id = ? AND kind = 'pruned'", run.run_id)
    for table in list(TABLES.values())[1:]:
        added += db.value(
            f"INSERT INTO {table} SELECT * REPLACE ($1 AS run_id) FROM {unpruned(table)} "
            f"EXCEPT ALL FROM {table} WHERE run_id = $1",
            run.run_id,
        )
    if not db.first(f"FROM {staged} LIMIT 1"):
        return added
    ours = f"(FROM requests WHERE run_id = {quote(run.run_id)})"
    new = staged if account.ids_are_unique else _with_unique_ids(db, staged)
    if db.first(f"FROM {ours} LIMIT 1"):
        db.execute(
            f"""UPDATE requests r
                SET backend = coalesce(r.backend, n.backend), attempts = coalesce(r.attempts, n.attempts)
                FROM {new} n WHERE r.run_id = {quote(run.run_id)} AND {_SAME_REQUEST}
                AND ((r.backend IS NULL AND n.backend NOT NULL) OR (r.attempts IS NULL AND n.attempts NOT NULL))"""
        )
        new = f"(FROM {new} n ANTI JOIN {ours} r ON {_SAME_REQUEST})"
        if from_access_log:
            # The combined log and a timing log hold the same requests. The timed row is the one to keep.
            added -= db.value(
                f"""DELETE FROM requests WHERE run_id = {quote(run.run_id)} AND latency_ms IS NULL AND {_FROM_LOG}
                    AND worker IN (SELECT worker FROM {staged} WHERE latency_ms IS NOT NULL)"""
            )
            new = f"(FROM {new} n ANTI JOIN {ours} r ON r.worker = n.worker AND n.latency_ms IS NULL)"
        taken = f"request_id IN (SELECT request_id FROM {ours})"
        unique_id = f"if({taken}, request_id || '~' || epoch_us(sent_at), request_id)"
        new = f"(SELECT * REPLACE ({unique_id} AS request_id) FROM {new})"
    if from_access_log and run.source in ("run", "ceiling", "record"):
        return added + _note_other_traffic(db, run, staged)
    columns = ", ".join(COLUMNS)
    return added + int(db.value(f"INSERT INTO requests (run_id, {columns}) SELECT ?, {columns} FROM {new}", run.run_id))


def _with_unique_ids(db: Db, staged: str) -> str:
    """Rows that share an id are all kept: the later ones get a number."""
    if not db.value(f"SELECT count(*) - count(DISTINCT hash(request_id)) FROM {staged}"):
        return staged
    return f"""(SELECT * REPLACE (if(nth = 1, request_id, request_id || '~' || nth) AS request_id) FROM (
        SELECT *, row_number() OVER (PARTITION BY request_id ORDER BY sent_at, latency_ms) AS nth FROM {staged}))"""


def _note_other_traffic(db: Db, run: Run, staged: str) -> int:
    """A run that has its own rows keeps its figures. What else the proxy sent meanwhile is kept as events."""
    return int(
        db.value(
            f"""INSERT INTO events SELECT $1, sent_at, 'nginx', 'other_request', backend, request_id
                FROM {staged} ANTI JOIN (FROM requests WHERE run_id = $1) USING (request_id)
                WHERE epoch(sent_at) BETWEEN $2 AND $3 EXCEPT ALL FROM events WHERE run_id = $1""",
            run.run_id,
            run.started_at or run.created_at,
            run.ended_at or 1e10,
        )
    )


def mark_dead_streams(db: Db, run_id: str) -> None:
    """nginx logs a stream that died as a 200. Only its error log, to the second, says otherwise."""
    db.execute(
        f"""UPDATE requests SET outcome = 'truncated', error = 'the upstream died mid-stream (nginx error log)'
            WHERE run_id = $1 AND outcome = 'ok' AND request_id IN (
                WITH deaths AS (
                    SELECT {second_of("ts")} AS second, subject, count(*) AS n FROM events
                    WHERE run_id = $1 AND code = 'stream_died' GROUP BY ALL)
                SELECT request_id FROM requests JOIN deaths
                    ON second = {LAST_SEEN_US} // 1000000 AND coalesce(backend = subject, true)
                WHERE run_id = $1 AND {_FROM_LOG} AND http_status = 200
                QUALIFY row_number() OVER (
                    PARTITION BY second, subject ORDER BY outcome = 'ok', {END_US} DESC, request_id) <= n)""",
        run_id,
    )
