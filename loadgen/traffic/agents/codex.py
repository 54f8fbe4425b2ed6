"""Codex's rollouts. A count of tokens follows each reply, and is sometimes repeated."""

from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec import Struct

from loadgen.traffic.agents.calls import Agent, Call, Thread, Threads, Unread
from loadgen.traffic.traces import Tokens


class _Usage(Struct, frozen=True):
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0


class _LastUsage(Struct):
    input_tokens: Tokens = 0
    cached_input_tokens: Tokens = 0
    output_tokens: Tokens = 0


class _Info(Struct):
    total_token_usage: _Usage
    last_token_usage: _LastUsage


class _Payload(Struct):
    type: str | None = None
    id: str | None = None
    role: str | None = None
    source: Any = None
    forked_from_id: str | None = None
    info: _Info | None = None

    @property
    def parent(self) -> str | None:
        found = self.source
        for key in ("subagent", "thread_spawn", "parent_thread_id"):
            found = found.get(key) if isinstance(found, dict) else None
        return found if isinstance(found, str) else None

    @property
    def is_input(self) -> bool:
        return self.role not in (None, "assistant") or (self.type or "").endswith("_output")


class _Line(Struct):
    timestamp: datetime
    type: str
    payload: _Payload


class _Rollout(Struct):
    about: _Payload
    calls: dict[_Usage, Call]  # by the session's total after each


def _rollout(path: Path, unread: Unread) -> _Rollout:
    about, calls = None, dict[_Usage, Call]()
    ready_s = sent_s = ended_s = None
    for line in unread.lines(path, _Line):
        at_s, payload = line.timestamp.timestamp(), line.payload
        if line.type == "session_meta":  # a later one is its parent's
            about = about or payload
        elif payload.type == "user_message" or (line.type == "response_item" and payload.is_input):
            ready_s = at_s
        elif line.type == "response_item":
            # A tool's output may be written before the count of the reply that called it.
            sent_s, ended_s = sent_s or ready_s, at_s
        elif payload.type == "token_count" and payload.info and payload.info.total_token_usage not in calls:
            last, ended_s = payload.info.last_token_usage, ended_s or at_s
            counts = last.input_tokens, last.cached_input_tokens, last.output_tokens
            began_s = min(sent_s or ready_s or ended_s, ended_s)
            calls[payload.info.total_token_usage] = Call(began_s, ended_s, *counts)
            ready_s = max(ready_s or 0, ended_s)
            sent_s = ended_s = None
    return _Rollout(about or _Payload(), calls)


def _read(paths: list[Path], unread: Unread) -> Threads:
    each = {path: _rollout(path, unread) for path in paths}
    rollouts = {rollout.about.id or str(path): rollout for path, rollout in each.items()}
    threads = {}
    for name, rollout in rollouts.items():
        # A subagent's or a fork's file begins with the history that it was given.
        origin = rollouts.get(rollout.about.parent or rollout.about.forked_from_id or "")
        own = [call for total, call in rollout.calls.items() if not (origin and total in origin.calls)]
        threads[name] = Thread(rollout.about.parent, own)
    return threads


AGENT = Agent("Codex", r'"type"\s*:\s*"session_meta"', _read)
