"""Replaying a trace that the master hands out a page at a time, so that a worker needs no copy of it."""

import contextlib
import math
import zlib
from collections import deque
from time import monotonic
from typing import ClassVar

import gevent
import msgspec
from gevent.lock import Semaphore
from locust import task
from locust.exception import StopUser

from loadgen.swarm.behaviours import SizedUser
from loadgen.swarm.users import YIELD_S, Answer, FpgaUser, RecordedUser
from loadgen.swarm.worker_run import WorkerRun
from loadgen.traffic import prose
from loadgen.traffic.sessions import Turn
from loadgen.traffic.traces import TraceRow
from telemetry.records import LoadModel, ServerProtocol
from telemetry.wire.api import Message
from telemetry.wire.apis import api_named
from telemetry.wire.fpga import ECHO_CHARS

AHEAD_ROWS = 10_000  # a worker asks for more of the trace while it holds fewer
VISITOR_IDLE_S = 60.0  # on the trace's clock. A replayed visitor who is idle for this long closes their connection
_BLOCKS_PER_TURN = 32  # other users then get a turn, so that building a long prompt delays no send
_decode = msgspec.json.Decoder(TraceRow).decode
_PAGE_POLL_S = 0.005
_TURN_TEMPLATE_TOKENS = 10  # about what a chat template puts around a reply


class TraceFeed:
    """This worker's share of the rows. A visitor's rows all go to one worker."""

    def __init__(self, worker_run: WorkerRun) -> None:
        assert worker_run.plan.trace
        self.span, self._assignment = worker_run.plan.trace, worker_run.assignment
        self.visitors: dict[str, FpgaReplayUser] = {}
        self._by_visitor = (
            worker_run.target.protocol == ServerProtocol.FPGA and worker_run.plan.model == LoadModel.TRACE
        )
        self._lines: deque[bytes] = deque()
        self._offset: int | None = 0
        self._partial = b""
        self._taken = 0

    def wanted_offset(self) -> int | None:
        return self._offset if len(self._lines) < AHEAD_ROWS else None

    def add_page(self, offset: int, page: bytes) -> None:
        if offset != self._offset:  # the answer to an earlier poll, which we already have
            return
        *lines, self._partial = (self._partial + page).split(b"\n")
        self._lines += lines
        if page:
            self._offset = offset + len(page)
        else:  # the end of the file
            self._offset = 0 if self.span.loop else None

    def take(self) -> tuple[int, TraceRow] | None:
        """The next row and its number, counted across passes. None at the end."""
        while self._lines or self._offset is not None:
            if not self._lines:
                gevent.sleep(_PAGE_POLL_S)
                continue
            line, number = self._lines.popleft(), self._taken
            self._taken += 1
            visitor = _decode(line).visitor if self._by_visitor else None
            shard = zlib.crc32(visitor.encode()) if visitor else number
            if shard % self._assignment.workers == self._assignment.index:
                row = _decode(line)
                earlier_passes = number // self.span.rows
                row.at_s = (row.at_s + earlier_passes * self.span.duration_s) / self.span.speed
                return number, row
        return None


class Replaying(RecordedUser):
    abstract = True
    feed: ClassVar[TraceFeed]
    given: tuple[int, TraceRow] | None = None  # its row, if the driver started it on the trace's clock

    def next_row(self) -> tuple[int, TraceRow]:
        self.new_session()
        if (given := self.given or self.feed.take()) is None:
            self.worker_run.out_of_work = True  # the others finish their conversations first
            raise StopUser
        self.visitor = given[1].visitor or self.visitor
        return given


class ReplayUser(SizedUser, Replaying):
    lead_s = 0.25

    @task
    def replay(self) -> None:
        number, row = self.next_row()
        # A second pass, or a copy, must not find the first one's prompts in the cache.
        salt = f"{self.worker_run.salt}.{number // self.feed.span.rows}.{row.copy}"
        if row.session:
            return self.take_turns(row.session, salt)
        if row.turns:
            return self._converse(row, salt)
        calibration = self.about_model.calibration
        pieces = calibration.prompt_pieces(row.prompt_tokens)
        parts = [] if row.block_ids else [prose.prose(self.session_id, pieces)]
        if row.block_ids:
            for part in prose.blocks(salt, row.block_ids, row.block_tokens / calibration.tokens_per_piece, pieces):
                parts.append(part)
                if len(parts) % _BLOCKS_PER_TURN == 0:
                    gevent.sleep(YIELD_S)
        return self.ask_sized("".join(parts), pieces, row.prompt_tokens, row.output_tokens, kind=row.kind)

    def _converse(self, row: TraceRow, salt: str) -> None:
        self.keeps_replies = True
        messages: list[Message] = []
        for said, output_tokens in row.turns:
            messages.append({"role": "user", "content": said if messages else f"[{salt}] {said}"})
            answer = self.chat(messages, kind=row.kind, max_tokens=output_tokens, ignore_eos=True)
            if not answer.ok:
                return
            messages.append(answer.as_turn)

    def take_turns(self, turns: list[Turn], salt: str) -> None:
        """Each follows the last by its pause, so a slower server makes the session longer, as it would have then."""
        echoed = {part.text for turn in turns for part in turn.parts if part.is_reply}
        replies: dict[int, tuple[int, Message]] = {}
        subagents: list[gevent.Greenlet] = []
        for turn in turns:
            gevent.joinall([subagents[number] for number in turn.awaits])
            if turn.pause_s:
                due_s = monotonic() + turn.pause_s / self.feed.span.speed
                self.think(due_s - self.lead_s - monotonic())
                self.arrives_s = due_s
            self.keeps_replies = turn.number in echoed
            self.model = self.worker_run.target.replayed_as.get(turn.model or "")
            answer = self._ask(turn, self._messages(turn, salt, replies))
            if self.keeps_replies and answer.ok:
                replies[turn.number] = turn.output_tokens, answer.as_turn
            for own in turn.subagents:
                subagents.append(self._start_subagent(own, salt, len(subagents)))
        gevent.joinall(subagents)

    def _messages(self, turn: Turn, salt: str, replies: dict[int, tuple[int, Message]]) -> list[Message]:
        """A turn's prompt as filler, with the model's own earlier `replies` wherever it repeats one whole."""
        calibration = self.about_model.calibration
        messages: list[Message] = []
        texts: list[str] = []
        tokens = pieces = 0
        for number, part in enumerate(turn.parts, 1):
            tokens += part.tokens
            whole_tokens, reply = replies.get(part.text, (0, None))
            if part.is_reply and reply and part.tokens == whole_tokens and number < len(turn.parts):
                messages += [{"role": "user", "content": "".join(texts).lstrip()}, reply]
                texts, pieces = [], calibration.prompt_pieces(tokens + _TURN_TEMPLATE_TOKENS)
                continue
            added = max(0 if texts else 1, calibration.prompt_pieces(tokens) - pieces)
            texts.append(prose.prose(f"{part.text}/{part.is_reply}", added, salt=salt))
            pieces += added
            if number % _BLOCKS_PER_TURN == 0:
                gevent.sleep(YIELD_S)
        return [*messages, {"role": "user", "content": "".join(texts).lstrip()}]

    def _ask(self, turn: Turn, messages: list[Message]) -> Answer:
        """--api and --no-stream come before what was recorded, for any request that generates."""
        target = self.worker_run.target
        is_replaced = target.api_name and turn.api and api_named(turn.api).generates
        answer = self.chat(
            messages,
            kind=turn.kind,
            api=None if is_replaced else turn.api,
            stream=turn.stream and target.stream,
            asked_prompt_tokens=turn.prompt_tokens,
            max_tokens=turn.output_tokens,
            ignore_eos=True,
            cancel_after_tokens=turn.cancel_after_tokens or math.inf,
            cancel_after_s=turn.cancel_after_s or math.inf,
        )
        tokens = answer.counted_prompt_tokens
        if len(messages) == 1 and tokens and (not turn.api or api_named(turn.api).generates):
            self.about_model.calibration.observe(prose.count_pieces(messages[0]["content"]), tokens, "usage")
        return answer

    def _start_subagent(self, turns: list[Turn], salt: str, number: int) -> gevent.Greenlet:
        user = type(self)(self.environment)
        user.leader, user.visitor, user.session_id = self.leader, self.visitor, f"{self.session_id}.{number}"

        def work() -> None:
            with contextlib.suppress(StopUser):
                user.take_turns(turns, salt)

        assert self.environment.runner
        return self.environment.runner.user_greenlets.spawn(work)


class FpgaReplayUser(FpgaUser, Replaying):
    """A recorded visitor keeps one connection, so that the server debounces their keystrokes as it did then."""

    _send_lock: Semaphore | None = None  # held during a send, so that a visitor's rows go out one at a time

    @task
    def replay(self) -> None:
        _, row = self.next_row()
        if row.turns:
            first_said, _ = row.turns[0]
            text = first_said[:ECHO_CHARS]
        else:
            text = prose.phrase(self.session_id, min(row.prompt_tokens or 1, ECHO_CHARS))
        if not (row.visitor and self.given):
            self.await_reconnect()
            self.enter(text, kind=row.kind)
            return
        planned_s = self._await_planned_time()
        page = self.feed.visitors.get(row.visitor)
        if page is None:
            page = self.feed.visitors[row.visitor] = type(self)(self.environment)
            page.visitor, page.session_id, page._send_lock = self.visitor, self.session_id, Semaphore()
            gevent.spawn(page._leave_when_idle)
        assert page._send_lock
        with page._send_lock:
            page.arrives_s = planned_s
            page._send(text, row.kind, is_enter=row.kind != "speculation")

    def _leave_when_idle(self) -> None:
        assert self._send_lock
        idle_s = max(1.0, VISITOR_IDLE_S / self.feed.span.speed)
        gevent.sleep(idle_s)
        while self._send_lock.locked() or (self.socket and monotonic() - self.socket.last_sent_s < idle_s):
            gevent.sleep(idle_s / 4)
        del self.feed.visitors[self.visitor]
        self.leave()


def replay_class(feed: TraceFeed, protocol: ServerProtocol) -> type[RecordedUser]:
    base = FpgaReplayUser if protocol == ServerProtocol.FPGA else ReplayUser
    return type(base.__name__, (base,), {"feed": feed})
