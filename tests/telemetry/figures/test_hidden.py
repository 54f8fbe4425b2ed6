"""What an access log alone can and cannot say of streams that died."""

import random
from datetime import UTC, datetime

import pytest

from support.rows import T0, plant, request
from telemetry.figures.hidden import hidden_failures
from telemetry.figures.scope import Scope
from telemetry.records import Event, EventCode

START_S = 1_772_582_400


def access_log(seed, dead_s=range(0)):
    """An hour of one replica, whose streams in `dead_s` end at a random point."""
    draw, lines = random.Random(seed), []
    for at_s in range(0, 3600, 3):
        size = round(draw.lognormvariate(10, 0.5) * (draw.uniform(0.02, 0.6) if at_s in dead_s else 1))
        stamp = datetime.fromtimestamp(START_S + at_s, UTC).strftime("%d/%b/%Y:%H:%M:%S +0000")
        request = f'"POST /v1/chat/completions HTTP/1.1" 200 {size} "-" "app/1.0"'
        lines.append(f'203.0.113.{draw.randrange(8)} - - [{stamp}] {request} rt=2.0 ua="192.0.2.11:8000"\n')
    return "".join(lines)


@pytest.mark.parametrize("seed", range(2))
def test_a_spell_of_short_replies_is_told_and_nothing_passes_over_it(load, seed):
    load.write("access.log", access_log(seed, range(1800, 2100)))
    load("access.log")
    report = load.report(slo=["errors<1%"])
    [spell] = report["hidden_failures"]["short_replies"]
    edges_s = [datetime.fromisoformat(spell[edge]).timestamp() - START_S for edge in ("start", "end")]
    assert edges_s == pytest.approx([1800, 2100], abs=30)
    assert (report["verdict"], report["run_verdict"]["problems"]) == ("unknown", ["failures_hidden"])


@pytest.mark.e2e
def test_a_healthy_access_log_passes_but_is_quiet_only_with_its_error_log(load):
    load.write("access.log", access_log(seed=0))
    load("access.log", name="day")
    assert load.report(slo=["errors<1%"])["verdict"] == "pass"
    assert (load.postmortem()["quiet"], load.postmortem()["doubts"]) == (False, ["hidden_failures"])
    load.write("error.log", "")
    load("error.log", into="day")
    assert load.postmortem()["quiet"]


def test_one_models_logged_failures_are_not_hidden_failures_of_another(db):
    requests = [request(n, 1, "http_error", model="a") for n in range(3)] + [request(5, model="b")]
    events = [Event(T0 + n, "vLLM", EventCode.SERVER_ERROR, "500") for n in range(4)]
    plant(db, "r", requests=requests, events=events)
    assert hidden_failures(db, Scope(("r",), model="b")).logged_by_servers == 1
