"""Whether the load generator, and not the server, was the limit. Reports and the live views share this rule.

Each request may show symptoms of a generator that has fallen behind, and each tick says how busy its worker was. The
generator is the limit when enough of either add up. The symptoms are defined as SQL for the store, and again for a
record that is not in the store yet. A property test holds the two equal.
"""

from enum import Enum, auto

import msgspec

from telemetry.records import GeneratorFault, Request
from telemetry.sql import GENERATOR_FAULT, WAITED_MS

# A first token's time is in doubt when it sat unread behind later bytes for longer than both of these.
DOUBT_MS = 5.0
DOUBT_SHARE_OF_TTFT = 0.02
# A send is late when our own loop held it for longer than both of these.
LATE_MS = 25.0
LATE_SHARE_OF_TTFT = 0.05
# A reply's end is in doubt when its server may have waited for us for more than this share of its latency.
END_DOUBT_SHARE_OF_LATENCY = 0.005
BUSY_CPU_SHARE = 0.9  # a tick is busy if its worker used more of a core than this

# The generator is the limit once these shares of its requests, or of its ticks, show a symptom.
_MOST_DOUBTFUL_SHARE = 0.005
_MOST_LATE_SHARE = 0.02
_MOST_BUSY_TICK_SHARE = 0.25
# One hiccup is not a limit, so a symptom must also be seen this often.
_FEWEST_REQUESTS = 3
_FEWEST_TICKS = 4
_GENERATOR_FAULTS = frozenset(GeneratorFault)

# The counts of a GeneratorHealth that come from requests, as aggregates.
SYMPTOMS_SQL = f"""count(*) AS requests,
    count(*) FILTER (doubt_ms > greatest({DOUBT_MS}, {DOUBT_SHARE_OF_TTFT} * {WAITED_MS})) AS doubtful_timings,
    count(*) FILTER (late_ms > greatest({LATE_MS}, {LATE_SHARE_OF_TTFT} * {WAITED_MS})) AS late_sends,
    count(*) FILTER (end_doubt_ms > {END_DOUBT_SHARE_OF_LATENCY} * latency_ms) AS doubtful_ends,
    count(*) FILTER ({GENERATOR_FAULT}) AS own_failures"""


class GeneratorLimit(Enum):
    READ_LATE = auto()
    HELD_UP_SERVER = auto()
    SENT_LATE = auto()
    CPU = auto()
    FILES_OR_PORTS = auto()


class GeneratorHealth(msgspec.Struct):
    """`ticks` and `busy_ticks` are those of the busiest worker."""

    requests: int = 0
    doubtful_timings: int = 0
    late_sends: int = 0
    own_failures: int = 0
    ticks: int = 0
    busy_ticks: int = 0
    doubtful_ends: int = 0

    def count(self, request: Request) -> None:
        waited_ms = (request.latency_ms or 0) if request.ttft_ms is None else request.ttft_ms
        self.requests += 1
        self.doubtful_timings += (request.doubt_ms or 0) > max(DOUBT_MS, DOUBT_SHARE_OF_TTFT * waited_ms)
        self.late_sends += (request.late_ms or 0) > max(LATE_MS, LATE_SHARE_OF_TTFT * waited_ms)
        self.doubtful_ends += (request.end_doubt_ms or 0) > END_DOUBT_SHARE_OF_LATENCY * (request.latency_ms or 0)
        self.own_failures += request.error in _GENERATOR_FAULTS

    def add_requests_of(self, other: "GeneratorHealth") -> None:
        self.requests += other.requests
        self.doubtful_timings += other.doubtful_timings
        self.doubtful_ends += other.doubtful_ends
        self.late_sends += other.late_sends
        self.own_failures += other.own_failures

    def limits(self) -> list[GeneratorLimit]:
        """Empty when the generator kept up."""
        too_many_doubts = max(_FEWEST_REQUESTS, self.requests * _MOST_DOUBTFUL_SHARE)
        reached = {
            GeneratorLimit.READ_LATE: self.doubtful_timings >= too_many_doubts,
            GeneratorLimit.HELD_UP_SERVER: self.doubtful_ends >= too_many_doubts,
            GeneratorLimit.SENT_LATE: self.late_sends >= max(_FEWEST_REQUESTS, self.requests * _MOST_LATE_SHARE),
            GeneratorLimit.CPU: self.busy_ticks >= max(_FEWEST_TICKS, self.ticks * _MOST_BUSY_TICK_SHARE),
            GeneratorLimit.FILES_OR_PORTS: self.own_failures > 0,
        }
        return [limit for limit, is_reached in reached.items() if is_reached]
