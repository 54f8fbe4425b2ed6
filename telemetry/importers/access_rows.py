"""Turns an access log's entries into requests, a batch at a time.

Entries collect in one temporary table, whether DuckDB read them (`bulk.py`) or a parser did. Each batch then goes
through these steps:

1. Python works out what SQL cannot, such as a visitor's hash, once for each distinct value.
2. Entries that are not POSTs to an inference path are dropped.
3. Each entry gets a `log_key`: a salted hash of its fields, and of how many equal entries came before it.
4. One query joins the entries to those values and keys, and decides each request's outcome.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from telemetry.importers.access_log import BAD_GATEWAY, AccessEntry, is_inference, visitor_at, whole_number_sql
from telemetry.importers.log_format import LogFile
from telemetry.importers.staging import BATCH_ROWS, CLIENT_CLOSED, ParsedRecord
from telemetry.privacy import MOST_CLIENT_CHARS
from telemetry.records import NO_LIVE_UPSTREAMS, LogRole
from telemetry.sql import quote
from telemetry.store.db import Db
from telemetry.wire.apis import api_ending
from telemetry.wire.upstreams import backend_of

ENTRIES, HELD_TEXT = "_entries", "_text"
ENTRY_COLUMNS = dict.fromkeys(AccessEntry.__struct_fields__, "VARCHAR") | {
    **dict.fromkeys(("ended_s", "duration_s", "header_s"), "DOUBLE"),
    **dict.fromkeys(("status", "request_bytes", "line"), "BIGINT"),
}
# To bound memory, the counts of equal entries are dropped this often in the log's time, except the last ten seconds'.
_DROP_COUNTS_EVERY_S = 60
_NOT_INFERENCE = "-"  # in place of an API's name
_ADDRESS = "coalesce(nullif(split_part(forwarded_for, ',', 1), ''), client_address, '')"


def _api_name(path: str) -> str | None:
    if not is_inference(path):
        return _NOT_INFERENCE
    api = api_ending(path.partition("?")[0])
    return api.name if api else None


def hold_text(db: Db, text: str) -> None:
    """Puts the text in a table of one row. Given as a parameter, the planner would split it, many times more slowly."""
    db.execute(f"CREATE OR REPLACE TEMP TABLE {HELD_TEXT} AS SELECT ?::VARCHAR AS text", text)


class AccessRows:
    """Stages the requests of one file."""

    def __init__(self, db: Db, file: LogFile) -> None:
        self._db, self._file, options = db, file, file.options
        self._waiting: list[AccessEntry] = []
        self._repeats: dict[str, int] = {}
        self._counts_dropped_at_s = 0
        self._last_key = ""
        self._has_rows = False
        # Set by `bulk.py`, which stages each block whole, since equal entries must be counted in the file's order.
        self.is_in_a_block = False
        self.last_request_id: str | None = None
        # For each column that Python works out: the SQL for its input, and the function of that input.
        self._lookups: dict[str, tuple[str, Callable[[str], str | None]]] = {
            "visitor": (_ADDRESS, lambda address: visitor_at(address, options) if address else None),
            "client": ("user_agent", self._client),
            "replica": ("upstreams", backend_of),
            "api": ("path", _api_name),
        }
        shape = ", ".join(f"{name} {kind}" for name, kind in ENTRY_COLUMNS.items())
        db.execute(f"CREATE OR REPLACE TEMP TABLE {ENTRIES} (run_id VARCHAR, {shape})")
        db.execute("CREATE OR REPLACE TEMP TABLE _lookups (run_id VARCHAR, written VARCHAR, meant VARCHAR)")

    def _client(self, user_agent: str) -> str | None:
        return None if user_agent in ("", "-") else self._file.options.pseudonyms.name(user_agent[:MOST_CLIENT_CHARS])

    def without_entries(self, records: Iterable[ParsedRecord | AccessEntry]) -> Iterator[ParsedRecord]:
        """Stages the access entries among the records, and yields the other records."""
        for record in records:
            if not isinstance(record, AccessEntry):
                yield record
                continue
            self._waiting.append(record)
            if len(self._waiting) >= BATCH_ROWS and not self.is_in_a_block:
                self.stage()
        self.stage()

    def add_to_staged_requests(self) -> None:
        """Call it once all is staged. The rows were kept in a narrow table, since most columns would be empty."""
        requests, logged, others = map(self._file.tally.staged, ("requests", "logged", "others"))
        if self._has_rows:
            self._db.execute(f"ALTER TABLE {requests} RENAME TO {others}")
            self._db.execute(f"CREATE TEMP VIEW {requests} AS FROM {others} UNION ALL BY NAME FROM {logged}")

    def stage(self) -> None:
        db, tally = self._db, self._file.tally
        db.insert(ENTRIES, "", self._waiting)
        self._waiting = []
        if not db.exists(f"FROM {ENTRIES}"):
            return
        self._look_up()
        is_other_path = f"path IN (SELECT written FROM _lookups WHERE run_id = 'api' AND meant = '{_NOT_INFERENCE}')"
        tally.passed_over += db.value(f"DELETE FROM {ENTRIES} WHERE method NOT IN ('POST', '') OR {is_other_path}")
        if keys := self._keys():
            hold_text(db, " ".join(keys))
            verb = "INSERT INTO {}" if self._has_rows else "CREATE TEMP TABLE {} AS"
            db.execute(f"{verb.format(tally.staged('logged'))} {self._requests_sql(tally.known_lines)}")
            self._has_rows = True
            own_id, times = db.values(f"SELECT request_id, exact_times FROM {ENTRIES} ORDER BY line DESC LIMIT 1")
            self.last_request_id = own_id or f"{self._last_key}-{times}"
        tally.rows += len(keys)
        db.execute(f"CREATE OR REPLACE TEMP TABLE {ENTRIES} AS FROM {ENTRIES} LIMIT 0")
        self._file.options.progress(f"{Path(tally.file).name}: {tally.rows:,} rows")

    def _look_up(self) -> None:
        for name, (sql, meaning) in self._lookups.items():
            new = f"SELECT DISTINCT {sql} FROM {ENTRIES} EXCEPT SELECT written FROM _lookups WHERE run_id = '{name}'"
            self._db.insert("_lookups", name, [{"written": it, "meant": meaning(it)} for (it,) in self._db.tuples(new)])

    def _keys(self) -> list[str]:
        """Each entry's `log_key`, in the table's order. It is made of only the fields that the barest log has.

        A richer log therefore gives the same key for the same request. Stores hold these keys, so the recipe must
        never change. It runs in Python because DuckDB has no BLAKE2.
        """
        fields = "coalesce(client_address, 'None'), method, status, coalesce(body_bytes, 'None'), path"
        columns = self._db.arrays(
            f"SELECT line, trunc(ended_s)::BIGINT AS second, concat_ws(' ', second, {fields}) AS mark FROM {ENTRIES}"
        )
        order = columns["line"].argsort()
        keys, repeats, dropped_at_s = [""] * len(order), self._repeats, self._counts_dropped_at_s
        salted, blake2b = self._file.options.pseudonyms.log_key, hashlib.blake2b
        in_order = order.tolist(), columns["second"][order].tolist(), columns["mark"][order].tolist()
        for place, second, mark in zip(*in_order, strict=True):
            if abs(second - dropped_at_s) > _DROP_COUNTS_EVERY_S:
                dropped_at_s = second
                these_ten_seconds = str(second)[:-1]  # every mark starts with its Unix second
                repeats = {seen: count for seen, count in repeats.items() if seen.startswith(these_ten_seconds)}
            nth = repeats[mark] = repeats.get(mark, 0) + 1
            keys[place] = salted(blake2b(f"{mark} {nth}".encode(), digest_size=8).hexdigest())
        self._repeats, self._counts_dropped_at_s = repeats, dropped_at_s
        self._last_key = keys[order[-1]] if keys else self._last_key
        return keys

    def _requests_sql(self, known_lines: int) -> str:
        meanings = "".join(
            f" LEFT JOIN (SELECT written AS _{name}, meant AS {name} FROM _lookups WHERE run_id = '{name}') "
            f"ON _{name} = {sql}"
            for name, (sql, _) in self._lookups.items()
        )
        keyed = f"{ENTRIES} POSITIONAL JOIN (SELECT unnest(string_split(text, ' ')) AS log_key FROM {HELD_TEXT})"
        # A stream's headers go out before its first token, so a 200 says nothing of whether any came.
        client_left = f"status = {CLIENT_CLOSED} OR (status = 200 AND body IS NOT DISTINCT FROM 0)"
        was_turned_away = f"status = {BAD_GATEWAY} AND upstreams != ''"
        error = f"""CASE WHEN {was_turned_away} AND replica IS NULL THEN {quote(NO_LIVE_UPSTREAMS)}
            WHEN status = {CLIENT_CLOSED} THEN 'the client closed the connection'
            WHEN client_left THEN 'the body never came' WHEN status >= 300 THEN 'HTTP ' || status END"""
        return f"""SELECT '' AS run_id, 'request' AS kind, {quote(LogRole.PROXY_ACCESS)} AS log_role, log_key,
                if(request_id != '', request_id, log_key || '-' || exact_times) AS request_id,
                make_timestamptz(round_even((ended_s - coalesce(duration_s, 0)) * 1e6, 0)::BIGINT) AS sent_at,
                coalesce(outcome, CASE WHEN client_left THEN 'cancelled' WHEN status BETWEEN 200 AND 299 THEN 'ok'
                    ELSE 'http_error' END) AS outcome,
                status AS http_status, coalesce(error, {error}) AS error,
                if(status = {BAD_GATEWAY}, NULL, coalesce(backend, replica)) AS backend,
                if(contains(upstreams, ', ') OR ({was_turned_away}), upstreams, NULL) AS attempts,
                round(duration_s * 1000, 3) AS latency_ms, round(header_s * 1000, 3) AS header_ms,
                visitor, client, api, request_bytes, body AS body_bytes
            FROM (SELECT *, {whole_number_sql("body_bytes")} AS body, {client_left} AS client_left FROM {keyed})
            {meanings} WHERE line > {known_lines}"""
