"""The figures that a prediction gives. Reports read these too, so nothing here needs NumPy."""

import msgspec

from telemetry.metrics import LATENCY, OUTPUT_RATE, TPOT, TTFT, Metric

COVERAGE = 0.8  # the share of outcomes that a predicted interval should hold
THROUGHPUT = "output_tokens_per_s"
SLOW_REPLIES = "latency_ms_p95"
SLOW_FIRST_TOKENS = "ttft_ms_p95"
# By name: the metric, and its percentile
HEADLINES: dict[str, tuple[Metric, int]] = {
    THROUGHPUT: (OUTPUT_RATE, 0),
    "ttft_ms_p50": (TTFT, 50),
    SLOW_FIRST_TOKENS: (TTFT, 95),
    "tpot_ms_p50": (TPOT, 50),
    "latency_ms_p50": (LATENCY, 50),
    SLOW_REPLIES: (LATENCY, 95),
}


class Estimate(msgspec.Struct):
    """A predicted figure and its interval. All three are None if no request has that figure."""

    value: float | None
    low: float | None
    high: float | None
