"""`predict`, on recordings of a server whose costs and settings are known."""

import json
import shutil

import pytest

import tidegauge
from loadgen.sim.host import simulator
from perfmodel.estimates import HEADLINES
from perfmodel.figures import ClientRecords
from perfmodel.replay import replay
from perfmodel.settings import Settings
from perfmodel.work import Workload
from reports.analysis.prediction.fitting import fit_runs
from support.commands import Cli
from support.modelled import COST, conversations, plant_modelled
from support.rows import T0, plant
from telemetry.records import Outcome, Request
from telemetry.store.access import find_run, writing

DAY = "replay --from-run day --fit day"


def fitted(db, *names, **was):
    return fit_runs(db, [find_run(db, name) for name in names], None, was, lambda _: None)


@pytest.fixture(scope="module")
def predicted(tmp_path_factory):
    """A store with a day at 4 sequences, and predictions of it."""
    cli = Cli(tmp_path_factory.mktemp("predicted"))
    with writing(cli.store) as db:
        plant_modelled(db, "day", max_seqs=4, facts={"cache.kv_cache_size_tokens": "760000"})
    return cli.store, json.loads(cli.here(f"predict {DAY} --set max_seqs=4,16,64 --slo ttft.p95<3s --json").out)


@pytest.fixture
def found(cli, predicted):
    shutil.copy(predicted[0], cli.store)
    return predicted[1]


@pytest.mark.e2e
def test_it_predicts_an_untried_limit_and_recommends_the_least_that_will_do(found):
    for prediction in found["predictions"]:
        settings = Settings(max_seqs=prediction["settings"]["max_seqs"])
        truth = ClientRecords.of(replay(Workload(conversations(100, 2, 200)), settings, COST), 3600)
        for name in HEADLINES:
            assert prediction[name]["low"] <= truth.headline(name) <= prediction[name]["high"], (settings, name)
    assert [prediction["verdict"] for prediction in found["predictions"]] == ["fail", "pass", "pass"]
    assert (found["recommended"]["max_seqs"], found["recommended_flags"]) == (16, "--max-num-seqs 16")
    assert [prediction["headroom"]["value"] > 1 for prediction in found["predictions"]] == [False, True, True]
    assert (found["fit"]["settings"]["max_seqs"], found["fit"]["bases"]["max_seqs"]) == (4, "inferred")


@pytest.mark.e2e
def test_outside_what_was_measured_it_says_so_widens_and_gives_a_command(found):
    measured, beyond, _ = found["predictions"]
    assert not measured["extrapolated"] and "at most 4 were measured" in beyond["extrapolated"][0]
    widths = [own["tpot_ms_p50"]["high"] / own["tpot_ms_p50"]["low"] for own in (measured, beyond)]
    assert widths[1] > widths[0] and found["grid_command"].startswith("tidegauge grid --target http://proxy:8000 ")


@pytest.mark.e2e
def test_a_prediction_is_a_labelled_run_with_the_same_figures(cli, found):
    prediction = found["predictions"][1]
    report = cli.json("report", prediction["run_id"])
    assert report["ttft_ms"]["p95"] == pytest.approx(prediction["ttft_ms_p95"]["value"])
    assert report["output_tokens_per_s"] == pytest.approx(prediction["output_tokens_per_s"]["value"], rel=1e-3)
    assert (report["verdict"], report["run"]["source"]) == ("pass", "predict")
    assert cli.json("report", prediction["run_id"], "--slo", "latency.p50<1h", status=3)["verdict"] == "unknown"
    for command in (f"report {prediction['run_id']}", f"compare day {prediction['run_id']}", "runs"):
        assert "predicted" in cli(command, status=(0, 1)).out.lower()


@pytest.mark.e2e
def test_comparing_it_with_the_real_run_shows_how_far_out_it_was(cli, found):
    errors = cli.json("compare", found["predictions"][0]["run_id"], "day", status=(0, 1))["prediction_errors"]
    assert [own["figure"] for own in errors] == list(HEADLINES) and all(own["is_within"] for own in errors)


@pytest.mark.e2e
def test_it_never_counts_as_real(cli, found):
    run_id = found["predictions"][0]["run_id"]
    assert cli.json("report")["run"]["run_id"] == "day"
    assert "is a prediction" in cli.error("postmortem", run_id)
    assert "holds nothing" in cli.error("postmortem --since 1h", status=3)
    for command in (f"predict {DAY} --fit {run_id}", f"ceiling chat --target http://127.0.0.1:1 --against {run_id}"):
        assert "a prediction" in cli.here(command, status=2).err


@pytest.mark.e2e
def test_settings_that_the_traffic_never_reaches_cannot_be_told_apart(cli, found):
    shown = cli.here("predict synthetic --users 2 --requests 30 --fit day --set max_seqs=8,16 --html p.html").out
    assert "cannot tell these settings apart" in shown
    assert "Predicted throughput against latency" in (cli.folder / "p.html").read_text()


@pytest.mark.e2e
def test_overload_that_clients_would_not_wait_for_fails(cli, found):
    line = "predict synthetic --rate 5 --requests 200 --fit day --slo errors<1% --json"
    [prediction] = json.loads(cli.here(line, status=1).out)["predictions"]
    assert prediction["failed"] > 100 and prediction["ttft_ms_p95"]["value"] > 60_000


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--users 1 --requests 9", "give --fit RUN"),
        ("--fit day --set max_seq=8", "Did you mean 'max_seqs'"),
        ("--fit day --set kv_tokens=760,000", "no thousands marks"),
        ("--fit day --set routing=best", "least_conn"),
        ("--fit day --was max_seqs=1,2", "the one value"),
        ("--fit day --users 1 --requests 9 --slo flawed<1%", "not what they say"),
        ("--fit day --users 1 --requests 9 --model small", "did not measure 'small'"),
        ("--fit day --users 1", "Say when to stop"),
    ],
)
@pytest.mark.e2e
def test_bad_flags(cli, found, flags, words):
    assert words in cli.here(f"predict synthetic {flags}", status=2).err
    assert len(cli.runs()) == 4


@pytest.mark.e2e
def test_headroom_is_where_more_of_the_same_load_stops_passing(cli, found):
    def predicted(users):
        line = f"predict chat --users {users} --duration 4m --fit day --set max_seqs=8 --slo ttft.p95<2s --json"
        return json.loads(cli.here(line, status=(0, 1, 3)).out)["predictions"][0]

    most_users = 4 * predicted(4)["headroom"]["value"]
    assert [predicted(round(most_users * times))["ttft_ms_p95"]["value"] < 2000 for times in (0.7, 1.5)] == [
        True,
        False,
    ]


@pytest.mark.e2e
def test_requests_that_all_come_at_once_have_a_headroom(cli, found):
    (cli.folder / "t.jsonl").write_text('{"timestamp": 0, "input_length": 100, "output_length": 50}\n' * 40)
    [prediction] = json.loads(cli.here("predict replay --trace t.jsonl --fit day --json").out)["predictions"]
    assert 0 < prediction["headroom"]["value"] < 1


@pytest.mark.e2e
@pytest.mark.parametrize("requests", [1200, 1600])
def test_turns_that_count_on_a_kv_cache_of_unknown_size_do_not_pass(cli, requests):
    with writing(cli.store) as db:
        plant_modelled(db, "day", sessions=30, length_s=40)
    (cli.folder / "s.toml").write_text(
        '[[mix]]\nkind = "chat"\nturns = 20\nthink_s = {min = 0, max = 1200}\n'
        "prompt_tokens = 300\noutput_tokens = 20\ncancel_share = 0"
    )
    line = f"predict s.toml --users 60 --requests {requests} --fit day --slo ttft.p50<250ms --json"
    [unknown] = json.loads(cli.here(line, status=3).out)["predictions"]
    assert any("KV cache" in reason for reason in unknown["extrapolated"])
    assert json.loads(cli.here(f"{line} --was kv_tokens=2000000").out)["verdict"] == "pass"


@pytest.mark.e2e
def test_the_fpga_is_predicted_with_replies_as_long_as_its_own(cli):
    with writing(cli.store) as db:
        times = {"latency_ms": 30, "ttft_ms": 30, "infer_ms": 2.5, "output_tokens": 50}
        rows = [Request(str(n), T0 + n * 0.373, "speculation", Outcome.OK, visitor=str(n), **times) for n in range(60)]
        plant(db, "light", run={"protocol": "fpga"}, requests=rows)
    found = json.loads(cli.here("predict synthetic --users 160 --requests 1200 --fit light --json").out)
    assert 399 <= found["predictions"][0]["latency_ms_p50"]["value"] <= 510  # ten batches of 40 ms, in whole ticks


def test_too_little_data_is_refused(cli):
    with writing(cli.store) as db:
        plant_modelled(db, "few", sessions=5)
    assert "--profile fit" in cli.here("predict chat --users 1 --duration 1m --fit few", status=3).err


@pytest.mark.e2e
def test_the_fit_finds_the_costs_despite_stray_slow_requests(db):
    def now_and_then(request):
        if request.request_id.endswith("7"):
            request.ttft_ms *= 4

    plant_modelled(db, "day", length_s=100, replicas=2, change=now_and_then)
    found = fitted(db, "day").fit
    assert found.settings.replicas == 2
    for step in ((1, 0, 1, 500, 0), (4, 0, 4, 3000, 0), (1000, 1000, 0, 0, 5e5)):
        assert found.cost.of_step_s(*step) == pytest.approx(COST.of_step_s(*step), rel=0.1)


@pytest.mark.e2e
def test_the_token_budget_is_inferred_and_the_cache_is_worked_out_from_hashes(db):
    uncounted = {"change": lambda request: setattr(request, "cached_tokens", None)}
    plant_modelled(db, "day", length_s=150, token_budget=512, prompt_tokens=1500, **uncounted)
    found = fitted(db, "day")
    assert (found.fit.settings.token_budget, found.bases["token_budget"], found.bases["max_seqs"]) == (
        512,
        "inferred",
        "assumed",
    )
    assert all(miss.median < 0.1 for miss in found.fit.misses)


@pytest.mark.e2e
def test_runs_under_different_settings_share_one_fit(db):
    facts = {"cache.enable_prefix_caching": "True", "cache.num_gpu_blocks": "900 / 1000", "cache.block_size": "16"}
    plant_modelled(db, "two", sessions=40, length_s=40, max_seqs=2)
    plant_modelled(db, "five", sessions=40, length_s=20, max_seqs=5, facts=facts)
    found = fitted(db, "two", "five").fit
    assert (found.settings.max_seqs, found.settings.kv_tokens) == (5, 14_400)
    assert all(miss.median < 0.1 for miss in found.misses)


@pytest.mark.e2e
@pytest.mark.alone
def test_a_grid_on_the_simulator_predicts_a_replay_on_another_setting(cli):
    (cli.folder / "t.csv").write_text(
        "Timestamp,Request tokens,Response tokens\n"
        + "".join(f"{n * 0.15},{300 + n % 7 * 200},{40 + n % 5 * 30}\n" for n in range(60))
    )
    with simulator("gb10", speed=5, replicas=1) as gb10:
        sizes = "--depth 0,4096 --users 1,4,8 --prompt-tokens 512 --output-tokens 48"
        cli(f"grid --target {gb10.replicas[0]} {sizes} --repeats 2 --name box")
    with simulator("gb10", speed=5, replicas=1, max_sequences=2) as gb10:
        cli(f"run replay --trace t.csv --target {gb10.replicas[0]} --name real")
    load = tidegauge.Load("replay", "", trace=str(cli.folder / "t.csv"), name="predicted")
    found = tidegauge.predict(load, cli.store, fit=["box"], set=["max_seqs=2"])
    assert (found["fit"]["settings"]["kv_tokens"], found["fit"]["settings"]["tokens_per_step"]) == (
        760_000,
        pytest.approx(2.5, abs=0.15),
    )
    compared = cli.json("compare predicted real", status=(0, 1))
    assert (compared["paired"]["requests"], compared["a"]["simulated"]) == (60, True)
    assert all(abs(own["error"]) < 0.25 for own in compared["prediction_errors"]), compared["prediction_errors"]
