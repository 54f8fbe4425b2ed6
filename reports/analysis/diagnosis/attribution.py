"""Shares a span's delay among the things that changed with it, by replaying it with each put back to its usual.

Delay is the mean log of each request's time over its usual, so that one very long wait does not outweigh the rest. Two
changes may each be enough to bring a queue, so a change's share is the mean of what goes when it is put back first and
when it is put back last. Only differences between replays count, so most of the model's own error drops out.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from perfmodel.what_if import ANY_REPLICA, Outcome, ReplaySetup, TrafficVariant, settings_of
from reports.analysis.diagnosis.causes import CAUSES, WORKLOAD_CODES
from reports.analysis.diagnosis.causes.lane_span import REAL_SCORE, LaneSpan, Suspect, clearest
from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.lanes import Measure
from reports.analysis.diagnosis.thresholds import FEWEST_REQUESTS, FEWEST_TO_COMPARE
from telemetry.scan import Floats, Indexes, mean, median
from telemetry.service.requests import UNNAMED

REAL_SHARE = 0.25  # of a delay. A cause with less is not told as one
_SURE_MARGIN = 2  # over a rival's share, and over the score that makes a change real


@dataclass
class Share:
    suspect: Suspect
    share: float
    brought: list[Suspect] = field(default_factory=list)  # other changes that followed from it, and count in its share


class Attribution:
    """Explains the delay of a span's requests by one measure. `replica` and `harmed` narrow which requests count."""

    def __init__(self, span: LaneSpan, measure: Measure, replica: str | None, harmed: Indexes | None = None) -> None:
        self.span, self.measure, self._replica, self._harmed = span, measure, replica, harmed
        has_baseline = len(span.baseline.rows) >= 2 * FEWEST_REQUESTS and span.baseline.length_s > 0
        is_comparable = has_baseline and len(span.rows) >= FEWEST_TO_COMPARE
        # The model shows whether a server was slower, so the server's own causes need no baseline.
        self.suspects: list[Suspect] = []
        for cause in (cause for cause in CAUSES if is_comparable or (cause.is_the_servers and len(span.rows))):
            if suspect := clearest(cause.suspects(span)):
                self.suspects.append(suspect)
                if suspect.code is FindingCode.NOISY_CLIENT and suspect.is_real:
                    span.noisy_client = span.lane.traffic.clients.index(suspect.subject or "")

    @functools.cached_property
    def harmed_rows(self) -> Indexes:
        """A noisy client's own requests are left out, since it is judged by what it did to the others."""
        own = self.span.lane.traffic.on_replica(self._replica, self.span.judged)
        own = own if self._harmed is None else np.intersect1d(own, self._harmed)
        own = own[~self.span.lane.traffic.is_superseded[own]]
        return others if len(others := self.span.without_noisy_client(own)) >= FEWEST_TO_COMPARE else own

    @functools.cached_property
    def delay(self) -> float:
        lane, baseline = self.span.lane, self.span.baseline.rows
        traffic = lane.traffic
        waited_s = np.fmin(lane.observed.first_s - lane.observed.sent_s, traffic.latency_ms / 1000)
        during, usual = (
            mean(self._logs(rows, waited_s[rows], traffic.latency_ms[rows] / 1000, lane.observed.output_tokens[rows]))
            for rows in (self.harmed_rows, baseline[traffic.is_ok[baseline]])
        )
        return during - float(np.nan_to_num(usual))

    def _logs(self, rows: Indexes, first_s: Floats, latency_s: Floats, output_tokens: Floats) -> Floats:
        """The log of each time over its usual. The usual grows with the reply, since a longer one is not slower."""
        lane = self.span.lane
        if self.measure is Measure.FIRST_TOKEN:
            return np.log(np.maximum(first_s, 1e-3) / lane.usual_first_s[rows])
        length = 1 + lane.decode_share[rows] * (output_tokens / lane.observed.output_tokens[rows] - 1)
        return np.log(np.maximum(latency_s, 1e-3) / (lane.usual_any_s[rows] * length))

    @functools.cached_property
    def shares(self) -> list[Share]:
        """The largest first. Those of the changes that are beyond chance add up to 1 at most."""
        real = [suspect for suspect in self.suspects if suspect.is_real]
        brought = {id(one): [other for other in real if other.code in one.brings] for one in real}
        leading = [one for one in real if not any(one is other for own in brought.values() for other in own)]
        groups = [[one, *brought[id(one)]] for one in leading]
        doubtful = [[one] for one in self.suspects if not one.is_real]
        if not (groups or doubtful) or not self.delay > 0:
            return []
        if self.span.lane.traffic.stride > 1:  # a sample cannot be replayed, so all that surely changed shares alike
            groups = [own for own in groups if not own[0].is_mimicked] or groups
            return [Share(own[0], 1 / len(groups), own[1:]) for own in groups]
        as_it_was, all_back = self._replayed([]), self._replayed(real)
        gains = []
        for group in groups:
            rest = [one for other in groups if other is not group for one in other]
            first = self._replayed(group) if rest else all_back
            last = self._replayed(rest) if rest else as_it_was
            gains.append(max(0, _gain(as_it_was, first) + _gain(last, all_back)) / 2)
        whole = max(self.delay, sum(gains))
        # A replay cannot show all that work of unknown size did, so such work also takes what is left over.
        left = whole - sum(gains)
        gains = [gain + left if own[0].is_unsized else gain for own, gain in zip(groups, gains, strict=True)]
        gains += [max(0, _gain(all_back, self._replayed([*real, *one]))) for one in doubtful]
        found = (
            Share(own[0], min(gain / whole, 1), own[1:]) for own, gain in zip(groups + doubtful, gains, strict=True)
        )
        return sorted(found, key=lambda one: -one.share)

    @property
    def causes(self) -> list[Share]:
        """The changes that are beyond chance, and explain enough to be told."""
        return [one for one in self.shares if one.suspect.is_real and one.share >= REAL_SHARE]

    def stands_out(self, one: Share) -> bool:
        suspect, real = one.suspect, [other for other in self.shares if other.suspect.is_real]
        rivals = (other.share for other in real if other.suspect.code is not suspect.code)
        is_ahead = one.share >= _SURE_MARGIN * max(REAL_SHARE, *rivals, 0)
        is_new_work = any(other.suspect.code in WORKLOAD_CODES for other in real)
        is_in_doubt = suspect.is_mimicked or suspect.is_unsized or (suspect.is_slight and is_new_work)
        return is_ahead and suspect.score >= _SURE_MARGIN * REAL_SCORE and not is_in_doubt

    @property
    def is_clear(self) -> bool:
        return any(map(self.stands_out, self.shares))

    @functools.cached_property
    def largest_shares(self) -> dict[FindingCode, float]:
        pairs = ((one.code, share.share) for share in reversed(self.shares) for one in (share.suspect, *share.brought))
        return dict(pairs)

    def _replayed(self, put_back: Sequence[Suspect]) -> Floats:
        variant = self.variant.copy()
        for suspect in put_back:
            suspect.put_back(variant)
        outcome, places = self.setup.play(variant), self.harmed_rows - self.span.replayed[0]
        return self._logs(
            self.harmed_rows, outcome.first_s[places], outcome.latency_s[places], variant.output_tokens[places]
        )

    @functools.cached_property
    def as_it_was(self) -> Outcome:
        return self.setup.play(self.variant)

    @functools.cached_property
    def _replicas(self) -> Indexes:
        lane = self.span.lane
        return np.setdiff1d(lane.traffic.replica[np.union1d(self.span.baseline.rows, self.span.replayed)], UNNAMED)

    @functools.cached_property
    def setup(self) -> ReplaySetup:
        lane, rows = self.span.lane, self.span.replayed
        places = self._replicas if len(self._replicas) else [UNNAMED]
        return ReplaySetup(
            fit=lane.fit,
            settings=settings_of(lane.fit, lane.is_fpga, len(places), len(rows)),
            admitted_s=lane.fit.work.prefill.from_s[rows] + lane.traffic.sent_s[0],
            replica=self.variant.replica,
            levels=np.array([median(lane.levels[lane.traffic.replica == place]) for place in places]),
            long_tokens=lane.long_tokens,
        )

    @functools.cached_property
    def variant(self) -> TrafficVariant:
        lane, traffic, rows = self.span.lane, self.span.lane.traffic, self.span.replayed
        before = np.where(self.span.follows[rows] < rows[0], rows, self.span.follows[rows])
        is_routed = (traffic.replica[rows] == UNNAMED) & (len(self._replicas) > 1)
        keystrokes = [place for place, kind in enumerate(traffic.names["kind"]) if kind == "speculation"]
        return TrafficVariant(
            sent_s=traffic.sent_s[rows],
            is_sent=np.ones(len(rows), bool),
            follows=before - rows[0],
            pause_s=np.maximum(traffic.sent_s[rows] - traffic.end_s[before], 0),
            visitor=np.where(traffic.client[rows] == UNNAMED, -1 - rows, traffic.client[rows]),
            is_keystroke=lane.is_fpga & np.isin(traffic.kind[rows], keystrokes),
            prompt_tokens=lane.prompt_tokens[rows],
            cached_tokens=lane.observed.cached_tokens[rows],
            output_tokens=lane.observed.output_tokens[rows],
            patience_s=np.where(traffic.is_ok[rows] | lane.is_fpga, math.nan, traffic.latency_ms[rows] / 1000),
            replica=np.where(is_routed, ANY_REPLICA, np.searchsorted(self._replicas, traffic.replica[rows])),
            slowness=lane.slowness[rows],
            late_s=np.maximum(lane.late_s[rows], 0),
        )


def _gain(logs: Floats, better: Floats) -> float:
    """The delay that one replay saves against another, over the requests that were sent in both."""
    return float(np.nan_to_num(mean(logs - better)))
