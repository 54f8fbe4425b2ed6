"""Service-level objectives, as written on the command line."""

import re
from dataclasses import dataclass

from telemetry.errors import BadInput, suggestion
from telemetry.metrics import (
    CACHED,
    GOODPUT_RATE,
    GOODPUT_SHARE,
    METRICS,
    OUTPUT_RATE,
    VALID_TOOL_CALLS,
    Metric,
    Share,
    Timing,
)
from telemetry.units import parse_duration_s

_BY_NAME = {metric.slo_name: metric for metric in METRICS if metric.slo_name and isinstance(metric, Timing | Share)}
# Figures of the traffic as a whole: for each name, the metric that each unit means.
_OF_THE_WHOLE: dict[str, dict[str, Metric]] = {
    "throughput": dict.fromkeys(("tokens/s", "tok/s", "/s", ""), OUTPUT_RATE),
    "goodput": {"%": GOODPUT_SHARE, **dict.fromkeys(("requests/s", "req/s", "/s"), GOODPUT_RATE)},
    "cached": {"%": CACHED},
    "valid_tool_calls": {"%": VALID_TOOL_CALLS},
}
_MAX_CHARS = 200
_FORM = re.compile(
    r"(?:(?P<kind>[\w-]+):)?(?P<metric>[a-z_]+)(?:\.(?P<stat>[\w.]+))?(?P<op>[<>]=?)(?P<number>\d*\.?\d+)(?P<unit>\D*)",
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

    @property
    def is_of_each_request(self) -> bool:
        """Otherwise it is about the traffic as a whole, and no one request meets or misses it."""
        return self.metric.slo_name is not None

    @property
    def is_in_counters(self) -> bool:
        """Whether the replicas' own counters can tell, where no request was seen."""
        return self.metric in (OUTPUT_RATE, CACHED) and not self.kind

    @property
    def figure(self) -> str:
        """What a request may lack."""
        return self.metric.slo_name or "count for it"

    @property
    def allowed_share(self) -> float:
        """Of requests that may miss."""
        if not self.is_of_each_request:
            return 0
        return self.limit if isinstance(self.metric, Share) else 1 - self.percent / 100

    def allows(self, value: float) -> bool:
        return self.inclusive if value == self.limit else (value > self.limit) == self.is_floor

    def allows_sql(self, value: str) -> str:
        return f"{value} {'<=' if self.inclusive else '<'} {self.limit}"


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
        return Slo(form[0], by_unit[unit.lower()], 0, limit, inclusive, form["kind"], is_floor)
    if metric not in _BY_NAME:
        raise wrong(f"there is no metric '{metric}'. {suggestion(metric, [*_BY_NAME, *_OF_THE_WHOLE])}")
    if is_floor:
        raise wrong(f"less is better for {metric}, so use <. {_EXAMPLES}")
    if isinstance(_BY_NAME[metric], Share):
        if stat or unit != "%" or float(form["number"]) > 100:
            raise wrong(f"{metric} take a percentage, as in '{metric}<1%'.")
        percent, limit = 0.0, float(form["number"]) / 100
    else:
        percent = 100.0 if stat == "max" else float(stat[1:]) if re.fullmatch(r"p\d{1,3}(\.\d{1,3})?", stat) else 0.0
        if not 0 < percent <= 100:
            raise wrong(f"name a percentile, such as {metric}.p95, {metric}.p99.9 or {metric}.max.")
        if not unit:
            raise wrong(f"the limit needs a unit, as in {form['number']}ms or {form['number']}s.")
        limit = round(parse_duration_s(form["number"] + unit, f"--slo '{text}'") * 1000, 6)
    if limit == 0 and not inclusive:
        raise wrong("nothing is below zero. Use <= instead of <.")
    return Slo(form[0], _BY_NAME[metric], percent, limit, inclusive, form["kind"])
