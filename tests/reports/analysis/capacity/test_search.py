import functools
import itertools

import msgspec
import pytest

from dashboards.site.findings import KeptFindings
from dashboards.site.recent import RecentDays, real_traffic
from reports.analysis.capacity.ceiling import conclude, headroom
from reports.analysis.capacity.results import SearchEnd, Step
from reports.analysis.capacity.search import Search
from reports.analysis.compare.changes import ceiling_change
from reports.documents.ceiling import ceiling_headline
from support.findings import explain, spans
from support.rows import T0, plant, request
from telemetry.figures.scope import Scope
from telemetry.figures.summary import summarize
from telemetry.records import LoadModel, Run, Sample
from telemetry.results import GeneratorFigures, Peaks, Verdict
from telemetry.store.db import in_memory
from telemetry.units import utc

USERS, RATE = LoadModel.USERS, LoadModel.RATE


@functools.cache
def one_requests_figures():
    plant(db := in_memory(), requests=[request(0)])
    return summarize(db, Scope(("run",)))


def fake_step(unit, level, verdict=Verdict.PASS, tokens=None, limited=False, too_short=False):
    return Step(
        unit=unit,
        level=level,
        start=utc(T0),
        end=utc(T0 + 1),
        duration_s=1,
        figures=msgspec.structs.replace(one_requests_figures(), generator=GeneratorFigures(limited=limited)),
        requests_per_s=0 if tokens == 0 else level,
        output_tokens_per_s=level if tokens is None else tokens,
        user_tokens_per_s=1,
        mean_in_flight=level,
        slos=[],
        verdict=Verdict.UNKNOWN if limited or too_short else verdict,
        reason=None,
        too_short=too_short,
        sustained_errors=False,
    )


def searched(search, answer):
    steps = []
    while not isinstance(level := search.next_level(steps), SearchEnd):
        steps.append(fake_step(search.unit, level, **answer(level, steps)))
    settings = {"load_model": search.unit, "slo": ["errors<1%"] * search.has_slo, "replica": ["a", "b"]}
    return conclude(Run("run", "ceiling", T0, "finished", settings=settings), steps, level)


def passes(met):
    return {"verdict": Verdict.PASS if met else Verdict.FAIL}


@pytest.mark.parametrize("unit", [USERS, RATE])
@pytest.mark.parametrize("capacity", [1, 3, 37, 640, 2999])
def test_the_search_lands_within_a_tenth_and_confirms(unit, capacity):
    found = searched(Search(unit, 8, 4096, True), lambda level, _: passes(level <= capacity))
    assert 0.9 * capacity <= found.level <= capacity
    assert (found.at_least, [step.level for step in found.steps].count(found.level)) == (False, 2)


def test_a_level_that_fails_its_confirmation_is_not_the_ceiling():
    def flaky(level, steps):
        again = any(step.level == level for step in steps)
        return passes(level < 32 or (level == 32 and not again))

    assert 28 <= searched(Search(USERS, 1, 99, True), flaky).level < 32


def test_the_cap_and_the_generator_give_at_least():
    capped = searched(Search(USERS, 1, 20, True), lambda *_: {})
    limited = searched(Search(USERS, 1, 99, True), lambda level, _: {"limited": level > 8})
    assert (capped.level, capped.at_least, capped.steps[-1].level, capped.ended_by) == (20, True, 20, SearchEnd.CAP)
    assert (limited.level, limited.at_least, limited.ended_by) == (8, True, SearchEnd.GENERATOR)


def test_without_an_slo_it_finds_the_knee_and_the_fall():
    found = searched(Search(USERS, 1, 99, False), lambda level, _: {"tokens": level if level <= 8 else 5})
    assert (found.level, found.falls_after, found.concurrency_per_replica) == (8, 8, 4)
    room = headroom(found, Peaks(peak_requests_per_s=2, peak_connections=4))
    assert (room.at_slo.times, room.error_free.times) == (None, 4)


@pytest.mark.parametrize(("crowded_tokens", "falls"), [(880, True), (920, False)])
def test_a_ceiling_and_a_post_mortem_agree_on_when_more_load_gives_less(db, crowded_tokens, falls):
    speeds = {8: 1000, 16: crowded_tokens}
    ceiling = searched(Search(USERS, 8, 16, False), lambda level, _: {"tokens": speeds[level]})
    running = [8] * 30 + [16] * 30
    counted = zip(running, itertools.accumulate(map(speeds.get, running)), strict=True)
    samples = [Sample(T0 + n, "a:1", running=now, output_tokens_total=total) for n, (now, total) in enumerate(counted)]
    codes = [code for code, *_ in spans(explain(db, samples=samples))]
    assert (ceiling.falls_after == 8, "past_knee" in codes) == (falls, falls)


def test_a_server_that_answers_nothing_gets_no_more_load():
    nothing = fake_step(USERS, 1, tokens=0, too_short=True)
    assert Search(USERS, 1, 99, True).next_level([nothing]) is SearchEnd.NO_OUTPUT


def test_a_ceiling_with_an_unjudged_step_is_a_range_and_no_ground_for_a_change():
    search = Search(USERS, 1, 99, True, [2, 12, 24])
    vague = searched(search, lambda level, _: {"too_short": True} if level == 12 else passes(level < 12))
    assert ceiling_headline(vague).startswith(
        "The ceiling lies between 2 users, which met the SLO at 2 requests/s, and 24"
    )
    assert (vague.level, vague.is_exact, vague.upper_bound) == (2, False, 23)
    change = ceiling_change(vague, searched(search, lambda level, _: passes(level < 24)), 0.05)
    assert (change.change, change.verdict) == (None, "unknown")
    assert searched(Search(USERS, 1, 99, True), lambda level, _: passes(level <= 40)).is_exact


def advice(*steps):
    run = Run("run", "ceiling", T0, "finished", settings={"load_model": USERS, "slo": ["errors<1%"]})
    found = conclude(run, [fake_step(USERS, level, **fields) for level, fields in steps], SearchEnd.LAST_STEP)
    return found.concurrency_per_replica, found.no_advice


def test_a_concurrency_is_recommended_only_where_the_next_level_showed_that_more_does_not_help():
    assert advice((4, {}), (8, {}), (12, {"tokens": 8.1})) == (8, None)
    assert advice((4, {}), (8, {}), (12, passes(False))) == (8, None)
    assert advice((4, {}), (8, {})) == (None, "still_rising")
    assert advice((4, {}), (8, {}), (12, {"too_short": True})) == (None, "next_unjudged")
    assert advice((4, passes(False))) == (None, "none_passed")


def test_a_later_quiet_hour_does_not_raise_the_headroom(db):
    ceiling = searched(Search(USERS, 1, 99, True), lambda level, _: passes(level <= 3))
    busy = plant(db, "busy", requests=[request(n / 4) for n in range(120)] + [request(60)])
    quiet = plant(
        db, "quiet", {"started_at": T0 + 3 * 86_400}, requests=[request(3 * 86_400 + 5 * n) for n in range(60)]
    )
    tile = RecentDays(db, KeptFindings(), True).headroom_tile(ceiling, real_traffic([busy, quiet], None))
    assert (tile.value, tile.tone) == ("0.75 times", "bad")
