"""Moving staged rows into a run, so that nothing is there twice and each source adds what it knows.

Events and readings are new unless an equal row is there. Requests are harder, since a client, a proxy and a table may
each have a row for one request. A staged row that matches a stored one only fills in what a proxy knows. The rest are
added, under a suffixed id where theirs is taken.
"""

from telemetry.figures.scope import Scope, pruned_before_s
from telemetry.files.times import LATEST_S
from telemetry.importers.staging import TABLES, ImportTally
from telemetry.importers.table_rows import COLUMNS
from telemetry.records import LogRole, Run, RunSource
from telemetry.sql import FROM_ACCESS_LOG, LAST_SEEN_US, quote, second_of
from telemetry.store.db import Db
from telemetry.store.pruning import forget_kept_report
from telemetry.store.schema import TIME_COLUMNS

# In this module's SQL, `r` is a stored request and `n` is a new one.
_STORED_IS_LOGGED = f"coalesce(r.{FROM_ACCESS_LOG}, false)"
_NEW_IS_LOGGED = f"coalesce(n.{FROM_ACCESS_LOG}, false)"
_APART_S = "abs(epoch(r.sent_at) - epoch(n.sent_at))"
_FILLED_IN = ("backend", "attempts", "header_ms", "request_bytes", "body_bytes")
_MOST_CLOCK_SKEW_S = 300
# How far a client's times and its proxy's may differ for one request.
_ALIKE_SENT_S = 1
_ALIKE_LATENCY_MS = 100
_UNIQUE_ID_CHARS = 16  # an id this long is taken to be random, not a count
# Whether a stored row `r` is the new row `n`. Clients count from 0 and retry under one id, so an id alone is no proof.
# It is enough with equal times, latencies and visitors, or when the id is one that we made (only our rows have
# `late_ms`). Between two logs their key decides. Otherwise the id needs times that two clocks could have given.
_SAME_REQUEST = f"""split_part(r.request_id, '~', 1) = split_part(n.request_id, '~', 1) AND (
    ({_APART_S} < 1 AND abs(coalesce(r.latency_ms - n.latency_ms, 0)) < 1 AND coalesce(r.visitor = n.visitor, true))
    OR CASE WHEN r.late_ms NOT NULL THEN r.request_id = n.request_id
        WHEN {_STORED_IS_LOGGED} AND {_NEW_IS_LOGGED} THEN r.log_key = n.log_key
        ELSE r.request_id = n.request_id AND {_APART_S} < {_MOST_CLOCK_SKEW_S}
            AND ({_STORED_IS_LOGGED} OR {_NEW_IS_LOGGED} OR length(r.request_id) >= {_UNIQUE_ID_CHARS}) END)"""


def merge(db: Db, run: Run, tally: ImportTally, role: LogRole | None) -> int:
    """Returns how many rows are new."""
    pruned_s = pruned_before_s(db, Scope((run.run_id,)))

    def unpruned(table: str) -> str:
        """A file that has grown still holds the rows that were pruned."""
        since = f" WHERE epoch({TIME_COLUMNS[table]}) >= {pruned_s}" if pruned_s else ""
        return f"(FROM {tally.staged(table)}{since})"

    added = 0
    if pruned_s and any(db.first(f"FROM {unpruned(table)} LIMIT 1") for table in TABLES.values()):
        forget_kept_report(db, run.run_id)
    for table in TABLES.values():
        if table == "requests" or not db.exists(f"FROM {tally.staged(table)}"):
            continue
        stored, key = f"(FROM {table} WHERE run_id = $1)", tally.keys.get(table)
        unless_stored = f"ANTI JOIN {stored} USING ({key})" if key else f"EXCEPT ALL {stored}"
        added += db.value(
            f"INSERT INTO {table} SELECT * REPLACE ($1 AS run_id) FROM {unpruned(table)} {unless_stored}", run.run_id
        )
    return added + _merge_requests(db, run, unpruned("requests"), tally, role is LogRole.PROXY_ACCESS)


def _merge_requests(db: Db, run: Run, staged: str, tally: ImportTally, from_access_log: bool) -> int:
    """Returns how many requests are new, not counting those that took the place of a stored one."""
    if not db.first(f"FROM {staged} LIMIT 1"):
        return 0
    replaced = 0
    ours = f"(FROM requests WHERE run_id = {quote(run.run_id)})"
    new = staged if tally.ids_are_unique else _with_unique_ids(db, staged)
    if db.first(f"FROM {ours} LIMIT 1"):
        db.execute(
            f"""UPDATE requests r
                SET {", ".join(f"{name} = coalesce(r.{name}, n.{name})" for name in _FILLED_IN)}
                FROM {new} n WHERE r.run_id = {quote(run.run_id)} AND {_SAME_REQUEST}
                AND ({" OR ".join(f"(r.{name} IS NULL AND n.{name} NOT NULL)" for name in _FILLED_IN)})"""
        )
        new = f"(FROM {new} n ANTI JOIN {ours} r ON {_SAME_REQUEST})"
        if from_access_log:
            # The combined log and a timing log hold the same requests. The timed row is the one to keep.
            replaced = db.value(
                f"""DELETE FROM requests WHERE run_id = {quote(run.run_id)} AND latency_ms IS NULL AND {FROM_ACCESS_LOG}
                    AND log_key IN (SELECT log_key FROM {staged} WHERE latency_ms IS NOT NULL)"""
            )
            new = f"(FROM {new} n ANTI JOIN {ours} r ON r.log_key = n.log_key AND n.latency_ms IS NULL)"
        taken = f"request_id IN (SELECT request_id FROM {ours})"
        unique_id = f"if({taken}, request_id || '~' || epoch_us(sent_at), request_id)"
        new = f"(SELECT * REPLACE ({unique_id} AS request_id) FROM {new})"
    if from_access_log and run.source in (RunSource.RUN, RunSource.CEILING, RunSource.GRID, RunSource.RECORD):
        logged = staged if tally.ids_are_unique else _with_unique_ids(db, staged)
        return _keep_other_traffic(db, run, logged) - replaced
    columns = ", ".join(COLUMNS)
    added = db.value(f"INSERT INTO requests (run_id, {columns}) SELECT ?, {columns} FROM {new}", run.run_id)
    return int(added) - replaced


def _with_unique_ids(db: Db, staged: str) -> str:
    """Rows that share an id are all kept: the later ones get a number."""
    if not db.value(f"SELECT count(*) - count(DISTINCT hash(request_id)) FROM {staged}"):
        return staged
    return f"""(SELECT * REPLACE (if(nth = 1, request_id, request_id || '~' || nth) AS request_id) FROM (
        SELECT *, row_number() OVER (PARTITION BY request_id ORDER BY sent_at, latency_ms, log_key) AS nth
        FROM {staged}))"""


def _keep_other_traffic(db: Db, run: Run, staged: str) -> int:
    """A run that has its own rows keeps its figures. What else the proxy sent meanwhile goes in a table of its own."""
    in_run, columns = f"run_id = {quote(run.run_id)}", ", ".join(COLUMNS)
    during = f"epoch(sent_at) BETWEEN {run.began_s} AND {run.ended_at or LATEST_S}"
    logged = f"(FROM {staged} ANTI JOIN (FROM requests WHERE {in_run}) USING (request_id) WHERE {during})"
    ours = f"(FROM (FROM requests WHERE {in_run}) ANTI JOIN {staged} USING (request_id))"
    db.execute(f"CREATE OR REPLACE TEMP TABLE _alike AS {_alike(ours, logged)}")
    db.execute(
        f"""UPDATE requests SET backend = a.backend FROM _alike a
            WHERE {in_run} AND request_id = our_id AND requests.backend IS NULL"""
    )
    db.execute(
        f"""DELETE FROM other_requests WHERE {in_run} AND outcome IS NULL
            AND request_id IN (SELECT request_id FROM {logged})"""
    )
    # As in a run of logs, the timed row of a request takes the place of the combined log's.
    replaced = db.value(
        f"""DELETE FROM other_requests WHERE {in_run} AND latency_ms IS NULL
            AND log_key IN (SELECT log_key FROM {logged} WHERE latency_ms IS NOT NULL)"""
    )
    added = db.value(
        f"""INSERT INTO other_requests (run_id, {columns}) SELECT ?, {columns} FROM {logged}
            WHERE request_id NOT IN (SELECT logged_id FROM _alike)
                AND log_key NOT IN (SELECT log_key FROM other_requests WHERE {in_run} AND log_key NOT NULL)""",
        run.run_id,
    )
    db.execute("DROP TABLE _alike")
    return int(added - replaced)


def _alike(ours: str, logged: str) -> str:
    """Pairs each of our rows with the logged row nearest to it in its times, for a log that lacks our ids."""
    apart_ms = "abs(r.latency_ms - n.latency_ms)"
    timed = f"""SELECT r.request_id AS our_id, arg_min((n.request_id, n.backend), {_APART_S} + {apart_ms} / 1000) AS it
        FROM (SELECT *, {second_of("sent_at")} + unnest(range(-{_ALIKE_SENT_S}, {_ALIKE_SENT_S} + 1)) AS second
              FROM {ours}) r
        JOIN {logged} n ON second = {second_of("n.sent_at")} AND {apart_ms} < {_ALIKE_LATENCY_MS} GROUP BY our_id"""
    # A log without times has only the second in which each request ended, so those of one second are paired in turn.
    in_turn = f"""SELECT *, ({LAST_SEEN_US}) // 1000000 AS second,
        row_number() OVER (PARTITION BY second ORDER BY request_id) AS nth FROM"""
    untimed = f"""SELECT r.request_id, n.request_id, NULL FROM ({in_turn} {ours}) r
        JOIN ({in_turn} {logged} WHERE latency_ms IS NULL) n USING (second, nth)"""
    return f"SELECT our_id, it[1] AS logged_id, it[2] AS backend FROM ({timed}) UNION ALL {untimed}"
