"""What is kept of a run. Each type is one table of the store; times are Unix seconds."""

import secrets
import time
from typing import Any

import msgspec

FAILURES = ("http_error", "stream_error", "truncated", "empty", "timeout", "connect_error")
OUTCOMES = ("ok", *FAILURES, "superseded", "cancelled")
REFUSED_SOCKET = "connect"  # the kind of a visitor's connection that the server did not take
OBSERVED = ("import", "record", "watch")  # the sources of runs whose traffic is not ours

# The `error` of a cancelled request says why.
ON_PURPOSE = "on purpose"
OPEN_AT_STOP = "open at the stop"
STALLED_AT_STOP = "open and silent at the stop"
OPEN_AT_CRASH = "open when its recorder was lost"
# An `error` that starts like this was our machine's doing, not the server's.
OUR_FAULT = "the generator ran out"


class Record(msgspec.Struct, omit_defaults=True):
    pass


class Run(Record):
    run_id: str
    source: str  # run, ceiling, import, watch or record
    created_at: float
    status: str  # running, finished, stopped (by the user) or interrupted (by a crash)
    name: str | None = None
    scenario: str | None = None
    target: str | None = None
    protocol: str | None = None  # openai or fpga
    model: str | None = None
    simulated: bool | None = None
    seed: int | None = None
    version: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    settings: dict[str, Any] | None = None
    tags: dict[str, str] | None = None


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"


class Request(Record):
    request_id: str
    sent_at: float
    kind: str
    outcome: str
    session_id: str | None = None
    visitor: str | None = None
    wait_ms: float | None = None
    connect_ms: float | None = None
    ttft_ms: float | None = None
    latency_ms: float | None = None
    tpot_ms: float | None = None
    max_gap_ms: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    tokens_estimated: bool | None = None
    cached_tokens: int | None = None
    asked_prompt_tokens: int | None = None
    asked_output_tokens: int | None = None
    chunks: int | None = None
    finish_reason: str | None = None
    http_status: int | None = None
    error: str | None = None
    backend: str | None = None
    attempts: str | None = None
    infer_ms: float | None = None
    late_ms: float | None = None
    doubt_ms: float | None = None
    worker: str | None = None
    prompt: str | None = None
    reply: str | None = None


class Connection(Record):
    """Journalled when it opens, and again when it closes."""

    connection_id: str
    opened_at: float
    visitor: str | None = None
    closed_at: float | None = None
    close_reason: str | None = None


class Tick(Record):
    """A worker's own state over the `span_ms` before `ts`."""

    worker: str
    ts: float
    span_ms: float
    cpu_share: float
    lag_ms: float
    output_tokens: int
    in_flight: int
    kernel_stamps: bool


class Blit(Record):
    """An Enter answered from the page's buffer. No request was made."""

    ts: float
    session_id: str | None = None
    visitor: str | None = None


class ToolCall(Record):
    request_id: str
    ts: float
    tool: str
    valid: bool
    problem: str | None = None
    lead_ms: float | None = None


class Task(Record):
    """One job of an agent, from its first prompt to its last answer."""

    session_id: str
    kind: str
    ts: float
    completed: bool
    total_ms: float
    model_ms: float
    tool_ms: float
    human_ms: float
    turns: int
    expected_tool: str | None = None
    picked_expected: bool | None = None


class Event(Record):
    ts: float
    source: str
    code: str
    text: str
    subject: str | None = None


class Sample(Record):
    """One reading of a replica or its host. What could not be read is None."""

    ts: float
    replica: str
    healthy: bool | None = None
    error: str | None = None
    process_started_s: float | None = None
    running: float | None = None
    waiting: float | None = None
    kv_used_share: float | None = None
    prompt_tokens_total: float | None = None
    output_tokens_total: float | None = None
    prefix_queries_total: float | None = None
    prefix_hits_total: float | None = None
    preemptions_total: float | None = None
    draft_tokens_total: float | None = None
    accepted_tokens_total: float | None = None
    requests_total: float | None = None
    memory_available_bytes: float | None = None
    memory_total_bytes: float | None = None


class FpgaSample(Record):
    """One second of the FPGA server, from its log or from a `stats` frame."""

    ts: float
    source: str
    connections: int | None = None
    active_users: int | None = None
    queue_depth: int | None = None
    busy_share: float | None = None
    slot_fill_share: float | None = None
    tokens_per_s: float | None = None
    inferences_total: int | None = None
    answered_total: int | None = None
    enters_total: int | None = None
    blits_total: int | None = None
    tokens_total: int | None = None
    lifetime_p95_ms: float | None = None
    visitors_30m: int | None = None
    uptime_s: float | None = None
    model: str | None = None
    frame: dict[str, Any] | None = None


class FpgaRollup(Record):
    """The FPGA server's own figures for the `window_s` before `ts`."""

    ts: float
    window_s: float
    requests: int
    tokens: int
    enters: int | None = None
    blits: int | None = None
    lat_p50: float | None = None
    lat_p95: float | None = None
    lat_p99: float | None = None
    lat_n: int | None = None
    peak_concurrent: int | None = None
    visitors_30m: int | None = None
    connections: int | None = None


class Result(Record):
    """A verdict that cannot be worked out again from rows: a ceiling's step, or a night's figures."""

    ts: float
    kind: str
    figures: dict[str, Any]


class Batch(Record):
    """One line of a journal. `opened` holds requests that have started and not yet ended."""

    format: int | None = None
    worker: str | None = None
    number: int | None = None
    run: Run | None = None
    opened: list[Request] = []
    requests: list[Request] = []
    connections: list[Connection] = []
    ticks: list[Tick] = []
    blits: list[Blit] = []
    tool_calls: list[ToolCall] = []
    tasks: list[Task] = []
    events: list[Event] = []
    samples: list[Sample] = []
    fpga_samples: list[FpgaSample] = []
    results: list[Result] = []
