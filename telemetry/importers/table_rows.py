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
        ours, theirs = (theirs, ours) if ours not in _OWN and theirs in _OWN else (ours, theirs)
        if ours not in KNOWN or not theirs:
            raise BadInput(f"--map '{pair}': write OURS=THEIRS, as in sent_at=time. {suggestion(ours, KNOWN)}")
        mapping[ours] = theirs
    return mapping


def match_columns(names: list[str], mapping: dict[str, str]) -> dict[str, int] | None:
    """The position of each column that we know, if the two that are required are there."""
    plain = list(map(tables.plain_name, names))
    for aliases in (mapping, _CLIENT_LOG | mapping):
        taken = {tables.plain_name(theirs) for theirs in aliases.values()}
        wanted = {ours: tables.plain_name(aliases.get(ours, ours)) for ours in KNOWN}
        found = {o: plain.index(t) for o, t in wanted.items() if t in plain and (o in aliases or t not in taken)}
        if "sent_at" in found and found.keys() & {"latency_ms", "latency_s", "ended_at"}:
            for ours, others in _USUAL_NAMES.items():
                if free := [plain.index(n) for n in others if n in plain and plain.index(n) not in found.values()]:
                    found |= {} if ours in found or ours in mapping else {ours: free[0]}
            return found
    return None


def respelled(name: str, cell: str | None, times: TimeReader, decimal_comma: bool) -> str | None:
    """In the plain spelling that DuckDB types. Raises ValueError."""
    text = (cell or "").strip()
    if text.lower() in tables.NULLS:
        return None
    if name in TIMES:
        return iso(times.read(text))
    if name in WHOLE or name in FRACTIONAL:
        return repr(tables.read_number(text, name, name in WHOLE, decimal_comma))
    if name == "outcome" and not outcome_of_word(text):
        raise ValueError(f"'{text[:40]}' is not an outcome. {suggestion(text, Outcome)}")
    return outcome_of_word(text) if name == "outcome" else text
