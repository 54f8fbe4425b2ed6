"""`tidegauge explain`."""

import json
import threading
import time

import pytest

from support.rows import plant, request
from support.served import START_S, served
from support.servers import event, llama_server, post, recorder, scripted, stop, words
from telemetry.store.access import writing

pytestmark = pytest.mark.e2e


def planted(cli, rows):
    with writing(cli.store) as db:
        plant(db, requests=rows)


def test_a_wait_for_a_seat_names_who_had_the_seats(cli):
    rows = served(extra=[(START_S + n / 100, "<batch>") for n in range(60)])
    planted(cli, rows)
    victim = max((row for row in rows if row.visitor != "<batch>"), key=lambda row: row.ttft_ms)
    (turn,) = cli.json("explain", victim.request_id)["requests"]
    parts = turn["parts_ms"]
    assert sum(parts.values()) == pytest.approx(victim.latency_ms, abs=0.5) and min(parts.values()) >= 0
    assert parts["queue"] == pytest.approx(victim.ttft_ms, rel=0.1)
    assert turn["alone_ms"] == pytest.approx(victim.latency_ms - parts["queue"], rel=0.3)
    assert turn["held_by"][0]["client"] == "<batch>"
    assert "modelled" in cli("explain", victim.request_id, "--html", "e.html").out
    assert "&lt;batch&gt;" in (page := (cli.folder / "e.html").read_text()) and "Where the time went" in page


def test_a_server_that_froze_is_not_blamed_on_the_others(cli):
    planted(cli, rows := served(lambda job, _: {"held_until_s": START_S + 30 if job["at_s"] < START_S + 1.5 else 0}))
    (turn,) = cli.json("explain", max(rows, key=lambda row: row.ttft_ms).request_id)["requests"]
    assert turn["parts_ms"]["unexplained"] > 0.9 * turn["latency_ms"] - turn["alone_ms"]


def test_a_session_adds_tools_and_humans_and_a_refusal_is_not_divided(cli):
    ends = {0: "tool_calls", 4: "stop", 25: "stop"}
    rows = [request(at_s, 1000, session_id="s", ttft_ms=200, finish_reason=end) for at_s, end in ends.items()]
    planted(cli, [*rows, request(26, 3, "http_error", session_id="s", http_status=429)])
    found = cli.json("explain s")
    assert (found["tool_ms"], found["human_ms"], len(found["requests"])) == (3000, 20_000, 4)
    assert found["requests"][-1]["parts_ms"]["unexplained"] == 3
    assert "rough" in (told := cli("explain s").out) and "did not end well" in told
    assert "No request or session has the id" in cli.error("explain", "x'y")


def test_a_recorded_agent_whose_system_prompt_has_the_time(cli):
    def script(handler):
        tokens = len(json.dumps(handler.body["messages"])) // 4
        usage = {"prompt_tokens": tokens, "completion_tokens": 6, "prompt_tokens_details": {"cached_tokens": 0}}
        time.sleep(0.1)
        metrics = {"queue_time_ms": 60.0, "time_to_first_token_ms": 35.0}
        handler.stream([*words(5), event({}, "stop"), event(usage=usage, metrics=metrics)])

    with scripted(script) as server:
        process, port = recorder(cli, server.url)
        turns = [{"role": "user", "content": "my secret task " * 200}]
        for n in range(4):
            system = {"role": "system", "content": f"{'Rules. ' * 100} It is 12:0{n}."}
            post(port, json.dumps({"messages": [system, *turns], "stream": True, "user": "ada"}).encode()).read()
            turns += [{"role": "assistant", "content": f"step {n}"}, {"role": "user", "content": "go on"}]
        report = stop(cli, process)
    (miss,) = report["cache_misses"]
    assert [miss[key] for key in ("client", "reason", "requests", "changed_in")] == [
        "ada", "prompt_changed", 3, "the system prompt",
    ]  # fmt: skip
    assert miss["changed_at_token"] == pytest.approx(180, abs=25)
    assert "in the system prompt, near token" in cli("report").out
    found = cli.json("explain", cli.sql("SELECT DISTINCT session_id FROM requests")[0]["session_id"])["requests"]
    assert [bool(turn["cache_miss"]) for turn in found] == [False, True, True, True]
    assert {(turn["parts_ms"]["queue"], turn["parts_ms"]["prefill"]) for turn in found} == {(60, 35)}
    assert "secret" not in str(cli.sql("FROM requests"))


def test_a_long_prompt_on_a_real_llama_server_is_named_by_those_it_held(cli, program, model_file):
    def ask(user, text):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 8, "stream": True, "user": user}
        post(port, json.dumps(body).encode(), **{"X-Request-Id": user}).read()

    with llama_server(program("llama-server"), model_file, "-np 1") as url:
        process, port = recorder(cli, url, "--no-reply-checks")
        for n in range(5):
            ask(f"user{n}", f"Count to {n}.")
        long = threading.Thread(target=ask, args=("batch", " ".join(map(str, range(90)))))
        long.start()
        time.sleep(0.15)
        ask("victim", "Say hello.")
        long.join()
        stop(cli, process)
    (turn,) = cli.json("explain victim")["requests"]
    assert (turn["held_by"][0]["client"], turn["by_the_server"]) == ("batch", ["queue", "prefill"])
    assert turn["parts_ms"]["queue"] > turn["parts_ms"]["prefill"] > 0
