"""What a grid makes of a server's count of cached tokens."""

import pytest

from reports.analysis.grid import Repeated, stored_grid
from reports.documents.grid import grid_warnings
from support.grids import plant_grid


def test_a_count_that_is_always_zero_gives_way_to_the_timing(db):
    cell = stored_grid(db, plant_grid(db, change=lambda _: {"cached_tokens": 0})).cells[2]
    assert (cell.cache, cell.prefill_tokens_per_s.mean) == ("likely", pytest.approx(2000, rel=0.01))


def test_one_large_block_is_partly_cached_and_llama_benchys_row_counts_new_tokens(db):
    run = plant_grid(db, change=lambda trial: {"cached_tokens": trial.depth and 2096, "ttft_ms": 1500})
    cell = (grid := stored_grid(db, run)).cells[2]
    assert (cell.cache, cell.prefill_tokens_per_s.mean) == ("partly", pytest.approx(2000, rel=0.01))
    assert cell.new_share * cell.prefill_tokens_per_s.mean == pytest.approx(1000 / 1.5, rel=0.01)
    assert not any("Turn prefix caching on" in warning for warning in grid_warnings(grid))


def test_the_deviation_is_llama_benchys():
    assert Repeated([9, 10, 11]).deviation == pytest.approx(0.816, abs=0.001)
