"""The Locust users that scenarios and users' own locustfiles build on."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from time import monotonic, time
from typing import Any, ClassVar

import gevent
import msgspec
from locust import User
from locust.env import Environment
from locust.exception import StopUser
from locust.user.task import LOCUST_STATE_STOPPING

from loadgen.swarm.endpoint import describe_failure
from loadgen.swarm.http import HttpClient
from loadgen.swarm.http_connection import CancelLimits
from loadgen.swarm.websocket import FpgaSocket, Refused
from loadgen.swarm.worker_run import WorkerRun
from loadgen.target import OtherModel, Target
from loadgen.traffic.calibration import Calibration
from loadgen.traffic.prose import TextKind, prose
from telemetry.records import (
    FAILURES,
    OTHER_WORK_FLAWS,
    REFUSED_SOCKET,
    Cancellation,
    Outcome,
    Request,
    ServerProtocol,
    ToolCall,
)
from telemetry.wire.api import Prompt
from telemetry.wire.apis import api_named
from telemetry.wire.fpga import ECHO_CHARS, Job
from telemetry.wire.http_reply import StreamedCall
from telemetry.wire.reply import Reply
from telemetry.wire.retry_after import retry_after_s
from telemetry.wire.tool_calls import audited_calls

FAILURE_PAUSE_S = 0.1  # or a dead server would be asked thousands of times a second
RATE_LIMITED_PAUSE_S = 1.0  # after a 429 that does not say how long
RECONNECT_S = 1.5  # as the FPGA's page waits
_NO_ANSWER = "(no answer)"
YIELD_S = 1e-6  # unlike sleep(0), sleeping this long lets the loop read its sockets
_unnumbered = itertools.count()


@dataclass(frozen=True)
class Answer:
    """What a request came to.

    Public: `ok`, `outcome`, `flaw`, `text` and `tool_calls` (each `id`, `name`, `arguments`).
    """

    record: Request
    text: str
    tool_calls: list[StreamedCall]
    audited_calls: Sequence[ToolCall] = ()  # one for each, if the reply was ok

    @property
    def flaw(self) -> str | None:
        return self.record.flaw

    @property
    def counted_prompt_tokens(self) -> int | None:
        """The server's count, if it is of the whole prompt and by the model that was asked."""
        return None if self.record.flaw in OTHER_WORK_FLAWS else self.record.prompt_tokens

    @property
    def outcome(self) -> str:
        return self.record.outcome.value

    @property
    def ok(self) -> bool:
        return self.record.outcome == Outcome.OK

    @property
    def as_turn(self) -> dict[str, Any]:
        """A reply that was cut off while reasoning has no text, and some servers refuse an empty turn."""
        return {"role": "assistant", "content": self.text if self.text.strip() else _NO_ANSWER}


class RecordedUser(User):
    abstract = True
    protocol: ClassVar[ServerProtocol]
    lead_s = 0.0  # how long before its arrival an open-load user is made, to get ready
    asks_once = False  # its task is one request, which it may get ready early without any difference to the load

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        if WorkerRun.current is None:
            raise StopUser
        self.worker_run = WorkerRun.current
        self.arrives_s: float | None = None
        self.leader: RecordedUser = self  # the one that Locust starts and stops, where this one acts for it
        self.take_place(f"{self.worker_run.assignment.index}p{next(_unnumbered)}")

    def take_place(self, place: str) -> None:
        """A place in the plan fixes a user's random choices, whichever worker it runs on."""
        self.place = place
        self.visitor = self.session_id = f"{self.worker_run.salt}-{place}"
        self._sessions = 0
        self._random: Random | None = None

    @property
    def random(self) -> Random:
        """Seeded by --seed."""
        self._random = self._random or Random(f"{self.worker_run.plan.seed}/{self.place}/{self._sessions}")
        return self._random

    def new_session(self) -> None:
        self._sessions += 1
        self._random = None
        self.session_id = f"{self.worker_run.salt}-{self.place}-{self._sessions}"

    def think(self, seconds: float) -> None:
        """Pause. The user ends here if the load has been lowered meanwhile."""
        until_s = self._await_planned_time() + seconds
        while (left_s := until_s - monotonic()) > 0:
            gevent.sleep(min(left_s, 1.0))
            self._await_planned_time()

    def on_stop(self) -> None:
        self.leave()

    def leave(self) -> None:
        """Let go of any connection."""

    def _await_planned_time(self) -> float:
        """Wait for the planned time of the next action, and return it. That is the arrival if one is set, else now."""
        if self.leader._state == LOCUST_STATE_STOPPING:
            raise StopUser
        planned_s, self.arrives_s = self.arrives_s or monotonic(), None
        if (early_s := planned_s - monotonic()) > 0:
            gevent.sleep(early_s)
        return planned_s

    def _pause_if_failed(self, record: Request, retry_after: str | None = None) -> None:
        if record.outcome in FAILURES:
            asked_s = None
            if self.worker_run.is_closed_loop:  # open load does not wait
                asked_s = retry_after_s(retry_after, time())
                if asked_s is None and record.http_status == 429:
                    asked_s = RATE_LIMITED_PAUSE_S
            until_s = monotonic() + max(FAILURE_PAUSE_S, asked_s or 0)
            while (left_s := until_s - monotonic()) > 0 and self.leader._state != LOCUST_STATE_STOPPING:
                gevent.sleep(min(left_s, 1.0))


class OpenAIUser(RecordedUser):
    """A user of an OpenAI-compatible server."""

    abstract = True
    protocol = ServerProtocol.OPENAI
    keeps_replies = True
    model: str | None = None  # by default, the target's
    text_kind = TextKind.PROSE

    @property
    def about_model(self) -> Target | OtherModel:
        return self.worker_run.target.about(self.model)

    @property
    def calibration(self) -> Calibration:
        return self.about_model.calibration.of(self.text_kind)

    def text(self, tokens: float, shared_as: str | None = None) -> str:
        """Filler of about this many tokens: new each time, or the same for all who share its name."""
        key = shared_as or self.worker_run.new_id("t")
        return prose(key, self.calibration.pieces(tokens), self.text_kind, salt=self.worker_run.salt).lstrip()

    def chat(
        self,
        messages: str | list[dict[str, Any]],
        *,
        kind: str = "chat",
        cancel_after_tokens: float = math.inf,
        cancel_after_s: float = math.inf,
        asked_prompt_tokens: int | None = None,
        api: str | None = None,
        stream: bool | None = None,
        **fields: Any,
    ) -> Answer:
        """Send one request. `messages`, `max_tokens` and `tools` are written as for chat, whatever the API.

        Other `fields` go into its body as they are.
        """
        worker_run, client = self.worker_run, HttpClient.of(self.worker_run)
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        prompt = Prompt(
            model=self.model or worker_run.target.model,
            messages=messages,
            max_tokens=fields.pop("max_tokens", None),
            tools=fields.pop("tools", None),
            stream=worker_run.target.stream if stream is None else stream,
            ignore_eos=fields.pop("ignore_eos", None),
            running_usage=worker_run.target.continuous_usage,
        )
        request = client.encode(api_named(api) if api else client.default_api, prompt, fields)
        reserved = client.reserve() if self.lead_s and self.arrives_s else None
        planned_s = self._await_planned_time()
        record = worker_run.admit(kind, planned_s, self.session_id, self.visitor)
        record.asked_prompt_tokens = asked_prompt_tokens
        if request.api.generates:
            record.asked_output_tokens, record.forced_length = prompt.max_tokens, bool(prompt.ignore_eos)
        awaits_end = worker_run.is_closed_loop or not self.asks_once
        limits = CancelLimits(cancel_after_tokens, cancel_after_s, awaits_end)
        keep_text = self.keeps_replies or worker_run.plan.keep_text
        reply = client.send(request, record, planned_s, limits, reserved, keep_text)
        text = "".join(reply.text or ())
        if worker_run.plan.keep_text:
            record.prompt, record.reply = msgspec.json.encode(messages).decode(), text
        audited = []
        if reply.calls and record.outcome == Outcome.OK:
            tools = request.fields.get("tools")
            audited = list(audited_calls(reply, tools, worker_run.unix_s(0), worker_run.plan.keep_text))
            worker_run.batch.tool_calls += audited
        self._pause_if_failed(record, reply.retry_after)
        return Answer(record, text, list(reply.calls.values()), audited)


class FpgaUser(RecordedUser):
    """A visitor of the FPGA chat server. Like the page, it reconnects 1.5 s after a close."""

    abstract = True
    protocol = ServerProtocol.FPGA
    socket: FpgaSocket | None = None
    _retry_at_s = 0.0

    def keystroke(self, prompt: str) -> None:
        """Send the input so far, without waiting. While disconnected nothing is sent."""
        if self.connect():
            self._send(prompt, "speculation", is_enter=False)

    def enter(self, prompt: str, *, kind: str = "enter") -> Answer | None:
        """Press Enter and wait for the reply. None means a blit: the page already held the completion."""
        if self.socket and self.socket.closed_s is None and self.socket.speculated == prompt:
            if self._await_planned_time() >= self.worker_run.stop_s:
                raise StopUser
            self.socket.blit(prompt, self.session_id, self.visitor)
            return None
        job = self._send(prompt, kind, is_enter=True)
        if self.socket:
            self.socket.wait(job)
        self._pause_if_failed(job.record)
        return Answer(job.record, job.completion, [])

    def connect(self) -> bool:
        """Be connected, if the page would be by now."""
        if (began_s := self._await_planned_time()) >= self.worker_run.stop_s:
            raise StopUser
        is_due = monotonic() >= self._reconnect_at_s()
        try:
            self._connected()
        except OSError as error:
            if is_due:  # the try is recorded, since a visitor who is kept out sends nothing else that could fail
                record = self.worker_run.admit(REFUSED_SOCKET, monotonic(), self.session_id, self.visitor)
                self.worker_run.opened(attempt := Reply(record, began_s))
                self._refused(attempt, error)
            return False
        return True

    def await_reconnect(self) -> None:
        if (left_s := self._reconnect_at_s() - monotonic()) > 0:
            self.think(left_s)

    def leave(self) -> None:
        if self.socket:
            self.socket.leave()
        self.socket = None

    def _reconnect_at_s(self) -> float:
        closed_s = self.socket and self.socket.closed_s
        return max(self._retry_at_s, closed_s + RECONNECT_S if closed_s else 0)

    def _connected(self) -> FpgaSocket:
        if self.socket is None or self.socket.closed_s is not None:
            if monotonic() < self._reconnect_at_s():
                raise ConnectionError("disconnected, and waiting to reconnect")
            try:
                self.socket = FpgaSocket(self.worker_run, self.visitor)
            except OSError:
                self._retry_at_s = monotonic() + RECONNECT_S
                raise
        return self.socket

    def _refused(self, reply: Reply, error: OSError) -> None:
        reply.record.http_status = error.status if isinstance(error, Refused) else None
        reply.close(
            monotonic(),
            Outcome.HTTP_ERROR if reply.record.http_status else Outcome.CONNECT_ERROR,
            describe_failure(error),
        )
        self.worker_run.finished(reply)

    def _send(self, prompt: str, kind: str, is_enter: bool) -> Job:
        planned_s = self._await_planned_time()
        record = self.worker_run.admit(kind, planned_s, self.session_id, self.visitor)
        record.prompt = prompt if self.worker_run.plan.keep_text else None
        if is_enter and self.socket and prompt[:ECHO_CHARS] in self.socket.overdue:
            self.leave()  # or the earlier one's late reply would pass for a quick answer to this
        job = Job(record, monotonic(), prompt, is_enter)
        earlier_socket = self.socket
        self.worker_run.opened(job)
        try:
            socket = self._connected()
        except OSError as error:
            self._refused(job, error)
        except gevent.GreenletExit:
            job.close(monotonic(), Outcome.CANCELLED, Cancellation.OPEN_AT_STOP)
            self.worker_run.finished(job)
            raise
        else:
            record.connect_ms = None if socket is earlier_socket else socket.connect_ms
            socket.send(job, prompt, planned_s)
        return job
