"""Coding agents' own files, written here from their documented fields."""

import contextlib
import json
import math
import sqlite3

import pytest

from loadgen.traffic.agents.files import AgentsReader, agents_files
from loadgen.traffic.sessions import PauseCap
from support.rows import T0
from telemetry.units import iso

SECRET = "private_code()"


def save(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def claude(session, turns, is_sidechain=False):
    """Each turn is its send, its id, its new and cached tokens, and its output. A reply takes 2 s, and two lines."""
    common = {"parentUuid": None, "sessionId": session, "isSidechain": is_sidechain}
    for at_s, name, new, cached, output in turns:
        yield common | {"type": "user", "timestamp": iso(T0 + at_s), "message": {"role": "user", "content": SECRET}}
        for after_s, so_far in ((1, 1), (2, output)):
            usage = {"input_tokens": new, "cache_read_input_tokens": cached, "output_tokens": so_far}
            message = {"id": name, "model": "m", "usage": usage, "content": [{"type": "text", "text": SECRET}]}
            yield common | {"type": "assistant", "timestamp": iso(T0 + at_s + after_s), "message": message}


def write_claude(folder):
    first = (0, "a", 300, 700, 50)
    placeholder = {"type": "assistant", "timestamp": iso(T0 + 30), "message": {"model": "<synthetic>", "usage": {}}}
    save(folder / "p" / "s.jsonl", [{"type": "summary"}, *claude("s", [first, (10, "b", 200, 1000, 20)]), placeholder])
    save(folder / "p" / "s" / "subagents" / "agent-1.jsonl", claude("s", [first, (3, "c", 400, 0, 30)], True))


def codex(name, turns, parent=None):
    def line(at_s, kind, **payload):
        return {"timestamp": iso(T0 + at_s), "type": kind, "payload": payload}

    yield line(0, "session_meta", id=name, source={"subagent": {"thread_spawn": {"parent_thread_id": parent}}})
    yield line(0, "event_msg", type="token_count", info=None)
    total = 0
    for at_s, prompt, cached, output in turns:
        total, last = total + prompt, {"input_tokens": prompt, "cached_input_tokens": cached, "output_tokens": output}
        info = {"total_token_usage": {"input_tokens": total}, "last_token_usage": last}
        yield line(at_s, "response_item", type="function_call_output", output=SECRET)
        yield line(at_s + 2, "response_item", type="function_call", arguments=SECRET)
        yield from [line(at_s + 2.5, "event_msg", type="token_count", info=info)] * 2


def write_codex(folder):
    first = (0, 1000, 700, 50)
    save(folder / "a.jsonl", codex("s", [first, (10, 1200, 1000, 20)]))
    save(folder / "b.jsonl", codex("t", [first, (3, 400, 0, 30)], "s"))


def write_opencode(folder):
    with contextlib.closing(sqlite3.connect(folder / "opencode.db")) as db, db:
        db.executescript(
            """CREATE TABLE session (id, parent_id); INSERT INTO session VALUES ('s', NULL), ('t', 's');
            CREATE TABLE message (id, session_id, data); CREATE TABLE part (message_id, data)"""
        )
        for name, session, at_s, took_s, new, cached, output in (
            ("a", "s", 0, 9, 300, 700, 50), ("b", "s", 10, 2, 200, 1000, 20), ("c", "t", 3, 2, 400, 0, 30),
        ):  # fmt: skip
            tokens = {"input": new - 100, "output": output - 5, "reasoning": 5, "cache": {"read": cached, "write": 100}}
            time = {"created": (T0 + at_s) * 1000, "completed": (T0 + at_s + took_s) * 1000}
            data = json.dumps({"role": "assistant", "time": time, "tokens": tokens})
            db.execute("INSERT INTO message VALUES (?, ?, ?)", (name, session, data))
        tool = {"type": "tool", "state": {"input": SECRET, "time": {"start": (T0 + 2) * 1000}}}
        db.execute("INSERT INTO part VALUES ('a', ?)", [json.dumps(tool)])


def sessions(path, idle_s=math.inf):
    reader = AgentsReader(agents_files(path), 0, math.inf)
    return [row for _, row in reader.rows(PauseCap(idle_s), PauseCap(math.inf))], reader


@pytest.mark.parametrize("write", [write_claude, write_codex, write_opencode])
def test_each_agents_session_with_its_subagent(tmp_path, write):
    write(tmp_path)
    [row], reader = sessions(tmp_path)
    first, second = row.session
    [[child]] = first.subagents
    sizes = [(turn.prompt_tokens, turn.output_tokens, turn.pause_s) for turn in (first, child, second)]
    assert sizes == [(1000, 50, 0), (400, 30, 1), (1200, 20, 5)]
    assert (second.awaits, second.parts[:2], reader.unread.count) == ([0], first.parts, 0)


def test_sessions_share_their_opening_a_night_is_short_and_a_compaction_starts_afresh(tmp_path):
    save(tmp_path / "a.jsonl", claude("a", [(0, "a", 2000, 0, 5), (5, "b", 200, 700, 5)]))
    save(tmp_path / "b.jsonl", claude("b", [(40_000, "c", 300, 700, 5)]))
    (early, late), _ = sessions(tmp_path, idle_s=60)
    assert late.at_s == 67 and early.session[0].parts[0] == late.session[0].parts[0] == early.session[1].parts[0]
    assert late.session[0].parts[0].tokens == 700 and early.session[1].parts[1] != early.session[0].parts[1]


@pytest.mark.e2e
def test_a_folder_is_replayed_and_predicted_and_its_text_goes_nowhere(cli, gb10):
    write_claude(cli.folder / "projects")
    with (cli.folder / "projects" / "p" / "s.jsonl").open("a") as file:
        file.write(f'{{"type": "user", "message": "{SECRET}')
    run = cli(f"run replay --trace projects --speed 10 --keep-text --target {gb10.target}")
    assert "s.jsonl, line 9" in run.err and SECRET not in run.err + run.out + str(cli.sql("FROM requests"))
    rows = cli.sql("SELECT kind, output_tokens, cached_tokens > 900 AS is_warm FROM requests ORDER BY sent_at")
    assert [tuple(row.values()) for row in rows] == [
        ("replay", 50, False),
        ("subagent", 30, False),
        ("replay", 20, True),
    ]
