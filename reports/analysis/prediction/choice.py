"""The verdict on each predicted setting, and the choice among them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from perfmodel.estimates import SLOW_FIRST_TOKENS, SLOW_REPLIES, THROUGHPUT, Estimate
from perfmodel.forecast import Extrapolation, Forecast
from perfmodel.settings import Settings
from reports.analysis.prediction.fitting import Fitted
from reports.analysis.slo_verdict import worst_of
from telemetry.metrics import MIN_CHANGE
from telemetry.records import FAILURES, Outcome, Run
from telemetry.results import Verdict
from telemetry.slo import Slo

_SURE_SHARE = 0.9  # of the draws, in which one setting must beat another


@dataclass
class Prediction:
    run: Run
    settings: Settings
    figures: dict[str, Estimate]  # by the names of the headlines, and by each SLO's text
    draws: dict[str, list[float | None]]
    slos: dict[str, Verdict]
    extrapolations: list[Extrapolation]
    headroom: Estimate
    is_headroom_a_floor: bool  # it took as much as was tried
    requests: int
    failed: int
    timed_out: int  # of those

    @property
    def verdict(self) -> Verdict | None:
        """Like a real run, it cannot pass if most of its requests fail."""
        verdicts = list(self.slos.values())
        if 2 * self.failed > self.requests:
            verdicts.append(Verdict.UNKNOWN)
        return worst_of(verdicts)

    @property
    def failed_share(self) -> float:
        return self.failed / max(1, self.requests)


class NoChoice(StrEnum):
    ONLY_ONE = "only_one"
    NONE_PASSES = "none_passes"
    CANNOT_TELL = "cannot_tell"


@dataclass
class Choice:
    chosen: Prediction | None
    why_none: NoChoice | None = None
    by: str | None = None  # the headline that decided it. None: the SLOs did
    as_good: Sequence[Prediction] = ()  # that the data cannot tell from it
    closest: Prediction | None = None  # if none surely passes, the best that may


@dataclass
class Predictions:
    fitted: Fitted
    scenario: str
    slos: Sequence[Slo]
    varied: list[str]  # the settings that were given with --set
    predictions: list[Prediction]
    choice: Choice
    notes: list[str]

    @property
    def verdict(self) -> Verdict | None:
        """Whether any setting will do."""
        verdicts = [prediction.verdict for prediction in self.predictions if prediction.verdict]
        return max(verdicts, key=list(Verdict).index, default=None)


def prediction_of(run: Run, found: Forecast, slos: Sequence[Slo], headroom: tuple[Estimate, bool]) -> Prediction:
    outcomes = [request.outcome for request in found.seen.requests]
    return Prediction(
        run=run,
        settings=found.settings,
        figures=found.figures,
        draws=found.draws,
        slos={slo.text: _judge(slo, found) for slo in slos},
        extrapolations=found.extrapolations,
        headroom=headroom[0],
        is_headroom_a_floor=headroom[1],
        requests=len(outcomes),
        failed=sum(outcome in FAILURES for outcome in outcomes),
        timed_out=outcomes.count(Outcome.TIMEOUT),
    )


def _judge(slo: Slo, found: Forecast) -> Verdict:
    """It passes or fails only if all of its interval does."""
    figure = found.figures[slo.text]
    if figure.low is None or figure.high is None:
        return Verdict.UNKNOWN
    if not (slo.allows(figure.low) or slo.allows(figure.high)):
        return Verdict.FAIL
    samples = sum(slo.kind in (None, request.kind) for request in found.seen.requests)
    is_met = slo.allows(figure.low) and slo.allows(figure.high) and samples >= slo.fewest_samples
    return Verdict.PASS if is_met else Verdict.UNKNOWN


def choose(predictions: Sequence[Prediction], is_closed_load: bool) -> Choice:
    """Of those that pass with the fewest replicas, the quickest. A tie goes by first tokens, then to the best known.

    A closed load's users each wait for a reply, so there the quickest is the one with the most throughput.
    """
    if len(predictions) == 1:
        return Choice(None, NoChoice.ONLY_ONE)
    by = THROUGHPUT if is_closed_load else SLOW_REPLIES
    least_failed_share = min(prediction.failed_share for prediction in predictions)
    sound = [prediction for prediction in predictions if prediction.failed_share <= least_failed_share + MIN_CHANGE]
    if any(prediction.slos for prediction in predictions):
        if not (sound := [prediction for prediction in predictions if prediction.verdict is Verdict.PASS]):
            may_pass = [prediction for prediction in predictions if prediction.verdict is Verdict.UNKNOWN]
            closest = min(may_pass, key=lambda prediction: _slowness(prediction, by), default=None)
            return Choice(None, NoChoice.NONE_PASSES, closest=closest)
        fewest = min(prediction.settings.replicas for prediction in sound)
        sound = [prediction for prediction in sound if prediction.settings.replicas == fewest]
    tied, deciding = sound, None
    for figure in (by, SLOW_FIRST_TOKENS):
        if len(unbeaten := _unbeaten(tied, figure)) < len(tied):
            tied, deciding = unbeaten, figure
    if len(tied) == len(predictions):
        return Choice(None, NoChoice.CANNOT_TELL)
    chosen = min(tied, key=lambda p: (p.settings.replicas, len(p.extrapolations), p.settings.max_seqs))
    return Choice(chosen, None, deciding, [p for p in tied if p is not chosen])


def _unbeaten(predictions: Sequence[Prediction], by: str) -> list[Prediction]:
    best = min(predictions, key=lambda prediction: _slowness(prediction, by))
    return [prediction for prediction in predictions if not _surely_beats(best, prediction, by)]


def _as_slowness(value: float | None, by: str) -> float:
    if not value:
        return math.inf
    return 1 / value if by == THROUGHPUT else value


def _slowness(prediction: Prediction, by: str) -> float:
    return statistics.median(_as_slowness(value, by) for value in prediction.draws[by])


def _surely_beats(a: Prediction, b: Prediction, by: str) -> bool:
    """Draw by draw, since both met the same errors of the fit and the same luck."""
    pairs = [(_as_slowness(x, by), _as_slowness(y, by)) for x, y in zip(a.draws[by], b.draws[by], strict=True)]
    is_sure = sum(x < y for x, y in pairs) >= _SURE_SHARE * len(pairs)
    is_large = 2 * sum(y > x * (1 + MIN_CHANGE) for x, y in pairs) > len(pairs)
    return is_sure and is_large
