"""What one kind of log must say of itself. Each kind is a file in `formats/`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from telemetry.importers.lines import Line
from telemetry.importers.staging import ImportTally, Options, ParsedRecord
from telemetry.records import LogRole, ServerProtocol

if TYPE_CHECKING:
    from telemetry.importers.access_log import AccessEntry

# None passes a line over. ValueError says that it is bad, or else another format's.
LineParser = Callable[[Line], "ParsedRecord | AccessEntry | None"]


class Bulk(NamedTuple):
    """SQL that reads an access log's usual lines, just as its parser would. It has each line's `text` and `stamp`."""

    fields: str  # splits the line into a struct, which the other expressions read as `f`
    is_usual: str  # a line for which this is not true goes to the parser
    entry: dict[str, str]  # an expression for each field of an `AccessEntry` that the log has
    offset_s: str = "NULL"  # the offset of the line's zone, for other logs whose times have none
    assumes_zone: str = "false"  # whether the line's time had no zone


@dataclass
class LogFile:
    """What a parser knows of the file that it reads."""

    options: Options
    tally: ImportTally
    host: str  # what to call the replica or host whose log it is, where its lines do not say
    is_host_given: bool = False  # with --host, which overrides what the lines say
    opening: list[Line] = field(default_factory=list)  # its first lines, for what one line cannot tell

    def origin_of(self, line: Line) -> str:
        if self.is_host_given:
            return self.host
        return "/".join(filter(None, (line.host, line.program))) or self.host

    def warn(self, text: str) -> None:
        if text not in self.tally.warnings:
            self.tally.warnings.append(text)


@dataclass(frozen=True, kw_only=True, eq=False)
class LogFormat:
    name: str  # as an import shows it
    role: LogRole
    # A parser for the rest of the file if this line is its own, and otherwise None.
    parser_for: Callable[[Line, LogFile], LineParser | None]
    protocol: ServerProtocol | None = None  # of the server, if a log of this kind implies one
    is_chatty: bool = False  # its program also writes lines that have no form, so those are not bad
    # For a log that comes as CSV: whether these plain column names are its header.
    is_header: Callable[[list[str]], bool] | None = None
    # For an access log: SQL that reads the lines that are laid out like this one.
    bulk_for: Callable[[Line, LogFile], Bulk | None] = lambda _line, _file: None
