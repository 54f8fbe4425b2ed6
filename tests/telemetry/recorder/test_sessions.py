"""Following a conversation whose prompt changes."""

import pytest

from telemetry.recorder.sessions import Sessions
from telemetry.wire.prefixes import prompt_parts


def body(turns, topic="bug", system="Be brief.", tools=("grep",), **edits):
    messages = [{"role": "system", "content": system}]
    for n in range(2 * turns - 1):
        text = edits.get(f"m{n + 2}", f"{topic} {n}" if n % 2 or not n else "go on")
        messages.append({"role": ("user", "assistant")[n % 2], "content": text})
    return {"tools": list(tools), "messages": messages}


def follow(*bodies, visitors="vvvvvv"):
    sessions = Sessions()
    parts = (prompt_parts(one, ("tools", "messages")) for one in bodies)
    return [tuple(sessions.turn_of(own, visitors[n], f"r{n}")) for n, own in enumerate(parts)]


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({}, None),
        ({"system": "It is 12:01."}, "the system prompt"),
        ({"tools": ("ls", "grep")}, "the tools"),
        ({"m3": "[cleared]"}, "message 3"),
        ({"m6": "go on, without the footer"}, "message 6"),
    ],
)
def test_the_part_that_changed_is_named(change, part):
    assert follow(body(1), body(2), body(3), body(4, **change)) == [("r0", None)] * 3 + [("r0", part)]


def test_a_head_that_changes_from_the_first_turn_on():
    turns = follow(*(body(n, system=f"It is 12:0{n}.") for n in (1, 2, 3)))
    assert turns == [("r0", None), ("r0", "the system prompt"), ("r0", "the system prompt")]


def test_another_conversation_or_visitor_that_says_the_same_is_another_session():
    assert follow(body(3), body(4, topic="docs"))[1] == ("r1", None)
    assert follow(body(3), body(4), visitors="vw")[1] == ("r1", None)
