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

    fields: str  # a struct, which the rest know as `f`
    is_usual: str
    entry: dict[str, str]  # by the fields of an `AccessEntry`
    offset_s: str = "NULL"  # of its zone, to lend to other logs
    assumes_zone: str = "false"


@dataclass
class LogFile:
    """What a parser knows of the file that it reads."""

    options: Options
    tally: ImportTally
    host: str  # what to call the replica or host whose log it is, where its lines do not say
    is_host_given: bool = False  # and then it holds whatever they say
    opening: list[Line] = field(default_factory=list)  # for what one line cannot tell

    def origin_of(self, line: Line) -> str:
        return self.host if self.is_host_given else "/".join(filter(None, (line.host, line.program))) or self.host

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
    is_header: Callable[[list[str]], bool] | None = None  # for one that comes as CSV: given plain names
    bulk_for: Callable[[Line, LogFile], Bulk | None] = lambda _line, _file: None  # for lines like this one of its own
