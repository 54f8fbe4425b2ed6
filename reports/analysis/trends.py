"""Tonight against earlier nights.

Each metric is set against the median of the recent baseline, with a limit that comes from how much those nights differ
from one to the next. A slow creep would carry that median along, so the last few nights are also set against the first
few. Only nights that passed enter the baseline, so a regression is reported every night until it is mended or accepted.
"""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence

import msgspec

from reports.analysis.compare.verdict import ChangeVerdict
from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.statistics import t_quantile
from telemetry.metrics import OF_MODEL, TPOT, Metric, Unit, metric_of
from telemetry.records import LoadModel, ResultKind
from telemetry.results import SloResult, Verdict
from telemetry.store.db import Db

# A smaller change is never reported, however steady the nights are.
MIN_NIGHTLY_CHANGE = 0.10
MIN_NIGHTLY_CHANGE_MS = 10.0
_TPOT_FLOOR_DIVISOR = 20  # a change in the time per token adds up, so it counts as if it were over this many tokens
RECENT_NIGHTS = 14  # of the baseline, which tonight is set against
REMEMBERED_NIGHTS = 90  # of the baseline, in which a creep is sought
# A baseline of fewer nights than this does not show its noise, so it gets a wide, fixed limit.
YOUNG_NIGHTS = 5
YOUNG_LIMIT = 0.30
TREND_NIGHTS = 60  # how many are charted
# To find a creep, the last `_CREEP_NIGHTS` are set against the first `_ANCHOR_NIGHTS`.
_ANCHOR_NIGHTS = 5
_CREEP_NIGHTS = 3
_CONFIDENCE = 0.998  # high, since each of several metrics is judged every night
_MEDIAN_VARIANCE_RATIO = 1.57  # a median's variance over a mean's, for normal noise
_FREEDOM_PER_STEP = 0.7  # neighbouring steps share a night, so they are not independent
_LEAST_FREEDOM = 4
_LEAST_VALUE = 1e-3  # so that zero has a logarithm


class NightChange(msgspec.Struct, kw_only=True):
    metric: str  # its key
    value: float
    baseline: float
    change: float
    limit: float
    nights: int
    verdict: ChangeVerdict


class NightRecord(msgspec.Struct, kw_only=True):
    """What the store keeps of one job's night."""

    name: str
    key: str | None  # nights are comparable when this is equal
    verdict: Verdict
    values: dict[str, int | float]  # by each metric's key
    unit: LoadModel | None  # of a ceiling
    simulated: bool | None
    ts: float
    baseline: bool
    reset: bool  # it was accepted, so earlier nights no longer count
    run_id: str | None = None
    problem: str | None = None  # why it could not pass
    server: dict[str, str] = {}  # what it said of itself, with the model and the run's tags
    # What was new that night
    unmet_slos: list[SloResult] = []
    changes: list[NightChange] = []  # those beyond the noise
    server_changes: dict[str, tuple[str, str]] | None = None  # since the baseline's last night. None: unknown
    incidents: list[FindingCode] = []
    remarks: list[str] = []  # the post-mortem's sentences, which cannot be made again once the rows are pruned

    @property
    def has_regressed(self) -> bool:
        return has_regressed(self.changes)


def has_regressed(changes: Sequence[NightChange]) -> bool:
    return any(change.verdict in (ChangeVerdict.WORSE, ChangeVerdict.CREEPING) for change in changes)


def stored_nights(db: Db) -> list[NightRecord]:
    """Every job's, oldest first."""
    rows = db.tuples(
        "SELECT figures, r.run_id FROM results LEFT JOIN runs r USING (run_id) WHERE kind = ? ORDER BY ts",
        ResultKind.NIGHT,
    )
    # Only the store knows whether a night's run has been deleted since.
    return [
        msgspec.structs.replace(msgspec.json.decode(figures, type=NightRecord), run_id=run_id)
        for figures, run_id in rows
    ]


def settings_changes_s(nights: Sequence[NightRecord]) -> list[float]:
    """The nights of one job that cannot be compared with those before them."""
    keyed = [night for night in nights if night.key]
    return [later.ts for earlier, later in itertools.pairwise(keyed) if later.key != earlier.key]


def baseline_of(history: Sequence[NightRecord]) -> list[NightRecord]:
    """`history` is oldest first."""
    since = max((index for index, night in enumerate(history) if night.reset), default=0)
    return [night for night in history[since:] if night.baseline][-REMEMBERED_NIGHTS:]


def night_changes(
    values: Mapping[str, float],
    history: Sequence[NightRecord],
    min_change: float = MIN_NIGHTLY_CHANGE,
    min_change_ms: float = MIN_NIGHTLY_CHANGE_MS,
) -> list[NightChange]:
    baseline = baseline_of(history)
    earlier = {key: [night.values[key] for night in baseline if key in night.values] for key in values}
    # A change in the mix of models is not a slower server, so each model's own figure stands in for the whole's.
    by_model = {key.partition(OF_MODEL)[0] for key in values if OF_MODEL in key}
    metrics = [metric_of(key) for key in values if earlier[key] and key not in by_model]
    return [_judge(m, values[m.key], earlier[m.key], min_change, _least_change_ms(m, min_change_ms)) for m in metrics]


def _least_change_ms(metric: Metric, min_change_ms: float) -> float:
    """Nobody feels a few milliseconds more, unless they are added to every token."""
    if metric.unit is not Unit.MS:
        return 0
    return min_change_ms / _TPOT_FLOOR_DIVISOR if metric.key.startswith(TPOT.key) else min_change_ms


def _judge(metric: Metric, value: float, earlier: list[float], min_change: float, least_ms: float) -> NightChange:
    """A share is judged by its difference, and anything else by its logarithm."""
    is_share = metric.unit is Unit.SHARE
    *nights, tonight = (x if is_share else math.log(max(x, _LEAST_VALUE)) for x in (*earlier, value))
    least = (metric.least_change or min_change) if is_share else math.log1p(min_change)
    recent = nights[-RECENT_NIGHTS:]
    if least_ms:
        least = max(least, math.log1p(least_ms / math.exp(min(tonight, statistics.median(recent)))))
    if len(recent) < YOUNG_NIGHTS:
        young = 2 * least if is_share else math.log1p(YOUNG_LIMIT)
        noise, limit = 0.0, max(least, young, 2 * (max(recent) - min(recent)))
    else:
        # From night-to-night steps, which a slow creep does not inflate.
        steps = [b - a for a, b in itertools.pairwise(recent)]
        freedom = max(_LEAST_FREEDOM, _FREEDOM_PER_STEP * len(steps))
        noise = statistics.stdev(steps) / math.sqrt(2) * t_quantile(_CONFIDENCE, freedom)
        limit = max(least, noise * math.sqrt(1 + _MEDIAN_VARIANCE_RATIO / len(recent)))
    against, verdict = statistics.median(recent), ChangeVerdict.SAME
    if abs(tonight - against) > limit:
        verdict = ChangeVerdict.of_real_change(metric, tonight - against)
    elif len(nights) >= _ANCHOR_NIGHTS + _CREEP_NIGHTS:
        anchor = statistics.median(nights[:_ANCHOR_NIGHTS])
        lately = statistics.median([*nights[1 - _CREEP_NIGHTS :], tonight])
        moves = (lately - anchor, tonight - anchor)
        if all(abs(move) > max(least, noise) and not metric.is_improved_by(move) for move in moves):
            against, verdict = anchor, ChangeVerdict.CREEPING
    as_change = float if is_share else math.expm1
    return NightChange(
        metric=metric.key,
        value=value,
        baseline=against if is_share else math.exp(against),
        change=as_change(tonight - against),
        limit=as_change(limit),
        nights=len(recent),
        verdict=verdict,
    )
