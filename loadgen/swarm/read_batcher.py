"""One timer for the process, which looks after the streams that need not be read at once.

At each turn it asks epoll which of them have new bytes. That is far cheaper than reading them, and tells when each
token came, to within a turn. A stream is then read once for many tokens. The timer also measures how late the event
loop runs.

After a server's stall, or in a wave of users, hundreds of streams fall due together. They are read a few at a time,
with an extra turn after each few, so that sends and first tokens do not wait behind them all.

The times of a stream's unread arrivals are kept in one flat array, in which descriptor `fd` owns the slots from
`fd * _SLOTS`. The stream falls due when its last allowed slot is filled, or when a round finds that it has waited too
long or gone silent.
"""

import _socket
import functools
import itertools
import math
import select
import socket
from array import array
from collections import deque
from time import monotonic, time
from typing import Protocol

import gevent
from gevent import monkey

from loadgen.read_pacing import BUSY_TOKENS_PER_S, LONGEST_WAIT_S, MOST_ARRIVALS, ROUND_S, TURN_S, Wait
from loadgen.swarm.endpoint import KERNEL_STAMPS, SO_TIMESTAMPNS

_BATCH_ABOVE_SOCKETS = 64  # with fewer, reading at once costs little
_MOST_READS_IN_A_ROW = 12  # each may end a reply, whose user then sends again before the next turn
_SLOTS = MOST_ARRIVALS + 1  # one more may come while a stream waits in the backlog
_UNINTERRUPTED_S = 2e-5  # readings of the clock that are further apart than this had something run between them


class Stream(Protocol):
    is_urgent: bool

    def read(self) -> None: ...
    def read_immediately(self) -> None: ...


class ReadBatcher:
    def __init__(self) -> None:
        self.sockets = 0
        self.is_busy = False
        self.worst_lag_s = 0.0
        self.stamp_votes = 0  # above zero if most first tokens were timed by the kernel
        self.wall_offset_s = time() - monotonic()
        self.polled_s = self.polled_before_s = monotonic()
        self.coarseness_s = TURN_S  # the longest of the turns over which a stream may now be waiting
        self._longest_turns_s = deque([TURN_S], maxlen=math.ceil(LONGEST_WAIT_S / ROUND_S) + 1)  # in each round
        self._batched: dict[int, Stream] = {}
        # Each descriptor has its own slots. Flat arrays spare the loop several cache misses for each token.
        self._arrivals_s, self._next_slot, self._last_slot = array("d"), array("i"), array("i")
        # For each stream: when its wait began, when that must end, and how long a gap counts as a silence.
        self._deferred: dict[int, tuple[float, float, float]] = {}
        self._backlog: deque[int] = deque()  # streams that have had all the arrivals that their wait allows
        self._overdue: deque[int] = deque()  # streams that have waited too long, or have fallen silent
        self._round_due_s = 0.0
        self._lag_s, self._due_s = 0.0, math.inf
        self._timer = gevent.get_hub().loop.timer(TURN_S, TURN_S)
        self._extra_turn = gevent.get_hub().loop.timer(0)
        if KERNEL_STAMPS:
            self._epoll = monkey.get_original("select", "epoll")()
            # The kernel takes a moment to start stamping, and stops when no socket asks.
            self._keeps_stamps_on = _socket.socket()
            self._keeps_stamps_on.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)

    def start(self) -> None:
        self._lag_s, self._due_s, self.polled_s, self.is_busy = 0.0, math.inf, monotonic(), False
        self._timer.again(self._on_timer)

    def stop(self) -> None:
        self._timer.stop()
        self._extra_turn.stop()

    def observe(self, tokens_per_s: float) -> None:
        """A busy worker stays busy down to half the rate, so that one near the threshold does not keep switching."""
        self.is_busy = tokens_per_s > (BUSY_TOKENS_PER_S / 2 if self.is_busy else BUSY_TOKENS_PER_S)

    @property
    def is_worth_using(self) -> bool:
        return self.is_busy or self.sockets > _BATCH_ABOVE_SOCKETS

    def lag_s(self) -> float:
        """About how long the loop has just been kept from its sockets."""
        return max(self._lag_s, monotonic() - self._due_s)

    def add(self, fd: int, stream: Stream) -> None:
        if (missing := fd + 1 - len(self._next_slot)) > 0:
            self._arrivals_s.extend(itertools.repeat(0, missing * _SLOTS))
            for slots in (self._next_slot, self._last_slot):
                slots.extend(itertools.repeat(0, missing))
        self._epoll.register(fd, select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLET)
        self._batched[fd] = stream
        self._next_slot[fd] = self._last_slot[fd] = fd * _SLOTS

    def remove(self, fd: int) -> None:
        self._epoll.unregister(fd)
        del self._batched[fd]
        self._deferred.pop(fd, None)

    def defer(self, fd: int, wait: Wait) -> None:
        """Without this, a stream is read at the turn after any bytes come."""
        self._last_slot[fd] = self._next_slot[fd] + wait.arrivals - 1
        self._deferred[fd] = self.polled_s, self.polled_s + wait.seconds - ROUND_S, wait.silent_s

    def take_arrivals_s(self, fd: int) -> list[float]:
        """About when its unread bytes came. The stream is about to be read."""
        first, end = fd * _SLOTS, self._next_slot[fd]
        self._next_slot[fd] = self._last_slot[fd] = first
        self._deferred.pop(fd, None)
        return self._arrivals_s[first:end].tolist()

    def _on_timer(self) -> None:
        before_s, wall_s, now_s = monotonic(), time(), monotonic()
        if now_s - before_s < _UNINTERRUPTED_S:  # else the two clocks were read at different moments
            self.wall_offset_s = wall_s - now_s
        self._lag_s = max(0.0, now_s - self._due_s)
        self.worst_lag_s = max(self.worst_lag_s, self._lag_s)
        self._due_s = now_s + TURN_S
        self._take_turn()

    def _take_turn(self) -> None:
        """An extra turn is never late, so it must not replace the lag that the timer has just measured."""
        now_s = monotonic()
        self.polled_before_s, self.polled_s = self.polled_s, now_s
        turn_s = now_s - self.polled_before_s
        self.coarseness_s = max(self.coarseness_s, turn_s)
        self._longest_turns_s[-1] = max(self._longest_turns_s[-1], turn_s)
        if self._batched:
            self._note_arrivals(now_s - turn_s / 2)
        if now_s >= self._round_due_s:
            self._begin_round(now_s)
        self._read_some()

    def _read_some(self) -> None:
        backlog, overdue = self._backlog, self._overdue
        for _ in range(min(len(backlog) + len(overdue), _MOST_READS_IN_A_ROW)):
            if backlog:
                fd = backlog.popleft()
                is_unread = fd in self._batched and self._next_slot[fd] > self._last_slot[fd]
            else:
                fd = overdue.popleft()
                is_unread = fd in self._deferred
            if is_unread:
                self._batched[fd].read()
        if backlog or overdue:
            self._extra_turn.stop()
            self._extra_turn.start(self._take_turn)

    def _begin_round(self, now_s: float) -> None:
        """Finds the streams that would have waited too long by the next round, or have fallen silent."""
        self._round_due_s = now_s + ROUND_S - TURN_S / 2
        self.coarseness_s = max(self._longest_turns_s)
        self._longest_turns_s.append(TURN_S)
        arrivals_s, next_slot = self._arrivals_s, self._next_slot
        overdue = self._overdue = deque()
        for fd, (since_s, due_s, silent_s) in self._deferred.items():
            slot = next_slot[fd]
            heard_s = arrivals_s[slot - 1] if slot > fd * _SLOTS else since_s
            if due_s <= now_s or now_s - silent_s > heard_s:
                overdue.append(fd)

    def _note_arrivals(self, at_s: float) -> None:
        """This loop runs once for every token."""
        arrivals_s, next_slot, last_slot, only_data = self._arrivals_s, self._next_slot, self._last_slot, select.EPOLLIN
        for fd, events in self._epoll.poll(0, len(self._batched)):
            slot = next_slot[fd]
            arrivals_s[slot] = at_s
            next_slot[fd] = slot + 1
            if slot >= last_slot[fd] or events != only_data:
                stream = self._batched[fd]
                if events != only_data:  # a close or an error, of which epoll tells only once
                    stream.read()
                    stream.read_immediately()
                elif stream.is_urgent or slot > last_slot[fd]:
                    stream.read()
                else:
                    self._backlog.append(fd)


@functools.cache
def read_batcher() -> ReadBatcher:
    return ReadBatcher()
