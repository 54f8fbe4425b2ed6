"""The work that a server did while each real request was open, read off the times that clients saw.

A busy server spends all its time on steps. So the time from a request's admission to its first token, and from there to
its end, is its own work plus the work that the others had done meanwhile. Each prompt is taken to be read evenly from
its admission to its first token, and each reply to be written evenly after that. No replay is needed, so an error in
one request's time does not pile up in a queue behind it.

The terms are those of `cost.py`. Others' prompts have costs of their own, since one address may hide several replicas,
and a short prompt may ride along in a step that would have run anyway.
"""

import heapq
import math
from dataclasses import dataclass, fields, replace
from enum import IntEnum

import numpy as np

from perfmodel.cost import Cost
from telemetry.scan import Floats, Indexes, Mask, median

_SHORTEST_S = 1e-4  # a phase is taken to last at least this long, so that its rate of work is finite
_PREFILL, _DECODE = 0, 1  # a request's two phases, as indexes


class Term(IntEnum):
    REQUEST = 0
    STEP = 1
    PROMPT_TOKEN = 2
    DEPTH_TOKEN = 3
    CONTEXT_TOKEN = 4
    OTHER_DECODER = 5
    EXPERTS = 6
    OTHER_PROMPT_TOKEN = 7
    OTHER_LONG_PROMPT_TOKEN = 8


@dataclass
class Observed:
    """One model's requests that reached a server, in the order sent. A time that is not known is NaN."""

    sent_s: Floats
    admitted_s: Floats  # as the server itself reported it
    first_s: Floats
    end_s: Floats
    unread_tokens: Floats  # of its prompt: those that were not cached
    cached_tokens: Floats
    output_tokens: Floats
    replica: Indexes
    is_long: Mask  # its prompt
    is_whole: Mask  # its work was all done
    is_timed: Mask
    stride: int = 1  # how many requests each stands for

    def __len__(self) -> int:
        return len(self.sent_s)

    def take(self, rows: Indexes) -> "Observed":
        return replace(self, **{f.name: getattr(self, f.name)[rows] for f in fields(self) if f.name != "stride"})

    @property
    def by_replica(self) -> list[Indexes]:
        return [np.flatnonzero(self.replica == replica) for replica in np.unique(self.replica)]

    @property
    def depth(self) -> Floats:
        return self.unread_tokens * (self.cached_tokens + self.unread_tokens / 2)

    @property
    def context_tokens(self) -> Floats:
        return self.cached_tokens + self.unread_tokens + self.output_tokens / 2

    def open_ahead(self) -> Indexes:
        """How many were open on its replica when each was sent."""
        ahead = np.zeros(len(self), np.intp)
        for rows in self.by_replica:
            ahead[rows] = np.arange(len(rows)) - np.searchsorted(np.sort(self.end_s[rows]), self.sent_s[rows])
        return ahead


def admissions_s(observed: Observed, seats: int | None) -> Floats:
    """First come, first served: each is let in once fewer than `seats` of those before it are still open."""
    admitted_s = observed.sent_s.copy()
    if seats:
        for rows in observed.by_replica:
            ends_s, freed_s = observed.end_s[rows].tolist(), [-math.inf] * seats
            admitted_s[rows] = np.maximum(admitted_s[rows], [_take_seat(freed_s, end_s) for end_s in ends_s])
    return np.where(np.isnan(observed.admitted_s), admitted_s, observed.admitted_s)


def _take_seat(freed_s: list[float], until_s: float) -> float:
    free_s = freed_s[0]
    heapq.heappushpop(freed_s, until_s)
    return free_s


@dataclass
class Phase:
    """A span of each request, and each term's work in it."""

    from_s: Floats
    to_s: Floats
    own: Floats  # by request and term
    others: Floats

    @property
    def seen_s(self) -> Floats:
        return self.to_s - self.from_s


@dataclass
class Work:
    """Where a first token was not seen, `prefill` and `decode` part where the costs say that it came."""

    prefill: Phase
    decode: Phase
    read_tokens: Floats  # of each one's prompt, with its depth counted in
    written_tokens: Floats


def work_of(observed: Observed, seats: int | None, costs_s: Floats) -> Work:
    count, steps = len(observed), np.maximum(observed.output_tokens - 1, 0)
    own_prefill, own_decode = np.zeros((2, count, len(Term)))
    own_prefill[:, [Term.REQUEST, Term.STEP]] = 1
    own_prefill[:, Term.PROMPT_TOKEN], own_prefill[:, Term.DEPTH_TOKEN] = observed.unread_tokens, observed.depth
    own_decode[:, Term.STEP], own_decode[:, Term.CONTEXT_TOKEN] = steps, steps * observed.context_tokens

    end_s = observed.end_s
    admitted_s = np.minimum(admissions_s(observed, seats), np.fmin(observed.first_s, end_s))
    prefill_s, decode_s = own_prefill @ costs_s, own_decode @ costs_s
    guessed_s = admitted_s + (end_s - admitted_s) * prefill_s / (prefill_s + decode_s)
    first_s = np.where(np.isnan(observed.first_s), guessed_s, observed.first_s)

    # A request that was broken off got about as far as the others do in that time.
    times_slower = (end_s - admitted_s) / (prefill_s + decode_s)
    done_share = np.where(observed.is_whole, 1, np.minimum(times_slower / median(times_slower[observed.is_whole]), 1))
    depth_tokens = observed.depth * costs_s[Term.DEPTH_TOKEN] / costs_s[Term.PROMPT_TOKEN]
    read, written = done_share * (observed.unread_tokens + depth_tokens), done_share * steps
    flows = (  # each term, the phase in which a request does that work, and how much it does
        (Term.OTHER_PROMPT_TOKEN, _PREFILL, np.where(observed.is_long, 0, read)),
        (Term.OTHER_LONG_PROMPT_TOKEN, _PREFILL, np.where(observed.is_long, read, 0)),
        (Term.OTHER_DECODER, _DECODE, written),
        (Term.CONTEXT_TOKEN, _DECODE, written * observed.context_tokens),
    )
    edges_s, others = np.array([admitted_s, first_s, end_s]), np.zeros((2, count, len(Term)))
    for rows in observed.by_replica:
        for term, phase, amounts in flows:
            if amounts[rows].any():
                others[:, rows, term] = _done_by_others(edges_s[:, rows], phase, amounts[rows]) * observed.stride
    other_decoders = others[_DECODE, :, Term.OTHER_DECODER] / np.maximum(steps, 1)
    others[_DECODE, :, Term.EXPERTS] = steps * (1 - 1 / (1 + Cost().bend * other_decoders))
    prefill = Phase(admitted_s, first_s, own_prefill, others[_PREFILL])
    decode = Phase(first_s, end_s, own_decode, others[_DECODE])
    return Work(prefill, decode, read, written)


def _done_by_others(edges_s: Floats, phase: int, amounts: Floats) -> Floats:
    """Each request does its amount evenly in that phase. Gives how much the rest did, by phase and request."""
    from_s = edges_s[phase]
    to_s = np.maximum(edges_s[phase + 1], from_s + _SHORTEST_S)
    moments_s, rates = np.concatenate((from_s, to_s)), amounts / (to_s - from_s)
    order = np.argsort(moments_s, kind="stable")
    per_s = np.maximum(np.cumsum(np.concatenate((rates, -rates))[order]), 0)
    totals = np.concatenate(([0], np.cumsum(per_s[:-1] * np.diff(moments_s[order]))))
    done = np.diff(np.interp(edges_s, moments_s[order], totals), axis=0)
    done[phase] -= amounts
    return np.maximum(done, 0)
