"""What one setting would do with some traffic, and how far out that may be.

The traffic is replayed once under the fitted costs, which gives the figures. It is then replayed under each of the
fit's draws, with other luck each time, and the middle 80% of those results is the interval. Long traffic is redrawn
only on a few stretches, and each draw's figure is scaled by how it moved there. Every setting meets the same draws, so
two settings can differ surely even though their intervals overlap.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

import msgspec
import numpy as np

from perfmodel.cost import Cost
from perfmodel.estimates import COVERAGE, HEADLINES, Estimate
from perfmodel.excerpts import SAMPLED_REQUESTS, sessions_of, typical_stretches
from perfmodel.figures import ClientRecords
from perfmodel.fit import Fit, Reach
from perfmodel.headroom import PRECISION, HeadroomSearch
from perfmodel.replay import Replayed, replay
from perfmodel.settings import DEFAULTS, Server, Settings
from perfmodel.work import Workload
from telemetry.errors import BadInput
from telemetry.metrics import Unit
from telemetry.slo import Slo

Traffic = Callable[[int], Workload]  # by seed
_MOST_TIMES_MEASURED = 1.25  # traffic that needs more than this, over what was measured, is an extrapolation
_LEAST_ERROR = 0.05  # a server's own speed drifts by about so much between two runs
_ERROR_PER_E_FOLD = 0.05  # for each factor of e by which the traffic goes past what was measured
_KV_TOKENS = (16_384, 4_000_000)  # where a KV cache's size is unknown, it is drawn from these, or more if it held more
_SEEDS_TRIED = 9  # in search of a typical one. The draws use the seeds after these
_STEPS_TO_RANK_DRAWS = 200  # about so many steps are timed under each draw, to order the draws by speed


class Quantity(StrEnum):
    """What some traffic may have more of than was measured. Each is a field of `Reach`."""

    RUNNING = "running"
    CONTEXT_TOKENS = "context_tokens"
    STEP_TOKENS = "step_tokens"
    HELD_TOKENS = "held_tokens"


class Extrapolation(msgspec.Struct):
    of: Quantity
    needed: float
    measured: float


@dataclass
class Question:
    traffic: Traffic
    seed: int
    slos: Sequence[Slo] = ()
    timeout_s: float = math.inf
    warmup_s: float = 0


@dataclass
class Forecast:
    settings: Settings
    replayed: Replayed
    seen: ClientRecords
    figures: dict[str, Estimate]  # by the names of the headlines, and by each SLO's text
    draws: dict[str, list[float | None]]
    extrapolations: list[Extrapolation]
    models: list[tuple[Settings, Cost]]  # of the draws
    users: int  # 0 under open load


def typical_seed(fit: Fit, settings: Settings, traffic: Traffic) -> int:
    """The seed whose figures are nearest the median, since short traffic owes much to luck. Long traffic takes any."""
    found = []
    for seed in range(_SEEDS_TRIED):
        workload = traffic(seed)
        workload.requests = min(workload.requests, SAMPLED_REQUESTS + 1)
        seen = ClientRecords.of(replay(workload, settings, fit.cost), math.inf)
        if len(seen.requests) > SAMPLED_REQUESTS:
            return seed
        found.append([math.log(seen.headline(name) or 1) for name in HEADLINES])
    return int(np.square(found - np.median(found, axis=0)).sum(axis=1).argmin())


def forecast(fit: Fit, settings: Settings, question: Question) -> Forecast:
    workload = question.traffic(question.seed)
    replayed, users = replay(workload, settings, fit.cost), len(workload.shifts_s)
    seen = ClientRecords.of(replayed, question.timeout_s, question.warmup_s)
    if not seen.requests:
        raise BadInput("That traffic has no request, its warm-up aside. Give it more load, or a longer --duration.")
    values, extrapolations = _figures(seen, question.slos), _extrapolations(fit, settings, replayed)
    models = _drawn_models(fit, settings, extrapolations)
    if len(replayed.jobs) <= SAMPLED_REQUESTS:
        again = (replay(question.traffic(_SEEDS_TRIED + n), *model) for n, model in enumerate(models))
        drawn = [
            _figures(ClientRecords.of(each, question.timeout_s, question.warmup_s), question.slos) for each in again
        ]
    else:
        drawn = _drawn_on_stretches(replayed, users, (settings, fit.cost), models, values, question)
    draws = {name: [each[name] for each in drawn] for name in values}
    figures = {name: _estimate(value, draws[name]) for name, value in values.items()}
    return Forecast(settings, replayed, seen, figures, draws, extrapolations, models, users)


def headroom(fit: Fit, found: Forecast, question: Question) -> tuple[Estimate, bool]:
    """How many times the traffic the server could take, and whether the search reached its own limit first."""
    search = HeadroomSearch(found.replayed, found.users, question.slos, question.timeout_s)
    history = max((scheduler.history for scheduler in found.replayed.schedulers), key=len)
    sample = history[:: max(1, len(history) // _STEPS_TO_RANK_DRAWS)]

    def busy_s(model: tuple[Settings, Cost]) -> float:
        _, cost = model
        return sum(
            steps.number
            * cost.of_step_s(steps.tokens, steps.prompt_tokens, steps.decoders, steps.context_tokens, steps.depth)
            for steps in sample
        )

    # A search is costly, so only the draws at the two ends of the interval get one.
    by_speed = sorted(found.models, key=busy_s)
    outside = round((1 - COVERAGE) / 2 * len(by_speed))
    times = search.times(found.settings, fit.cost)
    high, low = (search.times(*by_speed[place], near=times) for place in (outside, -1 - outside))
    return Estimate(times, min(low, times), max(high, times) * PRECISION), times >= search.most_times


def _figures(seen: ClientRecords, slos: Sequence[Slo]) -> dict[str, float | None]:
    return {name: seen.headline(name) for name in HEADLINES} | {slo.text: seen.against(slo, slos) for slo in slos}


def _extrapolations(fit: Fit, settings: Settings, replayed: Replayed) -> list[Extrapolation]:
    """The FPGA runs one job at a time whatever waits, so its costs hold at any load."""
    if settings.server is Server.FPGA:
        return []
    needed = Reach.of([replayed])
    measured = msgspec.structs.replace(fit.reach, held_tokens=max(fit.reach.held_tokens, _least_kv_tokens(settings)))
    found = [Extrapolation(of, getattr(needed, of), max(1, getattr(measured, of))) for of in Quantity]
    return [beyond for beyond in found if beyond.needed > _MOST_TIMES_MEASURED * beyond.measured]


def _least_kv_tokens(settings: Settings) -> float:
    """A cache of unknown size holds at least one context, or one for each of llama.cpp's slots if they are set."""
    if settings.kv_tokens:
        return math.inf
    is_by_slot = settings.server is Server.LLAMA_CPP and settings.max_seqs != DEFAULTS[Server.LLAMA_CPP].max_seqs
    return (settings.context_tokens or 0) * (settings.max_seqs if is_by_slot else 1)


def _drawn_models(fit: Fit, settings: Settings, extrapolations: Sequence[Extrapolation]) -> list[tuple[Settings, Cost]]:
    e_folds = {found.of: math.log(found.needed / found.measured) for found in extrapolations}
    beyond_prompts = e_folds.get(Quantity.CONTEXT_TOKENS, 0) + e_folds.get(Quantity.STEP_TOKENS, 0)
    prefill_error = math.hypot(max(fit.prefill_error, _LEAST_ERROR), _ERROR_PER_E_FOLD * beyond_prompts)
    beyond_decodes = e_folds.get(Quantity.RUNNING, 0) + e_folds.get(Quantity.CONTEXT_TOKENS, 0)
    decode_error = math.hypot(max(fit.decode_error, _LEAST_ERROR), _ERROR_PER_E_FOLD * beyond_decodes)
    # Evenly spaced shares, so that a few draws cover the whole range. A slower machine is slower at both.
    random, shares = np.random.default_rng(0), (np.arange(len(fit.draws)) + 0.5) / len(fit.draws)
    normal = np.array([statistics.NormalDist().inv_cdf(share) for share in shares])
    prefills, decodes = np.exp(prefill_error * normal), np.exp(decode_error * normal)
    longest = max((found.needed for found in extrapolations if found.of is Quantity.CONTEXT_TOKENS), default=0)
    least = max(fit.reach.held_tokens, _least_kv_tokens(settings) or _KV_TOKENS[0], _MOST_TIMES_MEASURED * longest)
    models, most = [], max(_KV_TOKENS[1], least)
    for cost, prefill, decode, kv_share in zip(fit.draws, prefills, decodes, random.permutation(shares), strict=True):
        own = settings
        if Quantity.HELD_TOKENS in e_folds:
            own = msgspec.structs.replace(settings, kv_tokens=round(least * (most / least) ** kv_share))
        models.append((own, cost.scaled(float(prefill), float(decode))))
    return models


def _drawn_on_stretches(
    replayed: Replayed,
    users: int,
    fitted: tuple[Settings, Cost],
    models: Sequence[tuple[Settings, Cost]],
    values: dict[str, float | None],
    question: Question,
) -> list[dict[str, float | None]]:
    stretches = typical_stretches(replayed, users)
    excerpts = [sessions_of(jobs, replayed.request_s, by_visitor=bool(users)) for jobs in stretches]

    def figures(model: tuple[Settings, Cost]) -> dict[str, float | None]:
        parts = [ClientRecords.of(replay(Workload(sessions), *model), question.timeout_s) for sessions in excerpts]
        return _figures(ClientRecords.pooled(parts), question.slos)

    usual, shares = figures(fitted), {slo.text for slo in question.slos if slo.metric.unit is Unit.SHARE}
    return [
        {name: _moved(value, usual[name], drawn[name], name in shares) for name, value in values.items()}
        for drawn in map(figures, models)
    ]


def _moved(value: float | None, usual: float | None, drawn: float | None, is_share: bool) -> float | None:
    """Changes the whole replay's `value` as much as the same figure of its stretches went from `usual` to `drawn`."""
    if value is None or usual is None or drawn is None or math.isinf(usual):
        return value
    if is_share:
        return min(max(value + drawn - usual, 0), 1)
    return value * drawn / usual if usual else value


def _estimate(value: float | None, draws: Sequence[float | None]) -> Estimate:
    if value is None or not (known := sorted(draw for draw in draws if draw is not None)):
        return Estimate(value, None, None)
    # Of n draws, the k-th from either end leaves k in n + 1 outside it.
    place = max(0.0, (1 - COVERAGE) / 2 * (len(known) + 1) - 1)
    low, high = (_between(each[int(place)], each[math.ceil(place)], place % 1) for each in (known, known[::-1]))
    return Estimate(value, min(low, value), max(high, value))


def _between(a: float, b: float, share: float) -> float:
    return a + (b - a) * share if math.isfinite(a + b) else a
