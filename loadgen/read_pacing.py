"""How long a stream that is past its first token may go unread.

The kernel stamps only the newest bytes of a read. So the first token and the last need reads of their own, and a
closed-loop user must learn promptly that its reply has ended. Between them a busy worker can leave the bytes to wait.
"""

import math
from collections import deque
from typing import NamedTuple

from telemetry.records import Outcome, Request
from telemetry.wire.http_reply import HttpReply

TURN_S = 0.006
MOST_ARRIVALS = 32
# Work that can wait is done in rounds. After a sleep the CPU's caches are cold, so the first job costs the most.
ROUND_S = 0.048
BUSY_TOKENS_PER_S = 5000
LONGEST_WAIT_S = 0.4  # so that a stall of half a second always has a read in it, which times it exactly

_SILENT_S = 0.05
_LATE_SHARE = 0.01  # of its time so far, by which a reply that might end at any token may be read late
_BRIEF_REPLY_S = 0.5  # in a shorter one, even half a turn's delay shows in a closed loop's throughput
_WAIT_OVER_AGE = 4  # a young stream's pace is not yet known
# Unread bytes must stay well within a socket's buffer, or the server would have to wait for us.
_MOST_UNREAD_BYTES, _PACKET_OVERHEAD_BYTES = 40 << 10, 1 << 10
_REMEMBERED_REPLIES, _FEWEST_REPLIES = 400, 100
_HURRIED_S, _MOST_HURRIED_SHARE = 2 * TURN_S, 0.005


class Wait(NamedTuple):
    """The stream is read at whichever comes first. An arrival is a turn in which it got bytes."""

    seconds: float
    arrivals: int = MOST_ARRIVALS


AT_ONCE, ONE_TURN = Wait(0, 0), Wait(math.inf, 1)


class RecentReplies:
    """What the latest replies of one kind say of the next.

    What was asked for does not settle its length: a chunk may hold several tokens, and a server may stop when it likes.
    """

    def __init__(self) -> None:
        self._chunks_per_asked: deque[float] = deque(maxlen=_REMEMBERED_REPLIES)
        self._fewest_per_asked = 1.0
        self._were_hurried: deque[bool] = deque(maxlen=_REMEMBERED_REPLIES)
        self._hurried = 0

    def observe_second_chunk(self, after_first_s: float) -> None:
        if len(self._were_hurried) == _REMEMBERED_REPLIES:
            self._hurried -= self._were_hurried[0]
        self._were_hurried.append(after_first_s < _HURRIED_S)
        self._hurried += self._were_hurried[-1]

    def observe_end(self, record: Request) -> None:
        if record.outcome is Outcome.OK and record.chunks:
            seen, per_asked = self._chunks_per_asked, record.chunks / (record.asked_output_tokens or 1)
            may_have_changed = not seen or per_asked < self._fewest_per_asked or seen[0] < per_asked
            seen.append(per_asked)
            if may_have_changed:
                self._fewest_per_asked = min(seen)

    @property
    def are_unhurried(self) -> bool:
        """Whether a first token can wait a turn, with no second one coming to take its stamp."""
        seen = len(self._were_hurried)
        return seen >= _FEWEST_REPLIES and self._hurried <= seen * _MOST_HURRIED_SHARE

    def fewest_chunks(self, record: Request) -> int:
        if not record.forced_length and len(self._chunks_per_asked) < _FEWEST_REPLIES:
            return 0
        return round(self._fewest_per_asked * (record.asked_output_tokens or 1))


class ReadPacer:
    """For one reply."""

    __slots__ = ("_chunks", "_fewest_chunks", "_is_awaited", "_may_wait", "_recent", "_reply")

    def __init__(self, reply: HttpReply, recent: RecentReplies, is_awaited: bool, may_wait: bool) -> None:
        """`is_awaited` means that its user has more to do when it ends."""
        self._reply, self._recent, self._is_awaited, self._may_wait = reply, recent, is_awaited, may_wait
        self._chunks, self._fewest_chunks = 0, recent.fewest_chunks(reply.record)

    def before_first_token(self, is_busy: bool) -> Wait:
        is_long = self._reply.record.streamed and (self._fewest_chunks > 2 or not self._is_awaited)
        return ONE_TURN if is_busy and self._may_wait and is_long and self._recent.are_unhurried else AT_ONCE

    def after_read(self, now_s: float, arrivals: int, received_bytes: int, is_busy: bool) -> Wait:
        """For a reply that has begun. That read's bytes came in so many `arrivals`."""
        reply = self._reply
        chunks, age_s = reply.chunks, reply.last_s - reply.first_s
        if self._chunks < 2 <= chunks:
            self._recent.observe_second_chunk(reply.second_s - reply.first_s)
        chunks_per_arrival, self._chunks = math.ceil((chunks - self._chunks) / arrivals) or 1, chunks
        chunks_left = self._fewest_chunks - chunks
        safe_arrivals = (chunks_left - 1) // chunks_per_arrival
        if safe_arrivals < 1 and self._is_awaited and now_s - reply.sent_s < _BRIEF_REPLY_S:
            return AT_ONCE
        if not (is_busy and self._may_wait) or reply.record.finish_reason or now_s - reply.last_s > _SILENT_S:
            return ONE_TURN
        room_chunks = _MOST_UNREAD_BYTES / (received_bytes / chunks + _PACKET_OVERHEAD_BYTES)
        if not self._is_awaited and chunks_per_arrival == 1 and age_s * _LATE_SHARE > TURN_S:
            # Its last token is timed well enough by the turn in which it comes.
            until_end_s = chunks_left * age_s / (chunks - 1) + ROUND_S + TURN_S if chunks_left > 0 else math.inf
            seconds, safe_arrivals = min(until_end_s, age_s * room_chunks / chunks), MOST_ARRIVALS
        elif safe_arrivals > 1 and chunks == 1 and self._recent.are_unhurried:
            seconds = room_chunks * _HURRIED_S
        elif safe_arrivals > 1:
            seconds = age_s * min(_WAIT_OVER_AGE, room_chunks / chunks)
        elif chunks_left < 0:  # it could end at any token
            seconds, safe_arrivals = age_s * min(_LATE_SHARE, room_chunks / chunks) - TURN_S, MOST_ARRIVALS
        else:
            return ONE_TURN
        return Wait(min(seconds, LONGEST_WAIT_S), safe_arrivals) if seconds > TURN_S else ONE_TURN
