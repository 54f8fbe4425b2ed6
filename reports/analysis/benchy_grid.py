"""llama-benchy's rows as a grid."""

import statistics
from collections.abc import Iterator, Sequence

from reports.analysis.grid import Cache, Cell, Grid, ImportedCell, Repeated
from telemetry.errors import BadInput
from telemetry.importers.llama_benchy import Mean, Row
from telemetry.records import Run

# If a time deviates by more than this share of its mean, a mean speed times the mean time is no count of tokens.
_STEADY_DEVIATION_SHARE = 0.1


def benchy_grid(run: Run, rows: Sequence[Row]) -> Grid:
    pairs = list(_pairs(rows))
    if not pairs:
        raise BadInput("llama-benchy's results have no 'pp' row with a first token's time. Import its whole table.")
    cached = {(row.depth, row.users) for row in rows if row.is_context}
    scale = _true_over_named([prefill for prefill, _ in pairs], cached)
    usual_output = statistics.mode([row.tokens for row in rows if row.tokens and not row.is_prefill] or [1])
    cells = [
        _cell(prefill, decode, (prefill.depth, prefill.users) in cached, scale, usual_output)
        for prefill, decode in pairs
    ]
    prompt_tokens, output_tokens = statistics.mode(
        (own.prompt_tokens, own.output_tokens) for cell in cells if (own := cell.imported)
    )
    return Grid(
        run=run,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        repeats=1,
        context_tokens=None,
        cells=cells,
        skipped=[],
        generator_limited=False,
        is_imported=True,
    )


def _pairs(rows: Sequence[Row]) -> Iterator[tuple[Row, Row | None]]:
    """Each `pp` row, with the `tg` row that follows it."""
    for row, later in zip(rows, [*rows[1:], None], strict=True):
        if row.is_prefill and "ttft_ms" in row.figures:
            is_its_own = later and not later.is_prefill and (later.depth, later.users) == (row.depth, row.users)
            yield row, later if is_its_own else None


def _named_tokens(row: Row, is_cached: bool) -> int:
    """The prompt tokens that the server had to read, going by the sizes in the row's name."""
    if row.is_context:
        return row.depth
    return row.tokens if is_cached else row.depth + row.tokens


def _true_over_named(rows: Sequence[Row], cached: set[tuple[int, int]]) -> float:
    """llama-benchy may size its prompts with another model's tokenizer. Its speeds use the server's own count."""
    ratios = []
    for row in rows:
        time, named = row.figures.get("prefill_ms"), _named_tokens(row, (row.depth, row.users) in cached)
        if row.users == 1 and time and named and (time.std or 0) < _STEADY_DEVIATION_SHARE * time.mean:
            ratios.append(row.figures["total_per_s"].mean * time.mean / 1000 / named)
    return statistics.median(ratios) if ratios else 1


def _repeated(mean: Mean | None, is_by_repeat: bool = False) -> Repeated:
    """Only llama-benchy's JSON lists the values, and only those of a total are one for each repeat."""
    if mean is None or not mean.mean:
        return Repeated([])
    return Repeated(mean.values) if is_by_repeat and mean.values else Repeated([mean.mean], mean.std)


def _cell(prefill: Row, decode: Row | None, is_cached: bool, scale: float, usual_output: int) -> Cell:
    depth, tokens = (0, prefill.depth) if prefill.is_context else (prefill.depth, prefill.tokens)
    is_alone = prefill.users == 1
    decoded = decode.figures if decode else {}
    each = "total_per_s" if is_alone else "each_per_s"
    first_chunk = prefill.figures.get("first_chunk_ms")
    output_tokens = decode.tokens if decode and decode.tokens else usual_output
    cache = Cache.UNKNOWN if is_cached else Cache.MISSED
    return Cell(
        depth=depth,
        users=prefill.users,
        prefill_tokens_per_s=_repeated(prefill.figures.get("total_per_s"), True),
        prefill_tokens_per_s_per_user=_repeated(prefill.figures.get(each), is_alone),
        decode_tokens_per_s=_repeated(decoded.get("total_per_s"), True),
        decode_tokens_per_s_per_user=_repeated(decoded.get(each), is_alone),
        ttft_ms=_repeated(prefill.figures["ttft_ms"], is_alone),
        repeats=1,
        failed=0,
        error=None,
        cache=cache if depth else None,
        cached_share=None,
        length_ratio=None,
        tokens_estimated=False,
        clock_mhz=None,
        temperature_c=None,
        imported=ImportedCell(tokens, output_tokens, scale, first_chunk.mean if first_chunk else None),
    )
