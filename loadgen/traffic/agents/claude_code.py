"""Claude Code's transcripts. One reply takes a line for each of its blocks, and each repeats its usage."""

from collections import defaultdict
from datetime import datetime
from pathlib import Path

from msgspec import Struct

from loadgen.traffic.agents.calls import Agent, Call, Thread, Threads, Unread
from loadgen.traffic.traces import Tokens

_PLACEHOLDER = "<synthetic>"  # in place of a model, on a line that no server wrote


class _Usage(Struct):
    input_tokens: Tokens | None = None
    cache_creation_input_tokens: Tokens | None = None
    cache_read_input_tokens: Tokens | None = None
    output_tokens: Tokens | None = None


class _Message(Struct):
    id: str | None = None
    model: str | None = None
    usage: _Usage | None = None


class _Line(Struct, rename="camel"):
    type: str | None = None
    uuid: str | None = None
    parent_uuid: str | None = None
    session_id: str | None = None
    agent_id: str | None = None
    is_sidechain: bool = False
    timestamp: datetime | None = None
    message: _Message | str | None = None


def _read(paths: list[Path], unread: Unread) -> Threads:
    threads: Threads = defaultdict(Thread)
    calls: dict[str, tuple[Path, Call]] = {}  # by the reply's id. A subagent or a resumed session repeats earlier ones
    for path in sorted(paths, key=lambda path: (_is_subagent_file(path), path.stat().st_mtime)):
        chain_of: dict[str | None, str] = {}  # older versions keep subagents' lines among the session's
        ready_s: dict[str, float] = {}  # the time of each thread's last line, which is when its next request was sent
        is_subagent_file = _is_subagent_file(path)
        for line in unread.lines(path, _Line):
            session = name = line.session_id or str(path)
            if line.is_sidechain or is_subagent_file:
                chain = "" if is_subagent_file else line.agent_id or chain_of.get(line.parent_uuid) or line.uuid
                chain_of[line.uuid] = chain or ""
                name = f"{path}/{chain}"
                threads[name].parent = session
            if not (line.timestamp and line.type in ("user", "assistant")):
                continue
            at_s, message = line.timestamp.timestamp(), line.message
            if isinstance(message, _Message) and message.usage and message.model != _PLACEHOLDER:
                new = Call(ready_s.get(name, at_s), at_s, 0, 0, 0)
                source, call = calls.setdefault(message.id or line.uuid or str(at_s), (path, new))
                if call is new:
                    threads[name].calls.append(call)
                if source == path:
                    _add_block(call, message.usage, at_s)
            ready_s[name] = at_s
    return threads


def _is_subagent_file(path: Path) -> bool:
    return "subagents" in path.parent.parts[-3:] or path.name.startswith("agent-")


def _add_block(call: Call, usage: _Usage, at_s: float) -> None:
    """An early line's counts may be partial."""
    cached = usage.cache_read_input_tokens or 0
    prompt = (usage.input_tokens or 0) + (usage.cache_creation_input_tokens or 0) + cached
    if prompt and (usage.output_tokens or 0) >= call.output_tokens:
        call.prompt_tokens, call.cached_tokens = prompt, cached
    call.output_tokens = max(call.output_tokens, usage.output_tokens or 0)
    call.ended_s = max(call.ended_s, at_s)


AGENT = Agent("Claude Code", r'"(parentUuid|isSidechain)"\s*:', _read)
