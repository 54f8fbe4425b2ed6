"""A grid's cells, from its requests: prefill and decode speed at each depth of context and number of users.

All the users of a trial send at once. Prefill runs from the first send to the last first token, and decode from the
first first token to the last token. Each is a total over the users, and also a mean of what each user had.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

import msgspec
from msgspec import Struct

from reports.analysis.statistics import t_quantile
from telemetry.figures.generator import generator_figures
from telemetry.figures.scope import Scope
from telemetry.grid import CONTEXT, MEASURED, GridPlan, Trial
from telemetry.records import FAILURES, Flaw, Request, ResultKind, Run, RunStatus
from telemetry.results import Verdict
from telemetry.store.db import Db
from telemetry.store.kept import results_of
from telemetry.units import ratio

GRID_CONFIDENCE = 0.95
CELL_FIGURES = (
    "prefill_tokens_per_s", "prefill_tokens_per_s_per_user", "decode_tokens_per_s", "decode_tokens_per_s_per_user",
    "ttft_ms",
)  # fmt: skip
_CACHED_SHARE = 0.9  # of the context
_LARGEST_BLOCK_TOKENS = 256  # servers cache whole blocks only
_LEAST_TELLING_MS = 50  # a context that loads quicker is lost in a request's other costs
_LITTLE, _MOST = 0.4, 0.7  # of the context. Prefill slows with depth, so what lies between says nothing
_GPU_MARGIN_S = 0.5


class Cache(StrEnum):
    """Whether the context was cached when the new prompt came. Worst first."""

    MISSED = "missed"
    UNKNOWN = "unknown"
    LIKELY = "likely"  # the server does not say, and the prompt was too quick to have read the context again
    CONFIRMED = "confirmed"


class Repeated(Struct):
    """One figure, as each repeat measured it."""

    values: list[float]
    stated_deviation: float | None = None  # of an imported figure, whose one value is its mean

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else self.stated_deviation

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.mean is None or self.deviation is None or len(self.values) < 2:
            return None
        count = len(self.values)
        half = t_quantile((1 + GRID_CONFIDENCE) / 2, count - 1) * self.deviation / math.sqrt(count)
        return max(0.0, self.mean - half), self.mean + half


class ImportedCell(Struct):
    """What only a cell of llama-benchy's has. Those of one grid may differ in size."""

    prompt_tokens: int
    output_tokens: int
    true_over_named: float  # the server's count of a prompt, over the size that its row names
    first_chunk_ms: float | None  # a model's first tokens may show no text


class Cell(Struct, kw_only=True):
    depth: int
    users: int
    prefill_tokens_per_s: Repeated
    prefill_tokens_per_s_per_user: Repeated
    decode_tokens_per_s: Repeated
    decode_tokens_per_s_per_user: Repeated
    ttft_ms: Repeated
    repeats: int  # in which every request succeeded. The others count for nothing
    failed: int  # requests
    error: str | None  # the first one's
    cache: Cache | None  # None with no context
    cached_share: float | None  # of the context, where the server says
    length_ratio: float | None  # the replies' tokens over those asked for
    tokens_estimated: bool
    clock_mhz: float | None
    temperature_c: float | None
    imported: ImportedCell | None = None


class SkippedDepth(Struct):
    depth: int
    refusal: str | None = None  # the server's, if it had not said how long its context is
    counted_tokens: int | None = None  # if it cut the prompts to so many, and said nothing


class Grid(Struct, kw_only=True):
    run: Run
    prompt_tokens: int
    output_tokens: int
    repeats: int
    context_tokens: int | None
    cells: list[Cell]
    skipped: list[SkippedDepth]
    generator_limited: bool
    is_imported: bool = False  # so it has no requests, and does not know whether any failed

    @property
    def is_whole(self) -> bool:
        return bool(self.cells) and all(cell.repeats == self.repeats for cell in self.cells)

    @property
    def verdict(self) -> Verdict:
        is_sound = not self.generator_limited and self.run.status is not RunStatus.INTERRUPTED
        return Verdict.PASS if self.is_whole and is_sound and not self.is_imported else Verdict.UNKNOWN

    def sizes_of(self, cell: Cell) -> tuple[int, int]:
        """The tokens of its new prompts, and of its replies."""
        sized = cell.imported or self
        return sized.prompt_tokens, sized.output_tokens

    def row_name(self, test: str, cell: Cell, with_users: bool = True) -> str:
        """As llama-benchy has it. `test` is pp, tg or ttft."""
        size = dict(zip(("pp", "tg"), self.sizes_of(cell), strict=True)).get(test, "")
        depth, users = f" @ d{cell.depth}" if cell.depth else "", f" (c{cell.users})" if with_users else ""
        return f"{test}{size}{depth}{users}"

    def repeats_by_row(self) -> dict[str, list[float]]:
        """What comparisons and nights follow. A lost cache shows only in the first token's time."""
        found: dict[str, list[float]] = {}
        for cell in self.cells:
            figures = {"pp": cell.prefill_tokens_per_s, "tg": cell.decode_tokens_per_s, "ttft": cell.ttft_ms}
            # The name of a reply's or a first token's row does not give the prompt's size.
            size = self.sizes_of(cell)[0]
            after = "" if size == self.prompt_tokens else f" after pp{size}"
            for test, figure in figures.items():
                found[self.row_name(test, cell) + ("" if test == "pp" else after)] = figure.values
        return found


@dataclass
class _Measured:
    """One trial in which every request succeeded."""

    requests: list[Request]
    cache: Cache | None
    computed_tokens: list[float]  # of each prompt

    @property
    def span_s(self) -> tuple[float, float]:
        return min(r.sent_at for r in self.requests), max(r.sent_at + (r.latency_ms or 0) / 1000 for r in self.requests)

    def figures(self) -> dict[str, float | None]:
        """By the names in `CELL_FIGURES`."""
        requests, firsts_s = self.requests, [_first_token_s(request) for request in self.requests]
        ttfts_ms = [request.ttft_ms or 0 for request in requests]
        later_tokens = [(request.output_tokens or 1) - 1 for request in requests]
        paces_ms = [request.tpot_ms for request in requests if request.tpot_ms]
        decode_s = None
        if len(paces_ms) == len(requests):
            lasts_s = (s + n * ms / 1000 for s, n, ms in zip(firsts_s, later_tokens, paces_ms, strict=True))
            decode_s = max(lasts_s) - min(firsts_s)
        own_prefills = (1000 * tokens / ms for tokens, ms in zip(self.computed_tokens, ttfts_ms, strict=True))
        values = (
            ratio(sum(self.computed_tokens), max(firsts_s) - self.span_s[0]),
            statistics.fmean(own_prefills),
            ratio(sum(later_tokens), decode_s),
            statistics.fmean(1000 / ms for ms in paces_ms) if decode_s else None,
            statistics.fmean(ttfts_ms),
        )
        return dict(zip(CELL_FIGURES, values, strict=True))


def _first_token_s(request: Request) -> float:
    return request.sent_at + (request.ttft_ms or 0) / 1000


def stored_grid(db: Db, run: Run) -> Grid:
    if kept := results_of(db, run.run_id, ResultKind.GRID, Grid):
        return msgspec.structs.replace(kept[-1], run=run)
    settings, scope = run.settings or {}, Scope((run.run_id,))
    plan, sessions = msgspec.convert(settings["grid"], GridPlan), defaultdict(list)
    for request in db.structs(
        Request,
        f"""SELECT request_id, epoch(r.sent_at) AS sent_at, kind, outcome, session_id, ttft_ms, latency_ms, tpot_ms,
            prompt_tokens, cached_tokens, output_tokens, tokens_estimated, http_status, error, flaw
            FROM {scope.requests} r ORDER BY r.sent_at""",
    ):
        sessions[request.session_id].append(request)
    cells, skipped = [], [SkippedDepth(depth) for depth in plan.too_deep]
    for depth in plan.depths:
        trials = {
            users: [[sessions[Trial(depth, users, r).session_id(u)] for u in range(users)] for r in range(plan.repeats)]
            for users in plan.users
        }
        own = [_cell(db, scope, plan, depth, users, trials[users]) for users in plan.users]
        refusal = next((cell.error for cell in own if "context" in (cell.error or "").lower()), None)
        sent = (r for each in trials.values() for trial in each for session in trial for r in session)
        if cut := [request.prompt_tokens for request in sent if request.flaw == Flaw.PROMPT_CUT]:
            skipped.append(SkippedDepth(depth, counted_tokens=cut[-1]))
        elif refusal and not any(cell.repeats for cell in own):
            skipped.append(SkippedDepth(depth, refusal))
        else:
            cells += own
    return Grid(
        run=run,
        prompt_tokens=plan.prompt_tokens,
        output_tokens=plan.output_tokens,
        repeats=plan.repeats,
        context_tokens=settings.get("context_tokens"),
        cells=cells,
        skipped=skipped,
        generator_limited=bool(generator_figures(db, scope).limited),
    )


def _cell(db: Db, scope: Scope, plan: GridPlan, depth: int, users: int, trials: list[list[list[Request]]]) -> Cell:
    """Each trial has each user's requests."""
    whole = [found for sessions in trials if (found := _measured(plan, depth, sessions))]
    requests, figures = [r for trial in whole for r in trial.requests], [trial.figures() for trial in whole]
    sent = (request for sessions in trials for session in sessions for request in session)
    failed = [r for r in sent if _has_failed(r)]
    cached = [min(1, r.cached_tokens / depth) for r in requests if depth and r.cached_tokens is not None]
    clock_mhz, temperature_c = _gpu_during(db, scope, [trial.span_s for trial in whole])
    return Cell(
        depth=depth,
        users=users,
        **{name: Repeated([value for each in figures if (value := each[name])]) for name in CELL_FIGURES},
        repeats=len(whole),
        failed=len(failed),
        error=next((request.error or request.flaw or request.outcome for request in failed), None),
        cache=min((trial.cache for trial in whole if trial.cache), key=list(Cache).index, default=None),
        cached_share=statistics.fmean(cached) if cached else None,
        length_ratio=ratio(sum(r.output_tokens or 0 for r in requests), plan.output_tokens * len(requests)),
        tokens_estimated=any(request.tokens_estimated or request.prompt_tokens is None for request in requests),
        clock_mhz=clock_mhz,
        temperature_c=temperature_c,
        imported=None,
    )


def _has_failed(request: Request) -> bool:
    is_lost = request.outcome in FAILURES and not (request.kind == CONTEXT and request.has_read_prompt)
    return is_lost or request.flaw == Flaw.OTHER_MODEL


def _measured(plan: GridPlan, depth: int, sessions: Sequence[list[Request]]) -> _Measured | None:
    requests = [r for session in sessions for r in session if r.kind == MEASURED and r.is_timed and r.ttft_ms]
    if len(requests) < len(sessions):
        return None
    prompts = [request.prompt_tokens or depth + plan.prompt_tokens for request in requests]
    # The context's own count is the server's, and may be a little off what was asked.
    contexts = [depth and (session[0].prompt_tokens or depth) for session in sessions]
    if not depth or all(request.cached_tokens is not None for request in requests):
        cached = [request.cached_tokens or 0 for request in requests]
        enough = (min(_CACHED_SHARE * n, n - _LARGEST_BLOCK_TOKENS) for n in contexts)
        is_cached = all(got >= max(1, least) for got, least in zip(cached, enough, strict=True))
        cache = (Cache.CONFIRMED if is_cached else Cache.MISSED) if depth else None
    else:
        cache = _cache_by_timing(sessions, requests, sum(contexts), sum(prompts))
        cached = [0] * len(requests) if cache is Cache.MISSED else contexts
    return _Measured(requests, cache, [max(1, n - skipped) for n, skipped in zip(prompts, cached, strict=True)])


def _cache_by_timing(sessions: Sequence[list[Request]], requests: list[Request], context: int, whole: int) -> Cache:
    """Each context was first read cold, which gives the speed at which it would have been read again."""
    cold_ms = sum(session[0].ttft_ms or session[0].latency_ms or 0 for session in sessions)
    if cold_ms < _LEAST_TELLING_MS * len(sessions):
        return Cache.UNKNOWN
    spent_ms = 1000 * (max(map(_first_token_s, requests)) - min(request.sent_at for request in requests))
    read_again_share = (spent_ms / cold_ms * context - (whole - context)) / context
    return Cache.LIKELY if read_again_share < _LITTLE else Cache.MISSED if read_again_share > _MOST else Cache.UNKNOWN


def _gpu_during(db: Db, scope: Scope, spans_s: Iterable[tuple[float, float]]) -> tuple[float | None, float | None]:
    """The median clock of the busiest GPU, and the highest temperature."""
    during = " OR ".join(f"epoch(ts) BETWEEN {a - _GPU_MARGIN_S} AND {b + _GPU_MARGIN_S}" for a, b in spans_s)
    clock_mhz, temperature_c = db.values(
        f"""SELECT arg_max(clock_mhz, coalesce(busy_share, 0)), max(temperature_c) FROM (
            SELECT median(clock_mhz) AS clock_mhz, max(temperature_c) AS temperature_c, avg(busy_share) AS busy_share
            FROM {scope.table("gpu_samples")} WHERE {during or "false"} GROUP BY host, gpu)"""
    )
    return clock_mhz, temperature_c
