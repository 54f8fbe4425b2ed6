"""A grid's cells as evidence for a fit, where its single requests are not to be had."""

from perfmodel.evidence import Episode, Reading, Span
from perfmodel.work import Ask, Session
from reports.analysis.grid import Cache, Cell, Grid

_NEXT_SEND_S = 0.001  # so an idle server has begun on the first request by the time that it has the others


def cell_episodes(grid: Grid) -> list[Episode]:
    return [_episode(grid, cell) for cell in grid.cells if cell.ttft_ms.mean]


def _episode(grid: Grid, cell: Cell) -> Episode:
    prompt_tokens, output_tokens = grid.sizes_of(cell)
    scale, chunk_ms = (cell.imported.true_over_named, cell.imported.first_chunk_ms) if cell.imported else (1, None)
    tokens = max(1, round((cell.depth + prompt_tokens) * scale))
    cached = 0 if cell.cache is Cache.MISSED else round(cell.depth * scale)
    if cell.cache is Cache.PARTLY:
        cached = round(cached * (cell.cached_share or 0))
    asks = [Ask(tokens, output_tokens, cached_tokens=cached) for _ in range(cell.users)]
    ttft_ms = cell.ttft_ms.mean or 0
    # A first chunk that comes long before any text only opens the stream, and holds no token.
    first_ms = chunk_ms if chunk_ms and chunk_ms > ttft_ms / 2 else ttft_ms
    readings = [Reading(Span.FIRST_TOKEN, asks, first_ms / 1000)]
    if cell.users > 1 and (total_per_s := cell.prefill_tokens_per_s.mean):
        readings.append(Reading(Span.FIRST_TOKEN, asks[-1:], cell.users * (tokens - cached) / total_per_s))
    if each_per_s := cell.decode_tokens_per_s_per_user.mean:
        readings.append(Reading(Span.DECODE, asks, 1 / each_per_s))
    return Episode([Session(_NEXT_SEND_S if number else 0, [ask]) for number, ask in enumerate(asks)], readings)
