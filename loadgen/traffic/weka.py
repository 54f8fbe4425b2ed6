"""WEKA's traces of coding agents: a JSON file for each session, with its subagents' requests inside it."""

import itertools
import re
from pathlib import Path
from typing import Annotated

import msgspec

from loadgen.traffic.sessions import Part, PauseCap, filled, opening_of
from loadgen.traffic.threads import Entry, TurnMaker
from loadgen.traffic.traces import Rows, TraceRow
from telemetry.errors import BadInput
from telemetry.files.text import open_text, read_small

MAX_FILE_BYTES = 256 << 20
_OPENING = re.compile(r'\s*\{.*?"requests"\s*:\s*\[', re.DOTALL)


class _Session(msgspec.Struct):
    requests: list[Entry]
    block_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] = 64
    hash_id_scope: str = "local"


def is_weka(path: Path) -> bool:
    if path.is_dir():
        return True
    with open_text(path) as file:
        return bool(_OPENING.match(file.read(1 << 16)))


class WekaReader:
    def __init__(self, pause_cap: PauseCap, from_s: float, to_s: float) -> None:
        """The range is on each session's own clock."""
        self._maker, self._from_s, self._to_s = TurnMaker(pause_cap), from_s, to_s
        self._first_with: dict[tuple[int, int], list[Part]] = {}  # by a block's place and id
        self._block_tokens = 0

    def rows(self, path: Path) -> Rows:
        files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".json") if path.is_dir() else [path]
        if not files:
            raise BadInput(f"{path} holds no session of Claude Code, Codex or opencode, and no .json file of WEKA's.")
        for file in files:
            session = _read(file)
            if session.hash_id_scope != "global":
                self._first_with.clear()
            self._block_tokens = session.block_size
            entries = [entry for entry in session.requests if self._from_s <= entry.t < self._to_s]
            if turns := self._maker.turns(entries, self._parts):
                yield file.name, TraceRow(0, 0, 1, visitor=file.stem, session=turns)

    def _parts(self, entry: Entry, number: int, *_: object) -> list[Part]:
        blocks = list(enumerate(entry.hash_ids or ()))
        shared = list(itertools.takewhile(self._first_with.__contains__, blocks))
        known = opening_of(self._first_with[shared[-1]], len(shared) * self._block_tokens) if shared else []
        parts = filled(known, number, max(1, entry.prompt_tokens or 0))
        self._first_with.update(dict.fromkeys(blocks[len(shared) :], parts))
        return parts


def _read(file: Path) -> _Session:
    text = read_small(file, MAX_FILE_BYTES)
    try:
        return msgspec.json.decode(text, type=_Session, strict=False)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file} is not a WEKA session: {error}. Mend or remove that file.") from None
