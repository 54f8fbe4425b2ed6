"""What one kind of log must say of itself. Each kind is a file in `formats/`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from telemetry.importers.staging import LineParser, Options
from telemetry.records import LogRole, ServerProtocol


@dataclass(frozen=True, kw_only=True)
class LogFormat:
    name: str  # as an import shows it
    role: LogRole
    # Given one of a file's first lines: a parser for the whole file if the line is its own, and otherwise None.
    parser_for: Callable[[str, Options], LineParser | None]
    protocol: ServerProtocol | None = None  # of the server, if a log of this kind implies one


def json_object(line: str) -> dict[str, Any]:
    """Empty for a line that is anything else."""
    try:
        return msgspec.json.decode(line, type=dict)
    except (ValueError, RecursionError):
        return {}
