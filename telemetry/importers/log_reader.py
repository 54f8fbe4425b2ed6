"""Reading a log whose lines may be of several formats, with chatter between them.

Each line goes to the first parser that takes it. One that none takes is chatter only where chatter is to be expected,
and never if it looks like a request: no request is dropped without being counted as bad.
"""

import re
from collections.abc import Iterator, Sequence

from telemetry.errors import AmbiguousDate, UnreadableFile
from telemetry.importers.access_log import AccessEntry
from telemetry.importers.envelopes import NumberedLines
from telemetry.importers.lines import Line
from telemetry.importers.log_format import LineParser, LogFile, LogFormat
from telemetry.importers.staging import SHOWN_BAD_ROWS, ParsedRecord
from telemetry.records import Event, LogRole, Request, Sample
from telemetry.results import BadRow

_UNREADABLE = (ValueError, RecursionError, OverflowError)
_LIKE_AN_ACCESS_LINE = re.compile(r'\[\d\d/\w{3}/\d{4}:|^\{"')
_LIKE_A_REQUEST = re.compile(r"\bPOST\b.{0,12}/|\[\d\d/\w{3}/\d{4}:")
# A container's start-up scripts, and a Kubernetes controller
_KNOWN_CHATTER = re.compile(r"(/docker-entrypoint|\d\d-[\w-]+)\.sh: |[IWEF]\d{4} \d\d:\d\d:\d\d\.|-- .* --$")
_LOOKED_AT_CHARS = 2000
_HAVE_A_ROLE = (Request, Event, Sample)


class _UnknownFormat(ValueError):
    """No parser took the line."""


class LogReader:
    def __init__(self, formats: Sequence[LogFormat], file: LogFile, is_wrapped: bool = False) -> None:
        self._formats, self._file, self._is_wrapped = formats, file, is_wrapped
        self._parsers: list[tuple[LogFormat, LineParser]] = []
        self.ends_in_an_open_entry = False  # the last line is an access entry, and has no newline
        self._unknown_lines = 0
        self._first_unknown: list[BadRow] = []

    @property
    def found(self) -> list[LogFormat]:
        return list(dict.fromkeys(log for log, _ in self._parsers))

    def records(self, lines: NumberedLines, last_line_open: bool) -> Iterator[ParsedRecord | AccessEntry]:
        tally, record = self._file.tally, None
        failed: tuple[int, Line, Exception] | None = None  # rejected only once a line follows: the last may be torn
        for number, line in lines:
            if failed:
                self._reject(*failed)
            try:
                failed, record = None, self._parse(line)
            except (*_UNREADABLE, UnreadableFile) as error:
                failed, record = (number, line, error), None
            if isinstance(record, AccessEntry):
                record.line = number
                yield record
            elif record and number > tally.known_lines:
                yield record
            elif record:
                tally.rows += 1
            elif not failed:
                tally.passed_over += 1
        if failed and last_line_open and not isinstance(failed[2], AmbiguousDate | UnreadableFile):
            tally.torn_last_line = True
        elif failed:
            self._reject(*failed)
        if last_line_open and isinstance(record, Request):
            tally.last_request_id = record.request_id
        self.ends_in_an_open_entry = last_line_open and isinstance(record, AccessEntry)
        self._count_unknown_lines()

    def _parse(self, line: Line) -> ParsedRecord | AccessEntry | None:
        if line.problem:
            raise ValueError(line.problem)
        if not (line.text or line.fields):
            return None
        errors: dict[LogFormat, Exception] = {}
        for log, parse in self._parsers:
            try:
                return _with_role(parse(line), log)
            except AmbiguousDate:
                raise
            except _UNREADABLE as error:
                errors[log] = error
        for log in self._formats:
            if new_parser := log.parser_for(line, self._file):
                # A format that is in use gets a second parser only if that works, as when nginx is reconfigured.
                if log not in errors:
                    self._add(log, new_parser)
                record = _with_role(new_parser(line), log)
                if log in errors:
                    self._add(log, new_parser)
                return record
        raise _UnknownFormat(list(errors.values())[-1] if errors else "the line is in no format that tidegauge knows")

    def _add(self, log: LogFormat, parser: LineParser) -> None:
        self._parsers = sorted([*self._parsers, (log, parser)], key=lambda pair: self._formats.index(pair[0]))

    def _reject(self, number: int, line: Line, error: Exception) -> None:
        if not isinstance(error, _UnknownFormat) or _may_be_a_request(line):
            has_access_lines = any(log.role is LogRole.PROXY_ACCESS for log in self.found)
            may_be_the_proxys = has_access_lines and _LIKE_AN_ACCESS_LINE.search(line.text[:_LOOKED_AT_CHARS])
            if isinstance(error, _UnknownFormat) and not may_be_the_proxys:
                self._file.tally.foreign += 1
            self._file.tally.reject(number, error)
        elif _KNOWN_CHATTER.match(line.text[:_LOOKED_AT_CHARS]):
            self._file.tally.passed_over += 1
        else:
            self._unknown_lines += 1
            if len(self._first_unknown) < SHOWN_BAD_ROWS:
                self._first_unknown.append(BadRow(number, str(error)[:200]))

    def _count_unknown_lines(self) -> None:
        """They are chatter in a file that mixes programs' output, and bad rows in any other. Only its end tells."""
        tally = self._file.tally
        if self._is_wrapped or len(self.found) > 1 or any(log.is_chatty for log in self.found):
            tally.passed_over += self._unknown_lines
        else:
            tally.bad += self._unknown_lines
            tally.foreign += self._unknown_lines
            tally.bad_rows = sorted(tally.bad_rows + self._first_unknown, key=lambda row: row.line)[:SHOWN_BAD_ROWS]


def _may_be_a_request(line: Line) -> bool:
    is_broken_json = line.text.startswith('{"') and not line.fields
    return is_broken_json or bool(_LIKE_A_REQUEST.search(line.text[:_LOOKED_AT_CHARS]))


def _with_role(record: ParsedRecord | AccessEntry | None, log: LogFormat) -> ParsedRecord | AccessEntry | None:
    if isinstance(record, _HAVE_A_ROLE):
        record.log_role = log.role
    return record
