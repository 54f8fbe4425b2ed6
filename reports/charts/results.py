"""Charts of results: a ceiling's steps, a grid's cells, and a job's nights."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from reports.analysis.capacity.results import Ceiling, Step
from reports.analysis.grid import Cell, Grid, Repeated
from reports.analysis.trends import NightRecord, settings_changes_s
from reports.blocks import Chart
from reports.charts.data import OverDepth, OverLoad, OverNights
from reports.words import count
from telemetry.metrics import CEILING, ERROR_SHARE, LATENCY, METRICS_BY_KEY, OUTPUT_RATE, Unit, cell_metric
from telemetry.records import LoadModel

_LOAD_UNITS = {LoadModel.USERS: "users", LoadModel.RATE: "arrivals/s"}
_CHARTED_BY_NIGHT = (CEILING, LATENCY.percentile(95), OUTPUT_RATE, ERROR_SHARE)


def ceiling_charts(ceilings: Mapping[str, Ceiling]) -> Iterator[Chart]:
    """One line for each named ceiling. Of a level that was run twice, the later is shown."""
    if len({ceiling.unit for ceiling in ceilings.values()}) > 1:  # users and rates share no axis
        for name, ceiling in ceilings.items():
            yield from (Chart(f"{name}: {chart.title}", chart.data) for chart in ceiling_charts({name: ceiling}))
        return
    load_unit = _LOAD_UNITS[next(iter(ceilings.values())).unit]
    steps = {name: {step.level: step for step in ceiling.steps}.values() for name, ceiling in ceilings.items()}
    curves: list[tuple[str, str, Callable[[Step], float | None]]] = [
        ("Throughput against load", "tokens/s", lambda step: step.output_tokens_per_s),
        ("Latency p95 against load", "ms", lambda step: step.figures.totals.latency_ms.p95),
        ("Failures against load", "% failed", lambda step: (share := step.figures.totals.error_share) and 100 * share),
        ("Each user's speed against load", "tokens/s", lambda step: step.user_tokens_per_s),
    ]
    if not any(steps.values()):
        return
    for title, unit, read in curves:
        lines = {name: [(step.level, read(step)) for step in own] for name, own in steps.items()}
        yield Chart(title, OverLoad(unit, lines, load_unit))


def grid_charts(grids: Mapping[str, Grid]) -> Iterator[Chart]:
    """One line for each number of users, in each named grid."""
    curves: list[tuple[str, str, Callable[[Cell], Repeated]]] = [
        ("Prefill speed against depth", "tokens/s", lambda cell: cell.prefill_tokens_per_s),
        ("Decode speed against depth", "tokens/s", lambda cell: cell.decode_tokens_per_s),
        ("Each user's decode speed against depth", "tokens/s", lambda cell: cell.decode_tokens_per_s_per_user),
        ("First token against depth", "ms", lambda cell: cell.ttft_ms),
    ]
    rows = defaultdict(list)
    for name, grid in grids.items():
        # An imported grid's cells may differ in size, and a line is of one size.
        for cell in grid.cells:
            if grid.sizes_of(cell) == (grid.prompt_tokens, grid.output_tokens):
                rows[f"{name} {count(cell.users, 'user')}".strip()].append(cell)
    if not rows:
        return
    for title, unit, read in curves:
        lines = {name: [(cell.depth, read(cell).mean) for cell in cells] for name, cells in rows.items()}
        intervals = {
            name: [(cell.depth, *edges) for cell in cells if (edges := read(cell).interval)]
            for name, cells in rows.items()
        }
        yield Chart(title, OverDepth(unit, lines, intervals))


def trend_charts(nights: Sequence[NightRecord]) -> Iterator[Chart]:
    load_unit = next((night.unit for night in reversed(nights) if night.unit), LoadModel.USERS)
    units = {Unit.SHARE: "%", Unit.LOAD: _LOAD_UNITS[load_unit]}
    changes_s = settings_changes_s(nights)
    # A grid has too many rows to chart, so only the speeds of its first cell and its last are shown.
    rows = list(dict.fromkeys(key for night in nights for key in night.values if key not in METRICS_BY_KEY))
    speeds = [row for row in rows if cell_metric(row).more_is_better]
    for metric in (*_CHARTED_BY_NIGHT, *map(cell_metric, dict.fromkeys(speeds[:2] + speeds[-2:]))):
        scale = 100 if metric.unit is Unit.SHARE else 1
        alike = [night for night in nights if metric is not CEILING or night.unit in (load_unit, None)]
        line = [(night.ts, scale * night.values[metric.key]) for night in alike if metric.key in night.values]
        if len(line) > 1 and any(value for _, value in line):
            nights_s, verdicts = [night.ts for night in nights], [night.verdict for night in nights]
            data = OverNights(units.get(metric.unit, metric.unit.value), line, nights_s, verdicts, changes_s)
            yield Chart(f"{metric.label}, night by night", data)
