"""One visitor's connection to the FPGA chat server."""

from collections import deque
from collections.abc import Mapping
from time import monotonic

import msgspec
from gevent.event import Event
from websockets.client import ClientProtocol
from websockets.frames import Frame as WireFrame
from websockets.frames import Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from loadgen.swarm.transport import TimedSocket
from loadgen.swarm.worker_run import WorkerRun
from telemetry.records import Blit, Cancellation, Connection, Outcome
from telemetry.units import to_ms
from telemetry.wire.flaws import check_completion
from telemetry.wire.fpga import MAX_FRAME_BYTES, FpgaExchange, Job, parse_frame, stats_sample

_REMEMBERED_ENTERS = 8  # as many as the server queues for one client
_READ_GRACE_S = 0.25  # an answer that came in time may not have been read yet


class Refused(ConnectionError):
    def __init__(self, status: int) -> None:
        super().__init__(f"the WebSocket upgrade got HTTP {status}")
        self.status = status


class FpgaSocket:
    """Raises OSError if it cannot connect. It keeps reading while idle, since a blocked reader stalls the server."""

    def __init__(self, worker_run: WorkerRun, visitor: str) -> None:
        self._worker_run = worker_run
        self._protocol = ClientProtocol(parse_uri(worker_run.target.url), max_size=MAX_FRAME_BYTES)
        self._exchange = FpgaExchange(self._finished, worker_run.target.timeout_s)
        self._changed = Event()
        self._fragments = bytearray()
        self._sequence = 0
        self._leaving = False
        self._connection: Connection | None = None
        self.speculated: str | None = None  # the prompt whose completion the page holds
        # The prompts of Enters that timed out, and may yet be answered.
        self.overdue: deque[str] = deque(maxlen=_REMEMBERED_ENTERS)
        self.closed_s: float | None = None
        self.last_sent_s = began_s = monotonic()
        self._socket = TimedSocket(worker_run.endpoint, worker_run.target.timeout_s, self._on_data, self._on_close)
        try:
            self._shake_hands({"X-Forwarded-For": visitor} | worker_run.headers, began_s + worker_run.target.timeout_s)
        except BaseException:
            self._socket.close()
            raise
        self._connection = worker_run.connected(self, visitor)
        self.connect_ms = to_ms(monotonic() - began_s)

    def send(self, job: Job, prompt: str, planned_s: float) -> None:
        frame = {"type": "enter", "blitted": False} if job.is_enter else {"type": "keystroke"}
        data = self._encode(frame, prompt)
        self._worker_run.sending(job, planned_s)
        self.last_sent_s = job.sent_s
        self._exchange.sent(job)
        self._socket.write(data)

    def blit(self, prompt: str, session_id: str, visitor: str) -> None:
        self.speculated = None
        self._socket.write(self._encode({"type": "enter", "blitted": True}, prompt))
        self._worker_run.batch.blits.append(Blit(self._worker_run.unix_s(monotonic()), session_id, visitor))

    def wait(self, job: Job) -> None:
        while job.record.latency_ms is None:
            self._changed.clear()
            if not self._changed.wait(max(0.001, job.sent_s + self._exchange.timeout_s - monotonic())):
                self._socket.read()  # our own backlog must not pass for the server's silence
                self._exchange.expire(monotonic())

    def leave(self) -> None:
        """Close once nothing is waiting for an answer."""
        self._leaving = True
        if not self._exchange.pending:
            self._close("left")

    def sweep(self, now_s: float) -> None:
        if self._exchange.pending:
            self._exchange.expire(now_s - _READ_GRACE_S)
        if self._leaving:
            self.leave()

    def cut(self) -> None:
        self._exchange.closed(monotonic(), Cancellation.OPEN_AT_STOP, cancelled=True)
        self._close("run ended")

    def _shake_hands(self, headers: dict[str, str], deadline_s: float) -> None:
        request = self._protocol.connect()
        for name, value in headers.items():
            if name in request.headers:
                del request.headers[name]
            request.headers[name] = value
        self._protocol.send_request(request)
        self._socket.write(b"".join(self._protocol.data_to_send()))
        if not self._changed.wait(max(0, deadline_s - monotonic())):
            raise TimeoutError("no answer to the WebSocket upgrade")
        if self.closed_s is not None:
            response = getattr(self._protocol.handshake_exc, "response", None)
            raise Refused(response.status_code) if response else ConnectionError("the WebSocket upgrade failed")

    def _encode(self, frame: Mapping[str, object], prompt: str) -> bytes:
        self._sequence += 1
        self._protocol.send_text(msgspec.json.encode({**frame, "prompt": prompt, "seq": self._sequence}))
        return b"".join(self._protocol.data_to_send())

    def _on_data(self, data: bytes, at_s: float) -> None:
        self._protocol.receive_data(data)
        events = self._protocol.events_received()
        for event in events:
            if not isinstance(event, WireFrame):
                self._changed.set()
            elif event.opcode in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
                self._fragments += event.data
                if event.fin:
                    self._on_message(at_s, piled_up=event is not events[-1])
        if answer := b"".join(self._protocol.data_to_send()):  # pongs, and the answer to a close
            self._socket.write(answer)
        if self._protocol.close_expected() or self._protocol.handshake_exc or self._protocol.parser_exc:
            close = self._protocol.close_rcvd or self._protocol.close_sent
            self._on_close(f"the connection closed ({close.code if close else 1006})", at_s)

    def _on_message(self, at_s: float, piled_up: bool) -> None:
        frame = parse_frame(self._fragments)
        worker_run = self._worker_run
        if worker_run.assignment.index == 0 and worker_run.stats_filter.is_new(frame):  # one worker's copy is enough
            sample = stats_sample(self._fragments, worker_run.unix_s(at_s))
            if sample:
                worker_run.batch.fpga_samples.append(sample)
        self._fragments.clear()
        if frame.type == "speculation":
            self.speculated = frame.prompt
        job = self._exchange.received(frame, at_s)
        if job and job.record.doubt_ms is None:
            job.record.doubt_ms = to_ms(min(self._socket.doubt_s(piled_up), at_s - job.sent_s))
        if job and job.is_enter and frame.type != "stream":
            self.speculated = None

    def _finished(self, job: Job) -> None:
        if self._worker_run.plan.checks_replies:
            check_completion(job.record, job.echo, job.completion)
        if self._worker_run.plan.keep_text:
            job.record.reply = job.completion
        if job.is_enter and job.record.outcome == Outcome.TIMEOUT:
            self.overdue.append(job.echo)
        self._worker_run.finished(job)
        self._changed.set()

    def _on_close(self, error: str | None, at_s: float) -> None:
        why = error or "the connection closed (1006)"
        self._exchange.closed(at_s, why)
        self._close(why)

    def _close(self, why: str) -> None:
        if self.closed_s is not None:
            return
        self.closed_s = monotonic()
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(1000)
            self._socket.write(b"".join(self._protocol.data_to_send()))
        self._socket.close()
        self._changed.set()
        if self._connection:
            self._worker_run.disconnected(self, self._connection, why)
