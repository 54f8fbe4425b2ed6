"""Service-level objectives, as written on the command line."""

import re
from dataclasses import dataclass

from telemetry.errors import BadInput, suggestion
from telemetry.units import parse_duration_s

METRICS = ("ttft", "latency", "tpot", "errors")
_FORM = re.compile(
    r"(?:(?P<kind>[\w-]+):)?(?P<metric>[a-z_]+)(?:\.(?P<stat>[\w.]+))?(?P<op><=?)(?P<number>\d*\.?\d+)(?P<unit>\D*)",
    re.IGNORECASE | re.ASCII,
)
_EXAMPLES = "Write it like 'ttft.p95<500ms', 'latency.p99<10s', 'tpot.p50<40ms' or 'errors<1%', in quotes."


@dataclass(frozen=True)
class Slo:
    text: str
    metric: str
    percent: float | None  # None for errors
    limit: float  # milliseconds, or a share of requests
    inclusive: bool
    kind: str | None = None

    @property
    def allowed_share(self) -> float:
        """Of requests that may miss."""
        return self.limit if self.percent is None else 1 - self.percent / 100

    def allows(self, value: float) -> bool:
        return value <= self.limit if self.inclusive else value < self.limit


def parse_slo(text: str) -> Slo:
    def wrong(why: str) -> BadInput:
        return BadInput(f"--slo '{text[:80]}': {why}")

    form = _FORM.fullmatch("".join(text.split())) if len(text) <= 200 else None
    if form is None:
        raise wrong(f"not understood. {_EXAMPLES}")
    metric, stat, unit = form["metric"].lower(), (form["stat"] or "").lower(), form["unit"]
    if metric not in METRICS:
        raise wrong(f"there is no metric '{metric}'. {suggestion(metric, METRICS)}")
    inclusive = form["op"] == "<="
    if metric == "errors":
        if stat or unit != "%" or float(form["number"]) > 100:
            raise wrong("errors take a percentage, as in 'errors<1%'.")
        percent, limit = None, float(form["number"]) / 100
    else:
        percent = 100.0 if stat == "max" else float(stat[1:]) if re.fullmatch(r"p\d{1,3}(\.\d{1,3})?", stat) else 0.0
        if not 0 < percent <= 100:
            raise wrong(f"name a percentile, such as {metric}.p95, {metric}.p99.9 or {metric}.max.")
        if not unit:
            raise wrong(f"the limit needs a unit, as in {form['number']}ms or {form['number']}s.")
        limit = round(parse_duration_s(form["number"] + unit, f"--slo '{text}'") * 1000, 6)
    if limit == 0 and not inclusive:
        raise wrong("nothing is below zero. Use <= instead of <.")
    return Slo(form[0], metric, percent, limit, inclusive, form["kind"])
