import itertools
import signal
import threading
import time

import pytest

from dashboards.site.pages import ceilings_page
from loadgen.search import Search
from loadgen.sim.host import simulator
from reports.ceiling import conclude, headroom
from reports.render.markdown import to_markdown
from support.rows import T0, plant, request
from support.servers import HELLO, scripted
from telemetry.figures.step import GROWING_QUEUE, Step
from telemetry.records import Connection, Tick
from telemetry.store.access import reading, writing


def fake_step(unit, level, verdict="pass", tokens=None, limited=False, errors=False):
    return {
        unit: level,
        "verdict": "unknown" if limited else "fail" if errors else verdict,
        "why": None,
        "too_short": False,
        "still_open": 0,
        "requests": 1,
        "generator": {"limited": limited, "gaps": []},
        "sustained_errors": errors,
        "outcomes": {"ok": 1},
        "failed": int(errors),
        "latency_ms": {"p95": level},
        **dict.fromkeys(("requests_per_s", "mean_in_flight", "peak_in_flight"), level),
        "output_tokens_per_s": tokens or level,
    }


def searched(search, answer):
    steps = []
    while (level := search.next_level(steps)) is not None:
        steps.append(fake_step(search.unit, level, **answer(level, steps)))
    return conclude(steps, search.unit, search.has_slo, 2), [step[search.unit] for step in steps]


@pytest.mark.parametrize("unit", ["users", "rate"])
@pytest.mark.parametrize("capacity", [1, 3, 37, 640, 2999])
def test_the_search_lands_within_a_tenth_and_confirms(unit, capacity):
    found, levels = searched(Search(unit, 8, 4096, True), lambda n, _: {"verdict": "pass" if n <= capacity else "fail"})
    assert 0.9 * capacity <= found["ceiling"] <= capacity
    assert (found["at_least"], levels.count(found["ceiling"])) == (False, 2)


def test_a_level_that_fails_its_confirmation_is_not_the_ceiling():
    def flaky(level, steps):
        again = any(step["users"] == level for step in steps)
        return {"verdict": "fail" if level > 32 or (level == 32 and again) else "pass"}

    assert 28 <= searched(Search("users", 1, 99, True), flaky)[0]["ceiling"] < 32


def test_the_cap_and_the_generator_give_at_least():
    capped, levels = searched(Search("users", 1, 20, True), lambda *_: {})
    strained, _ = searched(Search("users", 1, 99, True), lambda level, _: {"limited": level > 8})
    assert (capped["ceiling"], capped["at_least"], max(levels)) == (20, True, 20)
    assert (strained["ceiling"], strained["at_least"]) == (8, True)


def test_without_an_slo_it_finds_the_knee_and_the_fall():
    found, _ = searched(Search("users", 1, 99, False), lambda level, _: {"tokens": level if level <= 8 else 5})
    assert (found["ceiling"], found["falls_after"], found["concurrency_per_replica"]) == (8, 8, 4)
    room = headroom(found, {"peak_requests_per_s": 2, "peak_connections": 4})
    assert (room["at_slo"]["times"], room["error_free"]["times"]) == (None, 4)


def test_a_server_that_answers_nothing_gets_no_more_load():
    search = Search("users", 1, 99, True)
    assert search.next_level([fake_step("users", 1, "unknown") | {"output_tokens_per_s": 0, "too_short": True}]) is None
    assert "nothing came back" in search.ended_by


@pytest.mark.parametrize(("latency_growth", "why"), [(0, None), (0.2, GROWING_QUEUE)])
def test_sessions_building_up_are_no_queue(db, latency_growth, why):
    """Ten sessions start each second, and each sends five requests, 6 s apart."""
    sent = [(n / 10 + 6 * turn, str(n)) for n in range(900) for turn in range(5)]
    spans = [(at_s, at_s + 2 + latency_growth * at_s, session) for at_s, session in sent]
    step = Step(db, "run", [], True, T0, 20, 80, None, 1)
    for now_s in itertools.count(20, 5):
        db.execute("DELETE FROM runs; DELETE FROM requests; DELETE FROM open_requests; DELETE FROM ticks")
        rows = [(b <= now_s, request(a, (b - a) * 1000, session_id=s)) for a, b, s in spans if a < now_s]
        ticks = [Tick("w", T0 + t, 1000, 0, 0, 9, sum(a <= t < b for a, b, _ in spans), True) for t in range(now_s)]
        ended, still_open = ([row for done, row in rows if done == wanted] for wanted in (True, False))
        plant(db, requests=ended, open_requests=still_open, ticks=ticks)
        if figures := step.judge(T0 + now_s):
            break
    assert figures["why"] == why
    assert why or figures["requests_per_s"] == pytest.approx(50, rel=0.15)


def test_a_level_that_a_lost_worker_never_reached_cannot_pass(db):
    ticks = [Tick("w0", T0 + n, 1000, 0, 0, 9, 1, True) for n in range(21)]
    plant(db, requests=[request(n / 5) for n in range(99)], ticks=ticks)
    steps = [
        Step(db, "run", [], False, T0, 20, 80, None, workers).judge(T0 + 20) | {"users": workers} for workers in (1, 2)
    ]
    assert [(step["verdict"], step["why"]) for step in steps] == [("pass", None), ("unknown", "records are missing")]
    assert conclude(steps, "users", False, 1)["highest_without_errors"]["users"] == 1


@pytest.mark.timed
def test_a_queue_of_known_capacity(cli):
    """One server taking 40 ms a request: 25 a second."""
    lock, free_at = threading.Lock(), [0.0]

    def queue(handler):
        with lock:
            free_at[0] = done_at = max(free_at[0], time.monotonic()) + 0.04
        time.sleep(max(0, done_at - time.monotonic()))
        handler.stream([HELLO])

    with scripted(queue) as server:
        flags = "--rate 18 --arrivals constant --slo latency.p95<300ms --step-duration 3s"
        result = cli.json(f"ceiling synthetic --target {server.url} {flags}", status=(0, 3))
    # On a machine too busy to send on time, the honest answer is "at least".
    assert result["ceiling"] == pytest.approx(25, rel=0.1) or result["ended_by"] == "the generator"
    assert result["steps"][1]["why"] in ("the queue was still growing", "the generator was the limit")


@pytest.mark.timed
def test_steps_on_the_simulator_with_headroom_pages_and_a_comparison(cli):
    with writing(cli.store) as db:
        plant(db, "day", requests=[request(n) for n in range(60)], connections=[Connection(c, 1e9) for c in "ab"])
    with simulator("gb10", speed=20, replicas=1, max_sequences=16) as sim:
        command = f"ceiling synthetic --target {sim['replicas'][0]} --steps 8,16 --step-duration 4s --output-tokens 250"
        long = cli.json(f"{command} --prompt-tokens 4000 --name long --html c.html --markdown c.md --against day")
        short = cli.json(f"{command} --prompt-tokens 200 --name short --slo latency.p95<20s --against day")
    speeds = [step["output_tokens_per_s"] / 20 for result in (long, short) for step in result["steps"]]
    assert speeds == pytest.approx([113, 87, 109, 150], rel=0.2)
    assert (long["falls_after"], short["ceiling"], short["at_least"]) == (8, 16, True)
    assert short["headroom"]["at_slo"]["times"] == short["requests_per_s"]
    assert long["headroom"]["error_free"]["times"] == 8
    assert (cli.folder / "c.html").read_text().count("<svg") == len(list(cli.folder.glob("c-*.svg"))) == 4
    compared = cli.json("compare long short", status=(0, 1))
    assert "workloads differ" in compared["warnings"][0]
    assert (compared["metrics"][0]["change"], compared["metrics"][0]["verdict"]) == (1, None)
    assert "SLOs differ" in compared["warnings"][1]
    with reading(cli.store) as db:
        assert "meets the SLO up to at least 16 users" in to_markdown(ceilings_page(db), "")[0]


def test_sustained_errors_stop_it(cli):
    with scripted(lambda handler: handler.answer(503, b"busy")) as server:
        result = cli.json(f"ceiling synthetic --target {server.url} --steps 2,500 --step-duration 2s", status=3)
    assert (result["ended_by"], len(result["steps"]), result["ceiling"]) == ("sustained errors", 1, None)


@pytest.mark.timed
def test_an_interrupt_keeps_the_finished_steps(cli, gb10):
    flags = "--steps 2,3,4,5,6,7 --step-duration 2s --output-tokens 20"
    process = cli.start(f"ceiling synthetic --target {gb10['target']} {flags}")
    cli.journalled('"kind":"step"')
    process.send_signal(signal.SIGINT)
    assert "an interrupt" in cli.finish(process).out
    assert cli.report()["ceiling"]["steps"][0]["users"] == 2
