"""When the load generator, and not the server, was the limit. The report and the live views share this rule."""

from dataclasses import dataclass

from telemetry.records import OUR_FAULT, Request

# A first token's time is in doubt when it sat unread behind later bytes for longer than both of these.
DOUBT_MS, DOUBT_SHARE_OF_TTFT = 5.0, 0.02
# A send is late when our own loop held it for longer than both of these.
LATE_MS, LATE_SHARE_OF_TTFT = 25.0, 0.05
BUSY_CPU_SHARE = 0.9
_FEWEST_REQUESTS, _FEWEST_TICKS = 3, 4  # one hiccup is not a limit

_WAITED_MS = "coalesce(ttft_ms, latency_ms, 0)"
# The signs that one request can show: as SQL here, and below for a record that is not in the store yet.
SIGNS_SQL = {
    "doubtful_timings": f"doubt_ms > greatest({DOUBT_MS}, {DOUBT_SHARE_OF_TTFT} * {_WAITED_MS})",
    "late_sends": f"late_ms > greatest({LATE_MS}, {LATE_SHARE_OF_TTFT} * {_WAITED_MS})",
    "own_failures": f"starts_with(error, '{OUR_FAULT}')",
}


def signs(request: Request) -> dict[str, bool]:
    waited_ms = request.ttft_ms or request.latency_ms or 0
    return {
        "doubtful_timings": (request.doubt_ms or 0) > max(DOUBT_MS, DOUBT_SHARE_OF_TTFT * waited_ms),
        "late_sends": (request.late_ms or 0) > max(LATE_MS, LATE_SHARE_OF_TTFT * waited_ms),
        "own_failures": (request.error or "").startswith(OUR_FAULT),
    }


@dataclass
class Strain:
    """`ticks` and `busy_ticks` are those of the busiest worker."""

    requests: int = 0
    doubtful_timings: int = 0
    late_sends: int = 0
    ticks: int = 0
    busy_ticks: int = 0
    own_failures: int = 0

    def reasons(self) -> list[str]:
        found = []
        if self.doubtful_timings >= max(_FEWEST_REQUESTS, self.requests * 0.005):
            found.append(f"{self.doubtful_timings:,} of {self.requests:,} first tokens were read too late to time")
        if self.late_sends >= max(_FEWEST_REQUESTS, self.requests * 0.02):
            found.append(f"{self.late_sends:,} of {self.requests:,} requests were sent over {LATE_MS:g} ms late")
        if self.busy_ticks >= max(_FEWEST_TICKS, self.ticks * 0.25):
            found.append(
                f"a worker used over {BUSY_CPU_SHARE:.0%} of a core {self.busy_ticks / self.ticks:.0%} of the time"
            )
        if self.own_failures:
            found.append(
                f"{self.own_failures:,} requests found no free file or port (raise 'ulimit -n', or add workers)"
            )
        return found
