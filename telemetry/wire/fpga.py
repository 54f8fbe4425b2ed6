"""One FPGA chat connection: frames in, finished requests out.

Replies carry no sequence number, so they are matched by prompt, oldest first. The server never says that
it dropped a job: a keystroke is known to be superseded only once something sent after it is answered.
"""

from collections import deque
from collections.abc import Callable
from typing import Annotated

import msgspec

from telemetry.records import FpgaSample, Outcome, Request
from telemetry.wire.reply import Reply

ECHO_CHARS = 512  # a reply repeats at most this much of its prompt
MAX_FRAME_BYTES = 1 << 20
ENTER_TIMEOUT_S = 15.0


class Frame(msgspec.Struct, gc=False):
    type: str = ""
    prompt: str = ""
    text: str = ""
    completion: str = ""
    infer_ms: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    blitted: bool | None = None
    uptime_s: float | None = None


_decode = msgspec.json.Decoder(Frame).decode


def parse_frame(data: bytes | bytearray | memoryview | str) -> Frame:
    """A frame that cannot be read has no type, and is ignored like any unknown one."""
    try:
        return _decode(data)
    except (ValueError, RecursionError):
        return Frame()


_STATS_NAMES = {
    "live_users": "active_users",
    "duty_cycle": "busy_share",
    "agg_tok_s": "tokens_per_s",
    "requests": "inferences_total",
    "total_tokens": "tokens_total",
    "users_30m": "visitors_30m",
    "uptime_s": "uptime_s",
    "model": "model",
}


def stats_sample(data: bytes | bytearray | str, at: float) -> FpgaSample | None:
    """None unless the frame is a readable `stats`."""
    try:
        frame = msgspec.json.decode(data, type=dict)
        fields = {ours: frame.get(theirs) for theirs, ours in _STATS_NAMES.items()}
        sample = msgspec.convert(fields | {"ts": at, "source": "stats", "frame": frame}, FpgaSample, strict=False)
    except (ValueError, RecursionError):
        return None
    return sample if frame.get("type") == "stats" else None


class StatsFilter:
    """Every socket gets each `stats` frame. This lets one copy through."""

    def __init__(self) -> None:
        self._uptimes_s: deque[float | None] = deque(maxlen=3)

    def is_new(self, frame: Frame) -> bool:
        if frame.type != "stats" or frame.uptime_s in self._uptimes_s:
            return False
        self._uptimes_s.append(frame.uptime_s)
        return True


class Job(Reply):
    def __init__(self, record: Request, sent_s: float, prompt: str, is_enter: bool) -> None:
        super().__init__(record, sent_s)
        self.echo = prompt[:ECHO_CHARS]
        self.is_enter = is_enter
        self.overtaken_s: float | None = None
        self.completion = ""
        record.prompt_tokens = len(prompt)  # a token is a character


class FpgaExchange:
    def __init__(self, finished: Callable[[Job], None], timeout_s: float = ENTER_TIMEOUT_S) -> None:
        self.pending: list[Job] = []
        self.timeout_s = timeout_s
        self._finished = finished

    def sent(self, job: Job) -> None:
        """A keystroke or a missed Enter went out. Either one empties the server's keystroke slot."""
        for earlier in self.pending:
            if not earlier.is_enter and earlier.overtaken_s is None:
                earlier.overtaken_s = job.sent_s
        self.pending.append(job)

    def received(self, frame: Frame, at_s: float) -> Job | None:
        """Returns the job that the frame belongs to, if any."""
        if frame.type not in ("speculation", "authoritative", "stream", "stream_end"):
            return None
        self.expire(at_s)
        is_enter = frame.type != "speculation"
        matches = [j for j in self.pending if j.is_enter == is_enter and j.echo == frame.prompt and j.sent_s <= at_s]
        if not matches:
            return None
        job, *same_prompt = matches
        if frame.type == "stream":
            if frame.text:
                job.output(at_s, len(frame.text))
            return job
        for earlier in self.pending[: self.pending.index(job)]:
            if not earlier.is_enter:
                self._give_up(earlier, at_s, Outcome.SUPERSEDED, None)
        for later in same_prompt:
            if not is_enter:  # this may have been its answer, so its silence is no failure
                later.overtaken_s = later.overtaken_s or at_s
        self._complete(job, frame, at_s)
        return job

    def expire(self, now_s: float) -> None:
        while self.pending and now_s >= (deadline_s := self.pending[0].sent_s + self.timeout_s):
            self._give_up(self.pending[0], deadline_s, Outcome.TIMEOUT, f"no reply in {self.timeout_s:g} s")

    def closed(self, at_s: float, why: str, cancelled: bool = False) -> None:
        self.expire(at_s)
        for job in list(self.pending):
            if cancelled:
                outcome = Outcome.CANCELLED
            elif job.chunks:
                outcome = Outcome.TRUNCATED
            else:
                outcome = Outcome.CONNECT_ERROR
            self._give_up(job, at_s, outcome, why)

    def _complete(self, job: Job, frame: Frame, at_s: float) -> None:
        job.completion = frame.completion
        if frame.completion and not job.chunks:
            job.output(at_s, len(frame.completion))
        job.record.infer_ms = frame.infer_ms
        if frame.completion:
            job.close(at_s, Outcome.OK)
        else:
            job.close(at_s, Outcome.EMPTY, "the completion was empty")
        # The visitor gets the final text, which is trimmed. An empty one keeps what was streamed.
        job.record.output_tokens = len(frame.completion) or job.tokens
        job.record.tokens_estimated = False
        self._finish(job)

    def _give_up(self, job: Job, at_s: float, outcome: Outcome, why: str | None) -> None:
        if job.overtaken_s is None:
            job.close(at_s, outcome, why)
        else:
            job.close(job.overtaken_s, Outcome.SUPERSEDED)
        self._finish(job)

    def _finish(self, job: Job) -> None:
        self.pending.remove(job)
        self._finished(job)
