"""Each reported metric, declared once.

Reports, SLOs, comparisons, nightly trends and the live views all loop over `METRICS`, so a new `Timing` or `Share`
needs no code in any of them. A metric that an SLO can name is defined twice over: as SQL for the store, and as a
function of one request for the live views, which have no store. A property test holds each pair equal.
"""

import dataclasses
import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from telemetry.records import FAILURES, Outcome, Request
from telemetry.sql import ANSWERED_OR_FAILED, FAILED, STALLED, WAITED_MS

MIN_CHANGE = 0.05  # the default of --min-change, as a share


class Unit(StrEnum):
    MS = "ms"
    SECONDS = "s"
    SHARE = "share"
    TOKENS_PER_S = "tokens/s"
    REQUESTS_PER_S = "requests/s"
    LOAD = "load"  # users, or arrivals a second


@dataclass(frozen=True, kw_only=True)
class Metric:
    key: str  # in JSON, and in the stored history of nights
    label: str
    unit: Unit
    more_is_better: bool = False
    least_change: float | None = None  # the least that matters, in its own unit; by default, the user's --min-change
    slo_name: str | None = None
    is_detail: bool = False  # a comparison can be `same` while this is in doubt

    def is_improved_by(self, change: float) -> bool:
        return (change > 0) == self.more_is_better

    @property
    def is_rare(self) -> bool:
        """Whether it rests on a few of the requests, and so needs far more data than a median does."""
        return False


@dataclass(frozen=True, kw_only=True)
class Timing(Metric):
    """A time that each request has. It is reported as percentiles over the ok requests."""

    unit: Unit = Unit.MS
    sql: str
    of_request: Callable[[Request], float | None]
    short_label: str = ""  # what stands before "p95"
    compared_percents: tuple[int, ...] = ()  # which of 50, 95 and 99 comparisons and nights judge
    # A time that counts from the send hides any wait before it, which a user would feel too.
    counts_from_send: bool = False
    # For a request that was cut off unfinished: the least that the time would have come to. By default, `sql`.
    at_least_sql: str | None = None
    at_least_of: Callable[[Request], float | None] | None = None

    def felt_sql(self, unfinished: bool = False) -> str:
        """The time as a user would feel it, with any wait before the send."""
        own = self.at_least_sql if unfinished and self.at_least_sql else self.sql
        return f"(coalesce(wait_ms, 0) + ({own}))" if self.counts_from_send else f"({own})"

    def felt_ms(self, request: Request, unfinished: bool = False) -> float | None:
        own_ms = (self.at_least_of if unfinished and self.at_least_of else self.of_request)(request)
        return (request.wait_ms or 0) + own_ms if self.counts_from_send and own_ms is not None else own_ms

    def percentile(self, percent: int) -> "Percentile":
        return Percentile(
            key=f"{self.key}.p{percent}",
            label=f"{self.short_label or self.label} p{percent}",
            unit=self.unit,
            more_is_better=self.more_is_better,
            is_detail=self.is_detail,
            timing=self,
            percent=percent,
        )


@dataclass(frozen=True, kw_only=True)
class Percentile(Metric):
    timing: Timing
    percent: int

    @property
    def is_rare(self) -> bool:
        return self.percent > 50


@dataclass(frozen=True, kw_only=True)
class Share(Metric):
    """Of the rows that meet `whole_sql`, the share that meet `part_sql`."""

    unit: Unit = Unit.SHARE
    table: str = "requests"
    part_sql: str
    whole_sql: str = "true"
    # Whether a request is in the part, or None if it is not in the whole.
    of_request: Callable[[Request], bool | None] = lambda _: None

    @property
    def counts_sql(self) -> str:
        """Two aggregates: the size of the part, and of the whole."""
        return f"count(*) FILTER (({self.whole_sql}) AND ({self.part_sql})), count(*) FILTER ({self.whole_sql})"

    @property
    def is_rare(self) -> bool:
        return self.least_change is not None


@dataclass(frozen=True, kw_only=True)
class TokenShare(Share):
    """The sum of `part_sql` over the sum of `whole_sql`."""

    @property
    def counts_sql(self) -> str:
        return f"coalesce(sum({self.part_sql}), 0), coalesce(sum({self.whole_sql}), 0)"


def _by_the_server(key: str, label: str) -> Timing:
    return Timing(key=key, label=f"{label}, by the server", sql=key, of_request=operator.attrgetter(key))


def _has_failed(request: Request) -> bool | None:
    """None for a request that was cancelled or superseded, which counts neither way."""
    if request.outcome == Outcome.OK:
        return False
    return True if request.outcome in FAILURES else None


def _least_per_token_ms(request: Request) -> float | None:
    if request.latency_ms is None or request.ttft_ms is None:
        return None
    return (request.latency_ms - request.ttft_ms) / max(request.output_tokens or 1, 1)


def _longest_gap_so_far_ms(request: Request) -> float | None:
    """The silence since its last token is a gap too."""
    if request.latency_ms is None or request.ttft_ms is None:
        return request.max_gap_ms
    flowed_ms = 0 if request.output_tokens is None else (request.tpot_ms or 0) * (request.output_tokens - 1)
    silent_ms = request.latency_ms - request.ttft_ms - flowed_ms
    return silent_ms if request.max_gap_ms is None else max(request.max_gap_ms, silent_ms)


TTFT = Timing(
    key="ttft_ms",
    label="First token",
    short_label="TTFT",
    slo_name="ttft",
    sql="ttft_ms",
    at_least_sql=WAITED_MS,
    at_least_of=lambda request: request.latency_ms if request.ttft_ms is None else request.ttft_ms,
    of_request=operator.attrgetter("ttft_ms"),
    counts_from_send=True,
    compared_percents=(50, 95),
)
LATENCY = Timing(
    key="latency_ms",
    label="Whole reply",
    short_label="Latency",
    slo_name="latency",
    sql="latency_ms",
    of_request=operator.attrgetter("latency_ms"),
    counts_from_send=True,
    compared_percents=(50, 95),
)
TPOT = Timing(
    key="tpot_ms",
    label="Per output token",
    short_label="Time per token",
    slo_name="tpot",
    sql="tpot_ms",
    at_least_sql="(latency_ms - ttft_ms) / greatest(output_tokens, 1)",
    at_least_of=_least_per_token_ms,
    of_request=operator.attrgetter("tpot_ms"),
    compared_percents=(50,),
    is_detail=True,
)
MAX_GAP = Timing(
    key="max_gap_ms",
    label="Longest gap",
    slo_name="max_gap",
    sql="max_gap_ms",
    at_least_sql="greatest(max_gap_ms, latency_ms - ttft_ms - coalesce(tpot_ms * (output_tokens - 1), 0))",
    at_least_of=_longest_gap_so_far_ms,
    of_request=operator.attrgetter("max_gap_ms"),
)
WAIT = Timing(key="wait_ms", label="Wait before sending", sql="wait_ms", of_request=operator.attrgetter("wait_ms"))

ERROR_SHARE = Share(
    key="error_share",
    label="Failed",
    slo_name="errors",
    part_sql=FAILED,
    whole_sql=ANSWERED_OR_FAILED,
    of_request=_has_failed,
    least_change=0.01,
)
STALLED_SHARE = Share(key="stalled_share", label="Hanging at the stop", part_sql=STALLED, least_change=0.01)
FLAWED_SHARE = Share(
    key="flawed_share",
    label="Flawed",
    slo_name="flawed",
    part_sql="flaw IS NOT NULL",
    whole_sql="checked",
    of_request=lambda request: request.flaw is not None if request.checked else None,
    least_change=0.01,
)
DRAFT_ACCEPTANCE = TokenShare(
    key="draft_acceptance",
    label="Drafts accepted",
    part_sql="accepted_tokens",
    whole_sql="draft_tokens",
    more_is_better=True,
    is_detail=True,
)
VALID_TOOL_CALLS = Share(
    key="valid_tool_calls",
    label="Valid tool calls",
    table="tool_calls",
    part_sql="valid",
    whole_sql="valid IS NOT NULL",
    more_is_better=True,
)
EXPECTED_TOOL = Share(
    key="expected_tool",
    label="Expected tool picked",
    table="tasks",
    part_sql="picked_expected",
    whole_sql="picked_expected IS NOT NULL",
    more_is_better=True,
)

# Only comparisons show this. It needs a prompt of some length, and to know how much of that was cached.
_NEW_TOKENS = "prompt_tokens - coalesce(cached_tokens, if(kind = 'synthetic', 0, NULL))"
PREFILL_SPEED = Timing(
    key="prefill_tokens_per_s",
    label="Prefill tokens/s",
    unit=Unit.TOKENS_PER_S,
    more_is_better=True,
    is_detail=True,
    sql=f"if({_NEW_TOKENS} >= 128, 1000 * ({_NEW_TOKENS}) / nullif(ttft_ms, 0), NULL)",
    of_request=lambda _: None,
    compared_percents=(50,),
)

# These are not worked out row by row, so each has its own code where it is measured.
GOODPUT_RATE = Metric(key="goodput_per_s", label="Goodput", unit=Unit.REQUESTS_PER_S, more_is_better=True)
GOODPUT_SHARE = Metric(key="goodput_share", label="Goodput", unit=Unit.SHARE, more_is_better=True)
CACHED = Metric(key="cached_share", label="Prompt tokens cached", unit=Unit.SHARE, more_is_better=True)
OUTPUT_RATE = Metric(key="output_tokens_per_s", label="Output tokens/s", unit=Unit.TOKENS_PER_S, more_is_better=True)
DOWNTIME = Metric(key="downtime_s", label="Downtime", unit=Unit.SECONDS, least_change=2.0)
CEILING = Metric(key="ceiling", label="Ceiling", unit=Unit.LOAD, more_is_better=True)

METRICS = (
    TTFT,
    LATENCY,
    TPOT,
    MAX_GAP,
    WAIT,
    _by_the_server("load_ms", "Model load"),
    _by_the_server("queue_ms", "Queue"),
    _by_the_server("prefill_ms", "Prefill"),
    _by_the_server("decode_ms", "Decode"),
    ERROR_SHARE,
    STALLED_SHARE,
    FLAWED_SHARE,
    DRAFT_ACCEPTANCE,
    VALID_TOOL_CALLS,
    EXPECTED_TOOL,
    OUTPUT_RATE,
    DOWNTIME,
    CEILING,
)

TIMINGS = tuple(metric for metric in METRICS if isinstance(metric, Timing))
SHARES = tuple(metric for metric in METRICS if isinstance(metric, Share))
REQUEST_SHARES = tuple(share for share in SHARES if share.table == "requests")
# The whole reply's time comes first, as the headline of a comparison.
COMPARED_PERCENTILES = tuple(
    timing.percentile(percent)
    for timing in sorted(TIMINGS, key=lambda timing: timing is not LATENCY)
    for percent in timing.compared_percents
)
OF_MODEL = " of "  # between a metric's key and a model's name, in a night's values
METRICS_BY_KEY: dict[str, Metric] = {metric.key: metric for metric in (*METRICS, *COMPARED_PERCENTILES)}


def cell_metric(key: str) -> Metric:
    """One figure of a grid's cell. Its key is the row's name, such as `tg128 @ d4096 (c2)` or `ttft @ d4096`."""
    if key.startswith("ttft"):
        return Metric(key=key, label=key, unit=Unit.MS)
    return Metric(key=key, label=key, unit=Unit.TOKENS_PER_S, more_is_better=True)


def metric_of(key: str) -> Metric:
    whole, _, model = key.partition(OF_MODEL)
    if model and (metric := METRICS_BY_KEY.get(whole)):
        return dataclasses.replace(metric, key=key, label=f"{metric.label} of {model}")
    return METRICS_BY_KEY.get(key) or cell_metric(key)
