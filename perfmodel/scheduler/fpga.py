"""The FPGA server's scheduler. At each tick that finds the board free, it runs one job of each ready visitor in turn.

A keystroke waits out a debounce, and the visitor's next one replaces it. An Enter skips the debounce, and queues.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from perfmodel.cost import Cost
from perfmodel.scheduler.base import Job, JobState, Scheduler, Steps
from perfmodel.settings import DEFAULTS, Server, Settings

T = TypeVar("T")
DEBOUNCE_S = 0.02  # a keystroke waits this long, in case the visitor types another
TICK_S = 0.01  # the server looks for ready work this often
ENTER_QUEUE = 8  # the most Enters that wait for one visitor. Another drops the oldest
BATCH = DEFAULTS[Server.FPGA].max_seqs
_ROUNDING_TICKS = 1e-6


@dataclass(eq=False)
class Work(Generic[T]):
    client: str
    prompt: T
    is_enter: bool
    ready_s: float


@dataclass
class _Waiting(Generic[T]):
    keystroke: Work[T] | None = None
    enters: deque[Work[T]] = field(default_factory=deque)

    def head(self) -> Work[T] | None:
        return self.enters[0] if self.enters else self.keystroke


class VisitorQueue(Generic[T]):
    """What waits for the board. A prompt is its text in the simulator, and a job in a prediction."""

    def __init__(self, batch: int = BATCH) -> None:
        self._batch, self._order = batch, itertools.count()
        self._waiting: dict[str, _Waiting[T]] = {}
        self._heads: list[tuple[float, int, Work[T]]] = []  # by readiness, with some that have since been replaced
        self.dropped = 0

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    @property
    def next_ready_s(self) -> float:
        while self._heads and not self._is_head(self._heads[0][2]):
            heapq.heappop(self._heads)
        return self._heads[0][0] if self._heads else math.inf

    def keystroke(self, client: str, prompt: T, now_s: float) -> list[T]:
        """Returns what it replaces."""
        waiting = self._waiting.setdefault(client, _Waiting())
        dropped = [waiting.keystroke.prompt] if waiting.keystroke else []
        waiting.keystroke = Work(client, prompt, False, now_s + DEBOUNCE_S)
        return self._changed(waiting, dropped)

    def enter(self, client: str, prompt: T, now_s: float) -> list[T]:
        """Returns what it replaces."""
        waiting = self._waiting.setdefault(client, _Waiting())
        dropped = [waiting.keystroke.prompt] if waiting.keystroke else []
        if len(waiting.enters) == ENTER_QUEUE:
            dropped.append(waiting.enters.popleft().prompt)
        waiting.keystroke = None
        waiting.enters.append(Work(client, prompt, True, now_s))
        return self._changed(waiting, dropped)

    def forget(self, client: str) -> None:
        self._waiting.pop(client, None)

    def take_batch(self, now_s: float) -> list[Work[T]]:
        """One job from each ready client, earliest first."""
        batch: dict[str, Work[T]] = {}
        while len(batch) < self._batch and self.next_ready_s <= now_s:
            work = heapq.heappop(self._heads)[2]
            batch[work.client] = work
        for client, work in batch.items():
            waiting = self._waiting[client]
            if work.is_enter:
                waiting.enters.popleft()
            else:
                waiting.keystroke = None
            if waiting.head():
                self._changed(waiting, [])
            else:
                del self._waiting[client]
        return list(batch.values())

    def queue_depth(self, now_s: float) -> int:
        ready = sum(work.ready_s <= now_s for waiting in self._waiting.values() if (work := waiting.head()))
        behind = sum(max(0, len(waiting.enters) - 1) for waiting in self._waiting.values())
        return max(0, ready - self._batch) + behind

    def _is_head(self, work: Work[T]) -> bool:
        return work.client in self._waiting and self._waiting[work.client].head() is work

    def _changed(self, waiting: _Waiting[T], dropped: list[T]) -> list[T]:
        if head := waiting.head():
            heapq.heappush(self._heads, (head.ready_s, next(self._order), head))
        self.dropped += len(dropped)
        return dropped


class FpgaScheduler(Scheduler):
    """The board runs a batch's jobs one after another. Each is a step, with a decoder for each of its characters."""

    def __init__(self, settings: Settings, cost: Cost) -> None:
        super().__init__(settings, cost)
        self._queue: VisitorQueue[Job] = VisitorQueue(settings.max_seqs)
        self._batch: list[Job] = []
        self._dropped: list[Job] = []
        self._end_s = math.inf

    def add(self, job: Job) -> None:
        take = self._queue.keystroke if job.ask.is_keystroke else self._queue.enter
        for dropped in take(job.visitor, job, job.sent_s):
            dropped.state, dropped.ended_s = JobState.SUPERSEDED, job.sent_s
            self._dropped.append(dropped)

    def remove(self, job: Job) -> None:
        """The page has no way to take a request back."""

    def begin(self, now_s: float) -> float:
        if self._queue.is_idle:
            return math.inf
        tick_s = TICK_S * math.ceil(max(now_s, self._queue.next_ready_s) / TICK_S - _ROUNDING_TICKS)
        if tick_s > now_s + TICK_S * _ROUNDING_TICKS:
            self._end_s = tick_s
            return tick_s
        self._batch = [work.prompt for work in self._queue.take_batch(max(now_s, self._queue.next_ready_s))]
        chars = sum(job.ask.output_tokens for job in self._batch) / len(self._batch)
        self._end_s = now_s + len(self._batch) * self.cost.of_step_s(1, 0, chars, 0, 0)
        self.history.append(Steps(now_s, self._end_s, len(self._batch), 1, 0, chars, 0, 0))
        self.most_running = max(self.most_running, len(self._batch))
        for job in self._batch:
            job.is_lumped = len(self._batch) > 1 or job.ask.is_keystroke
            job.admitted_s = now_s
            job.first_s = self._end_s if job.is_lumped else now_s + (self._end_s - now_s) / chars
        return self._end_s

    def interrupt(self, now_s: float) -> float:
        """While the board only waits for a debounce, an Enter may be ready sooner."""
        return self._end_s if self._batch else now_s

    def end(self) -> Sequence[Job]:
        served = [job for job in self._batch if job.state is JobState.OPEN]
        for job in served:
            job.state, job.ended_s, job.generated = JobState.SERVED, self._end_s, job.ask.output_tokens
        ended, self._batch, self._dropped = served + self._dropped, [], []
        return ended
