"""One row of a request table, read carefully. The bulk reader sends here whatever it is unsure of."""

import re

import msgspec

from telemetry.errors import BadInput, suggestion
from telemetry.files import tables
from telemetry.files.times import TimeReader
from telemetry.records import Outcome, Request

COLUMNS = tuple(field.name for field in msgspec.structs.fields(Request))
# Columns in seconds that --map can name, and the column of ours that each fills.
IN_SECONDS = {"latency_s": "latency_ms", "ttft_s": "ttft_ms", "wait_s": "wait_ms"}
TIMES = ("sent_at", "ended_at")
WHOLE = (*(name for name in COLUMNS if name.endswith(("_tokens", "_bytes"))), "chunks", "http_status")
FRACTIONAL = (*(name for name in COLUMNS if name.endswith("_ms")), *IN_SECONDS)
KNOWN = (*COLUMNS, *IN_SECONDS, "ended_at")
# A client's own log of when each request started and ended.
_CLIENT_LOG = {"sent_at": "start", "ended_at": "end", "request_id": "rid", "http_status": "status"}
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
LARGEST_STATUS, LARGEST_VALUE = 999, 1e10


def parse_mapping(pairs: list[str]) -> dict[str, str]:
    mapping = {}
    for pair in (part for text in pairs for part in re.split(r",(?=\w+=)", text)):
        ours, _, theirs = (part.strip() for part in pair.partition("="))
        ours, theirs = (theirs, ours) if ours not in KNOWN and theirs in KNOWN else (ours, theirs)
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
            return found
    return None


class RowReader:
    def __init__(self, times: TimeReader, decimal_comma: bool) -> None:
        self._times, self._decimal_comma = times, decimal_comma
        self._seen: dict[str, str] = {}

    def read(self, cells: dict[str, str | None]) -> dict[str, object]:
        """The typed value of every cell that is not text. Raises ValueError."""
        values: dict[str, object] = {}
        for name, cell in cells.items():
            text = (cell or "").strip()
            if text.lower() in tables.NULLS:
                continue
            if name in TIMES:
                values[name] = self._times.read(text)
            elif name in WHOLE or name in FRACTIONAL:
                values[name] = self._number(text, name)
            elif name == "outcome":
                values[name] = re.sub("[ -]", "_", text.lower())
                if values[name] not in tuple(Outcome):
                    raise ValueError(f"'{text[:40]}' is not an outcome. {suggestion(text, Outcome)}")
            elif name == "tokens_estimated":
                if text.lower() not in _TRUTHS:
                    raise ValueError(f"tokens_estimated '{text[:40]}' is neither true nor false")
                values[name] = _TRUTHS[text.lower()]
        if "sent_at" not in values:
            raise ValueError("sent_at is empty")
        return values

    def _number(self, text: str, name: str) -> float:
        value = tables.read_number(text, name, name in WHOLE, self._decimal_comma)
        if value > (LARGEST_STATUS if name == "http_status" else LARGEST_VALUE):
            raise ValueError(f"{name} '{text}' is out of range")
        if name in FRACTIONAL and self._decimal_comma:
            self._seen.setdefault(
                "comma" if "," in text else "point" if re.fullmatch(tables.GROUPED, text) else "", text
            )
            if self._seen.keys() >= {"comma", "point"}:
                raise BadInput(
                    f"'{self._seen['point']}' could be a fraction or thousands, since the file also has "
                    f"'{self._seen['comma']}'. Save it without thousands marks."
                )
        return int(value) if name in WHOLE else value
