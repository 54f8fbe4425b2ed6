from hypothesis import given
from hypothesis import strategies as st

from telemetry.recorder.sessions import Sessions
from telemetry.wire.prefixes import (
    prefix_hashes,
    prompt_parts,
    prompt_size_bytes,
    split_hashes,
)
from telemetry.wire.retry_after import retry_after_s


@given(st.integers(0, 300_000), st.integers(0, 5000))
def test_shared_hashes_give_the_shared_length(shared, more):
    a, b = (split_hashes(prefix_hashes(b"x" * shared + end * (more + 1), "salt")) for end in (b"a", b"b"))
    assert abs(prompt_size_bytes(len(set(a) & set(b))) - shared) <= max(16, 0.011 * shared)
    assert len(a) < 400


def test_another_salt_shares_nothing():
    one, other = (set(split_hashes(prefix_hashes(b"x" * 999, salt))) for salt in "ab")
    assert (len(one), one & other) == (31, set())


def test_a_turn_names_the_prompt_that_it_follows_however_the_client_marks_it():
    fields = ("system", "messages")
    marked = [{"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}]
    first = {"system": "Be brief.", "messages": [{"role": "user", "content": marked}]}
    turns = [
        {"content": "Hello", "role": "user"},
        {"role": "assistant", "content": "Hi"},
        {"role": "user", "content": "?"},
    ]
    sessions = Sessions()
    for request_id, body in enumerate((first, first | {"messages": turns})):
        assert sessions.turn_of(prompt_parts(body, fields), "visitor", str(request_id)) == ("0", None)


def test_retry_after():
    headers = ["2", "0.5", "Thu, 01 Jan 1970 00:01:00 GMT", "-1", "1e99", "soon", "nan", None]
    assert [retry_after_s(header, 50) for header in headers] == [2, 0.5, 10, 0, 3600, None, None, None]
