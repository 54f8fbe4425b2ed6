"""Finding agents' files, and making sessions of their threads.

No file says which prompts shared a prefix. Each turn is taken to extend the last, unless it is shorter, as after a
compaction. Threads of one agent are taken to share as much as their first turns usually found cached.
"""

import bisect
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from loadgen.traffic.agents import claude_code, codex, opencode
from loadgen.traffic.agents.calls import Agent, Call, Thread, Threads, Unread
from loadgen.traffic.sessions import Part, PauseCap, Turn, filled
from loadgen.traffic.threads import Entry, PartsOf, TurnMaker
from loadgen.traffic.traces import Rows, TraceRow
from telemetry.errors import BadInput
from telemetry.files.text import open_text

AGENTS = (claude_code.AGENT, codex.AGENT, opencode.AGENT)
MOST_FILES = 100_000
_OPENING_CHARS = 1 << 20  # its first lines may be long ones of other kinds
_DEEPEST_SUBAGENT = 20


def agents_files(path: Path) -> dict[Agent, list[Path]]:
    """The files of each known agent that are at or under the path."""
    paths = sorted([*path.rglob("*.jsonl"), *path.rglob("opencode*.db")]) if path.is_dir() else [path]
    if len(paths) > MOST_FILES:
        raise BadInput(f"{path} holds over {MOST_FILES:,} files, which is the limit. Name one project's folder.")
    found = defaultdict(list)
    for one in paths:
        with open_text(one) as file:
            opening = file.read(_OPENING_CHARS)
        if agent := next((agent for agent in AGENTS if re.search(agent.opening_pattern, opening)), None):
            found[agent].append(one)
    return found


class AgentsReader:
    def __init__(self, files: dict[Agent, list[Path]], from_s: float, to_s: float) -> None:
        """The range counts from the first request of all."""
        self.unread = Unread()
        self._threads = {agent: agent.read(paths, self.unread) for agent, paths in files.items()}
        self.uncounted = sum(not _is_counted(call) for call in self._calls())
        first_s = min((call.sent_s for call in self._calls() if _is_counted(call)), default=0)
        for threads in self._threads.values():
            for thread in threads.values():
                kept = (call for call in thread.calls if _is_counted(call) and from_s <= call.sent_s - first_s < to_s)
                thread.calls = sorted(kept, key=lambda call: call.sent_s)

    def _calls(self) -> list[Call]:
        return [call for threads in self._threads.values() for thread in threads.values() for call in thread.calls]

    def rows(self, idle_cap: PauseCap, pause_cap: PauseCap) -> Rows:
        """`idle_cap` is for the times when no session had a request open, and `pause_cap` for those of each."""
        clock = _compressed_clock(self._calls(), idle_cap)
        maker = TurnMaker(pause_cap)
        rows: list[TraceRow] = []
        for number, (agent, threads) in enumerate(self._threads.items()):
            threads = {name: thread for name, thread in threads.items() if thread.calls}
            children = defaultdict(list)
            for name, thread in threads.items():
                children[thread.parent if thread.parent in threads else None].append(name)
            # Turns number their texts from zero up, so each agent takes two negative numbers for its shared openings.
            parts_of = _parts_rule(threads, -1 - 2 * number)
            for name in children[None]:
                session = _entry(name, threads, children, clock, 0)
                turns = maker.turns(session.requests or [], parts_of)
                visitor = f"{agent.name} {len(rows) + 1}"
                lasted_s = max(entry.t for entry in session.requests or ())
                rows.append(TraceRow(session.t, 0, 1, visitor=visitor, session=turns, lasted_s=lasted_s))
        return (("a session", row) for row in sorted(rows, key=lambda row: row.at_s))


def _is_counted(call: Call) -> bool:
    return call.prompt_tokens > 0 and call.output_tokens > 0


def _compressed_clock(calls: Iterable[Call], cap: PauseCap) -> Callable[[float], float]:
    """A clock that starts at the first call, and on which nights and weekends are short."""
    starts_s, shifts_s, busy_until_s = list[float](), list[float](), -math.inf
    for call in sorted(calls, key=lambda call: call.sent_s):
        if (idle_s := call.sent_s - busy_until_s) > 0:
            starts_s.append(call.sent_s)
            shifts_s.append(shifts_s[-1] + idle_s - cap(idle_s) if shifts_s else call.sent_s)
        busy_until_s = max(busy_until_s, call.sent_s, call.ended_s)
    return lambda at_s: at_s - shifts_s[bisect.bisect_right(starts_s, at_s) - 1]


def _entry(
    name: str, threads: Threads, children: dict[str | None, list[str]], clock: Callable[[float], float], depth: int
) -> Entry:
    if depth > _DEEPEST_SUBAGENT:
        raise BadInput(f"--trace: subagents are nested over {_DEEPEST_SUBAGENT} deep, which is the limit.")
    entries = [
        Entry(clock(call.sent_s), call.prompt_tokens, call.output_tokens, api_time=max(0, call.ended_s - call.sent_s))
        for call in threads[name].calls
    ]
    entries += [_entry(child, threads, children, clock, depth + 1) for child in children.get(name, ())]
    start_s = min(entry.t for entry in entries)
    for entry in entries:
        entry.t -= start_s
    return Entry(start_s, requests=entries)


def _parts_rule(threads: Threads, shared_text: int) -> PartsOf:
    """How each prompt of these threads is made of parts. The texts `shared_text` and the one below open them."""

    def opening(own: list[Thread], text: int) -> list[Part]:
        cached = [thread.calls[0].cached_tokens for thread in own if thread.calls[0].cached_tokens]
        return [Part(text, statistics.median_low(cached))] if cached else []

    # A subagent has a system prompt and tools of its own.
    session_opening = opening([thread for thread in threads.values() if not thread.parent], shared_text)
    subagent_opening = opening([thread for thread in threads.values() if thread.parent], shared_text - 1)

    def parts_of(entry: Entry, number: int, last: Turn | None, is_subagent: bool) -> list[Part]:
        tokens = entry.prompt_tokens or 1
        if last is None or tokens < last.prompt_tokens:
            return filled(subagent_opening if is_subagent else session_opening, number, tokens)
        has_the_reply = tokens > last.prompt_tokens + last.output_tokens  # reasoning may not be sent back
        reply = [Part(last.number, last.output_tokens, True)] if has_the_reply else []
        return filled([*last.parts, *reply], number, tokens)

    return parts_of
