"""Fits the costs and the seats of a server to its real requests, with any incident among them.

`fit.py` is exact about the order of work, and takes seconds. This takes the order as it was seen (see `observed.py`),
and is quick enough for a live alert.

Each block of neighbouring requests may have met a slower server, so it has a factor of its own. That factor is held
near 1 only while it is small. The costs therefore explain whatever they can, such as longer prompts, and a real
slowdown teaches them nothing. The logs of the costs are found by Gauss-Newton steps, which keeps them above zero.
"""

from dataclasses import dataclass

import numpy as np

from perfmodel.cost import Cost
from perfmodel.observed import Observed, Term, Work, admissions_s, work_of
from telemetry.scan import Floats, Indexes, deviation, median

# A large lane is fitted on chunks of consecutive requests. So many are spread evenly over it.
_CHUNKS = 6
_CHUNK_REQUESTS = 400
_BLOCK_REQUESTS = 16  # neighbours that share one factor of slowness
_SEATS = (512, 256, 192, 128, 96, 64, 48, 40, 32, 24, 20, 16, 12, 10, 8, 6, 5, 4, 3, 2, 1)
_OVERTAKING_SHARE = 0.02  # so many may seem to have been served out of turn
_STEPS = 8  # of Gauss-Newton, for a full fit
_STEPS_TO_CHOOSE = 3  # for each number of seats that is tried, starting from the last one's costs
_LONGEST_LOG_STEP = 1.0  # a longer step is shortened, since the linear form holds only nearby
# These three are standard deviations of log ratios.
_LEAST_NOISE = 0.05  # of one request within its block
_BLOCK_SPREAD = 0.1  # of a block's factor while nothing is wrong
_PRIOR_SPREAD = 1.5  # of a cost around its first guess
_MOST_SHARING = 1.5  # another request's work may delay this one by at most so many times what that work costs alone
_CLEARLY_BETTER = 6.0  # in the loss, which is like a log likelihood
JITTER_S = 0.01  # added to both sides of a ratio, so that 3 ms against 1 ms is no threefold
_SERVERS_JITTER_S = 1e-4  # in its place, where the server reported the admission itself
# These two only shape the first guess.
_PREFILL_SHARE = 0.2  # the prompt's share of a reply's time, where no first token was seen
_DOUBLING_CONTEXT_TOKENS = 60_000  # the context that doubles a token's cost


@dataclass
class ObservedFit:
    costs_s: Floats  # by `Term`
    seats: int | None  # of each replica. None: no request was seen to wait for one
    fewest_seats: float  # it has at least so many
    work: Work


@dataclass
class Readings:
    """Each request's spans as they are judged. One whose first token was not seen is judged whole, in `rest`."""

    first_s: Floats
    rest_s: Floats
    first: Floats  # by request and term
    rest: Floats
    jitter_s: Floats

    @classmethod
    def of(cls, observed: Observed, work: Work) -> "Readings":
        prefill, decode, is_whole = work.prefill, work.decode, np.isnan(observed.first_s)
        first, rest = prefill.own + prefill.others, decode.own + decode.others
        has_rest = observed.is_timed & (is_whole | (observed.output_tokens > 1))
        return cls(
            first_s=np.where(observed.is_timed & ~is_whole, prefill.seen_s, np.nan),
            rest_s=np.where(has_rest, decode.seen_s + np.where(is_whole, prefill.seen_s, 0), np.nan),
            first=first,
            rest=np.where(is_whole[:, None], first + rest, rest),
            jitter_s=np.where(np.isnan(observed.admitted_s), JITTER_S, _SERVERS_JITTER_S),
        )

    def log_ratios(self, costs_s: Floats) -> tuple[Floats, Floats]:
        """Seen over modelled, for the first token and for the rest."""
        first, rest = (
            np.log((seen_s + self.jitter_s) / (work @ costs_s + self.jitter_s))
            for seen_s, work in ((self.first_s, self.first), (self.rest_s, self.rest))
        )
        return first, rest


def fit_observed(observed: Observed) -> ObservedFit:
    sample = observed.take(_sampled(observed))
    prior_s = _first_guess(sample)
    best_seats, fewest_seats = None, float(sample.open_ahead().max() + 1)
    costs_s, least_loss = _solve(sample, None, prior_s, prior_s, _STEPS)
    best_s, least_loss = costs_s, least_loss - _CLEARLY_BETTER
    can_tell = observed.stride == 1 and np.isnan(sample.admitted_s).all()
    candidates = [seats for seats in _SEATS if seats < fewest_seats] if can_tell else []
    for seats in candidates:
        if not _is_possible(sample, seats):
            break
        fewest_seats = seats
        costs_s, loss = _solve(sample, seats, costs_s, prior_s, _STEPS_TO_CHOOSE)
        if loss < least_loss:
            best_seats, best_s, least_loss = seats, costs_s, loss
    costs_s, _ = _solve(sample, best_seats, best_s, prior_s, _STEPS)
    return ObservedFit(costs_s, best_seats, fewest_seats, work_of(observed, best_seats, costs_s))


def _sampled(observed: Observed) -> Indexes:
    """The rows to fit on: chunks from all over, and around the longest prompt and the busiest moment."""
    timed = np.flatnonzero(observed.is_timed)
    middles = [timed[observed.unread_tokens[timed].argmax()], timed[observed.open_ahead()[timed].argmax()]]
    middles += timed[np.linspace(0, len(timed) - 1, _CHUNKS).astype(np.intp)].tolist()
    firsts = np.clip(np.array(middles) - _CHUNK_REQUESTS // 2, 0, max(len(observed) - _CHUNK_REQUESTS, 0))
    return np.unique(np.minimum(firsts[:, None] + np.arange(_CHUNK_REQUESTS), len(observed) - 1))


def _is_possible(observed: Observed, seats: int) -> bool:
    """Too few seats would have requests answered before they were let in, which rules that number out."""
    admitted_s = admissions_s(observed, seats)
    has_waited = observed.is_whole & (admitted_s > observed.sent_s)
    is_early = admitted_s > np.fmin(observed.first_s, observed.end_s) + JITTER_S
    return bool((has_waited & is_early).sum() <= _OVERTAKING_SHARE * has_waited.sum() + 1)


def _first_guess(observed: Observed) -> Floats:
    """From the quicker requests, which met the least load."""
    own = observed.take(np.flatnonzero(observed.is_timed))
    took_s = own.end_s - np.fmax(own.sent_s, own.admitted_s)
    prefill_s = np.where(np.isnan(own.first_s), _PREFILL_SHARE * took_s, own.first_s - own.sent_s)
    rates_s = prefill_s, prefill_s / own.unread_tokens, (took_s - prefill_s) / np.maximum(own.output_tokens - 1, 1)
    first_s, token_s, step_s = np.maximum(np.percentile(rates_s, 25, axis=1), 1e-7)
    guess_s = {
        Term.REQUEST: first_s / 5,
        Term.STEP: step_s,
        Term.PROMPT_TOKEN: token_s,
        Term.DEPTH_TOKEN: token_s / _DOUBLING_CONTEXT_TOKENS,
        Term.CONTEXT_TOKEN: step_s / _DOUBLING_CONTEXT_TOKENS / 10,
        Term.OTHER_DECODER: step_s / 10,
        Term.EXPERTS: step_s / 2,
        Term.OTHER_PROMPT_TOKEN: token_s / 2,
        Term.OTHER_LONG_PROMPT_TOKEN: token_s,
    }
    return np.array([guess_s[term] for term in Term])


def _solve(observed: Observed, seats: int | None, costs_s: Floats, prior_s: Floats, steps: int) -> tuple[Floats, float]:
    """The costs, and their loss on the times from each send, by which one number of seats is set against another."""
    work = work_of(observed, seats, costs_s)
    readings, order = Readings.of(observed, work), np.concatenate(observed.by_replica)
    firsts, rests = (order[~np.isnan(seen_s[order])] for seen_s in (readings.first_s, readings.rest_s))
    rows, is_rest = np.concatenate((firsts, rests)), np.repeat([False, True], [len(firsts), len(rests)])
    terms, jitter_s = np.vstack((readings.first[firsts], readings.rest[rests])), readings.jitter_s[rows]
    seen_s = np.concatenate((readings.first_s[firsts], readings.rest_s[rests])) + jitter_s
    replica = observed.replica[rows]
    is_new = (
        (np.diff(replica, prepend=-2) != 0)
        | np.diff(is_rest, prepend=True)
        | (np.arange(len(rows)) % _BLOCK_REQUESTS == 0)
    )
    starts, block = np.flatnonzero(is_new), np.cumsum(is_new) - 1
    logs, weights, usual_tokens = np.log(costs_s), np.ones(len(rows)), median(observed.unread_tokens)
    # Only the costs' proportions are expected, and not their scale.
    pull = (np.eye(len(Term)) - 1 / len(Term)) / _PRIOR_SPREAD**2

    for step in range(steps + 1):
        parts = terms * np.exp(logs)
        modelled_s = parts.sum(axis=1) + jitter_s
        misses, totals = np.log(seen_s / modelled_s), np.add.reduceat(weights, starts)
        means = np.add.reduceat(weights * misses, starts) / totals
        level, factors = float(np.median(means)), _less_replica_medians(means, replica[starts])
        if step == steps:
            break
        # Requests that are far from their block's mean get less weight.
        within, noise = misses - means[block], np.empty(len(rows))
        for phase in (is_rest, ~is_rest):
            noise[phase] = max(_LEAST_NOISE, deviation(within[phase]))
        weights = 1 / np.hypot(1, within / noise) / noise**2
        totals = np.add.reduceat(weights, starts)
        means = np.add.reduceat(weights * misses, starts) / totals
        # Differences within a block count in full. A block's mean counts less, the larger its own factor is.
        slopes = parts / modelled_s[:, None]
        mean_slopes = np.add.reduceat(weights[:, None] * slopes, starts) / totals[:, None]
        centred, block_weights = slopes - mean_slopes[block], 1 / (1 / totals + _BLOCK_SPREAD**2 + factors**2)
        weighted, weighted_means = centred.T * weights, mean_slopes.T * block_weights
        change = np.linalg.solve(
            weighted @ centred + weighted_means @ mean_slopes + pull,
            weighted @ (misses - means[block]) + weighted_means @ factors - pull @ (logs - np.log(prior_s)),
        )
        change /= max(1, np.abs(change).max() / _LONGEST_LOG_STEP)
        logs = _with_sharing_capped(logs + level + change, usual_tokens)

    is_from_send = ~is_rest | np.isnan(observed.first_s[rows])
    queued_s = np.where(is_from_send, (work.prefill.from_s - observed.sent_s)[rows], 0)
    errors = np.log((queued_s + seen_s) / (queued_s + modelled_s * np.exp(means[block])))
    loss = np.log1p((errors / _BLOCK_SPREAD) ** 2).sum() + np.log1p((factors / _BLOCK_SPREAD) ** 2).sum()
    return np.exp(logs), float(loss)


def _with_sharing_capped(logs: Floats, usual_tokens: float) -> Floats:
    """Sharing costs little more than taking turns. Without this bound, a slowdown's own overlap could explain it."""
    costs_s = np.exp(logs)
    step_s, token_s = costs_s[Term.STEP], costs_s[Term.PROMPT_TOKEN] + costs_s[Term.REQUEST] / usual_tokens
    others = [Term.OTHER_DECODER, Term.EXPERTS, Term.OTHER_PROMPT_TOKEN]
    logs[others] = np.minimum(logs[others], np.log(_MOST_SHARING * np.array([step_s, step_s / Cost().bend, token_s])))
    return logs


def _less_replica_medians(means: Floats, replica: Indexes) -> Floats:
    """Each block's mean, less the median of its replica's blocks, since replicas may differ in speed."""
    factors = means.copy()
    for own in (replica == place for place in np.unique(replica)):
        factors[own] -= median(means[own])
    return factors
