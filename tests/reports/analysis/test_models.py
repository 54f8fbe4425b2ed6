"""Models and targets are lanes: nothing is set against another's usual."""

import json
import time
from random import Random

import pytest

from support.rows import T0, plant, request
from telemetry.slo import parse_slo
from telemetry.store.access import writing
from telemetry.units import iso


def traffic(model, latency_ms, seconds):
    random = Random(f"{model} {seconds}")
    return [request(at_s, latency_ms * random.uniform(0.97, 1.03), model=model) for at_s in seconds]


def mixed(big_every, big_ms=8000):
    return traffic("small", 300, range(600)) + traffic(
        "big:70b", big_ms, [n * big_every for n in range(int(600 / big_every))]
    )


@pytest.fixture
def runs(cli):
    with writing(cli.store) as db:
        for name, rows in (("few", mixed(5)), ("many", mixed(0.5)), ("slower", mixed(5, 12_000))):
            plant(db, name, requests=rows)
    return cli


def test_a_models_name_may_hold_a_colon():
    slo = parse_slo("model=llama3:8b:ttft.p95<2s")
    assert (slo.model, slo.kind, slo.limit) == ("llama3:8b", None, 2000)


@pytest.mark.e2e
def test_slos_and_reports_for_one_model(runs):
    slos = runs.json("report few --slo model=small:latency.p95<1s --slo model=big:70b:latency.p95<1s", status=1)["slos"]
    assert [(slo["verdict"], slo["samples"]) for slo in slos] == [("pass", 600), ("fail", 120)]
    assert runs.json("report few --slo model=none:errors<5%", status=3)["verdict"] == "unknown"
    assert runs.json("report few --model big:70b")["requests"] == 120
    assert "Did you mean 'small'" in runs.error("report few --model smal")
    assert "Drop one of the two" in runs.error("report few --model small --slo model=big:70b:errors<5%")


@pytest.mark.e2e
def test_a_change_in_the_mix_is_not_a_slower_server_and_a_rare_model_that_slows_is(runs):
    assert runs.json("compare few many --strict")["verdict"] == "same"
    slower = runs.json("compare few slower", status=1)
    assert [found[0]["verdict"] for found in slower["by_model"].values()] == ["same", "worse"]
    assert runs.json("compare few slower --model small")["verdict"] == "same"


@pytest.mark.e2e
def test_a_healthy_slow_model_is_quiet_and_one_that_slows_is_named(cli):
    joins = traffic("small", 300, range(900)) + traffic("big", 8000, range(300, 500))
    slows = traffic("small", 300, range(900)) + traffic("big", 800, [*range(400), *range(500, 900)])
    with writing(cli.store) as db:
        plant(db, "joins", requests=joins)
        plant(db, "slows", requests=slows + traffic("big", 4000, range(400, 500)))
    assert cli.json("postmortem joins")["quiet"]
    [incident] = cli.json("postmortem slows")["incidents"]
    assert (incident["harm"], incident["model"], "for the model big" in incident["summary"]) == ("slow", "big", True)
    assert cli.json("postmortem slows --model small")["incidents"] == []


@pytest.mark.e2e
def test_chat_and_embeddings_in_one_access_log_are_two_lanes(load):
    def line(at_s, path, replica, took_s):
        stamp = time.strftime("%d/%b/%Y:%H:%M:%S", time.gmtime(T0 + at_s))
        return (
            f'192.0.2.1 - - [{stamp} +0000] "POST /v1/{path} HTTP/1.1" 200 900 "-" "a" rt={took_s} ua="{replica}:80"\n'
        )

    load.write(
        "access.log",
        "".join(line(n, "chat/completions", "a", 3) + line(n, "embeddings", "b", 0.05) for n in range(300)),
    )
    load("access.log")
    assert load.sql("SELECT DISTINCT api FROM requests ORDER BY 1") == [("chat",), ("embeddings",)]
    assert load.postmortem()["incidents"] == []


@pytest.mark.e2e
def test_one_targets_successes_hide_no_outage_of_anothers_and_a_ceiling_is_left_out(cli):
    refused = [request(n, 1, "http_error", http_status=502) for n in range(100, 150)]
    with writing(cli.store) as db:
        plant(db, "a", {"target": "http://a"}, requests=traffic("m", 100, [*range(100), *range(150, 500)]) + refused)
        plant(db, "b", {"target": "http://b"}, requests=traffic("m", 100, range(500)))
        plant(db, "c", {"target": "http://b", "source": "ceiling"}, requests=refused)
    report = cli.json("postmortem --since", iso(T0))
    assert [(incident["target"], incident["harm"]) for incident in report["incidents"]] == [("http://a", "outage")]
    assert (report["impact"]["availability"], report["summary"]["requests"]) == (pytest.approx(0.9, abs=0.005), 1000)
    assert "Target: http://b" in cli("postmortem --since", iso(T0)).out


@pytest.mark.e2e
def test_a_night_follows_each_model(cli):
    def night(rows, status=0):
        shift_s = time.time() - 700 - T0
        lines = (f"{row.sent_at + shift_s},{row.latency_ms},{row.model}\n" for row in rows)
        for run in cli.runs() if cli.store.exists() else ():
            cli.here("delete --yes", run["run_id"])
        (cli.folder / "day.csv").write_text("sent_at,latency_ms,model\n" + "".join(lines))
        [day] = json.loads(cli.here("nightly n.toml --json", status=status).out)["results"]
        return {change["metric"] for change in day["changes"] if change["verdict"] == "worse"}

    (cli.folder / "n.toml").write_text('[[logs]]\nname = "day"\nfiles = ["day.csv"]\n')
    assert night(mixed(5)) == night(mixed(0.5)) == set()
    assert night(mixed(5, 16_000), status=1) == {"latency_ms.p50 of big:70b", "latency_ms.p95 of big:70b"}


@pytest.mark.e2e
def test_a_rare_kind_that_slows_is_found_although_the_mix_of_models_changed(cli):
    def rare(latency_ms):
        return [request(n * 10, latency_ms + n % 7, model="small", kind="summary") for n in range(60)]

    with writing(cli.store) as db:
        plant(db, "before", requests=mixed(5) + rare(400))
        plant(db, "after", requests=mixed(0.5) + rare(900))
    assert cli.json("compare before after", status=1)["by_kind"]["summary"][0]["verdict"] == "worse"
