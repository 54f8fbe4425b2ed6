"""Service-level objectives, as written on the command line."""

import functools
import math
import re
from dataclasses import dataclass

from telemetry.errors import BadInput, suggestion
from telemetry.metrics import (
    CACHED,
    EXPECTED_TOOL,
    GOODPUT_RATE,
    GOODPUT_SHARE,
    METRICS,
    OUTPUT_RATE,
    VALID_TOOL_CALLS,
    Metric,
    Share,
    Timing,
)
from telemetry.records import Request
from telemetry.sql import quote
from telemetry.units import parse_duration_s

_BY_NAME = {metric.slo_name: metric for metric in METRICS if metric.slo_name and isinstance(metric, Timing | Share)}
# Figures of the traffic as a whole: for each name, the metric that each unit means.
_OF_THE_WHOLE: dict[str, dict[str, Metric]] = {
    "throughput": dict.fromkeys(("tokens/s", "tok/s", "/s", ""), OUTPUT_RATE),
    "goodput": {"%": GOODPUT_SHARE, **dict.fromkeys(("requests/s", "req/s", "/s"), GOODPUT_RATE)},
    "cached": {"%": CACHED},
    "valid_tool_calls": {"%": VALID_TOOL_CALLS},
    "expected_tool": {"%": EXPECTED_TOOL},
}
_MAX_CHARS = 200
FEWEST_SAMPLES = 20  # for a pass on any percentile or share
_FORM = re.compile(
    r"(?:model=(?P<model>[^<>]+):|(?P<kind>[\w-]+):)?"  # a model's name may hold colons, as Ollama's do
    r"(?P<metric>[a-z_]+)(?:\.(?P<stat>[\w.]+))?(?P<op>[<>]=?)(?P<number>\d*\.?\d+)(?P<unit>\D*)",
    re.IGNORECASE | re.ASCII,
)
_EXAMPLES = "Write it like 'ttft.p95<500ms', 'tpot.p50<40ms', 'errors<1%' or 'throughput>100', in quotes."


@dataclass(frozen=True)
class Slo:
    text: str
    metric: Metric
    percent: float  # the percentile of a timing; unused for a share
    limit: float  # in the metric's unit
    inclusive: bool
    kind: str | None = None
    is_floor: bool = False  # the value must be above the limit
    model: str | None = None

    @property
    def is_narrowed(self) -> bool:
        return bool(self.kind or self.model)

    def covers_model(self, model: str | None) -> bool:
        return None in (model, self.model) or model == self.model

    def is_about(self, request: Request) -> bool:
        return self.kind in (None, request.kind) and self.model in (None, request.model)

    @property
    def is_about_sql(self) -> str:
        parts = (("kind", self.kind), ("model", self.model))
        return " AND ".join(f"{column} IS NOT DISTINCT FROM {quote(own)}" for column, own in parts if own) or "true"

    @property
    def is_of_each_request(self) -> bool:
        """Otherwise it is about the traffic as a whole, and no one request meets or misses it."""
        return self.metric.slo_name is not None

    @property
    def is_in_counters(self) -> bool:
        """Whether the replicas' own counters can tell, where no request was seen."""
        return self.metric in (OUTPUT_RATE, CACHED) and not self.is_narrowed

    @property
    def figure(self) -> str:
        """The word for the figure that this SLO needs, for a message that says that some requests lack it."""
        return self.metric.slo_name or "count for it"

    @property
    def allowed_share(self) -> float:
        """Of the samples, the share that may miss."""
        if isinstance(self.metric, Timing):
            return 1 - self.percent / 100
        if not self.counts_misses:
            return 0
        return 1 - self.limit if self.is_floor else self.limit

    @property
    def counts_misses(self) -> bool:
        """Whether each sample meets or misses it. Otherwise it is a sum, which one request measures as well as many."""
        return self.metric not in (OUTPUT_RATE, GOODPUT_RATE, CACHED)

    @property
    def fewest_samples(self) -> int:
        """What a pass needs: so many that a server which misses as often as is allowed would be expected to show it."""
        if not self.counts_misses:
            return 0
        samples_for_one_miss = math.ceil(round(1 / self.allowed_share, 6)) if self.allowed_share else 0
        return max(FEWEST_SAMPLES, samples_for_one_miss)

    def allows(self, value: float) -> bool:
        if value == self.limit:
            return self.inclusive
        return (value > self.limit) == self.is_floor

    def allows_sql(self, value: str) -> str:
        return f"{value} {'<=' if self.inclusive else '<'} {self.limit}"


def _percent_in(stat: str) -> float:
    """The percentile that `p95`, `p99.9` or `max` names. It is 0 for anything else."""
    if stat == "max":
        return 100.0
    return float(stat[1:]) if re.fullmatch(r"p\d{1,3}(\.\d{1,3})?", stat) else 0.0


@functools.lru_cache(maxsize=256)
def parse_slo(text: str) -> Slo:
    def wrong(why: str) -> BadInput:
        return BadInput(f"--slo '{text[:80]}': {why}")

    form = _FORM.fullmatch("".join(text.split())) if len(text) <= _MAX_CHARS else None
    if form is None:
        raise wrong(f"not understood. {_EXAMPLES}")
    metric, stat, unit = form["metric"].lower(), (form["stat"] or "").lower(), form["unit"]
    inclusive, is_floor = form["op"].endswith("="), form["op"].startswith(">")
    if by_unit := _OF_THE_WHOLE.get(metric):
        limit = float(form["number"]) / (100 if unit == "%" else 1)
        if stat or unit.lower() not in by_unit or (unit == "%" and limit > 1):
            raise wrong(f"write it like {' or '.join(repr(f'{metric}>90{unit}') for unit in list(by_unit)[:2])}.")
        return Slo(form[0], by_unit[unit.lower()], 0, limit, inclusive, form["kind"], is_floor, form["model"])
    if metric not in _BY_NAME:
        raise wrong(f"there is no metric '{metric}'. {suggestion(metric, [*_BY_NAME, *_OF_THE_WHOLE])}")
    if is_floor:
        raise wrong(f"less is better for {metric}, so use <. {_EXAMPLES}")
    if isinstance(_BY_NAME[metric], Share):
        if stat or unit != "%" or float(form["number"]) > 100:
            raise wrong(f"give a percentage, as in '{metric}<1%'.")
        percent, limit = 0.0, float(form["number"]) / 100
    else:
        percent = _percent_in(stat)
        if not 0 < percent <= 100:
            raise wrong(f"name a percentile, such as {metric}.p95, {metric}.p99.9 or {metric}.max.")
        if not unit:
            raise wrong(f"the limit needs a unit, as in {form['number']}ms or {form['number']}s.")
        limit = round(parse_duration_s(form["number"] + unit, f"--slo '{text}'") * 1000, 6)
    if limit == 0 and not inclusive:
        raise wrong("nothing is below zero. Use <= instead of <.")
    return Slo(form[0], _BY_NAME[metric], percent, limit, inclusive, form["kind"], model=form["model"])
