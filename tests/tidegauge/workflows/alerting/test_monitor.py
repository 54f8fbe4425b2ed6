"""Live alerts in virtual time: the monitor is fed what a recorder would have written by each moment."""

import msgspec
import pytest

from reports.analysis.alerts import Alerts, Sighting
from reports.analysis.diagnosis.codes import HarmKind
from reports.documents.alerts import alert_text
from support.rows import T0, request
from support.served import A, B, served
from telemetry.records import Batch, Run, Sample
from telemetry.wire.reply import Reply
from tidegauge.workflows.alerting.monitor import Monitor


def end_s(row):
    return row.sent_at + row.latency_ms / 1000


def ongoing(row, now_s, frozen_from_s):
    reply = Reply(msgspec.structs.replace(row, ttft_ms=None, tpot_ms=None, output_tokens=None), row.sent_at)
    if row.ttft_ms and (first_s := row.sent_at + row.ttft_ms / 1000) < now_s:
        tpot_s = (row.tpot_ms or 10) / 1000
        for n in range(round((min(now_s, frozen_from_s) - first_s) / tpot_s)):
            reply.output(first_s + n * tpot_s)
    return reply.so_far(now_s)


def told(rows, looks_s, samples=(), slo=(), frozen_from_s=1e9):
    """Each announcement's time, state, cause and text."""
    run = Run("run", "record", T0, "running", name="lab", started_at=T0, settings={"slo": list(slo)})
    run = msgspec.convert(msgspec.to_builtins(run), Run)
    monitor, last_s, said = Monitor(run, 30), T0 - 1, []
    for now_s in (T0 + look_s for look_s in looks_s):
        batch = Batch(
            run=run,
            requests=[row for row in rows if last_s < end_s(row) <= now_s],
            ongoing=[ongoing(row, now_s, T0 + frozen_from_s) for row in rows if row.sent_at + 2 < now_s < end_s(row)],
            samples=[sample for sample in samples if last_s < sample.ts <= now_s],
        )
        said += [(now_s - T0, a.state, a.alert.told.cause, alert_text(run, a)) for a in monitor.look([batch], now_s)]
        assert not monitor.has_crashed_check
        last_s = now_s
    return said


def steady(from_s, to_s, **fields):
    fields = {"ttft_ms": 100, "tpot_ms": 10, "max_gap_ms": 20} | fields
    sizes = {n / 2: 11 + n % 4 * 10 for n in range(2 * from_s, 2 * to_s)}
    return [request(at_s, 90 + 10 * tokens, output_tokens=tokens, **fields) for at_s, tokens in sizes.items()]


def refused(from_s, to_s):
    return [request(n / 2, 2, "http_error", http_status=502) for n in range(2 * from_s, 2 * to_s)]


@pytest.mark.e2e
def test_an_outage_is_told_once_and_once_more_when_it_is_over():
    firing, resolved = told([*steady(0, 60), *refused(60, 73), *steady(73, 120)], [57, 63, 66, 72, 78, 84, 100, 120])
    assert (firing[:3], resolved[1:3]) == ((63, "firing", "outage"), ("resolved", "outage"))
    assert 73 < resolved[0] <= 88
    assert "RESOLVED on lab, after 13 s: From" in resolved[3] and "26 requests failed" in resolved[3]


@pytest.mark.parametrize("ttft_ms", [100, 40_000], ids=["in mid-stream", "before the first token"])
@pytest.mark.e2e
def test_hung_requests_are_told_while_they_are_still_open(ttft_ms):
    hung = [request(19.5 + n / 100, 40_500, ttft_ms=ttft_ms, max_gap_ms=40_000, output_tokens=41) for n in range(4)]
    firing, resolved = told([*steady(15, 19), *hung, *steady(60, 90)], [25, 32, 45, 62, 75, 90], frozen_from_s=20)
    assert (firing[1:3], resolved[1]) == (("firing", "outage"), "resolved")
    assert firing[0] <= 35 and resolved[0] > 60


@pytest.mark.parametrize("how", [{"ttft_ms": 100, "tpot_ms": 10}, {"streamed": False}], ids=["flowing", "whole"])
@pytest.mark.e2e
def test_long_replies_are_no_hang(how):
    long = [request(40 + n / 10, 25_000, output_tokens=2500, **how) for n in range(5)]
    assert told([*steady(0, 40), *long], [52, 58, 64]) == []


@pytest.mark.e2e
def test_an_outage_that_drove_everybody_away_is_not_called_over():
    said = told([*steady(0, 60), *refused(60, 70), *steady(500, 510)], [65, 75, 100, 300, 505, 520])
    assert [(at_s > 500, state) for at_s, state, *_ in said] == [(False, "firing"), (True, "resolved")]


@pytest.mark.e2e
def test_a_server_that_keeps_failing_does_not_flap():
    spells = [row for at_s in range(60, 160, 20) for row in (*refused(at_s, at_s + 8), *steady(at_s + 8, at_s + 20))]
    said = told([*steady(0, 60), *spells, *steady(160, 220)], range(60, 220, 6))
    assert [state for _, state, *_ in said] in (["firing", "resolved"], ["firing", "resolved"] * 2)


@pytest.mark.e2e
def test_a_lasting_slowdown_does_not_become_its_own_baseline():
    rows = served(lambda *_: {"slower": 2.5}, seconds=520)
    slow = [row for row in rows if row.sent_at >= T0 + 420]
    later = [
        msgspec.structs.replace(row, request_id=f"{row.request_id}{n}", sent_at=row.sent_at + 100 * n)
        for n in range(1, 30)
        for row in slow
    ]
    said = told([*rows, *later], [390, 440, 445, 480, *range(600, 3400, 400)])
    assert [entry[1:3] for entry in said] == [("firing", "slowdown")]


@pytest.mark.e2e
def test_a_healthy_server_is_never_spoken_of():
    assert told(served(), range(5, 900, 60), slo=["ttft.p95<2s", "errors<1%"]) == []


@pytest.mark.e2e
def test_readings_alone_show_an_outage_and_its_end():
    def reading(s):
        if 20 <= s < 33:
            return Sample(T0 + s, A, False, "no connection")
        return Sample(T0 + s, A, True, process_started_s=T0 + 33 * (s > 20), running=1, output_tokens_total=s % 33 * 50)

    firing, resolved = told([], [18, 24, 27, 34, 39, 45, 55, 70], samples=list(map(reading, range(70))))
    assert (firing[1], resolved[1]) == ("firing", "resolved")
    assert firing[0] <= 27 and 33 < resolved[0] <= 48


@pytest.mark.e2e
def test_one_replica_of_two_going_down_is_told():
    def reading(s, replica):
        if replica == A and 20 <= s < 50:
            return Sample(T0 + s, A, False, "no connection")
        started_s = 50 * (replica == A and s >= 50)
        counts = {"process_started_s": T0 + started_s, "running": 1, "output_tokens_total": (s - started_s) * 50}
        return Sample(T0 + s, replica, True, **counts)

    samples = [reading(s, replica) for s in range(80) for replica in (A, B)]
    firing, resolved = told([], [*range(22, 38, 3), 48, 54, 66, 78], samples=samples)
    assert (firing[1:3], resolved[1]) == (("firing", "restart"), "resolved")
    assert firing[0] <= 35 and resolved[0] > 50


def readings(replica, frozen_s=(), counted_every_s=1, kv_share=lambda s: 0.2 + s % 5 / 100):
    """Of an engine that does no work in the seconds `frozen_s`."""
    worked_s = 0
    for s in range(90):
        worked_s += s not in frozen_s
        tokens = worked_s // counted_every_s * counted_every_s * 50
        yield Sample(T0 + s, replica, True, running=2, output_tokens_total=tokens, kv_used_share=kv_share(worked_s))


@pytest.mark.parametrize(
    ("also_frozen_s", "cause", "words"),
    [((), "stall", f"{A} stalled"), (range(20, 60), "outage", f"{A} and {B} froze while /health still passed")],
)
@pytest.mark.e2e
def test_an_engine_that_freezes_behind_a_passing_health_check_is_told_in_time(also_frozen_s, cause, words):
    samples = [*readings(A, range(20, 60)), *readings(B, also_frozen_s)]
    firing, resolved = told([], [26, 32, 45, 58, 64, 75], samples=samples)
    assert (firing[:3], resolved[:2]) == ((32, "firing", cause), (75, "resolved"))
    assert words in firing[3]


@pytest.mark.e2e
def test_an_engine_that_counts_tokens_only_when_a_reply_ends_is_not_frozen():
    assert told([], [30, 45, 59, 79], samples=list(readings(A, counted_every_s=20, kv_share=lambda _: 0.2))) == []


@pytest.mark.e2e
def test_nor_is_one_that_works_through_a_long_prompt_in_slow_chunks():
    samples = list(readings(A, range(20, 70)))
    for s, sample in enumerate(samples[20:70]):
        sample.kv_used_share = 0.3 + s // 15 / 10
    assert told([], [34, 49, 64, 80], samples=samples) == []


@pytest.mark.e2e
def test_two_streams_that_never_begin_on_one_replica_are_told_though_replies_are_long():
    def reply(at_s, replica):
        tokens = 200 + round(at_s) % 7 * 100
        fields = {"ttft_ms": 100, "tpot_ms": 10, "max_gap_ms": 20, "output_tokens": tokens}
        return request(at_s, 90 + 10 * tokens, backend=replica, **fields)

    rows = [*(reply(s, A) for s in range(0, 52)), *(reply(s + 0.5, B) for s in range(110))]
    held = [request(60 + n, 45_000, ttft_ms=44_000, tpot_ms=10, output_tokens=101, backend=A) for n in range(2)]
    (firing,) = told([*rows, *held], [59, 66, 72, 75])
    assert firing[1:3] == ("firing", "stall") and firing[0] <= 75


@pytest.mark.e2e
def test_three_failures_that_a_day_would_hold_by_chance_are_no_alert():
    failed = [request(at_s, 50, "http_error", http_status=500) for at_s in (4.1, 6.1, 8.1)]
    assert told([*steady(0, 30), *failed], [9, 12, 15, 18]) == []


def test_the_slow_spell_after_an_outage_is_news_only_if_it_goes_on():
    alerts = Alerts()

    def states(now_s, end_s):
        seen = Sighting(0, end_s, HarmKind.OUTAGE, "outage", None, "", denied_until_s=min(end_s, 36))
        return [told.state for told in alerts.update([seen], now_s, lambda _: True)]

    looks = [(8, 8), (36, 36), (46, 36), (58, 57), (90, 90)]
    assert [states(*look) for look in looks] == [["firing"], [], ["resolved"], [], ["firing"]]


@pytest.mark.e2e
def test_a_failing_replica_that_was_taken_out_of_the_pool_holds_no_alert_open():
    failing = [request(n / 2 + 0.1, 2, "http_error", http_status=500, backend=A) for n in range(120, 140)]
    rows = [*steady(0, 60, backend=A), *failing, *steady(0, 220, backend=B)]
    said = told(rows, [66, 72, 120, 200])
    assert [(at_s, state) for at_s, state, *_ in said] == [(72, "firing"), (200, "resolved")]


@pytest.mark.e2e
def test_an_slo_is_judged_over_the_window():
    rows = [*steady(0, 40), *steady(40, 50, ttft_ms=140), *steady(50, 110)]
    firing, resolved = told(rows, [35, 45, 50, 70, 80, 90, 110], slo=["ttft.p95<120ms"])
    assert (firing[:3], resolved[1]) == ((50, "firing", "slo"), "resolved")
    assert "Over the last 30 s, FAIL ttft.p95<120ms: 140 ms" in firing[3]
    assert 80 <= resolved[0] <= 95


@pytest.mark.e2e
def test_a_creep_of_hours_is_told_though_no_twenty_minutes_show_it():
    def crept(at_s):
        tpot_ms, tokens = 40 * 3 ** (max(0, at_s - 3600) / 14_400), 11 + at_s // 20 % 4 * 10
        return request(at_s, tpot_ms * (9 + tokens), ttft_ms=10 * tpot_ms, tpot_ms=tpot_ms, output_tokens=tokens)

    said = told([crept(at_s) for at_s in range(0, 18_000, 20)], [1500, 3600, 17_000, 17_906, 17_913])
    assert [(at_s, cause) for at_s, _, cause, _ in said] == [(17_913, "slowdown")]
