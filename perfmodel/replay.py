"""Sends a workload through modelled servers, in virtual time.

A session's next turn follows the end of its last by a pause, so a slower server makes a session longer, as it would.

This is a discrete-event loop. A heap holds what clients will do, and each replica has a time at which its work ends.
The earliest of those happens next, and clients go first in a tie, so that a step can take in all that has arrived.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from perfmodel.cost import Cost
from perfmodel.routing import Router
from perfmodel.scheduler import SCHEDULERS
from perfmodel.scheduler.base import Job, JobState, Scheduler
from perfmodel.settings import Settings
from perfmodel.work import Ask, Session, SpeedChange, Workload
from telemetry.errors import BadInput

_FAILURE_PAUSE_S = 0.1  # without it, time would stand still for a user whose every request is refused


@dataclass
class Replayed:
    """Its times are the servers' own. A client sees each reply `request_s` later."""

    jobs: list[Job]  # in the order sent
    schedulers: list[Scheduler]
    request_s: float
    stopped_s: float  # no request was sent after this


@dataclass(slots=True, eq=False)
class _Conversation:
    """A session, or one of its subagents, as far as it has got."""

    asks: Sequence[Ask]
    name: str  # as a real run's session id ends, so that the two can be paired
    visitor: str
    copy: int
    until_s: float | None = None  # of a closed load's user, who then takes the next session
    parent: "_Conversation | None" = None
    turn: int = 0
    last: Job | None = None
    subagents: "list[_Conversation]" = field(default_factory=list)
    is_awaiting_subagent: bool = False
    is_done: bool = False


def replay(workload: Workload, settings: Settings, cost: Cost) -> Replayed:
    return _Replay(workload, settings, cost).run()


class _Replay:
    def __init__(self, workload: Workload, settings: Settings, cost: Cost) -> None:
        self._workload, self._sessions = workload, iter(workload.sessions)
        self._cost, self._request_s, self._shares_prefixes = cost, cost.request_s, settings.prefix_cache
        self._schedulers = [SCHEDULERS[settings.server](settings, cost) for _ in range(settings.replicas)]
        self._free_s = [math.inf] * settings.replicas  # when each one's work ends
        self._router = Router(settings.routing, settings.replicas)
        self._due: list[tuple[float, int, Callable[[Any, float], None], object]] = []
        self._order, self._numbers = itertools.count(), itertools.count()
        self._jobs: list[Job] = []
        self._conversations: dict[Job, _Conversation] = {}  # of each open request

    def run(self) -> Replayed:
        for change in self._workload.speeds:
            self._schedule(change.at_s, self._change_speed, change)
        for number, (from_s, until_s) in enumerate(self._workload.shifts_s):
            self._next_session(from_s, f"u{number}", until_s)
        if not self._workload.shifts_s:
            self._next_arrival()
        due, free_s, schedulers = self._due, self._free_s, self._schedulers
        while True:
            now_s = min(free_s)
            if due and due[0][0] <= now_s:
                now_s, _, act, subject = heapq.heappop(due)
                act(subject, now_s)
            elif now_s < math.inf:
                replica = free_s.index(now_s)
                for job in schedulers[replica].end():
                    self._ended(job, now_s)
                free_s[replica] = schedulers[replica].begin(now_s)
            else:
                last_sent_s = self._jobs[-1].sent_s if self._jobs else 0
                is_timed = len(self._jobs) < self._workload.requests and self._workload.duration_s < math.inf
                stopped_s = self._workload.duration_s if is_timed else last_sent_s
                return Replayed(self._jobs, schedulers, self._request_s, stopped_s)

    def _schedule(self, at_s: float, act: Callable[[Any, float], None], subject: object) -> None:
        heapq.heappush(self._due, (at_s, next(self._order), act, subject))

    def _change_speed(self, change: SpeedChange, now_s: float) -> None:
        self._wake(change.replica, now_s)
        self._schedulers[change.replica].cost = self._cost.scaled(change.times_slower, change.times_slower)

    def _is_over(self, now_s: float) -> bool:
        return now_s >= self._workload.duration_s or len(self._jobs) >= self._workload.requests

    def _next_arrival(self) -> None:
        if (session := next(self._sessions, None)) and not self._is_over(session.at_s):
            self._schedule(session.at_s, self._arrive, session)

    def _arrive(self, session: Session, now_s: float) -> None:
        name = f"t{next(self._numbers)}-1"
        conversation = _Conversation(session.asks, name, session.visitor or name, session.copy)
        if session.asks[0].pause_s:
            self._advance(conversation, now_s)
        else:
            self._send(conversation, now_s)
        self._next_arrival()

    def _next_session(self, now_s: float, visitor: str, until_s: float) -> None:
        if now_s < until_s and (session := next(self._sessions, None)):
            self._advance(
                _Conversation(session.asks, f"{visitor}-{next(self._numbers)}", visitor, session.copy, until_s), now_s
            )

    def _advance(self, conversation: _Conversation, now_s: float) -> None:
        """Schedules the next turn, or ends the conversation, once the subagents that it waits for are done."""
        ask = conversation.asks[conversation.turn] if conversation.turn < len(conversation.asks) else None
        if conversation.subagents:
            awaited = [conversation.subagents[number] for number in ask.awaits] if ask else conversation.subagents
            conversation.is_awaiting_subagent = not all(subagent.is_done for subagent in awaited)
            if conversation.is_awaiting_subagent:
                return
        if ask:
            self._schedule(now_s + ask.pause_s, self._send, conversation)
            return
        conversation.is_done = True
        if conversation.parent and conversation.parent.is_awaiting_subagent:
            self._advance(conversation.parent, now_s)
        elif conversation.until_s is not None:
            self._next_session(now_s, conversation.visitor, conversation.until_s)

    def _send(self, conversation: _Conversation, now_s: float) -> None:
        if self._is_over(now_s) or (conversation.until_s is not None and now_s >= conversation.until_s):
            return
        ask, conversation.turn = conversation.asks[conversation.turn], conversation.turn + 1
        if not ask.output_tokens or (
            ask.is_blit_if_answered and conversation.last and conversation.last.state is JobState.SERVED
        ):
            self._end_turn(ask, conversation, now_s)
            return
        prefix = ask.prefix
        if not (prefix and self._shares_prefixes):
            # It shares nothing, so it gets a key that no other job has.
            prefix = ((-2 - len(self._jobs), ask.prompt_tokens),)
        elif conversation.copy:
            prefix = [(key + conversation.copy, tokens) for key, tokens in prefix]
        replica = self._router.pick(conversation.visitor) if ask.replica is None else ask.replica
        job = conversation.last = Job(ask, now_s, conversation.visitor, prefix, conversation.name, replica)
        self._jobs.append(job)
        if len(self._jobs) > self._workload.most_requests:
            raise BadInput(
                f"That traffic has over {self._workload.most_requests:,} requests, which is the limit. Shorten it."
            )
        self._router.connections[replica] += 1
        if ask.is_keystroke:
            self._advance(conversation, now_s)
        else:
            self._conversations[job] = conversation
        self._schedulers[replica].add(job)
        if job.state is JobState.REFUSED:
            self._ended(job, now_s + _FAILURE_PAUSE_S)
            return
        if ask.patience_s is not None:
            self._schedule(now_s + ask.patience_s, self._give_up, job)
        self._wake(replica, now_s)

    def _give_up(self, job: Job, now_s: float) -> None:
        if job.state is JobState.OPEN:
            self._wake(job.replica, now_s)
            self._schedulers[job.replica].remove(job)
            job.state, job.ended_s = JobState.ABANDONED, now_s
            self._ended(job, now_s)

    def _wake(self, replica: int, now_s: float) -> None:
        """An idle server begins once all that is due at this instant has come."""
        is_idle = self._free_s[replica] in (math.inf, now_s)
        self._free_s[replica] = now_s if is_idle else self._schedulers[replica].interrupt(now_s)

    def _ended(self, job: Job, now_s: float) -> None:
        self._router.connections[job.replica] -= 1
        if job.ask.is_abandoned and job.state is JobState.SERVED:
            job.state = JobState.ABANDONED
        if conversation := self._conversations.pop(job, None):
            self._end_turn(job.ask, conversation, now_s + self._request_s)

    def _end_turn(self, ask: Ask, conversation: _Conversation, now_s: float) -> None:
        for asks in ask.subagents:
            name = f"{conversation.name}.{len(conversation.subagents)}"
            conversation.subagents.append(
                _Conversation(asks, name, conversation.visitor, conversation.copy, parent=conversation)
            )
            self._advance(conversation.subagents[-1], now_s)
        self._advance(conversation, now_s)
