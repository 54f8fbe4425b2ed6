"""Fits the cost of a step to the times that clients saw, with the scheduler in the loop.

Once the order of work is known, every time is linear in the costs (see `linear.py`). So each round replays the episodes
under the present costs, and solves for new ones by robust least squares on log ratios. The order of work changes less
with each round.

The fit's error is drawn in two parts. The episodes are resampled, and each cost is pulled weakly towards a random
value, so that costs which the data cannot tell apart vary over all that it allows. Then each draw is made slower or
quicker as a whole, by as much as the model missed the episodes that were kept from it.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from perfmodel.cost import Cost
from perfmodel.evidence import Episode, Span
from perfmodel.linear import BENDS, LEAST_S, TERMS, Linear, linearise
from perfmodel.replay import Replayed
from perfmodel.scheduler.base import JobState
from perfmodel.settings import Settings
from telemetry.scan import Floats

DRAWS = 24  # how many other costs are drawn. A forecast replays its traffic under each to get its intervals
FEWEST_EPISODES = 4  # one in so many is held out
_ROUNDS = 7  # of replaying and solving, from the first guess
_ROUNDS_TO_CHOOSE = 2  # from costs that already fit, as when another setting is tried
_REWEIGHTINGS = 4  # of the least squares within one round
_LOG_NOISE = 0.05  # a log ratio. A reading that is much further out counts for less and less
_MOST_LINEAR_LOG_RATIO = 0.5  # past this, the first-order form of a log ratio misleads
_CLEARLY_BETTER = 0.8  # a setting is inferred only if its loss is below this share of its rival's
_FIRST_GUESS = Cost(step_s=0.02, prompt_token_s=2e-4, decoder_s=1e-3)
_MEDIAN_TO_DEVIATION = 1.48  # turns the median size of a normal error into its standard deviation
# With a few users, the cost of one more decoder cannot be told from that of more experts, yet with many it is what
# counts. So the prior ties it to the cost of this many prompt tokens, the number that suits 19 models on a GB10 best.
_DECODER_IN_PROMPT_TOKENS = 5
_DECODER_LOG_SPREAD = 0.4  # the standard deviation of that number's log among the draws
_MOST_TIE_LOSS = 15  # the tie is dropped if the readings fit so much better without it
_UNTIED_EVERY = 3  # one draw in so many has no tie, since other hardware need not be like a GB10
_COSTLY_CONTEXT_TOKENS = 4096  # context begins to cost at about this, so its terms are judged at no less
_IS_CONTEXT_TERM = np.array(Cost(context_token_s=1, depth_token_s=1)[:TERMS], dtype=bool)
_IS_SMALL_BATCH_TERM = np.array(Cost(small_batch_token_s=1)[:TERMS], dtype=bool)
_PRIOR_WEIGHT = 0.1  # where one reading has a weight of 1
_USUAL_PRIOR_SHARE = 0.3  # see `_Prior.shares`


@dataclass
class _Prior:
    """What is expected where the readings say nothing."""

    decoder_tokens: float | None  # None: nothing is expected of it
    shares: Floats  # each term is pulled to this share of the reading that it counts for most in

    @classmethod
    def usual(cls, settings: Settings) -> "_Prior":
        return cls(_DECODER_IN_PROMPT_TOKENS + settings.draft_tokens, np.full(TERMS, _USUAL_PRIOR_SHARE))

    def tie(self, near: Cost) -> Floats:
        """A row whose product with the costs is the decoder cost's distance from the prior, scaled as a log ratio."""
        if not (near.prompt_token_s and self.decoder_tokens):
            return np.zeros(TERMS)
        weight = _LOG_NOISE / near.prompt_token_s
        return np.array(Cost(prompt_token_s=-weight * self.decoder_tokens, decoder_s=weight)[:TERMS], dtype=float)


class Reach(msgspec.Struct):
    """The highest load that any one replica met. A forecast that goes beyond it is an extrapolation."""

    running: int
    context_tokens: int  # of a prompt with its reply
    step_tokens: int
    held_tokens: float

    @classmethod
    def of(cls, replays: Sequence[Replayed]) -> "Reach":
        schedulers = [scheduler for replayed in replays for scheduler in replayed.schedulers]
        served = (job for replayed in replays for job in replayed.jobs if job.state is not JobState.REFUSED)
        return cls(
            running=max(scheduler.most_running for scheduler in schedulers),
            context_tokens=max((job.ask.prompt_tokens + job.generated for job in served), default=0),
            step_tokens=max((steps.tokens for scheduler in schedulers for steps in scheduler.history), default=0),
            held_tokens=max(scheduler.most_held_tokens for scheduler in schedulers),
        )


class Miss(msgspec.Struct):
    """How far the model was from readings that were kept from it, as shares of what was seen."""

    span: Span
    readings: int
    median: float
    p90: float


@dataclass
class Fit:
    settings: Settings
    inferred: list[str]  # the settings that the timings showed
    cost: Cost
    draws: list[Cost]  # other costs that the data allows
    prefill_error: float  # the standard deviations of the log of the model's own error
    decode_error: float
    misses: list[Miss]
    reach: Reach


def fit(
    episodes: Sequence[Episode],
    settings: Settings,
    guesses: Mapping[str, Sequence[object]],
    progress: Callable[[str], None] = lambda _: None,
) -> Fit:
    """`guesses` has other values for the settings that are not known. One is taken only if it fits clearly better."""
    progress("Fitting")
    held_out = episodes[FEWEST_EPISODES // 2 :: FEWEST_EPISODES]
    kept = [episode for episode in episodes if not any(episode is other for other in held_out)]
    best, inferred = _best_round(kept, settings, _FIRST_GUESS, _ROUNDS), []
    for name, values in guesses.items():
        progress(f"Fitting: trying each {name}")
        options = (msgspec.structs.replace(best.settings, **{name: value}) for value in values)
        tried = [_best_round(kept, option, best.cost, _ROUNDS_TO_CHOOSE) for option in options]
        usual = _best_round(kept, best.settings, best.cost, _ROUNDS_TO_CHOOSE)
        rival = min(tried, key=lambda found: found.loss, default=usual)
        is_beaten = rival.loss < _CLEARLY_BETTER * usual.loss
        best = rival if is_beaten else usual
        if is_beaten or usual.loss < _CLEARLY_BETTER * rival.loss:
            inferred.append(name)
    progress("Fitting: testing on what was held out")
    best = _best_round(kept, best.settings, best.cost, _ROUNDS_TO_CHOOSE)
    tested = linearise(held_out, best.settings, best.cost)
    best = _best_round(episodes, best.settings, best.cost, _ROUNDS_TO_CHOOSE)
    is_first_token = tested.spans == Span.FIRST_TOKEN.value
    return Fit(
        settings=best.settings,
        inferred=inferred,
        cost=best.cost,
        draws=_draws(best),
        prefill_error=_own_error(tested, is_first_token),
        decode_error=_own_error(tested, ~is_first_token),
        misses=_misses(tested),
        reach=Reach.of(best.linear.replays),
    )


@dataclass
class _Round:
    settings: Settings
    cost: Cost
    linear: Linear
    loss: float

    @classmethod
    def of(cls, episodes: Sequence[Episode], settings: Settings, cost: Cost) -> "_Round":
        linear = linearise(episodes, settings, cost)
        tie_error = float(_Prior.usual(settings).tie(cost) @ np.array(cost[:TERMS]))
        loss = _loss(linear.log_ratios, linear.weights, tie_error) + linear.unserved_share / _LOG_NOISE
        return cls(settings, cost, linear, loss)

    def solved(self) -> Cost:
        return _solve(self.linear, self.cost, self.linear.weights, _Prior.usual(self.settings))


def _best_round(episodes: Sequence[Episode], settings: Settings, cost: Cost, rounds: int) -> _Round:
    """Replays and solves in turn. A queue makes a round overshoot, so after a worse one the step is halved."""
    best = _Round.of(episodes, settings, cost)
    aim = best.solved()
    for _ in range(rounds):
        if (found := _Round.of(episodes, settings, aim)).loss < best.loss:
            best, aim = found, found.solved()
        else:
            aim = Cost(*((a + b) / 2 for a, b in zip(aim, best.cost, strict=True)))
    return best


def _loss(log_ratios: Floats, weights: Floats, tie_error: float) -> float:
    """Like the square of a small error, and like the size of a large one."""
    readings_loss = weights @ (np.hypot(1, log_ratios / _LOG_NOISE) - 1)
    tie_loss = min((tie_error / _LOG_NOISE) ** 2 / 2, _MOST_TIE_LOSS)
    return float((readings_loss + tie_loss) / weights.sum())


def _solve(linear: Linear, near: Cost, weights: Floats, prior: _Prior) -> Cost:
    """Few servers read a small batch in another way, so that term is kept only if it fits clearly better."""
    loss, cost = _solve_for(~_IS_SMALL_BATCH_TERM, linear, near, weights, prior)
    if not linear.work[0][:, _IS_SMALL_BATCH_TERM].any():
        return cost
    full_loss, full_cost = _solve_for(np.ones(TERMS, dtype=bool), linear, near, weights, prior)
    return full_cost if full_loss < _CLEARLY_BETTER * loss else cost


def _solve_for(
    is_used: NDArray[np.bool_], linear: Linear, near: Cost, weights: Floats, prior: _Prior
) -> tuple[float, Cost]:
    """Solves by reweighted non-negative least squares for each bend, with and without the tie, and keeps the best."""
    least_loss, best_cost = math.inf, near
    tie = prior.tie(near)
    tie_weights = (1, 0) if tie.any() else (0,)
    for (bend, work), tie_weight in itertools.product(zip(BENDS, linear.work, strict=True), tie_weights):
        # Each term is solved for as a share, since their own sizes differ by a factor of a billion.
        scales = (work / linear.seen_s[:, None]).max(axis=0)
        scales[_IS_CONTEXT_TERM] *= max(1, _COSTLY_CONTEXT_TOKENS / linear.longest_tokens)
        is_seen = is_used & (scales > 0)
        scaled, own_tie = work[:, is_seen] / scales[is_seen], tie[is_seen] / scales[is_seen]
        modelled_s = linear.modelled_s
        for _ in range(_REWEIGHTINGS):
            log_ratios = np.log(modelled_s / linear.seen_s)
            is_near = np.abs(log_ratios) < _MOST_LINEAR_LOG_RATIO
            aims_s = np.where(is_near, modelled_s * (1 - log_ratios), linear.seen_s)
            robust_weights = weights / np.hypot(1, log_ratios / _LOG_NOISE)
            row_scales = np.sqrt(robust_weights) / np.where(is_near, modelled_s, linear.seen_s)
            shares, _ = nnls(
                np.vstack([scaled * row_scales[:, None], _PRIOR_WEIGHT * np.eye(is_seen.sum()), tie_weight * own_tie]),
                np.concatenate([(aims_s - linear.idle_s) * row_scales, _PRIOR_WEIGHT * prior.shares[is_seen], [0]]),
            )
            modelled_s = np.maximum(scaled @ shares + linear.idle_s, LEAST_S)
        if (loss := _loss(np.log(modelled_s / linear.seen_s), weights, own_tie @ shares)) < least_loss:
            terms = np.zeros(TERMS)
            terms[is_seen] = shares / scales[is_seen]
            terms[0] = max(terms[0], LEAST_S)
            least_loss, best_cost = loss, Cost._make([*terms.tolist(), float(bend)])
    return least_loss, best_cost


def _draws(best: _Round) -> list[Cost]:
    random, linear, draws = np.random.default_rng(0), best.linear, []
    usual_tokens = _DECODER_IN_PROMPT_TOKENS + best.settings.draft_tokens
    for number in range(DRAWS):
        weights = linear.weights * random.exponential(size=linear.episodes.max() + 1)[linear.episodes]
        decoder_tokens = usual_tokens * random.lognormal(0, _DECODER_LOG_SPREAD) if number % _UNTIED_EVERY else None
        draws.append(_solve(linear, best.cost, weights, _Prior(decoder_tokens, random.random(TERMS))))
    return draws


def _own_error(tested: Linear, rows: NDArray[np.bool_]) -> float:
    """The standard deviation of the model's log error on those rows, or on the other rows if there are none.

    It is taken over episodes and not over requests, since the luck of single requests averages out.
    """
    rows = rows if rows.any() else ~rows
    episodes, log_ratios = tested.episodes[rows], tested.log_ratios[rows]
    by_episode = [np.median(log_ratios[episodes == number]) for number in np.unique(episodes)]
    return _MEDIAN_TO_DEVIATION * float(np.median(np.abs(by_episode)))


def _misses(tested: Linear) -> list[Miss]:
    errors = np.abs(tested.modelled_s / tested.seen_s - 1)
    by_span = {span: errors[tested.spans == span.value] for span in Span}
    return [Miss(span, len(own), *np.quantile(own, [0.5, 0.9]).tolist()) for span, own in by_span.items() if len(own)]
