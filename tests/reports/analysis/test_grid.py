import statistics
from collections import defaultdict

import msgspec
import pytest

from reports.analysis.compare.runs import compare_runs
from reports.analysis.grid import Repeated, stored_grid
from reports.analysis.statistics import t_quantile
from reports.documents.comparison import comparison_document
from reports.documents.grid import grid_document
from reports.render.html import to_html
from reports.render.markdown import to_markdown
from reports.to_json import to_json
from support.grids import PLAN, plant_grid
from support.rows import T0
from telemetry.records import GpuSample
from tidegauge.workflows.load_tests.grid import PROFILES
from tidegauge.workflows.pruning import prune


def grid(db, **options):
    found = to_json(stored_grid(db, plant_grid(db, **options)))
    return found, {(cell["depth"], cell["users"]): cell for cell in found["cells"]}


def test_totals_and_each_users_speed(db):
    found, cells = grid(db)
    assert (found["verdict"], found["warnings"]) == ("pass", [])
    assert [cell["prefill_tokens_per_s"] for cell in cells.values()] == pytest.approx([2000] * 4)
    assert [cell["cache"] for cell in cells.values()] == [None, None, "confirmed", "confirmed"]
    two = cells[4096, 2]
    # The second user's first token comes half a second after the first's, and each reply takes two.
    assert (two["decode_tokens_per_s"], two["decode_tokens_per_s_per_user"]) == pytest.approx((200 / 2.5, 50))
    assert (two["prefill_tokens_per_s_per_user"], two["ttft_ms"]) == pytest.approx((1500, 750))


@pytest.mark.parametrize(
    ("caches", "says", "cache"), [(False, True, "missed"), (False, False, "missed"), (True, False, "likely")]
)
def test_the_cache_is_checked_by_the_servers_count_or_else_by_timing(db, caches, says, cache):
    found, cells = grid(db, caches=caches, says=says)
    assert {cells[4096, users]["cache"] for users in (1, 2)} == {cache}
    assert cells[4096, 2]["prefill_tokens_per_s"] == pytest.approx(2000)
    assert any("not cached at depth 4,096" in warning for warning in found["warnings"]) == (not caches)


def test_a_context_too_short_to_time_is_unknown(db):
    found, cells = grid(db, plan=msgspec.structs.replace(PLAN, depths=[64]), says=False)
    assert cells[64, 1]["cache"] == "unknown"
    assert "--enable-prompt-tokens-details" in found["warnings"][0]


@pytest.mark.parametrize(
    ("change", "words", "verdict"),
    [
        ({"output_tokens": 20}, "19.8% of the length asked", "pass"),
        ({"tpot_ms": None}, "Decode speed is unknown", "pass"),
        ({"outcome": "truncated", "error": "cut"}, "Requests failed at depth 0 with 1 user (cut)", "unknown"),
    ],
)
def test_what_went_wrong_in_a_cell_is_said(db, change, words, verdict):
    found, _ = grid(db, change=lambda trial: change if trial[:2] == (0, 1) else {})
    assert (words in found["warnings"][0], found["verdict"]) == (True, verdict)


def test_a_depth_that_the_server_refuses_is_skipped(db):
    refusal = {"outcome": "http_error", "http_status": 400, "error": "exceeds the available context size"}
    found, cells = grid(db, change=lambda trial: refusal if trial.depth else {})
    assert (list(cells), found["skipped"][0]["depth"], found["verdict"]) == ([(0, 1), (0, 2)], 4096, "pass")


def test_each_cell_has_its_own_clock_and_heat(db):
    run = plant_grid(db, plan=msgspec.structs.replace(PLAN, users=[1], repeats=1))
    readings = [GpuSample(T0 + s, "h", 0, clock_mhz=2400 - 1600 * (s > 10), temperature_c=60 + s) for s in range(30)]
    db.insert("gpu_samples", "run", readings)
    assert [(cell.clock_mhz, cell.temperature_c) for cell in stored_grid(db, run).cells] == [(2400, 63), (800, 85)]


def test_no_depth_always_comes_late():
    places = defaultdict(list)
    for place, trial in enumerate(trials := list(PROFILES["arena"].trials())):
        places[trial.depth].append(place / len(trials))
    assert len(set(trials)) == 7 * 4 * 3
    assert all(0.43 < statistics.fmean(own) < 0.57 for own in places.values())


def test_intervals_from_few_repeats_use_the_true_t():
    exact = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}
    assert {n: t_quantile(0.975, n) for n in exact} == pytest.approx(exact, rel=0.02)
    assert Repeated([99, 100, 101]).interval == pytest.approx((97.52, 102.48), abs=0.01)
    assert Repeated([100]).interval is None


@pytest.mark.e2e
def test_the_rows_have_llama_benchys_names_and_the_page_has_curves(db):
    document = grid_document(stored_grid(db, plant_grid(db)))
    text, _ = to_markdown(document, "grid")
    assert "| pp1000 (c1) | 2000.00 ± 0.00 |" in text
    assert "| tg101 @ d4096 (c2) | 80.00 ± 0.00 | 50.00 ± 0.00 |" in text
    assert to_html(document).count("context depth (tokens)</text>") == 4


@pytest.mark.parametrize(
    ("b", "verdict", "words"),
    [
        ({}, "same", "No difference"),
        ({"tpot_ms": 26}, "worse", "tg101 (c1)"),
        ({"caches": False}, "worse", "ttft @ d4096"),
    ],
)
def test_two_grids_compared(db, b, verdict, words):
    comparison = compare_runs(db, plant_grid(db, "a", noise=0.005), plant_grid(db, "b", noise=0.005, **b))
    assert to_json(comparison)["verdict"] == verdict
    assert words in comparison_document(comparison).blocks[0].text


def test_its_cells_outlast_its_rows(db):
    run = plant_grid(db, noise=0.05)
    before = to_json(stored_grid(db, run))
    prune(db, T0 + 10**6)
    assert not db.exists("FROM requests")
    assert to_json(stored_grid(db, run)) == before
