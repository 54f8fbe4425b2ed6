"""opencode's SQLite database, opened read-only. Its five counts of tokens do not overlap."""

import contextlib
import sqlite3
from collections import defaultdict
from pathlib import Path

import msgspec
from msgspec import Struct

from loadgen.traffic.agents.calls import Agent, Call, Thread, Threads, Unread
from loadgen.traffic.traces import Tokens
from telemetry.errors import BadInput

# A message is completed only once its tools have run. The model had finished when the last of them began.
_TOOLS_BEGAN = """SELECT message_id, max(json_extract(data, '$.state.time.start')) FROM part
    WHERE json_valid(data) AND json_extract(data, '$.type') = 'tool' GROUP BY message_id"""


class _Cache(Struct, frozen=True):
    read: Tokens = 0
    write: Tokens = 0


class _Tokens(Struct):
    input: Tokens = 0
    output: Tokens = 0
    reasoning: Tokens = 0
    cache: _Cache = _Cache()


class _Time(Struct):
    created: float
    completed: float | None = None


class _Message(Struct):
    role: str
    time: _Time
    tokens: _Tokens | None = None


def _read(paths: list[Path], unread: Unread) -> Threads:
    threads: Threads = {}
    for path in paths:
        try:
            with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
                threads |= _threads(db, path, unread)
        except sqlite3.Error as error:
            raise BadInput(f"{path} cannot be read as opencode's database ({error}). Give its opencode.db.") from None
    return threads


def _threads(db: sqlite3.Connection, path: Path, unread: Unread) -> Threads:
    threads: Threads = defaultdict(Thread)
    for name, parent in db.execute("SELECT id, parent_id FROM session"):
        threads[name] = Thread(parent)
    tools_began_ms = dict(db.execute(_TOOLS_BEGAN))
    for name, session, data in db.execute("SELECT id, session_id, data FROM message"):
        try:
            message = msgspec.json.decode(data, type=_Message)
        except (ValueError, TypeError, RecursionError):
            unread.add(f"{path}, message {name}")
            continue
        if message.role == "assistant" and (tokens := message.tokens):
            sent_ms, began_ms = message.time.created, tools_began_ms.get(name)
            ended_ms = began_ms if isinstance(began_ms, int | float) else message.time.completed or sent_ms
            prompt = tokens.input + tokens.cache.read + tokens.cache.write
            output = tokens.output + tokens.reasoning
            threads[session].calls.append(Call(sent_ms / 1000, ended_ms / 1000, prompt, tokens.cache.read, output))
    return threads


AGENT = Agent("opencode", r"\ASQLite format 3", _read)
