"""Why a turn did not find its session's last prompt in the cache."""

import pytest

from support.rows import plant, request
from telemetry.figures.cache_misses import cache_misses
from telemetry.figures.scope import Scope
from telemetry.wire.prefixes import prefix_hashes


def turn(at_s, tokens, cached, session="s", changed_at=None, **fields):
    text = bytearray(session.encode() * 4 * tokens)
    if changed_at is not None:
        text[4 * changed_at] = 0
    usual = {"backend": "a", "client": session, "prefix_hashes": prefix_hashes(bytes(text), "salt")}
    sizes = {"prompt_tokens": tokens, "cached_tokens": cached, "output_tokens": 10}
    return request(at_s, 20_000, session_id=session, ttft_ms=tokens - (cached or 0), **sizes, **usual | fields)


HITS = [turn(0, 8000, 0), turn(30, 9000, 8000)]
CROWD = [turn(40 + n, 9000, 0, session=name) for n, name in enumerate("xyz")]
CASES = {
    "a hit": ([turn(60, 10_000, 8990)], None),
    "a changed prompt": ([turn(60, 10_000, 2000, changed_at=2000)], ("prompt_changed", 7000)),
    "one that also moved": ([turn(60, 10_000, 0, changed_at=100, backend="b")], ("prompt_changed", 9000)),
    "another replica": ([turn(60, 10_000, 0, backend="b")], ("other_replica", 9000)),
    "an eviction": ([*CROWD, turn(60, 10_000, 0)], ("evicted", 9000)),
    "a late change in an evicted one": ([*CROWD, turn(60, 10_000, 0, changed_at=8500)], ("evicted", 9000)),
    "nothing between": ([turn(60, 10_000, 0)], ("server_miss", 9000)),
    "a count of 0 that is left out": ([turn(60, 10_000, None)], ("server_miss", 9000)),
}


def misses(db, rows, **run):
    return cache_misses(db, Scope.of(plant(db, run=run, requests=rows)))


@pytest.mark.parametrize(("rows", "expected"), CASES.values(), ids=CASES)
def test_each_reason(db, rows, expected):
    found = misses(db, HITS + rows)
    assert [(miss.reason, miss.tokens) for miss in found] == [expected] * bool(expected)
    assert all((miss.client, miss.requests, miss.lost_ms) == ("s", 1, pytest.approx(miss.tokens)) for miss in found)


def test_a_cache_with_room_evicted_nothing(db):
    facts = {"cache.block_size": "16", "cache.num_gpu_blocks": "50000"}
    assert [miss.reason for miss in misses(db, [*HITS, *CROWD, turn(60, 10_000, 0)], server=facts)] == ["server_miss"]


def test_a_change_is_placed_even_if_the_server_counts_nothing(db):
    rows = [turn(0, 8000, None), turn(30, 9000, None), turn(60, 10_000, None, changed_at=3000, changed_in="message 4")]
    (miss,) = misses(db, rows)
    assert (miss.reason, miss.changed_in) == ("prompt_changed", "message 4")
    assert miss.changed_at_token == pytest.approx(3000, rel=0.05)
