"""What a timeline is made of. This needs no store, so that Locust's page can be handed one."""

from collections.abc import Sequence
from enum import StrEnum, auto

from msgspec import Struct

FEWEST_FAILURES = 3  # fewer than this are never a burst or an outage


class Limits(Struct, frozen=True):
    outage_s: float = 2  # nothing shorter is an outage, or a pause
    stall_s: float = 5  # a shorter silence counts only if it comes again and again
    hung_s: float = 10  # how long a stream may take to begin, where nothing says what is usual
    background_share: float = 0.02  # the most failures that can be usual


class State(StrEnum):
    SERVING = auto()
    IDLE = auto()
    FAILING = auto()  # some requests fail, and others are served
    SILENT = auto()  # it holds requests, and gives no output
    DOWN = auto()  # it refuses everything, or fails its health check
    UNKNOWN = auto()


FAULTS = (State.FAILING, State.SILENT, State.DOWN)  # the worst last


class Sign(StrEnum):
    """What shows a spell, the most direct first."""

    REQUESTS = auto()
    FPGA_COUNTERS = auto()
    FPGA_LOG_GAP = auto()
    HEALTH = auto()
    COUNTERS = auto()
    SERVER_LOG = auto()
    PROXY_LOG = auto()
    CANARY = auto()


class Lane(Struct, frozen=True):
    """A part of one target. A field is None where the lane takes in all of that kind, or there is only one."""

    model: str | None = None  # empty for the requests that name none
    is_embedding: bool | None = None
    replica: str | None = None

    def contains(self, other: "Lane") -> bool:
        pairs = ((self.model, other.model), (self.is_embedding, other.is_embedding), (self.replica, other.replica))
        return all(own is None or own == others for own, others in pairs)

    def covers_model(self, model: str | None) -> bool:
        return None in (model, self.model) or model == self.model

    @property
    def service(self) -> "Lane":
        """The same model and kind of API, over all of its replicas."""
        return Lane(self.model, self.is_embedding)

    @property
    def name(self) -> str | None:
        """The name of its service: the model, or else the kind of API."""
        if self.model:
            return self.model
        if self.is_embedding is None:
            return None
        return "embeddings" if self.is_embedding else "generation"


WHOLE = Lane()


def services_of(keys: Sequence[str]) -> list[Lane]:
    """A lane for each key that `sql.SERVICE` gave, which is a digit for the kind of API and then the model.

    Each lane is named only by what tells it from the others.
    """
    has_models, has_apis = len({key[1:] for key in keys}) > 1, len({key[0] for key in keys}) > 1
    return [Lane(key[1:] if has_models else None, key[0] == "1" if has_apis else None) for key in keys]


class Spell(Struct, kw_only=True):
    """A time in which a lane was failing, silent or down."""

    state: State
    lane: Lane
    start_s: float
    end_s: float
    sign: Sign = Sign.REQUESTS
    is_over: bool = True  # service was seen again
    failed: int = 0
    is_flawed: bool = False  # most of its failures are replies that came, and were nonsense
    held: int = 0  # requests that waited through it, and did not fail
    counted: int = 0  # by the server or the proxy: jobs, running requests, refusals, health checks or probes
    served: int = 0  # among the requests that were sent during it
    recurs_at_s: float = 0  # when the next began, if it is one of a train of pauses
    doubt_s: tuple[float, float] = (0, 0)  # how much shorter, and how much longer, it may really have been

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def is_outage(self) -> bool:
        """An outage and a stall are one state at two levels: every replica of a model, or one."""
        return self.state is not State.FAILING and self.lane.replica is None

    def overlaps(self, start_s: float, end_s: float) -> bool:
        return self.start_s < end_s and start_s < self.end_s


class HeldUp(Struct, kw_only=True):
    """A lane gave no output because it was at work on one long prompt. It was serving, and the others waited."""

    lane: Lane
    start_s: float
    end_s: float
    held: int
    sent_s: float  # when that prompt was sent
    prompt_tokens: int
    usual_prompt_tokens: int


class Present(Struct, kw_only=True):
    """How a live run stands."""

    at_s: float = 0
    spells: list[Spell] = []  # those that are going on, the worst first
    suspected: list[Spell] = []  # the same, on too little evidence to be reported as incidents
    hanging: set[str] = set()  # the ids of the open requests that have been silent for too long

    @property
    def unserved(self) -> Spell | None:
        """Why some model's requests are getting no answer."""
        return next((spell for spell in (*self.spells, *self.suspected) if spell.is_outage), None)

    @property
    def told(self) -> list[Spell]:
        """The spells to show a user. A suspected outage is among them only if no outage is confirmed."""
        unserved = self.unserved
        return [unserved, *self.spells] if unserved and unserved not in self.spells else self.spells
