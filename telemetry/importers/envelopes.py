"""What Docker, Kubernetes and the journal wrap around each line that a program writes.

A file has one kind of envelope or none. A line that lacks it, such as the rest of a long message, is passed on bare.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from telemetry.files.text import MAX_LINE_BYTES
from telemetry.importers.lines import Line, json_object
from telemetry.sql import json_fields, plain_pattern

NumberedLines = Iterator[tuple[int, Line]]
# Lines of our own making, on each side of a place where the journal goes on in a new boot.
BOOT_MARK, LAST_SEEN, BOOTED = "boot mark", "last seen", "booted"

COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ISO = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)"
# Compose's `web-1 | `, or kubectl's `[pod/web/nginx] `, and then the time that -t adds.
_CONTAINER = re.compile(rf"(?:([\w.@-]++) ++\|(?: |$)|\[pod/([^/\]]++)[^\]]*+\] )?(?:({_ISO})(?: |$))?")
_CRI = re.compile(rf"({_ISO}) (stdout|stderr) ([FP])(?: |$)")
_JOURNAL_TIME = (
    rf"{_ISO}|[A-Z][a-z]{{2}} +\d\d? \d\d:\d\d:\d\d(?:\.\d+)?|\d{{10}}\.\d{{6}}"
    r"|[A-Z][a-z]{2} \d{4}-\d\d-\d\d \d\d:\d\d:\d\d (?:[A-Z]+|[+-]\d+)"
)
_JOURNAL_TEXT = re.compile(rf"(?:<\d+>)?({_JOURNAL_TIME}) (?:([\w.-]++) )?([\w./@()-]++)(?:\[\d+\])?:(?: |$)")
_SYSLOG_5424 = re.compile(rf"<\d+>1 ({_ISO}) (\S++) (\S++) \S++ \S++ - ")
# dmesg -T, or --time-format iso, and with or without -x
_DMESG = re.compile(
    r"(?:\w+ *:\w+ *: )?(?:\[[A-Z][a-z]{2} ([A-Z][a-z]{2}) +(\d\d?) (\d\d:\d\d:\d\d) (\d{4})\]"
    r"|(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d,\d{6}[+-]\d\d:?\d\d)) "
)
_LEFT_OUT = "the journal left out a message of over 4,096 bytes; give journalctl --all"
_NEW_BOOT = re.compile(r"-- (Boot \w+|Reboot) --|\[[ \d.]+\] Linux version \d|Linux version \d")


class Envelope(NamedTuple):
    unwrap: Callable[[Iterable[tuple[int, str]]], NumberedLines]
    # The same in SQL, for a usual line: from `raw`, its `text`, its `stamp`, and its `origin`, a host or a boot.
    sql: str
    needs_earlier_lines: bool = False  # because it joins the pieces of a line, or notices a new boot


def _line(text: str, stamp: str = "", host: str = "", program: str = "") -> Line:
    text = _uncoloured(text).strip()
    return Line(text, json_object(text), stamp, host, program)


def _uncoloured(text: str) -> str:
    return COLOUR.sub("", text) if "\x1b" in text else text


def bare(rows: Iterable[tuple[int, str]]) -> NumberedLines:
    return ((number, _line(text)) for number, text in rows)


def _container(rows: Iterable[tuple[int, str]]) -> NumberedLines:
    for number, text in rows:
        found = _CONTAINER.match(text := _uncoloured(text))
        assert found  # each part is optional
        service, pod, stamp = found.groups("")
        yield number, _line(text[found.end() :], stamp, program=service or pod)


def _dmesg(rows: Iterable[tuple[int, str]]) -> NumberedLines:
    for number, text in rows:
        if found := _DMESG.match(text := _uncoloured(text)):
            month, day, clock, year, iso_stamp = found.groups()
            stamp = iso_stamp or f"{day} {month} {year} {clock}"
            yield number, _line(text[found.end() :], stamp, program="kernel")
        else:
            yield number, _line(text)


class _Pieces:
    """A runtime cuts a long line into pieces, between which the other stream may write."""

    def __init__(self) -> None:
        self._begun: dict[str, str] = {}

    def whole(self, stream: str, piece: str, is_last: bool) -> str | None:
        text = self._begun.pop(stream, "") + piece
        if is_last or len(text) > MAX_LINE_BYTES:
            return text
        self._begun[stream] = text
        return None

    def rest(self, number: int) -> NumberedLines:
        return bare((number, text) for text in self._begun.values())


def _docker_json(rows: Iterable[tuple[int, str]]) -> NumberedLines:
    pieces, number = _Pieces(), 0
    for number, text in rows:
        entry = json_object(text)
        if not isinstance(piece := entry.get("log"), str):
            yield number, Line(text, entry)
        elif (whole := pieces.whole(str(entry.get("stream")), piece, piece.endswith("\n"))) is not None:
            yield number, _line(whole, str(entry.get("time", "")))
    yield from pieces.rest(number)


def _cri(rows: Iterable[tuple[int, str]]) -> NumberedLines:
    pieces, number = _Pieces(), 0
    for number, text in rows:
        if not (found := _CRI.match(text)):
            yield number, _line(text)
        elif (whole := pieces.whole(found[2], text[found.end() :], found[3] == "F")) is not None:
            yield number, _line(whole, found[1])
    yield from pieces.rest(number)


def _journal_text(rows: Iterable[tuple[int, str]]) -> NumberedLines:
    last_of_host: dict[str, Line] = {}
    is_new_boot = False
    for number, text in rows:
        if not (found := _JOURNAL_TEXT.match(text) or _SYSLOG_5424.match(text)):
            is_new_boot |= bool(_NEW_BOOT.fullmatch(text))
            yield number, _line(text)
            continue
        line = _line(text[found.end() :], found[1], found[2] or "", found[3])
        last = last_of_host.get(line.host)
        # A syslog file has no mark, but the kernel opens each boot with its version.
        is_new_boot |= line.program == "kernel" and bool(_NEW_BOOT.match(line.text))
        if is_new_boot and last:
            yield from _boot_marks(number, last, line)
        last_of_host[line.host], is_new_boot = line, False
        yield number, line


def _journal_json(rows: Iterable[tuple[int, str]]) -> NumberedLines:
    last_of_host: dict[str, Line] = {}
    for number, text in rows:
        entry = json_object(text)
        if "__REALTIME_TIMESTAMP" not in entry:
            yield number, Line(text, entry)
            continue
        host = str(entry.get("_HOSTNAME", ""))
        line = _line(_message(entry), str(entry["__REALTIME_TIMESTAMP"]), host, _program(entry))
        line.journal = entry
        if entry.get("MESSAGE", "") is None:
            line.problem = _LEFT_OUT
        if (last := last_of_host.get(host)) and last.journal.get("_BOOT_ID") != entry.get("_BOOT_ID"):
            yield from _boot_marks(number, last, line)
        last_of_host[host] = line
        yield number, line


def _message(entry: dict[str, Any]) -> str:
    """The journal writes a message with colours in it as an array of bytes."""
    message = entry.get("MESSAGE")
    if isinstance(message, list) and all(isinstance(byte, int) and 0 <= byte <= 0xFF for byte in message):
        return bytes(message).decode(errors="replace")
    return message if isinstance(message, str) else ""


def _program(entry: dict[str, Any]) -> str:
    if "UNIT" in entry or "USER_UNIT" in entry or entry.get("_PID") == "1":
        return "systemd"
    if entry.get("_TRANSPORT") == "kernel":
        return "kernel"
    name = entry.get("CONTAINER_NAME") or entry.get("_SYSTEMD_UNIT") or entry.get("SYSLOG_IDENTIFIER") or ""
    return str(name).removesuffix(".service")


def _boot_marks(number: int, last: Line, first: Line) -> NumberedLines:
    for text, beside in ((LAST_SEEN, last), (BOOTED, first)):
        yield number, Line(text, stamp=beside.stamp, host=beside.host, program=BOOT_MARK)


def _prefix_sql(prefix: str, stamp: str, origin: str = "''", may_lack_it: bool = False) -> str:
    """`Envelope.sql` for a prefix that matches a pattern. The groups are taken out, which makes it far faster."""
    text = "raw[length(prefix) + 1 :]" if may_lack_it else "if(prefix = '', NULL, raw[length(prefix) + 1 :])"
    return f"""regexp_extract(raw, {plain_pattern(f"^(?:{prefix})")}) AS prefix, {text} AS text,
        regexp_extract(prefix, {plain_pattern(stamp)}) AS stamp, {origin} AS origin"""


BARE = Envelope(bare, "raw AS text, '' AS stamp, '' AS origin")
_JOURNAL_KEYS = ("MESSAGE", "__REALTIME_TIMESTAMP", "_HOSTNAME", "_BOOT_ID")
_ENVELOPES = (
    Envelope(
        _journal_json,
        f"""{json_fields("raw", dict.fromkeys(_JOURNAL_KEYS, "VARCHAR"))} AS j, j['__REALTIME_TIMESTAMP'] AS stamp,
            if(stamp NOT NULL, j['MESSAGE'], NULL) AS text, concat(j['_HOSTNAME'], j['_BOOT_ID']) AS origin""",
        needs_earlier_lines=True,
    ),
    Envelope(
        _docker_json,
        f"""{json_fields("raw", {"log": "VARCHAR", "time": "VARCHAR"})} AS j, coalesce(j['time'], '') AS stamp,
            if(ends_with(j['log'], chr(10)), rtrim(j['log'], chr(13) || chr(10)), NULL) AS text, '' AS origin""",
        needs_earlier_lines=True,
    ),
    Envelope(_cri, _prefix_sql(rf"{_ISO} std(?:out|err) F ", _ISO), needs_earlier_lines=True),
    Envelope(
        _journal_text,
        _prefix_sql(f"{_JOURNAL_TEXT.pattern}|{_SYSLOG_5424.pattern}", _JOURNAL_TIME, "split_part(prefix, ' ', -3)"),
        needs_earlier_lines=True,
    ),
    Envelope(_dmesg, "NULL::VARCHAR AS text, '' AS stamp, '' AS origin"),
    Envelope(_container, _prefix_sql(_CONTAINER.pattern, _ISO, may_lack_it=True)),
)


def likely_envelopes(rows: Sequence[tuple[int, str]]) -> list[Envelope]:
    """The envelopes that fit these first lines. One may fit by chance: a list of events also starts with times."""

    def fits(envelope: Envelope) -> bool:
        # A stack trace can outnumber the lines that have an envelope, so a tenth is enough.
        return 10 * sum(bool(line.stamp or line.program) for _, line in envelope.unwrap(rows)) >= len(rows)

    return list(filter(fits, _ENVELOPES))
