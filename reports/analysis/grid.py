"""A grid's cells, from its requests: prefill and decode speed at each depth of context and number of users.

All the users of a trial send at once. Prefill runs from the first send to the last first token, and decode from the
first first token to the last token. Each is a total over the users, and also a mean of what each user had.
"""

import math
import re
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
# A context is cached if this share of it is, or all but one block of the largest usual size. Servers cache whole blocks
# only, and a hybrid model's are far larger.
_CACHED_SHARE = 0.9
_USUAL_BLOCK_TOKENS = 256
_SHORTEST_COLD_PREFILL_MS = 50  # a context that loads quicker is lost in a request's other costs
# Shares of the context. Prefill slows with depth, so a time that suggests a share between these two proves nothing.
_SMALL_SHARE = 0.4
_LARGE_SHARE = 0.7
_GPU_MARGIN_S = 0.5  # so that a short trial still has a reading of the GPU


class Cache(StrEnum):
    """Whether the context was cached when the new prompt came. Worst first."""

    MISSED = "missed"
    UNKNOWN = "unknown"
    PARTLY = "partly"  # much of it, or all of its whole blocks
    LIKELY = "likely"  # the server does not say, and the prompt was too quick to have read the context again
    CONFIRMED = "confirmed"


class Repeated(Struct):
    """One figure, as each repeat measured it."""

    values: list[float]
    stated_deviation: float | None = None  # over all requests; or of an imported figure, whose one value is its mean

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def deviation(self) -> float | None:
        """The population's standard deviation, which is what llama-benchy shows."""
        is_known = self.stated_deviation is not None or len(self.values) < 2
        return self.stated_deviation if is_known else statistics.pstdev(self.values)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.mean is None or (count := len(self.values)) < 2:
            return None
        half = t_quantile((1 + GRID_CONFIDENCE) / 2, count - 1) * statistics.stdev(self.values) / math.sqrt(count)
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
    new_share: float = 1  # of the tokens that were read, where some of the context was read again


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
        depth = f" @ d{cell.depth}" if cell.depth else ""
        users = f" (c{cell.users})" if with_users else ""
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


@dataclass(frozen=True)
class _Caching:
    """What is known of the server's cache."""

    block_tokens: int = 0
    # Some servers always say that 0 tokens were cached. One is believed if it gives its block size, or ever says more.
    has_true_counts: bool = True


@dataclass
class _MeasuredTrial:
    """One trial in which every request succeeded."""

    requests: list[Request]
    cache: Cache | None
    computed_tokens: list[float]  # of each prompt

    @property
    def span_s(self) -> tuple[float, float]:
        return min(r.sent_at for r in self.requests), max(r.sent_at + (r.latency_ms or 0) / 1000 for r in self.requests)

    def by_user(self) -> dict[str, list[float]]:
        """By the names in `CELL_FIGURES`."""
        ttfts_ms = [request.ttft_ms or 0 for request in self.requests]
        paces_ms = [request.tpot_ms for request in self.requests if request.tpot_ms]
        return {
            "prefill_tokens_per_s_per_user": [
                1000 * n / ms for n, ms in zip(self.computed_tokens, ttfts_ms, strict=True)
            ],
            "decode_tokens_per_s_per_user": [1000 / ms for ms in paces_ms if len(paces_ms) == len(ttfts_ms)],
            "ttft_ms": ttfts_ms,
        }

    def figures(self) -> dict[str, float | None]:
        """By the names in `CELL_FIGURES`."""
        requests = self.requests
        firsts_s = [_first_token_s(request) for request in requests]
        later_tokens = [(request.output_tokens or 1) - 1 for request in requests]
        paces_ms = [request.tpot_ms for request in requests if request.tpot_ms]
        decode_s = None
        if len(paces_ms) == len(requests):
            lasts_s = (s + n * ms / 1000 for s, n, ms in zip(firsts_s, later_tokens, paces_ms, strict=True))
            decode_s = max(lasts_s) - min(firsts_s)
        return {
            "prefill_tokens_per_s": ratio(sum(self.computed_tokens), max(firsts_s) - self.span_s[0]),
            "decode_tokens_per_s": ratio(sum(later_tokens), decode_s),
            **{name: statistics.fmean(values) if values else None for name, values in self.by_user().items()},
        }


def _first_token_s(request: Request) -> float:
    return request.sent_at + (request.ttft_ms or 0) / 1000


def stored_grid(db: Db, run: Run) -> Grid:
    if kept := results_of(db, run.run_id, ResultKind.GRID, Grid):
        return msgspec.structs.replace(kept[-1], run=run)
    settings = run.settings or {}
    scope = Scope((run.run_id,))
    plan = msgspec.convert(settings["grid"], GridPlan)
    sessions = defaultdict(list)
    for request in db.structs(
        Request,
        f"""SELECT request_id, epoch(r.sent_at) AS sent_at, kind, outcome, session_id, ttft_ms, latency_ms, tpot_ms,
            prompt_tokens, cached_tokens, output_tokens, tokens_estimated, http_status, error, flaw
            FROM {scope.requests} r ORDER BY r.sent_at""",
    ):
        sessions[request.session_id].append(request)
    block_tokens = max(map(int, re.findall(r"\d{1,9}", (run.server or {}).get("cache.block_size", ""))), default=0)
    was_any_cached = any(request.cached_tokens for session in sessions.values() for request in session)
    caching = _Caching(block_tokens, has_true_counts=bool(block_tokens) or was_any_cached)
    cells = []
    skipped = [SkippedDepth(depth) for depth in plan.too_deep]
    for depth in plan.depths:
        trials = {
            users: [[sessions[Trial(depth, users, r).session_id(u)] for u in range(users)] for r in range(plan.repeats)]
            for users in plan.users
        }
        own = [_cell(db, scope, plan, depth, trials[users], caching) for users in plan.users]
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


def _cell(
    db: Db, scope: Scope, plan: GridPlan, depth: int, trials: list[list[list[Request]]], caching: _Caching
) -> Cell:
    """`trials[repeat][user]` is the list of that user's requests in that repeat."""
    whole = [found for sessions in trials if (found := _measured(plan, depth, sessions, caching))]
    requests = [request for trial in whole for request in trial.requests]
    figures = [trial.figures() for trial in whole]
    sent = (request for sessions in trials for session in sessions for request in session)
    failed = [r for r in sent if _has_failed(r)]
    cached = [
        min(1, r.cached_tokens / depth)
        for r in requests
        if depth and caching.has_true_counts and r.cached_tokens is not None
    ]
    clock_mhz, temperature_c = _gpu_during(db, scope, [trial.span_s for trial in whole])
    cache = min((trial.cache for trial in whole if trial.cache), key=list(Cache).index, default=None)
    read_tokens = sum(tokens for trial in whole for tokens in trial.computed_tokens)

    def repeated(name: str) -> Repeated:
        of_all = [value for trial in whole for value in trial.by_user().get(name, ())]
        deviation = statistics.pstdev(of_all) if len(of_all) > 1 else None
        return Repeated([value for each in figures if (value := each[name])], deviation)

    return Cell(
        depth=depth,
        users=len(trials[0]),
        **{name: repeated(name) for name in CELL_FIGURES},
        repeats=len(whole),
        failed=len(failed),
        error=next((request.error or request.flaw or request.outcome for request in failed), None),
        cache=cache,
        cached_share=statistics.fmean(cached) if cached else None,
        length_ratio=ratio(sum(r.output_tokens or 0 for r in requests), plan.output_tokens * len(requests)),
        tokens_estimated=any(request.tokens_estimated or request.prompt_tokens is None for request in requests),
        clock_mhz=clock_mhz,
        temperature_c=temperature_c,
        imported=None,
        new_share=plan.prompt_tokens * len(requests) / read_tokens if cache in (Cache.MISSED, Cache.PARTLY) else 1,
    )


def _has_failed(request: Request) -> bool:
    is_lost = request.outcome in FAILURES and not (request.kind == CONTEXT and request.has_read_prompt)
    return is_lost or request.flaw == Flaw.OTHER_MODEL


def _measured(
    plan: GridPlan, depth: int, sessions: Sequence[list[Request]], caching: _Caching
) -> _MeasuredTrial | None:
    requests = [r for session in sessions for r in session if r.kind == MEASURED and r.is_timed and r.ttft_ms]
    if len(requests) < len(sessions):
        return None
    prompts = [request.prompt_tokens or depth + plan.prompt_tokens for request in requests]
    # The context's own count is the server's, and may be a little off what was asked.
    contexts = [(session[0].prompt_tokens or depth) if depth else 0 for session in sessions]
    if not depth or (caching.has_true_counts and all(request.cached_tokens is not None for request in requests)):
        cached = [request.cached_tokens or 0 for request in requests]
        each = (_cache_by_count(got, n, caching.block_tokens) for got, n in zip(cached, contexts, strict=True))
        cache = min(each, key=list(Cache).index) if depth else None
    else:
        cache = _cache_by_timing(sessions, requests, sum(contexts), sum(prompts))
        cached = [0] * len(requests) if cache is Cache.MISSED else contexts
    return _MeasuredTrial(requests, cache, [max(1, n - skipped) for n, skipped in zip(prompts, cached, strict=True)])


def _cache_by_count(cached: int, context: int, block_tokens: int) -> Cache:
    if cached >= max(1, min(_CACHED_SHARE * context, context - _USUAL_BLOCK_TOKENS)):
        return Cache.CONFIRMED
    return Cache.PARTLY if cached > min(_SMALL_SHARE * context, context - block_tokens) else Cache.MISSED


def _cache_by_timing(sessions: Sequence[list[Request]], requests: list[Request], context: int, whole: int) -> Cache:
    """Each context was first read cold, which gives the speed at which it would have been read again."""
    cold_ms = sum(session[0].ttft_ms or session[0].latency_ms or 0 for session in sessions)
    if cold_ms < _SHORTEST_COLD_PREFILL_MS * len(sessions):
        return Cache.UNKNOWN
    spent_ms = 1000 * (max(map(_first_token_s, requests)) - min(request.sent_at for request in requests))
    read_again_share = (spent_ms / cold_ms * context - (whole - context)) / context
    if read_again_share < _SMALL_SHARE:
        return Cache.LIKELY
    return Cache.MISSED if read_again_share > _LARGE_SHARE else Cache.UNKNOWN


def _gpu_during(db: Db, scope: Scope, spans_s: Iterable[tuple[float, float]]) -> tuple[float | None, float | None]:
    """The median clock of the busiest GPU, and the highest temperature."""
    during = " OR ".join(f"epoch(ts) BETWEEN {a - _GPU_MARGIN_S} AND {b + _GPU_MARGIN_S}" for a, b in spans_s)
    clock_mhz, temperature_c = db.values(
        f"""SELECT arg_max(clock_mhz, coalesce(busy_share, 0)), max(temperature_c) FROM (
            SELECT median(clock_mhz) AS clock_mhz, max(temperature_c) AS temperature_c, avg(busy_share) AS busy_share
            FROM {scope.table("gpu_samples")} WHERE {during or "false"} GROUP BY host, gpu)"""
    )
    return clock_mhz, temperature_c
