"""Real requests sent through the fitted server again, as they were or with something changed.

`observed_fit.py` has terms that a scheduler's `Cost` lacks. So `ReplaySetup.play` turns each request's fixed cost, and
the part of its prompt that holds nobody else up, into spare decoding steps. After the replay, the time of those steps
is moved back to before the first token. Each replica's speed changes during the replay as the `TrafficVariant` says.
"""

import copy
import math
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from perfmodel.cost import Cost
from perfmodel.observed import Term
from perfmodel.observed_fit import ObservedFit
from perfmodel.replay import Replayed, replay
from perfmodel.scheduler.base import JobState
from perfmodel.settings import DEFAULTS, Server, Settings
from perfmodel.work import Ask, Session, SpeedChange, Workload
from telemetry.scan import Floats, Indexes, Mask, median

ANY_REPLICA = -1
_FEWEST_STEPS = 20  # of a typical request. With fewer, steps are split, or rounding would change its time


@dataclass
class TrafficVariant:
    """One version of some traffic, with a row for each request in the order sent."""

    sent_s: Floats
    is_sent: Mask
    follows: Indexes  # the row whose reply its client was waiting for, or its own
    pause_s: Floats  # after that reply
    visitor: Indexes
    is_keystroke: Mask
    prompt_tokens: Floats
    cached_tokens: Floats
    output_tokens: Floats
    patience_s: Floats  # NaN if its client did not leave
    replica: Indexes
    slowness: Floats  # the log of how much slower than usual its replica was
    late_s: Floats  # that was added to its first token, outside the steps

    def copy(self) -> "TrafficVariant":
        return copy.deepcopy(self)

    def thin(self, among: Mask, kept_share: float) -> None:
        """Keeps that share of those requests, evenly spread. Requests that follow each other stay or go together."""
        first = self.follows.copy()
        while (first != first[first]).any():
            first = first[first]
        chains = np.unique(first[among])
        is_kept = np.diff(np.floor(np.arange(len(chains) + 1) * min(kept_share, 1) + 0.5)) > 0
        self.is_sent &= ~(among & np.isin(first, chains[~is_kept]))


@dataclass
class Outcome:
    """By row. NaN for a request that was not sent."""

    first_s: Floats
    latency_s: Floats
    longest_silence_s: Floats


@dataclass
class ReplaySetup:
    """What every version of the traffic shares."""

    fit: ObservedFit
    settings: Settings
    admitted_s: Floats  # as it happened, which is when each row's `slowness` was measured
    replica: Indexes  # as it happened, too
    levels: Floats  # for each replica, the log of its usual time over the costs
    long_tokens: float

    def play(self, variant: TrafficVariant, settings: Settings | None = None) -> Outcome:
        settings, costs_s = settings or self.settings, self.fit.costs_s
        unread = np.maximum(variant.prompt_tokens - variant.cached_tokens, 1)
        # Only a part of a prompt's time holds the others up. The rest is spent as if it were decoding.
        others_s = costs_s[np.where(unread >= self.long_tokens, Term.OTHER_LONG_PROMPT_TOKEN, Term.OTHER_PROMPT_TOKEN)]
        blocking = np.minimum(others_s / costs_s[Term.PROMPT_TOKEN], 1)
        token_s = costs_s[Term.PROMPT_TOKEN] + costs_s[Term.DEPTH_TOKEN] * (variant.cached_tokens + unread / 2)
        spare_steps = (costs_s[Term.REQUEST] + (1 - blocking) * unread * token_s) / costs_s[Term.STEP]
        split: float = 1  # how many of the replay's steps stand for one real step
        if settings.server is Server.FPGA:
            steps = variant.output_tokens
        else:
            steps = variant.output_tokens + spare_steps
            split = _FEWEST_STEPS / median(steps)
            if 1 / _FEWEST_STEPS < split < 1:  # there are enough steps, and not so many that they need merging
                split = 1
        asks = {
            row: Ask(
                prompt_tokens=math.ceil(variant.prompt_tokens[row]),
                output_tokens=max(1, round(steps[row] * split)),
                cached_tokens=int(variant.prompt_tokens[row] - blocking[row] * unread[row]),
                patience_s=None if math.isnan(variant.patience_s[row]) else float(variant.patience_s[row]),
                replica=None if variant.replica[row] == ANY_REPLICA else int(variant.replica[row]),
                is_keystroke=bool(variant.is_keystroke[row]),
            )
            for row in np.flatnonzero(variant.is_sent).tolist()
        }
        workload = Workload(_sessions(variant, asks), speeds=self._speeds(variant, settings))
        replayed = replay(workload, settings, self._cost(settings, split, median(unread)))
        return _outcome(variant, asks, replayed, np.minimum(spare_steps / steps, 1))

    def _cost(self, settings: Settings, split: float, usual_unread: float) -> Cost:
        costs_s = self.fit.costs_s.tolist()
        if settings.server is Server.FPGA:
            job_s = costs_s[Term.REQUEST] + costs_s[Term.PROMPT_TOKEN] * usual_unread
            return Cost(step_s=job_s, decoder_s=costs_s[Term.STEP])
        decoder_s = min(costs_s[Term.OTHER_DECODER], costs_s[Term.STEP])
        return Cost(
            step_s=(costs_s[Term.STEP] - decoder_s) / split,
            experts_s=costs_s[Term.EXPERTS] / split,
            prompt_token_s=costs_s[Term.PROMPT_TOKEN],
            decoder_s=decoder_s / split,
            context_token_s=costs_s[Term.CONTEXT_TOKEN] / split,
            depth_token_s=costs_s[Term.DEPTH_TOKEN],
        )

    def _speeds(self, variant: TrafficVariant, settings: Settings) -> list[SpeedChange]:
        changes = []
        for replica in range(settings.replicas):
            level, own = self.levels[replica % len(self.levels)], np.flatnonzero(self.replica == replica)
            changes.append(SpeedChange(-1, replica, math.exp(level)))
            for row in own[np.diff(variant.slowness[own], prepend=0) != 0]:
                at_s = float(self.admitted_s[row] - variant.sent_s[0])
                changes.append(SpeedChange(at_s, replica, math.exp(level + variant.slowness[row])))
        return changes


def settings_of(fit: ObservedFit, is_fpga: bool, replicas: int, requests: int) -> Settings:
    """The servers that batch differ only in their caches, and the replay is told what was cached."""
    if is_fpga:
        return replace(DEFAULTS[Server.FPGA], replicas=replicas)
    usual, seats = DEFAULTS[Server.VLLM], fit.seats or requests
    return replace(usual, max_seqs=seats, token_budget=max(usual.token_budget, 2 * seats), replicas=replicas)


def _sessions(variant: TrafficVariant, asks: dict[int, Ask]) -> list[Session]:
    sessions: list[Session] = []
    turns: dict[int, list[Ask]] = {}
    for row, ask in asks.items():
        if (before := int(variant.follows[row])) in turns:
            ask.pause_s, turns[row] = float(variant.pause_s[row] + variant.late_s[before]), turns[before]
        else:
            turns[row] = []
            sessions.append(
                Session(float(variant.sent_s[row] - variant.sent_s[0]), turns[row], str(variant.visitor[row]))
            )
        turns[row].append(ask)
    return sessions


def _outcome(variant: TrafficVariant, asks: dict[int, Ask], replayed: Replayed, spare_shares: Floats) -> Outcome:
    jobs = {id(job.ask): job for job in replayed.jobs if job.state is not JobState.SUPERSEDED}
    times_s = np.full((4, len(variant.sent_s)), math.nan)
    for row, ask in asks.items():
        if job := jobs.get(id(ask)):
            times_s[:, row] = job.sent_s, job.first_s, job.ended_s, job.replica
    sent_s, first_s, ended_s, replica = times_s
    first_s = np.fmin(first_s, ended_s)
    first_s += spare_shares * (ended_s - first_s)
    silence_s = first_s - sent_s
    for place, scheduler in enumerate(replayed.schedulers):
        starts_s, ends_s, counts = np.array([steps[:3] for steps in scheduler.history]).reshape(-1, 3).T
        step_s, own = np.append((ends_s - starts_s) / counts, 0), np.flatnonzero(replica == place)
        spans = np.column_stack((np.searchsorted(starts_s, first_s[own]), np.searchsorted(starts_s, ended_s[own])))
        silence_s[own] = np.maximum(silence_s[own], np.maximum.reduceat(step_s, spans.ravel())[::2])
    return Outcome(first_s - sent_s + variant.late_s, ended_s - sent_s + variant.late_s, silence_s)
