"""Causes that take a replay, or a record, to tell from their look-alikes."""

import pytest

import tidegauge
from reports.analysis.diagnosis import attribution
from reports.analysis.diagnosis.postmortem import diagnose
from reports.to_json import to_json
from support.findings import explain
from support.paths import CAPTURES
from support.rows import T0, plant, request
from support.served import END_S, START_S, A, B, served
from telemetry.figures.scope import Scope
from telemetry.records import Event, EventCode
from telemetry.store.access import writing

CASES = {
    "unit-*": ("slowdown", None, "02:01:40", "slower than usual at the same load"),
    "slow-and-heavier*": ("slowdown", None, "01:00:0", "slower than usual at the same load"),
    "cache-evicted*": ("noisy_client", "batch", "01:00:0", "cached share of prompts fell"),
    "early-deploy*": ("slowdown", None, "02:00:0", "4 times slower"),
    "idle-unload*": ("cold_start", None, "09:00:00", "14 requests waited"),
    "long-prefill*": ("long_prefill", "app", "09:10:00", "Predicted by replay: with vLLM's --long-prefill-token-thr"),
    "*accept-collapse*": ("draft_collapse", "vllm-accept-collapse", "09:10:00", "to 0%"),
    "vllm-bad-config*": ("failed_start", None, "09:00:00", "ValueError: max_num_batched_tokens (2048)"),
    "keepalive-*": ("errors", None, "09:03:24", "5 s after a reply had ended"),
    "llama-kv-full*": ("kv_pressure", "llama-kv-full", "09:06:51", "12 requests failed"),
    "sglang-kv-full*": ("kv_pressure", "sglang-kv-full", "09:00:40", "Lower --max-running-requests, or raise --mem-f"),
}


def of_files(cli, pattern):
    tidegauge.import_files(sorted((CAPTURES / "cases").glob(pattern)), cli.store)
    return tidegauge.postmortem(store=cli.store)


@pytest.mark.e2e
@pytest.mark.parametrize("pattern", CASES)
def test_each_case_is_one_incident_with_its_cause(cli, pattern):
    (cause, subject, start, words), report = CASES[pattern], of_files(cli, pattern)
    (incident,) = report["incidents"]
    assert (incident["cause"], incident["subject"]) == (cause, subject)
    assert f"T{start}" in incident["start"]
    assert words in incident["summary"] + str([[f["observed"], f["remedy"]] for f in report["findings"]]).replace(
        "\\", ""
    )
    assert cause not in [item["code"] for item in report["ruled_out"]]


def test_a_host_that_went_off_when_short_of_memory(cli):
    restart, shortage = of_files(cli, "gb10-wedge*")["findings"]
    assert (shortage["code"], shortage["evidence"]["lines"]) == ("memory_pressure", 80)
    assert "memory" in restart["remedy"] and "power supply" not in restart["remedy"]


def causes(report):
    return [[(one["cause"], one["subject"]) for one in incident["causes"]] for incident in report["incidents"]]


def slower(job, _):
    return {"slower": 3}


@pytest.mark.e2e
def test_a_crash_loop_of_another_unit_joins_no_incidents(db):
    def failing(job, _):
        return {"status": 500 if not START_S + 20 < job["at_s"] < END_S - 20 else 200}

    steps = ((0, EventCode.UNIT_EXITED), (5, EventCode.UNIT_STARTED))
    events = [Event(T0 + n + s, "systemd h", code, "", "foo.service") for n in range(0, 900, 25) for s, code in steps]
    assert causes(explain(db, requests=served(failing), events=events)) == [[("outage", None)]] * 2


@pytest.mark.parametrize(
    ("at_s", "replica", "cause"),
    [(START_S - 2, B, "config_change"), (START_S - 2, A, "slowdown"), (50, B, "slowdown"), (END_S, B, "slowdown")],
)
@pytest.mark.e2e
def test_an_event_is_a_cause_only_on_the_harmed_lane_and_near_the_onset(db, at_s, replica, cause):
    events = [Event(T0 + at_s, "tidegauge", EventCode.CONFIG_CHANGED, "version from 1 to 2", replica)]
    rows = served(lambda job, _: {"slower": 3 if job["replica"] == B else 1})
    assert causes(explain(db, requests=rows, events=events)) == [[(cause, B)]]


@pytest.mark.e2e
def test_a_time_that_every_request_loses_is_the_networks(db):
    rows = served()
    for row in (row for row in rows if START_S <= row.sent_at - T0 < END_S and row.backend == A):
        row.ttft_ms, row.latency_ms = row.ttft_ms + 2000, row.latency_ms + 2000
    assert causes(explain(db, requests=rows)) == [[("network_delay", A)]]


@pytest.mark.parametrize(("after_ms", "found"), [(lambda n: 120_000, True), (lambda n: 5000 * (n % 23), False)])
def test_scattered_failures_are_told_if_they_share_a_limit(db, after_ms, found):
    rows = [request(5 * n, 900) for n in range(3000)]
    rows += [request(1200 * n + 7, after_ms(n + 1), "http_error", http_status=504) for n in range(12)]
    told = [incident["summary"] for incident in explain(db, requests=rows)["incidents"]]
    assert ["timed them out after 2 min" in sentence for sentence in told] == [True] * found


@pytest.mark.parametrize(("failed", "doubts"), [(0, []), (3, ["scattered_failures"])])
def test_a_busy_model_does_not_hide_the_scattered_failures_of_another(db, failed, doubts):
    rows = [request(n, 900, model="busy") for n in range(3000)]
    rows += [request(30 * n + 0.5, 900, model="rare") for n in range(100)]
    rows += [request(1100 * n + 7.5, 5, "http_error", http_status=500, model="rare") for n in range(failed)]
    report = explain(db, requests=rows)
    assert (report["incidents"], report["doubts"]) == ([], doubts)


def test_the_failures_of_an_incident_are_no_doubt_where_its_requests_name_no_model(db):
    rows = [request(n, 900, model="busy") for n in range(3000)]
    for n in range(300):
        is_refused = 100 <= n < 130
        rows.append(
            request(10 * n + 0.5, 5, "http_error", http_status=502) if is_refused else request(10 * n + 0.5, 900)
        )
    report = explain(db, requests=rows)
    assert ([incident["cause"] for incident in report["incidents"]], report["doubts"]) == (["outage"], [])


def test_very_slow_requests_here_and_there_are_not_quiet(db):
    rows = served()
    for row in rows[::45]:
        row.ttft_ms, row.latency_ms = row.ttft_ms + 15_000, row.latency_ms + 15_000
    assert not explain(db, requests=rows)["quiet"]


@pytest.mark.parametrize(("target", "found"), [("http://box", [[("config_change", None)]]), ("http://other", [])])
@pytest.mark.e2e
def test_a_run_that_is_slow_throughout_is_held_to_the_targets_earlier_ones(db, target, found):
    earlier, rows = served(seconds=300), served(seconds=300)
    for row in earlier:
        row.sent_at -= 3600
    for row in rows:
        row.latency_ms, row.ttft_ms, row.tpot_ms = (3 * ms for ms in (row.latency_ms, row.ttft_ms, row.tpot_ms))
    plant(db, "before", {"target": target, "started_at": T0 - 3600, "server": {"version": "1"}}, requests=earlier)
    run = plant(db, "now", {"target": "http://box", "server": {"version": "2"}}, requests=rows)
    assert causes(to_json(diagnose(db, [run], Scope.of(run)))) == found


def test_what_was_measured_and_small_is_ruled_out_and_the_rest_is_not(db):
    report = explain(db, requests=served(slower))
    assert {"noisy_client", "traffic_surge", "heavier_requests"} <= {item["code"] for item in report["ruled_out"]}
    assert {"draft_collapse", "config_change", "gpu_contention"} <= {item["code"] for item in report["not_checked"]}


def test_a_replay_that_breaks_loses_no_incident_and_rules_nothing_out(db, monkeypatch):
    monkeypatch.setattr(attribution.Attribution, "_replayed", lambda *_: 1 / 0)
    report = explain(db, requests=served(lambda job, _: {"slower": 2.5 if job["replica"] == B else 1}))
    assert report["incidents"] and "check_crashed" in report["doubts"]
    assert {"slowdown", "noisy_client"}.isdisjoint(item["code"] for item in report["ruled_out"])


@pytest.mark.e2e
def test_a_remedy_is_tried_with_the_flags_of_that_server(db):
    crowd = [(START_S + n / 5, f"v{n % 30}") for n in range(5 * (END_S - START_S))]
    report = explain(db, run={"server": {"program": "sglang"}}, requests=served(extra=crowd))
    remedy = next(finding["remedy"] for finding in report["findings"] if finding["code"] == "traffic_surge")
    assert "Predicted by replay: with --max-running-requests 6" in remedy and "--max-num-seqs" not in remedy


@pytest.mark.e2e
def test_a_queue_that_luck_could_bring_is_a_harm_when_it_follows_a_changed_setting(cli, load):
    load(CAPTURES / "recorded/fewer-slots.csv")
    assert "slow" not in [incident["harm"] for incident in load.postmortem()["incidents"]]
    change = Event(1798882889.003, "tidegauge", EventCode.CONFIG_CHANGED, "slots from 4 to 1")
    with writing(cli.store) as db:
        db.insert("events", db.value("SELECT run_id FROM runs"), [change])
    assert [one["cause"] for one in load.postmortem()["incidents"] if one["harm"] == "slow"] == ["config_change"]


@pytest.mark.e2e
def test_requests_that_were_sent_before_the_incident_that_held_them_count_in_its_impact(cli):
    report = of_files(cli, "long-prefill*")
    assert report["impact"]["slow_requests"] >= report["incidents"][0]["requests_affected"] == 3


@pytest.mark.e2e
def test_very_slow_requests_here_and_there_are_a_doubt_where_times_vary_widely(db):
    times_ms = [30_000 if n % 40 == 20 else (1300, 3000)[n % 2] for n in range(600)]
    rows = [request(60 * n, time_ms, output_tokens=50, prompt_tokens=100) for n, time_ms in enumerate(times_ms)]
    assert "slow_spells" in explain(db, requests=rows)["doubts"]
