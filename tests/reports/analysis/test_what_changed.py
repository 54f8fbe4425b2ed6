"""What a comparison and a night say has changed."""

from random import Random

import pytest

from reports.analysis.compare.runs import compare_runs
from reports.analysis.nights import JobKind, JobResult, Night, against_history
from reports.analysis.trends import stored_nights
from reports.documents.night import what_changed
from reports.to_json import to_json
from support.rows import T0, plant, request
from support.servers import free_port
from telemetry.results import Verdict
from telemetry.store.access import reading
from telemetry.units import utc


def run(db, name, server=None, tpot_ms=10, rare_ms=500, cached=0):
    random, rows = Random(name), []
    for n in range(1200):
        kind, latency_ms = ("rare", rare_ms) if n % 40 == 0 else ("chat", 1000)
        timings = {"ttft_ms": 200 * random.uniform(0.99, 1.01), "tpot_ms": tpot_ms * random.uniform(0.99, 1.01)}
        tokens = {"prompt_tokens": 1000, "cached_tokens": cached}
        rows.append(request(n / 10, latency_ms * random.uniform(0.99, 1.01), kind=kind, **timings, **tokens))
    return plant(db, name, {"server": server}, requests=rows)


def compared(db, a=None, **b):
    found = to_json(compare_runs(db, run(db, "a", a), run(db, "b", **b)))
    return found, {change["metric"]: change for change in found["metrics"]}


@pytest.mark.e2e
def test_the_servers_differences_and_time_per_token(db):
    found, metrics = compared(
        db, {"version": "1", "slots": "4", "context": "9"}, server={"version": "2", "slots": "4"}, tpot_ms=13
    )
    assert (found["server_changes"], found["verdict"]) == ({"version": ["1", "2"]}, "worse")
    prefill = metrics["prefill_tokens_per_s.p50"]
    assert (metrics["tpot_ms.p50"]["verdict"], prefill["verdict"]) == ("worse", "same")
    assert prefill["a"] == pytest.approx(5000, rel=0.01)


@pytest.mark.e2e
def test_a_rare_kind_that_got_worse_is_not_lost_in_the_whole(db):
    found, metrics = compared(db, rare_ms=900)
    assert (metrics["latency_ms.p50"]["verdict"], metrics["latency_ms.p95"]["verdict"]) == ("same", "same")
    assert (found["by_kind"]["rare"][0]["verdict"], found["verdict"], found["server_changes"]) == (
        "worse",
        "worse",
        None,
    )


@pytest.mark.e2e
def test_a_better_cache_is_not_a_slower_prefill(db):
    found, metrics = compared(db, cached=800)
    assert (metrics["prefill_tokens_per_s.p50"]["verdict"], found["verdict"]) == (None, "same")


def nights(*each):
    history = []
    for n, fields in enumerate(each):
        job = JobResult(**{"name": "j", "kind": JobKind.RUN, "verdict": Verdict.PASS, "key": "k"} | fields)
        result = against_history(job, history, 0.1, T0 + n, accept=False)
        history.append(result.trend[-1])
    return result, what_changed(Night(verdict=result.verdict, started=utc(T0), config="", folder="", results=[result]))


@pytest.mark.parametrize(
    ("metric", "before", "now", "verdict"),
    [("ttft_ms.p95", 11, 15, "pass"), ("ttft_ms.p95", 11, 30, "fail"), ("tpot_ms.p50", 11, 15, "fail")],
)
def test_a_few_milliseconds_fail_a_night_only_if_they_are_added_to_each_token(metric, before, now, verdict):
    assert nights({"values": {metric: before}}, {"values": {metric: now}})[0].verdict == verdict


def test_a_regressed_night_names_what_changed_since_its_baseline():
    slow = {"values": {"ttft_ms.p95": 900}, "server": {"version": "0.30"}}
    _, news = nights({"values": {"ttft_ms.p95": 300}, "server": {"version": "0.28"}}, slow, slow)
    assert news[-1] == "j: Changed since its baseline: version from 0.28 to 0.30."


def test_a_night_with_the_server_down_joins_the_trend():
    down = {"key": None, "verdict": Verdict.UNKNOWN, "problem": "Cannot reach it."}
    result, _ = nights({"values": {"ttft_ms.p95": 300}}, down, {"values": {"ttft_ms.p95": 900}})
    assert [night.verdict for night in result.trend] == ["pass", "unknown", "fail"]


@pytest.mark.e2e
def test_it_is_kept_in_the_store(cli):
    job = (
        f'[[run]]\nname = "a"\nscenario = "chat"\ntarget = "http://127.0.0.1:{free_port()}"\nusers = 1\nrequests = 1\n'
    )
    (cli.folder / "n.toml").write_text(job)
    cli("nightly n.toml", status=3)
    with reading(cli.store) as db:
        assert [(night.verdict, night.problem[:12]) for night in stored_nights(db)] == [("unknown", "Cannot reach")]


@pytest.mark.e2e
def test_accepting_one_test_leaves_the_other_regressed(cli, monkeypatch):
    monkeypatch.setattr("vl_convert.vegalite_to_svg", lambda *_, **__: "<svg/>")
    (cli.folder / "n.toml").write_text("".join(f'[[logs]]\nname = "{n}"\nfiles = ["{n}.csv"]\n' for n in "ab"))
    for day, (latency_ms, arguments, status) in enumerate([(100, "n.toml", 0), (900, "--accept a n.toml", 1)]):
        monkeypatch.setattr("time.time", lambda day=day: T0 + 100_000 * day + 99)
        for name in "ab":
            rows = "".join(f"{T0 + 100_000 * day + n},{latency_ms},{name}\n" for n in range(30))
            (cli.folder / f"{name}.csv").write_text(f"sent_at,latency_ms,client\n{rows}")
        said = cli.here(f"nightly {arguments}", status=status).out
    assert "a: pass" in said and "b: fail" in said and "tokens out" in said
    assert "no test 'c'" in cli.here("nightly n.toml --accept c", status=2).err
