"""Each signal that is scraped from a replica or a host, declared once.

An entry in `SIGNALS` is enough for it to be scraped and stored, to have a rate if it is a counter, and to be charted
and passed on to Prometheus if it asks to be. It needs no migration: a signal that has no column of its own in `samples`
is kept in that table's `other_signals`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from telemetry.records import Sample
from telemetry.sql import quote


class SignalKind(Enum):
    GAUGE = auto()
    COUNTER = auto()  # it only grows while its process lives, and its name ends in `_total`


@dataclass(frozen=True)
class SignalChart:
    """A gauge is charted as it is read, and a counter as its growth a second."""

    title: str
    unit: str
    scale: float = 1  # from the signal's own unit


@dataclass(frozen=True, kw_only=True)
class Signal:
    name: str  # with its unit, as in `memory_total_bytes`
    kind: SignalKind
    # Its names in each exporter. The first that a page has is used, matched exactly: counters have `_created` twins.
    exporter_names: tuple[str, ...]
    summed_names: tuple[str, ...] = ()  # for an exporter that has it only in parts
    combine: Callable[[list[float]], float] = sum  # over its labels, such as a server's engines
    can_fall: bool = False  # a counter whose fall is no sign of a restart
    of_host: bool = False  # a host's signal is a resource that runs out, so its chart keeps the lowest values
    chart: SignalChart | None = None
    on_metrics_page: bool = False  # the dashboard's /metrics

    def __post_init__(self) -> None:
        assert (self.kind is SignalKind.COUNTER) == self.name.endswith("_total"), self.name

    @functools.cached_property
    def has_column(self) -> bool:
        return self.name in Sample.__struct_fields__

    @property
    def sql(self) -> str:
        """Its value in a row of `samples`."""
        return self.name if self.has_column else f"other_signals[{quote(self.name)}]"

    @property
    def growth_column(self) -> str:
        """What a counter's growth since the last reading is called in queries."""
        return self.name.removesuffix("_total")

    def read(self, sample: Sample) -> float | None:
        return getattr(sample, self.name) if self.has_column else sample.other_signals.get(self.name)

    def write(self, sample: Sample, value: float) -> None:
        if self.has_column:
            setattr(sample, self.name, value)
        else:
            sample.other_signals[self.name] = value


def _counter(name: str, *exporter_names: str) -> Signal:
    return Signal(name=name, kind=SignalKind.COUNTER, exporter_names=exporter_names)


def _time_spent(phase: str) -> Signal:
    """For a request that skipped a phase, vLLM subtracts from a time that it never set, and adds nonsense."""
    exporter_name = f"vllm:request_{phase}_time_seconds_sum"
    return Signal(name=f"{phase}_s_total", kind=SignalKind.COUNTER, exporter_names=(exporter_name,), can_fall=True)


def _of_host(name: str, exporter_name: str) -> Signal:
    return Signal(name=name, kind=SignalKind.GAUGE, exporter_names=(exporter_name,), of_host=True)


RUNNING = Signal(
    name="running",
    kind=SignalKind.GAUGE,
    exporter_names=("vllm:num_requests_running", "llamacpp:requests_processing", "sglang:num_running_reqs"),
    on_metrics_page=True,
)
WAITING = Signal(
    name="waiting",
    kind=SignalKind.GAUGE,
    exporter_names=("vllm:num_requests_waiting", "llamacpp:requests_deferred", "sglang:num_queue_reqs"),
    chart=SignalChart("Requests waiting in each replica", "requests"),
    on_metrics_page=True,
)
KV_USED = Signal(
    name="kv_used_share",
    kind=SignalKind.GAUGE,
    exporter_names=(
        "vllm:kv_cache_usage_perc",
        "vllm:gpu_cache_usage_perc",
        "llamacpp:kv_cache_usage_ratio",
        "sglang:token_usage",
    ),
    combine=max,
    chart=SignalChart("KV cache use", "% used", scale=100),
    on_metrics_page=True,
)
OUTPUT_TOKENS = _counter(
    "output_tokens_total",
    "vllm:generation_tokens_total",
    "llamacpp:tokens_predicted_total",
    "sglang:realtime_tokens_total",  # its other count moves only when a request ends
    "sglang:generation_tokens_total",
)
PROMPT_TOKENS = _counter(
    "prompt_tokens_total", "vllm:prompt_tokens_total", "llamacpp:prompt_tokens_total", "sglang:prompt_tokens_total"
)
PREEMPTIONS = _counter("preemptions_total", "vllm:num_preemptions_total", "sglang:num_retracted_requests_total")
# First tokens, because a request whose client left is counted there and not among the successes.
REQUESTS = _counter(
    "requests_total",
    "vllm:time_to_first_token_seconds_count",
    "vllm:request_success_total",
    "sglang:time_to_first_token_seconds_count",
    "sglang:num_requests_total",
)
PROCESS_STARTED = Signal(
    name="process_started_s", kind=SignalKind.GAUGE, exporter_names=("process_start_time_seconds",), combine=max
)
MEMORY_AVAILABLE = Signal(
    name="memory_available_bytes",
    kind=SignalKind.GAUGE,
    exporter_names=("node_memory_MemAvailable_bytes",),
    of_host=True,
    chart=SignalChart("Host memory available", "GiB", scale=2**-30),
)
MEMORY_TOTAL = _of_host("memory_total_bytes", "node_memory_MemTotal_bytes")
SWAP_FREE = _of_host("swap_free_bytes", "node_memory_SwapFree_bytes")
SWAP_TOTAL = _of_host("swap_total_bytes", "node_memory_SwapTotal_bytes")
HOST_BOOTED = _of_host("host_booted_s", "node_boot_time_seconds")
LOGGED_TOKENS_PER_S = Signal(name="logged_tokens_per_s", kind=SignalKind.GAUGE, exporter_names=())  # in and out
PHASES = ("queue", "prefill", "decode")  # where the time of a finished request went

SIGNALS = (
    RUNNING,
    WAITING,
    KV_USED,
    PROCESS_STARTED,
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    Signal(
        name="prefix_queries_total",
        kind=SignalKind.COUNTER,
        exporter_names=(
            "vllm:prefix_cache_queries_total",
            "vllm:gpu_prefix_cache_queries_total",
            "sglang:prompt_tokens_total",
        ),
        summed_names=("llamacpp:prompt_tokens_total", "llamacpp:prompt_tokens_cached_total"),
    ),
    _counter(
        "prefix_hits_total",
        "vllm:prefix_cache_hits_total",
        "vllm:gpu_prefix_cache_hits_total",
        "sglang:cached_tokens_total",
        "llamacpp:prompt_tokens_cached_total",
    ),
    PREEMPTIONS,
    _counter(
        "draft_tokens_total", "vllm:spec_decode_num_draft_tokens_total", "llamacpp:spec_decode_num_draft_tokens_total"
    ),
    _counter(
        "accepted_tokens_total",
        "vllm:spec_decode_num_accepted_tokens_total",
        "llamacpp:spec_decode_num_accepted_tokens_total",
    ),
    REQUESTS,
    *map(_time_spent, PHASES),
    _counter("finished_total", "vllm:request_queue_time_seconds_count"),
    MEMORY_AVAILABLE,
    MEMORY_TOTAL,
    SWAP_FREE,
    SWAP_TOTAL,
    HOST_BOOTED,
)

COUNTERS = tuple(signal for signal in SIGNALS if signal.kind is SignalKind.COUNTER)
