"""Everything that a worker needs to know, and the messages between the command, the master and the workers."""

import secrets

import msgspec

from loadgen.scenario import Scenario
from loadgen.target import Target
from loadgen.traffic.arrivals import Stage
from telemetry.errors import CannotMeasure
from telemetry.grid import GridPlan
from telemetry.records import LoadModel, Run, RunStatus
from telemetry.results import Verdict
from telemetry.service.spells import Present


class TraceSpan(msgspec.Struct):
    rows: int
    duration_s: float  # of one pass, on the trace's clock
    speed: float = 1.0
    loop: bool = False
    has_sessions: bool = False  # so the last row's start is not the end


class Plan(msgspec.Struct, kw_only=True):
    target: Target
    scenario: Scenario
    locustfile: str | None = None
    locustfile_name: str = ""
    locustfile_arguments: list[str] = []
    model: LoadModel
    stages: list[Stage] = []
    arrivals: str = "poisson"
    trace: TraceSpan | None = None
    grid: GridPlan | None = None
    duration_s: float | None = None
    requests: int | None = None
    grace_s: float
    seed: int
    keep_text: bool = False
    checks_replies: bool = True
    prefix_salt: str = msgspec.field(default_factory=lambda: secrets.token_hex(16))  # never stored


# The command to the master, over a pipe


class Start(msgspec.Struct, tag=True):
    plan: Plan
    run: Run
    journal: str


class SetLevel(msgspec.Struct, tag=True):
    stages: list[Stage]
    by_hand: str | None = None  # the new load in words, if a person changed it


class Stop(msgspec.Struct, tag=True):
    grace_s: float
    status: RunStatus = RunStatus.STOPPED
    reason: str | None = None  # why it cannot go on


class WorkerDied(msgspec.Struct, tag=True):
    worker: str


class Answer(msgspec.Struct, tag=True):
    """The reply to the web UI's `Asked`. It says what is wrong with the form, if anything."""

    error: str | None = None
    target: str = ""  # where the load goes, without any secret
    run_time_s: float | None = None
    warning: str | None = None  # about a run that has begun


class Judged(msgspec.Struct, tag=True):
    """The target's present state. It is sent to the web UI, whose process has no store to make a timeline in."""

    present: Present


class Reported(msgspec.Struct, tag=True):
    """For the web UI, once a run is stored: what its report says."""

    verdict: Verdict | None
    cells: dict[str, dict[str, str]]  # the whole run's, by tab and row


Command = Start | SetLevel | Stop | WorkerDied | Answer | Judged | Reported


# The master to the command


class Listening(msgspec.Struct, tag=True):
    port: int


class Ready(msgspec.Struct, tag=True):
    """Every expected worker has joined."""


class Serving(msgspec.Struct, tag=True):
    """The web UI is open."""

    port: int


class Asked(msgspec.Struct, tag=True):
    """Someone pressed Start or Update in the web UI."""

    form: dict[str, str]


class Ended(msgspec.Struct, tag=True):
    error: str | None = None
    exit_code: int = CannotMeasure.exit_code


Notice = Listening | Ready | Serving | Asked | Ended


# A worker and the master, as Locust messages. Each is safe to lose or to get twice.


class Assignment(msgspec.Struct, kw_only=True):
    """The state that a worker should be in. Times are on the master's monotonic clock."""

    run_id: str
    plan: Plan
    index: int
    workers: int
    start_s: float
    unix_offset_s: float
    level_number: int = 0
    level_s: float
    stop_grace_s: float | None = None


class Sender(msgspec.Struct):
    """The part of a `Poll` that is decoded first, since a worker of another version may send any other fields."""

    version: str


class Poll(msgspec.Struct, kw_only=True):
    worker: str
    version: str
    sent_s: float
    synced: bool
    assignment_version: int
    run_id: str | None = None
    batches: list[tuple[int, bytes]] = []
    newest: int = 0  # the number of the newest batch that has been sent
    done: bool = False  # the worker's run has ended, and `newest` is its last batch
    error: str | None = None
    trace_offset: int | None = None  # in bytes, if the worker wants another page of the trace


class Response(msgspec.Struct, kw_only=True):
    now_s: float
    poll_sent_s: float | None = None
    assignment_version: int
    assignment: Assignment | None = None
    run_id: str | None = None
    acknowledged: int = 0  # every batch up to this number is in the journal
    resend: bool = False  # the batches after that one must be sent again
    trace_offset: int | None = None
    trace_page: bytes = b""
    refusal: str | None = None
