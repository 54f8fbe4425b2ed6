"""`tidegauge ceiling`, through real Locust processes."""

import signal
import threading
import time

import pytest

from dashboards.site.ceilings import ceilings_page
from dashboards.site.findings import KeptFindings
from dashboards.site.recent import RecentDays
from loadgen.sim.host import simulator
from reports.render.markdown import to_markdown
from support.rows import plant, request
from support.servers import HELLO, event, scripted
from telemetry.records import Connection
from telemetry.store.access import reading, writing

pytestmark = pytest.mark.e2e


def test_an_output_that_cannot_be_written_is_refused_before_any_load(cli):
    with scripted() as server:
        assert "Cannot write" in cli.error(f"ceiling synthetic --target {server.url} --steps 1 --html .")
    assert not server.seen


def answer_unhurried(handler):
    """The first token comes by itself, so that a hiccup of this machine cannot put its time in doubt."""
    handler.stream([event({"content": "Well,"}), HELLO], gap_s=0.05)


@pytest.mark.alone
def test_a_queue_of_known_capacity(cli):
    """One server taking 40 ms a request: 25 a second."""
    lock, free_at = threading.Lock(), [0.0]

    def queue(handler):
        with lock:
            free_at[0] = done_at = max(free_at[0], time.monotonic()) + 0.04
        time.sleep(max(0, done_at - time.monotonic()))
        answer_unhurried(handler)

    with scripted(queue) as server:
        flags = "--rate 18 --arrivals constant --slo latency.p95<300ms --step-duration 3s"
        result = cli.json(f"ceiling synthetic --target {server.url} {flags}")
    assert (result["ceiling"], result["ended_by"]) == (pytest.approx(25, rel=0.1), "confirmed")
    assert result["steps"][1]["why"] == "the queue was still growing"


@pytest.mark.alone
def test_steps_on_the_simulator_with_headroom_pages_and_a_comparison(cli):
    with writing(cli.store) as db:
        plant(db, "day", requests=[request(n) for n in range(60)], connections=[Connection(c, 1e9) for c in "ab"])
    with simulator("gb10", speed=20, replicas=1, max_sequences=16) as sim:
        command = f"ceiling synthetic --target {sim.replicas[0]} --steps 8,16 --step-duration 4s --output-tokens 250"
        long = cli.json(f"{command} --prompt-tokens 4000 --name long --html c.html --markdown c.md --against day")
        short = cli.json(f"{command} --prompt-tokens 200 --name short --slo latency.p95<20s --against day")
    speeds = [step["output_tokens_per_s"] / 20 for result in (long, short) for step in result["steps"]]
    assert speeds == pytest.approx([90, 111, 109, 150], rel=0.2)  # the first two as the model has them
    assert (long["falls_after"], short["ceiling"], short["at_least"]) == (None, 16, True)
    assert short["headroom"]["at_slo"]["times"] == pytest.approx(short["requests_per_s"] / (60 / 59.1))
    assert long["headroom"]["error_free"]["times"] == 8
    assert (cli.folder / "c.html").read_text().count("<svg xmlns") == len(list(cli.folder.glob("c-*.svg"))) == 4
    compared = cli.json("compare long short")
    assert "workloads differ" in compared["warnings"][0]
    assert (compared["metrics"][0]["change"], compared["metrics"][0]["verdict"]) == (0, None)
    assert "SLOs differ" in compared["warnings"][1]
    with reading(cli.store) as db:
        page = ceilings_page(db, RecentDays(db, KeptFindings(), wants_findings=True))
    assert "at least 16 users" in to_markdown(page.document, "")[0]


@pytest.mark.alone
@pytest.mark.parametrize(("steps", "verdicts", "ceiling"), [("2,6,8", ["pass", "fail"], 2), ("6,8", ["fail"], None)])
def test_a_step_at_which_the_server_hangs_fails(cli, steps, verdicts, ceiling):
    slots, frozen = threading.Semaphore(5), threading.Event()

    def freeze_when_full(handler):
        if not slots.acquire(blocking=False):
            frozen.set()
        handler.server.closing.wait(60 if frozen.is_set() else 0.05)
        slots.release()
        handler.stream([HELLO])

    with scripted(freeze_when_full) as server:
        flags = f"--steps {steps} --step-duration 3s --max-step-duration 8s --slo latency.p95<1s"
        result = cli.json(f"ceiling synthetic --target {server.url} {flags}", status=1)
    assert ([step["verdict"] for step in result["steps"]], result["ceiling"]) == (verdicts, ceiling)


def test_sustained_errors_stop_it(cli):
    with scripted(lambda handler: handler.answer(503, b"busy")) as server:
        result = cli.json(f"ceiling synthetic --target {server.url} --steps 2,500 --step-duration 2s", status=3)
    assert (result["ended_by"], len(result["steps"]), result["ceiling"]) == ("sustained errors", 1, None)


@pytest.mark.alone
def test_an_interrupt_keeps_the_finished_steps(cli):
    with scripted(answer_unhurried) as server:
        process = cli.start(f"ceiling synthetic --target {server.url} --steps 2,3,4,5,6,7 --step-duration 2s")
        cli.journalled('"kind":"step"')
        process.send_signal(signal.SIGINT)
        assert "an interrupt" in cli.finish(process).out
    assert cli.report()["ceiling"]["steps"][0]["users"] == 2
