import json
from collections import Counter

import pytest

from support.paths import CAPTURES
from telemetry.records import Request
from telemetry.wire.fpga import FpgaExchange, Frame, Job, parse_frame

# The outcomes of each transcript's Enters in order, and of its keystrokes by count.
EXPECTED = {
    "enter-miss-batched": (["ok"], {"ok": 1, "superseded": 1}),
    "enter-miss-streamed": (["ok"], {"ok": 7, "superseded": 1}),
    "enter-spam-over-cap": (["timeout"] * 4 + ["ok"] * 8, {}),
    "failure-batch": (["timeout"], {"superseded": 1, "ok": 1}),
    "failure-stream-board-down": (["ok", "empty", "empty", "empty", "ok"], {"superseded": 1}),
    "failure-stream-device-error": (["empty", "empty", "ok"], {}),
    "prompt-over-512": (["ok"], {"ok": 1}),
    "rotation-after-restart": (["ok"], {}),
    "rotation-before-restart": (["ok", "empty"], {"superseded": 1}),
    "typing-then-blit": ([], {"ok": 13, "superseded": 1}),
}


def job(at_s, prompt, is_enter):
    return Job(Request("r", at_s, "any", "cancelled"), at_s, prompt, is_enter)


@pytest.mark.parametrize("path", sorted((CAPTURES / "fpga").glob("wire-*")), ids=lambda path: path.stem)
def test_transcript(path):
    jobs = []
    exchange = FpgaExchange(jobs.append)
    for line in map(json.loads, path.read_text().splitlines()):
        frame = parse_frame(json.dumps(line["frame"]))
        if line["dir"] == "recv":
            exchange.received(frame, line["t"])
        elif not frame.blitted:
            exchange.sent(job(line["t"], frame.prompt, frame.type == "enter"))
    exchange.expire(100)
    jobs.sort(key=lambda job: (job.sent_s, job.echo))
    enters = [job.record.outcome for job in jobs if job.is_enter]
    assert (enters, Counter(job.record.outcome for job in jobs if not job.is_enter)) == EXPECTED[path.stem[5:]]


def test_a_repeated_prompt_matches_the_oldest_and_silence_times_out_at_the_limit():
    exchange, first, second = FpgaExchange(lambda _: None), job(0, "a", True), job(1, "a", True)
    exchange.sent(first)
    exchange.sent(second)
    exchange.received(Frame("authoritative", "a", completion="four", infer_ms=5), 2)
    exchange.received(Frame("authoritative", "a", completion="late"), 17)
    assert (first.record.latency_ms, first.record.infer_ms, first.record.output_tokens) == (2000, 5, 4)
    assert (second.record.outcome, second.record.latency_ms) == ("timeout", 15_000)


def test_an_overtaken_keystroke_that_was_already_running_is_ok():
    exchange, first, second = FpgaExchange(lambda _: None), job(0, "a", False), job(1, "ab", False)
    exchange.sent(first)
    exchange.sent(second)
    exchange.received(Frame("speculation", "a", completion="x"), 2)
    exchange.closed(3, "gone")
    assert (first.record.outcome, second.record.outcome) == ("ok", "connect_error")
