"""A request table's columns, and the spellings of a cell that DuckDB cannot type by itself."""

import re

import msgspec

from telemetry.errors import BadInput, suggestion
from telemetry.files import tables
from telemetry.files.times import TimeReader
from telemetry.importers.table_outcomes import STATUS_COLUMNS, outcome_of_word
from telemetry.records import Outcome, Request
from telemetry.units import iso

COLUMNS = tuple(field.name for field in msgspec.structs.fields(Request))
# Columns in seconds that --map can name, and the column of ours that each fills.
IN_SECONDS = {"latency_s": "latency_ms", "ttft_s": "ttft_ms", "wait_s": "wait_ms"}
TIMES = ("sent_at", "ended_at")
WHOLE = (*(name for name in COLUMNS if name.endswith(("_tokens", "_bytes"))), "chunks", "http_status")
FRACTIONAL = (*(name for name in COLUMNS if name.endswith("_ms")), *IN_SECONDS)
_OWN = (*COLUMNS, *IN_SECONDS, "ended_at")
KNOWN = (*_OWN, *STATUS_COLUMNS)
# Other plain names for a column. The first that a table has is taken, if it lacks ours.
_USUAL_NAMES = {
    "status": ("result", "state", "requeststatus"),
    "status_code": ("httpstatuscode", "httpcode", "responsecode", "responsestatus", "responsestatuscode", "code"),
    "succeeded": ("success", "successful", "ok", "issuccess", "isok"),
    "failed": ("failure", "iserror", "haserror", "isfailed", "errored"),
    "error": ("errormessage", "errormsg", "err", "exception", "errortype", "failuremessage", "errors"),
    "prompt_tokens": ("inputtokens",),
    "output_tokens": ("completiontokens",),
}
# A client's own log of when each request started and ended.
_CLIENT_LOG = {"sent_at": "start", "ended_at": "end", "request_id": "rid"}


def parse_mapping(pairs: list[str]) -> dict[str, str]:
    mapping = {}
    for pair in (part for text in pairs for part in re.split(r",(?=\w+=)", text)):
        ours, _, theirs = (part.strip() for part in pair.partition("="))
        if ours not in _OWN and theirs in _OWN:  # it was written the other way round
            ours, theirs = theirs, ours
        if ours not in KNOWN or not theirs:
            raise BadInput(f"--map '{pair}': write OURS=THEIRS, as in sent_at=time. {suggestion(ours, KNOWN)}")
        mapping[ours] = theirs
    return mapping


def match_columns(names: list[str], mapping: dict[str, str]) -> dict[str, int] | None:
    """The position of each column that we know, if the two that are required are there."""
    plain = list(map(tables.plain_name, names))
    for aliases in (mapping, _CLIENT_LOG | mapping):
        found = _positions_by_name(plain, aliases)
        if "sent_at" in found and found.keys() & {"latency_ms", "latency_s", "ended_at"}:
            for ours, others in _USUAL_NAMES.items():
                if ours in found or ours in mapping:
                    continue
                positions = [plain.index(name) for name in others if name in plain]
                if free := [position for position in positions if position not in found.values()]:
                    found[ours] = free[0]
            return found
    return None


def _positions_by_name(plain: list[str], aliases: dict[str, str]) -> dict[str, int]:
    """A column that an alias names is not also taken for ours of the same name."""
    taken = {tables.plain_name(theirs) for theirs in aliases.values()}
    found = {}
    for ours in KNOWN:
        theirs = tables.plain_name(aliases.get(ours, ours))
        if theirs in plain and (ours in aliases or theirs not in taken):
            found[ours] = plain.index(theirs)
    return found


def respelled(name: str, cell: str | None, times: TimeReader, decimal_comma: bool) -> str | None:
    """In the plain spelling that DuckDB types. Raises ValueError."""
    text = (cell or "").strip()
    if text.lower() in tables.NULLS:
        return None
    if name in TIMES:
        return iso(times.read(text))
    if name in WHOLE or name in FRACTIONAL:
        return repr(tables.read_number(text, name, name in WHOLE, decimal_comma))
    if name != "outcome":
        return text
    if outcome := outcome_of_word(text):
        return outcome
    raise ValueError(f"'{text[:40]}' is not an outcome. {suggestion(text, Outcome)}")
