"""Replaying sessions: their shared prefixes, their order and pauses, and the requests that never finished."""

import itertools
import json

import pytest

from loadgen.sim.host import simulator
from support.paths import shared
from support.rows import plant, request
from support.servers import recorder, stop
from telemetry.store.access import writing

pytestmark = pytest.mark.e2e


@pytest.mark.parametrize(("scenario", "api"), [("agent", "chat"), ("short-agent", "responses"), ("chat", "messages")])
@pytest.mark.alone
def test_a_replay_finds_as_much_cached_as_the_original(cli, scenario, api):
    """Both of our own run, and of what the recorder saw of it. With two replicas, luck would add a few points."""
    with simulator("gb10", speed=40, replicas=1) as sim:
        process, port = recorder(cli, sim.target, "--name seen")
        load = f"--api {api} --rate 12 --duration 5s --grace 1s --seed 2 --name ours"
        original = cli.json(f"run {scenario} --target http://127.0.0.1:{port} {load}")
        stop(cli, process)
        for name in ("ours", "seen"):
            replayed = cli.json(f"run replay --from-run {name} --target {sim.target}")
            assert (original["cached_share"] > 0.3, replayed["requests"]) == (True, original["requests"])
            assert replayed["cached_share"] == pytest.approx(original["cached_share"], abs=0.05)
            assert not any("prefix" in note for note in replayed["notes"])
    assert cli.sql("SELECT DISTINCT api FROM requests") == [{"api": api}]


def gaps_s(rows):
    return [
        (later["sent_s"] - earlier["sent_s"]) - earlier["latency_ms"] / 1000
        for earlier, later in itertools.pairwise(rows)
    ]


def replayed_rows(cli, where="true"):
    rows = "requests JOIN runs USING (run_id) WHERE scenario = 'replay'"
    return cli.sql(f"SELECT requests.*, epoch(sent_at) AS sent_s FROM {rows} AND {where} ORDER BY sent_at")


def test_turns_keep_their_order_and_pauses_on_a_slower_server(cli, gb10):
    with writing(cli.store) as db:
        plant(db, "day", requests=[request(at_s, 10, session_id="s", output_tokens=400) for at_s in (0, 0.31, 900)])
    report = cli.json(f"run replay --from-run day --target {gb10.target} --max-pause 1s")
    first, second = gaps_s(replayed_rows(cli))
    assert 0.3 <= first < 1 <= second < 3
    assert any("does not say which shared a prefix" in note for note in report["notes"])


def test_a_request_goes_only_as_far_as_it_did(cli, gb10):
    rows = [
        request(0, 5, "http_error", http_status=500, asked_output_tokens=250),
        request(0.1, 50, "truncated", output_tokens=7, asked_output_tokens=250),
        request(0.2, 50, "cancelled", output_tokens=10, error="on purpose"),
        request(0.3, 100, "cancelled", http_status=499, asked_output_tokens=9000),
    ]
    with writing(cli.store) as db:
        plant(db, "day", requests=rows)
    cli(f"run replay --from-run day --target {gb10.target}")
    refused, cut, stopped, left = replayed_rows(cli)
    assert (refused["output_tokens"], cut["output_tokens"], stopped["outcome"], left["outcome"]) == (
        1,
        7,
        *["cancelled"] * 2,
    )
    assert stopped["output_tokens"] < 100 <= left["latency_ms"] < 2000


def test_a_folder_of_sessions_with_a_subagent(cli, gb10):
    def turn(at_s, ids, think_s=0):
        return {
            "t": at_s,
            "type": "s",
            "in": 64 * len(ids) + 9,
            "out": 5,
            "hash_ids": ids,
            "api_time": 1,
            "think_time": think_s,
        }

    opening = list(range(20))
    subagent = {"t": 2, "type": "subagent", "requests": [turn(0, [50, 51]), turn(9, [50, 51, 52], 8)]}
    (cli.folder / "weka").mkdir()
    for name in "ab":
        requests = [turn(0, opening), subagent, turn(7000, [*opening[:15], 30], 6999)]
        (cli.folder / f"weka/{name}.json").write_text(json.dumps({"id": name, "block_size": 64, "requests": requests}))
    report = cli.json(f"run replay --trace weka --target {gb10.replicas[0]} --max-pause 0.2s")
    assert report["outcomes"] == {"ok": 8}
    for name in "ab":
        rows = replayed_rows(cli, f"visitor = '{name}'")
        assert [row["kind"] for row in rows] == ["replay", "subagent", "subagent", "replay"]
        assert [row["cached_tokens"] for row in rows] == [0, 0, pytest.approx(128, abs=64), pytest.approx(960, abs=64)]
        assert min(gaps_s(rows)) >= 0.2


def test_the_public_sessions(cli):
    folder = shared("samples/traces/weka")
    with simulator("gb10", speed=400, replicas=1) as sim:
        report = cli.json(f"run replay --trace {folder} --target {sim.replicas[0]} --max-pause 0.05s --users 4")
    assert (report["outcomes"], report["output_tokens"]) == ({"ok": 51}, 23_220)
    assert (report["prompt_tokens"], report["cached_share"]) == pytest.approx((2_555_271, 0.89), rel=0.03)
