"""What is kept of a run. Each record type is one table of the store, and times are Unix seconds.

Stores and journals hold the enums' values, so a value is never changed, even where it reads as a phrase.
"""

import secrets
import time
from enum import IntFlag, StrEnum
from typing import Any

import msgspec


class Outcome(StrEnum):
    OK = "ok"
    HTTP_ERROR = "http_error"
    STREAM_ERROR = "stream_error"
    TRUNCATED = "truncated"
    EMPTY = "empty"
    TIMEOUT = "timeout"
    CONNECT_ERROR = "connect_error"
    FLAWED = "flawed"  # it came, and was of no use. Its `flaw` says why
    SUPERSEDED = "superseded"
    CANCELLED = "cancelled"


FAILURES = tuple(outcome for outcome in Outcome if outcome not in (Outcome.OK, Outcome.SUPERSEDED, Outcome.CANCELLED))
REFUSED_SOCKET = "connect"  # the kind of a visitor's connection that the server did not take


class Flaw(StrEnum):
    """What is wrong with what a reply says. Worst first. `wire/flaws/` finds them."""

    FOREIGN_TEXT = "foreign_text"
    GARBLED = "garbled"
    REPETITION = "repetition"
    BAD_VECTOR = "bad_vector"
    OTHER_MODEL = "other_model"
    PROMPT_CUT = "prompt_cut"
    LEAKED_MARKUP = "leaked_markup"
    WRONG_ANSWER = "wrong_answer"


FAILING_FLAWS = (Flaw.FOREIGN_TEXT, Flaw.GARBLED, Flaw.REPETITION, Flaw.BAD_VECTOR)
OTHER_WORK_FLAWS = (Flaw.OTHER_MODEL, Flaw.PROMPT_CUT)  # not the work that was asked for, so their times say nothing


class Cancellation(StrEnum):
    """Why a request was cancelled. It is kept in the request's `error`."""

    ON_PURPOSE = "on purpose"
    OPEN_AT_STOP = "open at the stop"
    STALLED_AT_STOP = "open and silent at the stop"
    OPEN_AT_CRASH = "open when its recorder was lost"
    BY_EITHER_SIDE = "broken off, by its client or by its replica"


# A request that was cancelled for any other reason, or for none that is known, was its client's to end.
CUT_OFF_REASONS = frozenset(Cancellation) - {Cancellation.ON_PURPOSE}

NO_LIVE_UPSTREAMS = "no live upstreams"  # the `error` of a request that a proxy had no replica for
REPLICA_UNREACHABLE = "the replica could not be reached"  # the same, for a proxy that does not say so with a 502


class GeneratorFault(StrEnum):
    """The `error` of a request that failed through our machine's doing, not the server's."""

    NO_FILES = "the generator ran out of open files or buffers"
    NO_PORTS = "the generator ran out of local ports"
    CUT_BY_RECORDER = "the recorder stopped before the reply had ended"


# The `error` of a stream that the recorder cut when it had long been silent. That failure is the server's.
HUNG_UNTIL_CUT = "the server was silent until the recorder stopped"


class RunSource(StrEnum):
    """The command that made a run."""

    RUN = "run"
    CEILING = "ceiling"
    GRID = "grid"
    CHECK = "check"
    PREDICT = "predict"  # no traffic was sent
    IMPORT = "import"
    RECORD = "record"
    WATCH = "watch"


OBSERVED = (RunSource.IMPORT, RunSource.RECORD, RunSource.WATCH)  # their traffic is not ours
WITHOUT_OWN_ROWS = (RunSource.IMPORT, RunSource.WATCH)  # we did not see their requests pass
OVERLOADED_ON_PURPOSE = (RunSource.CEILING, RunSource.GRID, RunSource.CHECK)


class RunStatus(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    STOPPED = "stopped"  # by the user
    INTERRUPTED = "interrupted"  # by a crash, or because it could not go on


class ServerProtocol(StrEnum):
    OPENAI = "openai"
    FPGA = "fpga"


class LoadModel(StrEnum):
    """What decides when a session starts."""

    USERS = "users"  # closed load: a user's last session has ended
    RATE = "rate"  # open load: the schedule of arrivals
    TRACE = "trace"  # the trace's own clock
    LOCUST = "locust"  # the plain `locust` command


class EventCode(StrEnum):
    """The kinds of event that the analysis knows. A rotation log may bring others, which are kept as they come."""

    NOTE = "note"
    # Our own
    WORKER_LOST = "worker_lost"
    LOAD_CHANGED = "load_changed"  # in the web UI
    JOURNAL_DAMAGE = "journal_damage"
    RECORDS_DROPPED = "records_dropped"
    RECORDS_HELD_BACK = "records_held_back"  # only for as long as a journal cannot be written
    PROXIED_SCRAPE = "proxied_scrape"
    REPLICA_ADDRESS = "replica_address"  # what a replica's host name resolved to
    UNREAD_POST = "unread_post"  # the recorder passed it on, and could not read it
    # A live alert's. Its number is the subject, and what was said is the text.
    INCIDENT_FIRING = "incident_firing"
    SLO_FIRING = "slo_firing"
    ALERT_RESOLVED = "alert_resolved"
    # A proxy's
    RATE_LIMITED = "rate_limited"
    METRICS_VIA_PROXY = "metrics_via_proxy"
    NO_LIVE_UPSTREAMS = "no_live_upstreams"
    UPSTREAM_DISABLED = "upstream_disabled"
    UPSTREAM_REFUSED = "upstream_refused"
    UPSTREAM_FAILED = "upstream_failed"
    STREAM_DIED = "stream_died"
    PROXY_MESSAGE = "nginx_message"
    # A model server's
    SERVER_STARTING = "server_starting"
    SERVER_READY = "server_ready"
    SERVER_STOPPING = "server_stopping"
    SERVER_DIED = "server_died"
    SERVER_ERROR = "server_error"  # it answered a request with a 5xx
    ENGINE_SILENT = "engine_silent"  # it says that its engine does not answer, or it fails a health check
    START_ERROR = "start_error"  # what it said went wrong before it was ready
    KV_FULL = "kv_full"
    MODEL_LOADED = "model_loaded"  # by a server that loads models as they are asked for
    MODEL_UNLOADED = "model_unloaded"
    PROMPT_CUT = "prompt_cut"
    CONFIG_CHANGED = "config_changed"  # it came back from a restart with other facts
    # A host's
    HOST_SHUTDOWN = "host_shutdown"
    HOST_LAST_SEEN = "host_last_seen"  # the journal's last line before a boot
    HOST_BOOTED = "host_booted"
    OOM_KILL = "oom_kill"
    MEMORY_SHORT = "memory_short"  # the GPU's driver or the journal could not get memory
    GPU_XID = "gpu_xid"
    # systemd's
    UNIT_STARTING = "unit_starting"
    UNIT_STARTED = "unit_started"
    UNIT_STOPPED = "unit_stopped"
    UNIT_EXITED = "unit_exited"
    UNIT_FAILED = "unit_failed"
    # The FPGA's model rotation
    SWITCH_START = "switch_start"
    SWITCH_DONE = "switch_done"
    RESTORE_START = "restore_start"
    RESTORE_DONE = "restore_done"
    TEST_START = "test_start"
    TEST_END = "test_end"


# Each says that records are missing.
GAP_CODES = (EventCode.WORKER_LOST, EventCode.JOURNAL_DAMAGE, EventCode.RECORDS_DROPPED, EventCode.RECORDS_HELD_BACK)
ALERT_CODES = (EventCode.INCIDENT_FIRING, EventCode.SLO_FIRING, EventCode.ALERT_RESOLVED)


class LogRole(StrEnum):
    """What an imported file is about. The analysis asks for a role, and never for a program."""

    PROXY_ACCESS = "proxy_access"
    PROXY_ERRORS = "proxy_errors"
    SERVER = "server"
    GPU = "gpu"
    METRICS = "metrics"  # a Prometheus server
    EVENTS = "events"
    REQUEST_TABLE = "request_table"


PROXY_ROLES = (LogRole.PROXY_ACCESS, LogRole.PROXY_ERRORS)


class ResultKind(StrEnum):
    STEP = "step"  # of a ceiling
    SEARCH = "search"  # how a ceiling ended
    GRID = "grid"  # its cells, kept when its rows are pruned
    CHECK = "check"  # its verdict, which may rest on another run too
    NIGHT = "night"
    PRUNED = "pruned"


class RunSettings(msgspec.Struct):
    """The settings that change how a run is reported. The rest are only shown and compared."""

    slo: list[str] = []
    load_model: LoadModel | None = None
    warmup_s: float = 0
    replica: list[str] = []
    notes: list[str] = []
    duration_s: float | None = None
    requests: int | None = None
    keep_raw_s: float | None = None
    surely_met: list[str] = []  # the SLOs that all of a prediction's interval meets


class Record(msgspec.Struct, omit_defaults=True):
    pass


class Run(Record):
    run_id: str
    source: RunSource
    created_at: float
    status: RunStatus
    name: str | None = None
    scenario: str | None = None
    target: str | None = None
    protocol: ServerProtocol | None = None
    model: str | None = None
    simulated: bool | None = None
    seed: int | None = None
    version: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    settings: dict[str, Any] | None = None
    tags: dict[str, str] | None = None
    server: dict[str, str] | None = None  # what it said of itself at the start
    # Never stored. When a recording stands for its whole history, these are the ids of the runs before it.
    continues: list[str] = []

    @property
    def known_settings(self) -> RunSettings:
        return msgspec.convert(self.settings or {}, RunSettings)

    @property
    def is_predicted(self) -> bool:
        return self.source is RunSource.PREDICT

    @property
    def run_ids(self) -> tuple[str, ...]:
        return self.run_id, *self.continues

    @property
    def reference(self) -> str:
        """What to type on the command line to select this run again."""
        return self.title if self.continues else self.run_id

    @property
    def title(self) -> str:
        return self.name or self.run_id

    @property
    def began_s(self) -> float:
        """When its traffic began. A log may be imported long after that."""
        return self.started_at or self.created_at


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"


class Request(Record):
    request_id: str
    sent_at: float
    kind: str
    outcome: Outcome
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
    log_role: LogRole | None = None  # set if it was read from a log
    log_key: str | None = None  # equal for the lines that two logs of one proxy have for one request
    # What a proxy knows in place of tokens and their times
    header_ms: float | None = None  # until the reply's headers came
    request_bytes: int | None = None
    body_bytes: int | None = None
    api: str | None = None
    streamed: bool | None = None
    model: str | None = None
    forced_length: bool | None = None  # the reply was meant to be exactly `asked_output_tokens` long, not at most
    prefix_hashes: str | None = None  # see `wire/prefixes.py`
    client: str | None = None  # see `privacy.py`
    client_request_id: str | None = None
    gap_doubt_ms: float | None = None  # how far out `max_gap_ms` may be, if some tokens were read together
    end_doubt_ms: float | None = None  # how much too long `latency_ms` may be, if its server waited for us to read
    checked: bool | None = None  # whether what it said was looked at for flaws
    flaw: Flaw | None = None
    answered_by: str | None = None  # the model that the reply names, if that is not the one asked for
    # As the server reports them
    queue_ms: float | None = None
    prefill_ms: float | None = None
    changed_in: str | None = None  # the first part of its session's last prompt that this one does not repeat
    # These too are as the server reports them
    load_ms: float | None = None  # until its model was in memory
    decode_ms: float | None = None
    draft_tokens: int | None = None
    accepted_tokens: int | None = None

    @property
    def is_timed(self) -> bool:
        return self.outcome == Outcome.OK and self.flaw not in OTHER_WORK_FLAWS

    @property
    def has_read_prompt(self) -> bool:
        """For a request of one token, which may well be one that shows no text."""
        return self.outcome in (Outcome.OK, Outcome.EMPTY)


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
    valid: bool | None  # None: it cannot be judged, and `problem` says why
    problem: str | None = None
    lead_ms: float | None = None
    arguments: str | None = None


CUT_BY_LIMIT = "cut off by the token limit"  # the `problem` of a call that the model was not let finish


class Skill(StrEnum):
    """What a probe's question asks of the model."""

    ECHO = "echo"
    TOOL = "tool"
    FACT = "fact"
    BLOCK_EDGE = "block_edge"
    CASE = "case"  # the user's own


def fact_question(depth: int) -> str:
    return f"{Skill.FACT} @ {depth}"


class Probe(Record, omit_defaults=False):
    """One question with an exact answer, as `check` or a canary asked it. The prompt is ours, so the reply is kept."""

    ts: float
    request_id: str
    skill: Skill
    question: str  # probes with the same one are equally hard
    outcome: Outcome
    latency_ms: float | None = None
    replica: str | None = None
    model: str | None = None
    is_canary: bool = False
    is_loaded: bool = False  # others were being asked meanwhile
    is_warm: bool = False  # most of its prompt had been sent before
    is_twin: bool = False  # another probe asks the very same, so its answer is no fresh evidence
    is_thinking: bool = False  # the model reasons before it answers
    is_right: bool | None = None  # None: no answer came that could be judged
    flaw: Flaw | None = None
    is_alarming: bool = False  # a canary's, in a round that showed its replica to be unsound
    expected: str | None = None
    reply: str | None = None  # or the error, if it failed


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
    log_role: LogRole | None = None  # set if it was read from a log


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
    other_signals: dict[str, float] = {}  # by name, those that have no field of their own
    queue_s_total: float | None = None
    prefill_s_total: float | None = None
    decode_s_total: float | None = None
    finished_total: float | None = None
    interval_s: float | None = None  # how often its source takes a reading, if not each second
    log_role: LogRole | None = None  # set if it was read from a server's log


class Throttle(IntFlag):
    """NVML's reasons for a lower clock. A driver may set others."""

    IDLE = 0x1
    CLOCK_SETTING = 0x2
    POWER_CAP = 0x4
    HARDWARE_SLOWDOWN = 0x8
    SOFTWARE_THERMAL = 0x20
    HARDWARE_THERMAL = 0x40
    POWER_BRAKE = 0x80


# As nvidia-smi calls them
THROTTLE_NAMES = {
    "gpu_idle": Throttle.IDLE,
    "applications_clocks_setting": Throttle.CLOCK_SETTING,
    "sw_power_cap": Throttle.POWER_CAP,
    "hw_slowdown": Throttle.HARDWARE_SLOWDOWN,
    "sw_thermal_slowdown": Throttle.SOFTWARE_THERMAL,
    "hw_thermal_slowdown": Throttle.HARDWARE_THERMAL,
    "hw_power_brake_slowdown": Throttle.POWER_BRAKE,
}


BUSY_GPU_SHARE = 0.8  # an idle GPU lowers its clock on purpose, so only a busy one's says anything
LOCAL_GPUS = "local"  # in place of an exporter's URL: this machine's


class GpuSample(Record):
    """One reading of one GPU. What it does not report, such as a GB10's memory, is None."""

    ts: float
    host: str
    gpu: int  # its index there
    name: str | None = None
    clock_mhz: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    busy_share: float | None = None
    throttle_reasons: int | None = None  # see Throttle
    memory_used_bytes: float | None = None
    memory_total_bytes: float | None = None
    # Since its last reading. They are None after a gap.
    span_s: float | None = None
    energy_j: float | None = None


class GpuProcess(Record):
    """A process that had a GPU open at one reading."""

    ts: float
    host: str
    pid: int
    name: str | None = None
    gpu: int | None = None
    memory_bytes: float | None = None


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


# It rises when a struct that is stored as a result changes by more than a new field with a default. The migration that
# goes with that rewrites the stored ones, as `store/unversioned_results.py` does.
RESULT_VERSION = 1


class Result(Record):
    """A verdict that cannot be worked out again from rows: a ceiling's step, or a night's figures."""

    ts: float
    kind: ResultKind
    figures: dict[str, Any]  # a struct's fields
    version: int | None = None

    @classmethod
    def of(cls, ts: float, kind: ResultKind, result: msgspec.Struct) -> "Result":
        return cls(ts, kind, msgspec.to_builtins(result), RESULT_VERSION)


class Trimmed(Record):
    """What stands for the start of a journal once that is in the store, so that live totals stay whole."""

    size_bytes: int = 0
    outcomes: dict[Outcome, int] = {}
    output_tokens: int = 0
    open_request_ids: set[str] = set()
    proxied: set[str] = set()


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
    probes: list[Probe] = []
    events: list[Event] = []
    samples: list[Sample] = []
    fpga_samples: list[FpgaSample] = []
    results: list[Result] = []
    gpu_samples: list[GpuSample] = []
    gpu_processes: list[GpuProcess] = []
    trimmed: Trimmed | None = None  # only in a journal's first line
    # Every request that has been open for a while, as far as it has got. It is stored only for as long as it is open.
    ongoing: list[Request] | None = None
    # The same from a worker, which tells only of those that have begun to flow or fallen silent since it last did.
    progress: list[Request] = []

    @property
    def still_open(self) -> list[Request]:
        """The requests that have not ended. If one is listed twice, its last entry is the latest."""
        return [*self.opened, *self.progress, *(self.ongoing or ())]
