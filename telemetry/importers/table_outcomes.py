"""How a request ended, for a table that has no `outcome` of ours but says so in its own way.

A row is ok only if none of its status, its flags and its error says otherwise.
"""

import re
from typing import NamedTuple

from telemetry.files import tables
from telemetry.importers.staging import CLIENT_CLOSED, ImportTally
from telemetry.records import Outcome
from telemetry.sql import is_one_of, quote
from telemetry.store.db import Db

STATUS_COLUMNS = ("status", "status_code", "succeeded", "failed")  # --map can name them, though none is stored
_MOST_STATUSES = 1000  # a column with more kinds of value is no status
_CODE = re.compile(r"(?:http[ /]?(?:\d\.\d )?)?([1-9]\d\d)(?:[.,]0+)?(?:[ :].*)?")
_NO_REPLY = re.compile(r"-1|0+(\.0+)?")  # what clients write where no status came
_YES = ("true", "t", "yes", "y", "1", "1.0")
_NO = ("false", "f", "no", "n", "0", "0.0")
_NO_ERROR = (*tables.NULLS, *_NO, "ok", "success", "no error", "nil", "<nil>", "{}", "[]")
_TIMEOUT = "time[d _-]*out|deadline"
_NO_CONNECTION = "connect ?_?error|refused|unreachable|(not|to) connect"
_WORDS = {
    Outcome.OK: r"^(ok|okay|success(ful)?|succeeded|complete(d)?|done|finished|pass(ed)?|true|good)$",
    Outcome.TIMEOUT: _TIMEOUT,
    Outcome.CONNECT_ERROR: _NO_CONNECTION,
    Outcome.CANCELLED: r"^(client[ _-]?)?(cancell?ed|closed)$",
    Outcome.HTTP_ERROR: r"fail|err|exception|reject|limit|throttl|denied|unavailable|overload|^(false|ko|nok)$",
}


class Status(NamedTuple):
    outcome: Outcome
    code: int | None = None


class OutcomeSql(NamedTuple):
    outcome: str
    http_status: str


def outcome_of_word(word: str) -> Outcome | None:
    if (plain := re.sub("[ -]", "_", word.lower())) in tuple(Outcome):
        return Outcome(plain)
    return next((outcome for outcome, words in _WORDS.items() if re.search(words, word.lower())), None)


def _read(column: str, text: str) -> Status | None:
    if column in ("succeeded", "failed") and text in (*_YES, *_NO):
        is_ok = text in (_YES if column == "succeeded" else _NO)
        return Status(Outcome.OK if is_ok else Outcome.HTTP_ERROR)
    if code := _CODE.fullmatch(text):
        return Status(Outcome.OK, int(code[1]))  # the code is judged later, as an `http_status` is
    return Status(outcome) if (outcome := outcome_of_word(text)) else None


def _statuses(db: Db, cells: str, column: str, written: str, tally: ImportTally) -> dict[str, Status]:
    """What each value in a column means. Empty if the column is not a status after all."""
    counts = dict(
        db.tuples(
            f"""SELECT lower(trim({column})) AS text, count(*) FROM {cells} WHERE NOT {is_one_of("text", tables.NULLS)}
                GROUP BY ALL ORDER BY 2 DESC, 1 LIMIT {_MOST_STATUSES + 1}"""
        )
    )
    known = {text: status for text in counts if (status := _read(column, text))}
    if any(status.code for status in known.values()):
        known |= {text: Status(Outcome.CONNECT_ERROR) for text in counts if _NO_REPLY.fullmatch(text)}
    unknown = [text for text in counts if text not in known]
    unknown_rows = sum(counts[text] for text in unknown)
    has_successes = any(status.outcome is Outcome.OK for status in known.values())
    is_mostly_unknown = 2 * unknown_rows > sum(counts.values())
    if len(counts) > _MOST_STATUSES or (is_mostly_unknown and not has_successes):
        del tally.used_columns[written]
        tally.ignored_columns.append(written)
        return {}
    if unknown:
        shown = ", ".join(f"'{text[:40]}'" for text in unknown[:5])
        tally.warnings.append(f"{unknown_rows:,} rows count as failed, since their {written} is no success: {shown}.")
    return known | dict.fromkeys(unknown, Status(Outcome.HTTP_ERROR))


def _lookup(column: str, values: dict[str, object]) -> str:
    cases = " ".join(f"WHEN {quote(text)} THEN {quote(value)}" for text, value in values.items() if value)
    return f"(CASE lower(trim({column})) {cases} END)" if cases else "NULL"


def outcome_sql(db: Db, cells: str, written: dict[str, str], tally: ImportTally) -> OutcomeSql:
    """For the rows of `cells`, whose columns are the keys of `written`."""
    column = {name: name if name in written else "NULL" for name in ("outcome", "error", "http_status")}
    codes, said = [], []  # for each status column, SQL for the HTTP code and for the outcome that it gives in words
    for name in STATUS_COLUMNS:
        if name in written:
            statuses = _statuses(db, cells, name, written[name], tally).items()
            codes.append(_lookup(name, {text: status.code for text, status in statuses}) + "::BIGINT")
            said.append(_lookup(name, {text: status.outcome for text, status in statuses if not status.code}))
    code = f"coalesce({', '.join([column['http_status'], *codes])})"
    failures = [f"nullif({outcome}, {quote(Outcome.OK)})" for outcome in said]
    said_failure = f"coalesce({', '.join(['NULL', *failures])})"
    error = f"lower(trim({column['error']}::VARCHAR))"
    has_error = f"NOT {is_one_of(error, _NO_ERROR)}"
    # Where the replies that came have a code, a row without one had no reply.
    never_answered = "false"
    if db.exists(f"FROM {cells} WHERE {code} BETWEEN 200 AND 299"):
        signs_of_a_reply = [*said, *(f"nullif({name}, 0)" for name in ("output_tokens", "ttft_ms") if name in written)]
        never_answered = " AND ".join(f"{sign} IS NULL" for sign in (code, *signs_of_a_reply))
    return OutcomeSql(
        f"""coalesce({column["outcome"]}::VARCHAR, CASE
            WHEN {code} = {CLIENT_CLOSED} THEN 'cancelled'
            WHEN {code} >= 300 THEN 'http_error'
            WHEN {said_failure} != 'http_error' THEN {said_failure}
            WHEN regexp_matches({error}, {quote(_TIMEOUT)}) THEN 'timeout'
            WHEN {code} >= 100 THEN if({has_error} OR {said_failure} NOT NULL, 'stream_error', 'ok')
            WHEN {code} = 0 OR {never_answered} OR regexp_matches({error}, {quote(_NO_CONNECTION)}) THEN 'connect_error'
            WHEN {has_error} OR {said_failure} NOT NULL THEN 'http_error'
            ELSE 'ok' END)""",
        code,
    )
