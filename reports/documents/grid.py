"""A grid, as a document."""

import math
from collections.abc import Callable, Iterator

from reports.analysis.grid import GRID_CONFIDENCE, Cache, Cell, Grid, Repeated, SkippedDepth
from reports.blocks import Block, Document, Heading, Table, Text
from reports.charts.results import grid_charts
from reports.documents.phrases import LENGTH_TOLERANCE, describe, simulated_label
from reports.documents.server import server_blocks
from reports.words import UNKNOWN, count, listed, number, percent

_MOST_NAMED = 6
_CACHE_NOTES: dict[Cache | None, str] = {Cache.MISSED: "context not cached", Cache.PARTLY: "context partly cached"}


def grid_document(grid: Grid) -> Document:
    blocks = [*simulated_label(grid.run.simulated), *grid_blocks(grid), *server_blocks(grid.run)]
    return Document(f"Grid: {grid.run.title}", describe(grid.run), blocks)


def grid_headline(grid: Grid) -> str:
    if grid.is_imported:
        return f"{count(len(grid.cells), 'cell')}, as llama-benchy measured them."
    sizes = f"{number(grid.prompt_tokens)} new prompt tokens and {number(grid.output_tokens)} out"
    return f"{count(len(grid.cells), 'cell')}, each with {sizes}, {count(grid.repeats, 'time')} over."


def grid_blocks(grid: Grid) -> Iterator[Block]:
    yield from (Text(warning, "warn") for warning in grid_warnings(grid))
    if grid.is_imported:
        yield Text(f"{grid_headline(grid)} ± is the standard deviation.")
        yield _benchy_table(grid)
        yield from grid_charts({"": grid})
        return
    yield Text(f"{grid_headline(grid)} Speeds are tokens a second, with {percent(GRID_CONFIDENCE)} intervals.")
    yield _cells_table(grid)
    yield from grid_charts({"": grid})
    yield from (
        Heading("As llama-benchy's rows"),
        _benchy_table(grid),
        Text("In this table, as in llama-benchy's, ± is the standard deviation, and prefill counts only new tokens."),
    )


def grid_warnings(grid: Grid) -> Iterator[str]:
    def where(is_so: Callable[[Cell], object]) -> str:
        names = [f"depth {number(cell.depth)} with {count(cell.users, 'user')}" for cell in grid.cells if is_so(cell)]
        if len(names) == len(grid.cells) > 1:
            return "in every cell"
        if len(names) > _MOST_NAMED:
            names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
        return f"at {listed(names)}" if names else ""

    if grid.is_imported:
        yield "llama-benchy does not say whether any request failed, or how long the replies were."
        return
    if grid.generator_limited:
        yield "Generator-limited: these figures include the load generator's own delay."
    for skipped in grid.skipped:
        yield f"Depth {number(skipped.depth)} was skipped, as past the model's context ({_why_skipped(grid, skipped)})."
    if at := where(lambda cell: cell.failed):
        error = next(cell.error for cell in grid.cells if cell.failed)
        yield f"Requests failed {at} ({error}). Those repeats are left out."
    if at := where(lambda cell: cell.repeats < grid.repeats and not cell.failed):
        yield f"Some repeats were not measured {at}: the run ended early, or the replies were not streamed."
    if at := where(lambda cell: cell.cache is Cache.MISSED):
        yield (
            f"The context was not cached {at}, so prefill there is of the whole prompt, and first tokens are late. "
            "Turn prefix caching on, and check that the cache and the slots can hold every user's context."
        )
    if at := where(lambda cell: cell.cache is Cache.PARTLY):
        block = (grid.run.server or {}).get("cache.block_size")
        yield (
            f"The context was only partly cached {at}, so the rest was read again, and first tokens are late. "
            f"A server caches whole blocks{f', here of {block} tokens' if block else ', which may be large'}."
        )
    if at := where(lambda cell: cell.cache is Cache.UNKNOWN):
        yield (
            f"Whether the context was cached is unknown {at}, so prefill may be faster than shown. "
            "vLLM says how much was cached if it is started with --enable-prompt-tokens-details."
        )
    if at := where(lambda cell: abs((cell.length_ratio or 1) - 1) > LENGTH_TOLERANCE):
        furthest = max((cell.length_ratio for cell in grid.cells if cell.length_ratio), key=lambda one: abs(one - 1))
        how, option = ("little", "ignore_eos") if furthest < 1 else ("much", "max_tokens")
        yield f"Replies {at} were as {how} as {percent(furthest)} of the length asked: {option} is not honoured."
    if at := where(lambda cell: len(cell.decode_tokens_per_s.values) < cell.repeats):
        yield f"Decode speed is unknown for some repeats {at}, whose tokens came in a lump or were hidden."
    if at := where(lambda cell: cell.tokens_estimated):
        yield f"The server gave no token counts {at}, so the speeds there rest on estimates."


def _why_skipped(grid: Grid, skipped: SkippedDepth) -> str:
    if skipped.counted_tokens:
        sent = number(skipped.depth + grid.prompt_tokens)
        return f"the server cut the prompt: it counted {number(skipped.counted_tokens)} of about {sent} tokens"
    return f"the server said: {skipped.refusal}" if skipped.refusal else f"it is {number(grid.context_tokens)} tokens"


def _with_interval(figure: Repeated) -> str:
    if figure.mean is None or figure.interval is None:
        return number(figure.mean)
    return f"{number(figure.mean)} ±{math.ceil(100 * (figure.interval[1] / figure.mean - 1))}%"


def _cells_table(grid: Grid) -> Table:
    columns: dict[str, Callable[[Cell], str]] = {
        "depth": lambda cell: number(cell.depth),
        "users": lambda cell: number(cell.users),
        "prefill": lambda cell: _with_interval(cell.prefill_tokens_per_s),
        "prefill, each": lambda cell: _with_interval(cell.prefill_tokens_per_s_per_user),
        "decode": lambda cell: _with_interval(cell.decode_tokens_per_s),
        "decode, each": lambda cell: _with_interval(cell.decode_tokens_per_s_per_user),
        "first token, ms": lambda cell: _with_interval(cell.ttft_ms),
        "cache": lambda cell: cell.cache or "",
    }
    if all(cell.users == 1 for cell in grid.cells):
        del columns["prefill, each"], columns["decode, each"]
    if (grid.run.settings or {}).get("gpu"):
        columns |= {"MHz": lambda cell: number(cell.clock_mhz), "°C": lambda cell: number(cell.temperature_c)}
    return Table(list(columns), [[read(cell) for read in columns.values()] for cell in grid.cells])


def _benchy_table(grid: Grid) -> Table:
    def spread(figure: Repeated, scale: float = 1) -> str:
        if figure.mean is None:
            return UNKNOWN
        return f"{scale * figure.mean:.2f}" + ("" if figure.deviation is None else f" ± {scale * figure.deviation:.2f}")

    model = grid.run.model or ""
    if grid.run.simulated:
        model += " (simulated)"
    rows = []
    with_users = any(cell.users > 1 for cell in grid.cells)
    for cell in grid.cells:
        # A pasted table loses the warnings above it.
        note = _CACHE_NOTES.get(cell.cache, "")
        speeds = cell.prefill_tokens_per_s, cell.prefill_tokens_per_s_per_user
        prefill = *(spread(speed, cell.new_share) for speed in speeds), spread(cell.ttft_ms)
        decode = map(spread, (cell.decode_tokens_per_s, cell.decode_tokens_per_s_per_user))
        rows += [
            [model, grid.row_name("pp", cell, with_users), *prefill, note],
            [model, grid.row_name("tg", cell, with_users), *decode, "", ""],
        ]
    width = 6 if any(row[-1] for row in rows) else 5
    header = ["model", "test", "t/s (total)", "t/s (req)", "e2e_ttft (ms)", "note"]
    return Table(header[:width], [row[:width] for row in rows])
