"""Days of the diagnosis benchmark on which a look-alike of the planted fault stands out."""

import importlib

import pytest

from support.paths import ROOT

pytestmark = pytest.mark.e2e


@pytest.fixture
def trial(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return lambda fault, number: importlib.import_module("diagnosis").trial(f"january {fault} {number}", fault)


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
