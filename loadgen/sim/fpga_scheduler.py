"""The FPGA server's rules for what runs next. Pure: the caller gives the time."""

import heapq
from collections import deque
from dataclasses import dataclass, field

DEBOUNCE_S, TICK_S, BATCH, ENTER_QUEUE = 0.02, 0.01, 16, 8


@dataclass(frozen=True)
class Work:
    client: str
    prompt: str
    is_enter: bool
    ready_s: float


@dataclass
class _Waiting:
    keystroke: Work | None = None
    enters: deque[Work] = field(default_factory=lambda: deque(maxlen=ENTER_QUEUE))

    def head(self) -> Work | None:
        return self.enters[0] if self.enters else self.keystroke


class Scheduler:
    def __init__(self) -> None:
        self._waiting: dict[str, _Waiting] = {}
        self.dropped = 0

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def keystroke(self, client: str, prompt: str, now_s: float) -> None:
        waiting = self._waiting.setdefault(client, _Waiting())
        self.dropped += waiting.keystroke is not None
        waiting.keystroke = Work(client, prompt, False, now_s + DEBOUNCE_S)

    def enter(self, client: str, prompt: str, now_s: float) -> None:
        waiting = self._waiting.setdefault(client, _Waiting())
        self.dropped += (waiting.keystroke is not None) + (len(waiting.enters) == ENTER_QUEUE)
        waiting.keystroke = None
        waiting.enters.append(Work(client, prompt, True, now_s))

    def forget(self, client: str) -> None:
        self._waiting.pop(client, None)

    def take_batch(self, now_s: float) -> list[Work]:
        """One job from each ready client, earliest first."""
        batch = heapq.nsmallest(BATCH, self._ready(now_s), key=lambda work: work.ready_s)
        for work in batch:
            waiting = self._waiting[work.client]
            if work.is_enter:
                waiting.enters.popleft()
            else:
                waiting.keystroke = None
            if waiting.head() is None:
                del self._waiting[work.client]
        return batch

    def queue_depth(self, now_s: float) -> int:
        behind = sum(max(0, len(waiting.enters) - 1) for waiting in self._waiting.values())
        return max(0, len(self._ready(now_s)) - BATCH) + behind

    def _ready(self, now_s: float) -> list[Work]:
        return [work for waiting in self._waiting.values() if (work := waiting.head()) and work.ready_s <= now_s]
