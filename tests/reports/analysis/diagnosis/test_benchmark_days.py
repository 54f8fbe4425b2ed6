"""Days of the diagnosis benchmark on which the planted fault is faint, or a look-alike of it stands out."""

import importlib
import re

import pytest

from support.paths import ROOT

pytestmark = pytest.mark.e2e


@pytest.fixture
def trial(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = importlib.import_module("diagnosis")

    def judged(fault, number, seed="january"):
        return benchmark.trial(f"{seed} {fault} {number}", None if fault == "healthy" else fault)

    return judged


def test_a_replica_with_unanswered_requests_was_not_idle_before_a_cold_start(trial):
    assert trial("hung", 15).cause == "outage"


def test_requests_that_outlast_an_outage_show_no_slow_server_or_network(trial):
    assert trial("hung", 23).cause == "outage"


def test_a_frozen_replica_is_the_cause_of_the_capacity_that_was_lost(trial):
    day = trial("frozen replica", 9)
    assert (day.cause, day.is_right) == ("stall", True)


@pytest.mark.parametrize("number", [7, 12])
def test_a_slight_slowdown_under_new_work_is_not_told_with_confidence(trial, number):
    day = trial("longer prompts", number)
    assert day.cause and (day.is_right or not day.is_sure)


@pytest.mark.parametrize("number", [7, 14, 21])
def test_a_creep_is_taken_neither_for_the_usual_speed_nor_for_luck(trial, number):
    assert trial("creep", number, "february").is_right


def test_a_failed_start_is_the_cause_though_nobody_asked_for_minutes_after_it(trial):
    assert trial("failed start", 12, "february").is_right


@pytest.mark.parametrize(
    ("fault", "number", "seed"), [("one slower", 1, "february"), ("repeated pauses", 11, "january")]
)
def test_a_fault_too_faint_for_an_incident_is_still_a_doubt(trial, fault, number, seed):
    day = trial(fault, number, seed)
    assert not (day.is_quiet or day.is_ruled_out)


@pytest.mark.parametrize(("fault", "number"), [("server errors", 8), ("repeated pauses", 13)])
def test_what_was_seen_only_once_or_twice_is_not_ruled_out(trial, fault, number):
    assert not trial(fault, number, "february").is_ruled_out


@pytest.mark.parametrize(("fault", "number"), [("all slower", 13), ("slower, with longer prompts", 23)])
def test_a_replica_that_is_quick_only_on_its_backlog_was_not_normal(trial, fault, number):
    assert trial(fault, number, "march").is_right


def test_an_alert_gives_the_wait_of_the_requests_that_a_stall_still_holds(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    alerts = importlib.import_module("alerts")
    monkeypatch.setattr(alerts, "AFTER_S", -35)  # it is told long before the stall ends
    [(_, text)] = alerts.follow(alerts.Day("unseen frozen replica 32", "frozen replica"))
    assert 6 < float(re.search(r"waited up to ([\d.]+) s", text)[1]) < 8


@pytest.mark.parametrize(
    ("fault", "number"), [("slower, beside a crash loop", 24), ("one slower", 0), ("slower, with longer prompts", 1)]
)
def test_tokens_that_come_seconds_apart_at_an_even_pace_are_a_slowdown_and_no_stall(trial, fault, number):
    assert trial(fault, number, "april").is_right


@pytest.mark.parametrize(("fault", "number"), [("freeze that thaws", 11), ("hung", 4)])
def test_the_requests_that_a_freeze_held_do_not_teach_what_wait_is_usual(trial, fault, number):
    assert trial(fault, number, "april").is_right


def test_a_prompt_of_a_few_hundred_tokens_is_not_blamed_for_a_freeze(trial):
    day = trial("hung", 2, "april")
    assert day.cause and (day.is_right or not day.is_sure)


@pytest.mark.parametrize("number", [4, 25])
def test_a_row_of_requests_that_were_too_large_is_no_outage(trial, number):
    assert trial("one slower, and a size limit", number, "march").cause in ("errors", "slowdown")


@pytest.mark.parametrize("number", [11, 23])
def test_refusals_among_timeouts_are_a_cause_of_their_own(trial, number):
    assert trial("noisy client, and server errors", number, "april").is_right


def test_a_few_stray_errors_do_not_part_timeouts_from_the_slowdown_that_brought_them(trial):
    assert trial("bad deploy", 11, "april").is_right


@pytest.mark.parametrize(("fault", "number"), [("one slower", 20), ("repeated pauses", 20)])
def test_a_few_very_slow_requests_in_a_row_are_a_doubt(trial, fault, number):
    day = trial(fault, number, "may")
    assert not (day.is_quiet or day.is_ruled_out)


@pytest.mark.parametrize("number", [10, 18])
def test_a_long_prompt_that_held_only_one_request_is_not_ruled_out(trial, number):
    assert not trial("long prefill", number, "may").is_ruled_out


def test_the_time_that_a_stall_held_a_request_is_not_counted_as_its_clients_work(trial):
    assert trial("frozen replica", 1, "may").is_right


@pytest.mark.parametrize("number", [24, 40])
def test_a_session_with_large_prompts_in_a_log_without_sizes_is_no_incident(trial, number):
    assert not trial("healthy", number, "may").strays


def test_a_slowdown_that_only_eight_requests_met_is_replayed_as_one(trial):
    assert trial("one slower", 11, "june").is_right


@pytest.mark.parametrize(("fault", "number"), [("slower, beside a crash loop", 2), ("slower, with longer prompts", 6)])
def test_a_server_so_slow_that_it_finishes_nothing_has_not_got_faster(trial, fault, number):
    assert trial(fault, number, "july").is_right


def test_a_silence_under_new_work_is_no_certain_outage(trial):
    day = trial("evicting client", 14, "june")
    assert day.cause and (day.is_right or not day.is_sure)


@pytest.mark.parametrize("number", [6, 18])
def test_a_server_that_is_slow_for_most_of_the_day_has_no_cold_starts(trial, number):
    day = trial("bad deploy", number, "june")
    assert day.is_right and not day.strays


@pytest.mark.parametrize("number", [1, 12])
def test_a_changed_setting_is_the_cause_of_a_queue_that_took_minutes_to_build(trial, number):
    assert trial("fewer slots", number, "august").is_right


def test_a_slowdown_that_the_model_takes_for_crowding_does_not_become_the_days_usual(trial):
    day = trial("bad deploy", 24, "august")
    assert day.cause and not day.is_ruled_out
