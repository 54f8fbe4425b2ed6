"""Each kind of fault in other shapes than that of its captured case."""

import gzip
from random import Random

import pytest

import tidegauge
from support.batching import Job, as_logged, batched, chat
from support.findings import explain
from support.paths import CAPTURES
from support.rows import T0, request
from support.served import END_S, START_S, A, B, served
from telemetry.records import Event, EventCode, Sample

pytestmark = pytest.mark.e2e


def causes(report):
    return [(incident["cause"], incident["subject"]) for incident in report["incidents"]]


def during(rows, start_s=START_S, end_s=END_S):
    return [row for row in rows if start_s <= row.sent_at - T0 < end_s]


def slow_for_some(one_in, factor):
    rows = served()
    for row in rows:
        row.backend = None
    for row in during(rows)[::one_in]:
        row.latency_ms, row.ttft_ms, row.tpot_ms = (factor * ms for ms in (row.latency_ms, row.ttft_ms, row.tpot_ms))
    return rows


@pytest.mark.parametrize(("one_in", "factor"), [(10, 10), (10, 4), (4, 2.5)])
def test_a_spell_in_which_a_few_were_far_slower_is_not_quiet(db, one_in, factor):
    assert not explain(db, requests=slow_for_some(one_in, factor))["quiet"]


def test_a_slow_replica_that_nothing_names_is_told_by_its_own_requests(db):
    report = explain(db, requests=slow_for_some(4, 10))
    (incident,) = report["incidents"]
    assert incident["requests_affected"] == pytest.approx((END_S - START_S) / 4, rel=0.15)
    assert report["impact"]["availability"] == 1


def test_the_factor_that_is_told_is_that_of_the_requests_that_were_slow(db):
    random, rows = Random(3), []
    for n in range(4000):
        tokens, client = round(100 * random.lognormvariate(0, 0.6)), f"v{random.randrange(12)}"
        factor = 5 if client == "v3" and 1000 < n < 2000 else 1
        sizes = {"output_tokens": tokens, "prompt_tokens": 500}
        rows.append(request(5 * n, factor * (200 + 20 * tokens), ttft_ms=200 * factor, visitor=client, **sizes))
    (incident,) = explain(db, requests=rows)["incidents"]
    assert "replies took 5 times as long" in incident["summary"]


def with_failures(outcome, status, after_ms, backends):
    random = Random(1)
    rows = [request(5 * n, random.uniform(900, 5000), backend=(A, B)[n % 2]) for n in range(3000)]
    return rows + [
        request(1200 * n + 7, after_ms(random), outcome, http_status=status, backend=backends[n % len(backends)])
        for n in range(12)
    ]


@pytest.mark.parametrize(
    ("outcome", "status"), [("http_error", 502), ("http_error", 524), ("http_error", 408), ("timeout", None)]
)
def test_scattered_failures_after_one_time_are_told_whatever_their_status(db, outcome, status):
    rows = with_failures(outcome, status, lambda random: 30_000 + random.uniform(0, 20), (A, B))
    (incident,) = explain(db, requests=rows)["incidents"]
    assert "after 30 s" in incident["summary"]


@pytest.mark.parametrize(("backends", "found"), [((B,), [("errors", B)]), ((A, B), [])])
def test_scattered_failures_on_one_replica_are_told(db, backends, found):
    rows = with_failures("http_error", 500, lambda random: random.uniform(3, 900), backends)
    assert causes(explain(db, requests=rows)) == found


@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize(("load_s", "cold_share"), [(15, 0.5), (15, 0.75), (6, 0.1), (0, 0.5)])
def test_a_cold_start_is_found_even_where_most_requests_meet_one(db, load_s, cold_share, is_streamed):
    random, ended_s, rows, starts = Random(4), 0, [], 0
    for _ in range(120):
        starts += (is_cold := random.random() < cold_share)
        sent_s = ended_s + (random.uniform(330, 4000) if is_cold else random.uniform(15, 120))
        prompt, output = (round(usual * random.lognormvariate(0, 0.7)) for usual in (800, 150))
        ttft_ms = 1000 * load_s * is_cold + 50 + 0.4 * prompt
        latency_ms, sizes = ttft_ms + 25 * output, {"prompt_tokens": prompt, "output_tokens": output}
        rows.append(request(sent_s, latency_ms, ttft_ms=ttft_ms if is_streamed else None, **sizes))
        ended_s = sent_s + latency_ms / 1000
    report = explain(db, requests=rows)
    assert causes(report) == [("cold_start", None)] * bool(load_s)
    for incident in report["incidents"]:
        assert incident["requests_affected"] == pytest.approx(starts, abs=1)


@pytest.mark.parametrize("view", [list, as_logged])
def test_a_prompt_that_takes_a_quarter_of_a_minute_is_a_long_prefill(db, view):
    rows = view(batched([*chat(1, 4, 900), Job(400, "agent", 22_000, 200)]))
    assert causes(explain(db, requests=rows)) == [("long_prefill", "agent")]


def test_the_long_waits_at_a_slower_server_are_no_outage(db):
    rows = batched(chat(2, 12, 6000), slower=lambda at_s: 3 if at_s > 400 else 1)
    assert [(one["harm"], one["cause"]) for one in explain(db, requests=rows)["incidents"]] == [("slow", "slowdown")]


def test_headers_that_wait_for_no_prefill_and_come_late_show_the_network(db):
    rows = as_logged(batched(chat(5, 4, 1800)))
    for row in during(rows, 900, 1200):
        row.header_ms, row.latency_ms = row.header_ms + 2000, row.latency_ms + 2000
    assert causes(explain(db, requests=rows)) == [("network_delay", None)]


def half_uncached():
    jobs = chat(5, 3.2, 1800, prompt=6000, cached_share=0.9)
    for job in [job for job in jobs if 900 < job.sent_s < 1200][::2]:
        job.cached = 0
    return batched(jobs)


def test_a_cache_that_only_some_requests_lose_is_put_back_for_the_whole_span(db):
    (incident,) = explain(db, requests=half_uncached())["incidents"]
    assert (incident["cause"], incident["causes"][0]["share"] > 0.7) == ("cache_loss", True)


def test_a_lost_cache_that_cannot_be_seen_is_no_likely_slowdown(db):
    rows = half_uncached()
    for row in rows:
        row.cached_tokens = None
    report = explain(db, requests=rows)
    assert [incident["confidence"] for incident in report["incidents"]] == ["possible"]
    assert "a lost cache would look the same" in str(report["findings"])


def test_a_lost_cache_shows_in_the_counters_where_replies_do_not_say(db):
    def reading(at_s, replica):
        sent = [row for row in during(rows, 0, at_s) if row.backend == replica]
        hits, queries = sum(row.cached_tokens for row in sent), sum(row.prompt_tokens for row in sent)
        counters = {"output_tokens_total": 30 * at_s, "prefix_hits_total": hits, "prefix_queries_total": queries}
        return Sample(T0 + at_s, replica, healthy=True, **counters)

    rows = served(lambda job, _: {"cached": 0})
    samples = [reading(at_s, replica) for at_s in range(0, 900, 5) for replica in (A, B)]
    for row in rows:
        row.cached_tokens = None
    assert causes(explain(db, requests=rows, samples=samples)) == [("cache_loss", None)]


def test_a_client_that_evicts_the_cache_is_not_hidden_by_the_work_that_this_makes_for_the_others(cli):
    lines = gzip.decompress((CAPTURES / "cases/cache-evicted.csv.gz").read_bytes()).decode().splitlines(True)
    batch, others = ([line for line in lines if ("batch" in line) is is_own] for is_own in (True, False))
    (table := cli.folder / "lighter.csv").write_text("".join(others + batch[::8]))
    tidegauge.import_files([table], cli.store)
    assert causes(tidegauge.postmortem(store=cli.store)) == [("noisy_client", "batch")]


@pytest.mark.parametrize(("factor", "found"), [(1.7, [("draft_collapse", None)]), (1, [])])
def test_a_lesser_fall_in_drafts_is_told_only_if_it_slowed_replies(db, factor, found):
    rows = batched(chat(1, 5, 1800), slower=lambda at_s: factor if 900 < at_s < 1300 else 1)
    for row in rows:
        share = 0.3 if 900 < row.sent_at - T0 < 1300 else 0.75
        row.draft_tokens, row.accepted_tokens = row.output_tokens, round(share * row.output_tokens)
    assert causes(explain(db, requests=rows)) == found


@pytest.mark.parametrize(("since_s", "cause"), [(0, "outage"), (START_S, "restart_loop")])
def test_a_loop_that_was_harmless_is_no_cause_whatever_its_unit_is_called(db, since_s, cause):
    steps = ((0, EventCode.UNIT_EXITED), (5, EventCode.UNIT_STARTED))
    stops_s, unit = range(since_s, END_S, 25), "vllm-exporter.service"
    events = [Event(T0 + at_s + after_s, "systemd h", code, "", unit) for at_s in stops_s for after_s, code in steps]
    assert causes(explain(db, requests=served(lambda *_: {"status": 502}), events=events)) == [(cause, None)]


def test_two_models_that_suffer_in_different_ways_at_once_are_two_incidents(db):
    slow = served(lambda *_: {"slower": 3})
    failing = served(lambda _, random: {"status": 500 if random.random() < 0.4 else 200})
    for row in slow:
        row.model = "big"
    for row in failing:
        row.model, row.backend = "small", f"other-{row.backend}"
    found = [(one["model"], one["cause"]) for one in explain(db, requests=slow + failing)["incidents"]]
    assert found == [("big", "slowdown"), ("small", "errors")]
