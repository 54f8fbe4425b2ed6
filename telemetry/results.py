"""What is reported of a run. None means unknown, and is never shown as zero. `docs/metrics.md` defines each figure.

The store keeps some of these structs, so a field's name and an enum's value change only with a migration. The words for
an enum are in `reports/documents/`.
"""

from datetime import datetime
from enum import StrEnum, auto

import msgspec
from msgspec import Struct

from telemetry.generator_health import GeneratorHealth
from telemetry.metrics import ERROR_SHARE, LATENCY, STALLED_SHARE, TTFT
from telemetry.records import OTHER_WORK_FLAWS, Flaw, Outcome, Run
from telemetry.slo import Slo, parse_slo
from telemetry.units import ratio


class Spread(Struct):
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None
    count: int = 0

    def at(self, percent: int) -> float | None:
        return {50: self.p50, 95: self.p95, 99: self.p99}[percent]


class OutcomeCounts(Struct):
    requests: int
    ok: int
    failed: int
    stalled: int
    other_work: int  # a cut prompt's, or another model's


class Totals(Struct, kw_only=True):
    start: datetime | None
    end: datetime | None
    duration_s: float | None
    requests: int
    outcomes: dict[Outcome, int]  # the commonest first
    failed: int
    unanswered: int | None = None  # among the failed
    stalled: int
    output_tokens: int | None
    prompt_tokens: int | None
    requests_with_estimated_tokens: int
    cached_share: float | None
    sent_per_s: float | None
    requests_per_s: float | None
    output_tokens_per_s: float | None
    shares: dict[str, float | None]  # by the keys of REQUEST_SHARES
    timings: dict[str, Spread]  # by the keys of TIMINGS

    @property
    def ok(self) -> int:
        return self.outcomes.get(Outcome.OK, 0)

    @property
    def error_share(self) -> float | None:
        return self.shares[ERROR_SHARE.key]

    @property
    def stalled_share(self) -> float | None:
        return self.shares[STALLED_SHARE.key]

    @property
    def latency_ms(self) -> Spread:
        return self.timings[LATENCY.key]

    @property
    def ttft_ms(self) -> Spread:
        return self.timings[TTFT.key]


class LatencyWindow(Struct):
    start: datetime
    p95_ms: float
    requests: int


class ErrorWindow(Struct):
    start: datetime
    failed: int
    requests: int


class HalfHour(Struct):
    start: datetime
    visitors: int


class Burst(Struct):
    visitor: str
    start: datetime
    requests: int
    overlaps_worst_window: bool | None


class FigureSource(StrEnum):
    """Where a figure comes from, when that is not simply the requests' own times."""

    SERVICE_TIMES = auto()
    REPLICA_GAUGES = auto()
    REPLICA_GAUGES_SELDOM = auto()
    SERVER_LOGS = auto()
    REPLICA_COUNTERS = auto()
    REQUEST_BACKENDS = auto()
    FPGA_QUEUE_DEPTH = auto()
    FPGA_GAUGE_BY_SECOND = auto()
    FPGA_GAUGE_BY_ROLLUP = auto()
    FPGA_VISITOR_COUNT = auto()
    FPGA_LOG = auto()
    FPGA_STATS = auto()
    FPGA_ROLLUPS = auto()


class PeakSources(Struct):
    peak_inferences: FigureSource | None = None
    queue_empty_share: FigureSource | None = None
    peak_connections: FigureSource | None = None
    busiest_half_hour: FigureSource | None = None


class Peaks(Struct, kw_only=True):
    """The figures that need a sweep over time, and so take longest on a large run."""

    worst_window: LatencyWindow | None = None
    worst_window_min20: LatencyWindow | None = None
    worst_error_window: ErrorWindow | None = None
    peak_requests_per_s: float | None = None
    peak_in_flight: int | None = None
    peak_inferences: int | None = None
    queue_empty_share: float | None = None
    peak_connections: int | None = None
    busiest_half_hour: HalfHour | None = None
    heaviest_burst: Burst | None = None
    sources: PeakSources = msgspec.field(default_factory=PeakSources)


class KindFigures(Struct):
    totals: Totals
    peaks: Peaks


class Timestamps(StrEnum):
    """Who timed the bytes as they arrived."""

    KERNEL = "kernel"
    READ = "read"


class CoarseGaps(Struct):
    """The replies in which some tokens were read together, and how far out their longest gaps may be."""

    replies: int
    p99_ms: float
    max_ms: float


class GeneratorFigures(Struct, kw_only=True):
    """How well our own side did its work. Of traffic that we did not generate, only the first four are known."""

    gaps: list[str] = []  # the text of each event that says records are missing
    interrupted: bool = False  # a run crashed, or could not go on
    cut_replies: int = 0  # by a recorder that stopped
    unrecorded_s: float = 0  # between one recording's end and the start of the next
    limited: bool | None = None
    health: GeneratorHealth | None = None
    late_p99_ms: float | None = None
    cpu_share: float | None = None
    loop_lag_max_ms: float | None = None
    workers: int | None = None
    timestamps: Timestamps | None = None
    coarse_gaps: CoarseGaps | None = None  # None if every token kept its own time


class ErrorCount(Struct):
    outcome: Outcome
    http_status: int | None
    error: str | None
    requests: int


class Typing(Struct, kw_only=True):
    enters: int
    blits: int
    ready_at_enter: float | None
    failed_enters: int
    enter_to_reply_ms: Spread


class TimeShare(Struct):
    model: float | None
    tool: float | None
    human: float | None


class InvalidCalls(Struct):
    tool: str
    problem: str
    calls: int


class Agents(Struct, kw_only=True):
    tasks: int
    completed_tasks: int
    turns_per_task: float | None
    task_ms: Spread
    time_share: TimeShare
    tool_calls: int
    valid_share: float | None
    scored_tasks: int
    expected_tool_share: float | None
    dispatch_lead_ms: Spread
    invalid_calls: list[InvalidCalls] = []  # the commonest first
    # These two are among `tool_calls`, and are left out of `valid_share`.
    calls_cut_by_limit: int = 0
    calls_with_unusable_schema: int = 0


class Prompts(Struct):
    length_ratio_p50: float | None
    over_context: int


class Replies(Struct):
    length_ratio_p50: float | None = None  # what came, over what was asked for
    length_was_forced: bool = False  # so a ratio other than 1 is the server's doing. Otherwise the length was a limit
    whole: int = 0  # not streamed
    untimed: int = 0  # streams whose time per token cannot be known
    chunks: int | None = None  # of those that had far more chunks than tokens
    tokens: int | None = None  # of those same streams


class CutPrompts(Struct):
    counted_tokens_p50: int
    sent_tokens_p50: int | None  # known only of our own


class OtherName(Struct):
    """Replies that named another model than the one asked for."""

    asked: str | None
    answered_by: str | None
    fell_back: bool  # otherwise it may be only an alias
    requests: int


class CanaryFigures(Struct):
    replica: str
    probes: int
    unanswered: int
    right: int
    alarming: int


class Fingerprint(Struct):
    """How a server answers a few fixed prompts."""

    replica: str | None
    prompt_tokens: int | None = None  # of one of them, template included
    first_tokens: dict[str, dict[str, float]] = {}  # for each prompt, the likeliest and their probabilities


class UnreadPosts(Struct):
    path: str
    requests: int
    failed: int


class ReplicaReadings(Struct, kw_only=True):
    """What only a replica's own /metrics can say."""

    kv_used_max: float | None
    prefix_hit_share: float | None
    draft_acceptance: float | None
    preemptions: float | None
    restarts: int | None
    running_max: float | None
    waiting_max: float | None
    watched_s: float | None
    # Where a finished request's time went
    queue_ms_mean: float | None = None
    prefill_ms_mean: float | None = None
    decode_ms_mean: float | None = None


class ReplicaFigures(Struct):
    replica: str
    output_tokens_per_s: float | None
    requests_per_min: float | None
    share: float | None = None
    readings: ReplicaReadings | None = None


class Replicas(Struct):
    each: list[ReplicaFigures]
    sum: ReplicaFigures
    source: FigureSource
    proxied: list[str]


class GpuFigures(Struct):
    host: str
    index: int
    name: str | None
    energy_j: float | None
    busy_share: float | None
    clock_mhz_p50: float | None
    temperature_c_max: float | None
    metered_s: float | None  # the time that the energy is of, without gaps


class Usage(Struct, kw_only=True):
    """Of one client, or one model."""

    requests: int
    prompt_tokens: int | None
    output_tokens: int | None
    cached_share: float | None
    failed: int
    error_share: float | None
    ttft_p95_ms: float | None
    latency_p95_ms: float | None


class ShortReplies(Struct):
    """A spell in which replies were far shorter than their clients usually get."""

    start: datetime
    end: datetime
    replica: str | None
    requests: int  # the short ones


class HiddenFailures(Struct):
    """Signs of failures that the count of failed requests lacks."""

    broken_off: int = 0  # streams whose proxy does not say which side ended them
    logged_by_servers: int = 0  # replies of 5xx in the servers' own logs, beyond the failures that were counted
    unverified: int = 0  # ok only by a log that would show a dead stream as ok too
    short_replies: list[ShortReplies] = []  # among those
    cut_prompts: int = 0  # in the servers' own logs, beyond those that were flagged


class Trend(StrEnum):
    FLAT = "flat"
    RISING = "rising"
    FALLING = "falling"
    UNCLEAR = "unclear"


class Drift(Struct):
    trend: Trend
    early_p50_ms: float
    late_p50_ms: float


class WorstRollup(Struct):
    start: datetime
    window_s: float
    p95_ms: float
    requests: int | None


class ServerTotals(Struct):
    requests: int | None
    tokens: int | float | None  # a count in the rollups, and an estimate from the per-second rates
    source: FigureSource
    worst_rollup: WorstRollup | None


class MissReason(StrEnum):
    PROMPT_CHANGED = "prompt_changed"
    OTHER_REPLICA = "other_replica"
    EVICTED = "evicted"
    SERVER_MISS = "server_miss"


class CacheMiss(Struct, kw_only=True):
    """Tokens that a session's last turn had, and that were computed again: in one request, or in several alike."""

    client: str | None
    reason: MissReason
    requests: int
    tokens: int
    lost_ms: float | None  # estimated
    changed_in: str | None  # the commonest part, if the prompt changed and was recorded
    changed_at_token: int | None  # about
    prompts_compared: bool  # without their hashes, a prompt that changed passes for an eviction or a server's miss


class Figures(Struct, kw_only=True):
    """Every fact about some runs over some span. It holds no verdict."""

    totals: Totals
    peaks: Peaks
    peaks_deferred: bool = False  # they were not asked for, so `peaks` is empty
    by_kind: dict[str, KindFigures]
    by_client: dict[str, Usage] = {}
    by_model: dict[str, Usage] = {}
    generator: GeneratorFigures
    errors: list[ErrorCount]
    still_open: int
    typing: Typing | None
    agents: Agents | None
    prompts: Prompts
    replies: Replies = msgspec.field(default_factory=Replies)
    checked_replies: int = 0
    flaws: dict[Flaw, int] = {}  # empty if no reply was checked
    cut_prompts: CutPrompts | None = None
    other_names: list[OtherName] = []
    canaries: list[CanaryFigures] = []
    unread_posts: list[UnreadPosts] = []
    cache_misses: list[CacheMiss] = []  # the most tokens first
    replicas: Replicas | None
    gpus: list[GpuFigures] = []
    joules_per_output_token: float | None = None
    hidden_failures: HiddenFailures = msgspec.field(default_factory=HiddenFailures)
    drift: Drift | None
    server_totals: ServerTotals | None

    @property
    def has_data(self) -> bool:
        others = (self.replicas, self.gpus, self.server_totals, self.peaks.peak_connections, self.canaries)
        return bool(self.totals.requests) or any(others)

    @property
    def outcome_counts(self) -> OutcomeCounts:
        totals, other_work = self.totals, sum(self.flaws.get(flaw, 0) for flaw in OTHER_WORK_FLAWS)
        return OutcomeCounts(totals.requests, totals.ok, totals.failed, totals.stalled, other_work)


class Verdict(StrEnum):
    """Worst first."""

    FAIL = "fail"
    UNKNOWN = "unknown"
    PASS = "pass"


class SloReason(StrEnum):
    """Why an SLO's verdict is not simply its value against its limit."""

    GENERATOR_LIMITED = auto()
    NO_SAMPLES = auto()
    NOT_MEASURED = auto()
    MOSTLY_UNMEASURED = auto()
    FILLED_BY_FAILURES = auto()
    HANGING = auto()
    RECORDS_MISSING = auto()
    TOO_FEW_SAMPLES = auto()
    INTERRUPTED = auto()
    FAILURES_HIDDEN = auto()
    ONLY_PREDICTED = auto()
    UNANSWERED_NOW = auto()  # only in a live view


class SloCounts(Struct, kw_only=True):
    value: float | None  # infinite where the percentile falls on a failure
    value_if_stalled_failed: float | None
    samples: int
    missed: int
    measured: int  # samples with a value of their own, as opposed to failures
    judged: int  # the samples, and the ok requests that lack this timing
    unmeasured: int  # ok requests that lack this timing, though their reply was long enough to have it
    open_past_limit: int
    oldest_open_ms: float | None

    @classmethod
    def of_the_whole(cls, value: float | None, samples: int, unmeasured: int) -> "SloCounts":
        """For an SLO on the traffic as a whole, such as throughput, which no one request meets or misses."""
        return cls(
            value=value, value_if_stalled_failed=value, samples=samples, missed=0, measured=max(samples, 1),
            judged=samples + unmeasured, unmeasured=unmeasured, open_past_limit=0, oldest_open_ms=None,
        )  # fmt: skip

    @classmethod
    def of_a_share(cls, part: int, whole: int, stalled: int, oldest_stalled_ms: float | None) -> "SloCounts":
        return cls(
            value=ratio(part, whole), value_if_stalled_failed=ratio(part + stalled, whole + stalled), samples=whole,
            missed=part, measured=whole, judged=whole, unmeasured=0, open_past_limit=stalled,
            oldest_open_ms=oldest_stalled_ms,
        )  # fmt: skip


class SloResult(Struct, kw_only=True):
    rule: str  # the SLO, as written
    verdict: Verdict
    reason: SloReason | None
    value: float | None  # None also where the percentile falls on a failure
    samples: int
    missed: int
    open_past_limit: int
    oldest_open_ms: float | None

    @property
    def slo(self) -> Slo:
        return parse_slo(self.rule)

    @property
    def more_needed(self) -> int:
        """How many more samples it would take to pass."""
        return max(0, self.slo.fewest_samples - self.samples)


class Goodput(Struct):
    requests: int | None
    share: float | None
    requests_per_s: float | None


class HeatCell(Struct):
    """The requests that were sent in one step of time, and took from `low_ms` to `high_ms`."""

    start_s: float
    low_ms: float
    high_ms: float
    requests: int
    is_answered: bool


class ListedRun(Struct):
    run: Run
    requests: int
    pruned: bool


class BadRow(Struct):
    line: int
    problem: str


class ImportedFile(Struct, kw_only=True):
    file: str
    format: str
    rows: int = 0
    added: int = 0
    passed_over: int = 0
    bad: int = 0
    bad_rows: list[BadRow] = []
    torn_last_line: bool = False
    unchanged: bool = False
    used_columns: dict[str, str] = {}  # the file's name to ours
    ignored_columns: list[str] = []
    warnings: list[str] = []


class Imported(Struct, kw_only=True):
    run_id: str
    name: str | None
    added: int
    assumed_timezone: str | None
    files: list[ImportedFile]
