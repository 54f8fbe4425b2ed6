"""How long a stream that is past its first token may go unread.

The kernel stamps only the newest bytes of a read. So the first token and the last need reads of their own, and a
closed-loop user must learn promptly that its reply has ended. Between them a busy worker can leave the bytes to wait.
"""

import math
from collections import deque
from typing import NamedTuple

from telemetry.records import Outcome, Request
from telemetry.units import to_ms
from telemetry.wire.http_reply import HttpReply

TURN_S = 0.006
MOST_ARRIVALS = 36
# Work that can wait is done in rounds. After a sleep the CPU's caches are cold, so the first job costs the most.
ROUND_S = 0.048
BUSY_TOKENS_PER_S = 5000
LONGEST_WAIT_S = 0.7

_LEAST_SILENCE_S, _SILENT_GAPS = 0.05, 2.5
_LATE_SHARE = 0.01  # of its time so far, by which a reply that might end at any token may be read late
_BRIEF_REPLY_S = 0.5  # in a shorter one, even half a turn's delay shows in a closed loop's throughput
# Unread bytes must stay well within a socket's buffer, or the server would have to wait for us.
_MOST_UNREAD_BYTES, _PACKET_OVERHEAD_BYTES = 48 << 10, 1 << 10
# An acknowledgement that no read prompts is sent after 40 ms and the rest of a kernel's tick.
_ACK_DELAY_S = 0.044
_LUMP_CHUNKS, _LUMP_GAP_S, _FEWEST_LUMPY_READS, _MOST_LUMPY_SHARE = 1.4, 0.025, 5, 0.15
_REMEMBERED_REPLIES, _FEWEST_REPLIES = 400, 100
_HURRIED_S, _MOST_HURRIED_SHARE = 2 * TURN_S, 0.005


class Wait(NamedTuple):
    """The stream is read at whichever comes first. An arrival is a turn in which it got bytes."""

    seconds: float
    arrivals: int
    silent_s: float = math.inf  # a read during a silence gives the exact time at which that began


AT_ONCE, ONE_TURN = Wait(0, 0), Wait(math.inf, 1)
FIRST_IN_TURN = Wait(TURN_S, 1)  # ahead of any backlog, since the next token would take this one's stamp


def _is_like_an_ack(delay_s: float) -> bool:
    return abs(delay_s - _ACK_DELAY_S) <= TURN_S


def _is_our_pause(turn_s: float) -> bool:
    """Tokens pile up in so long a turn just as if the server had held them, so it says nothing of the server."""
    return turn_s > _LUMP_GAP_S


class RecentReplies:
    """What the latest replies of one kind say of the next.

    What was asked for does not settle its length: a chunk may hold several tokens, and a server may stop when it likes.
    """

    def __init__(self) -> None:
        self._chunks_per_asked: deque[float] = deque(maxlen=_REMEMBERED_REPLIES)
        self._fewest_per_asked = 1.0
        self._were_hurried: deque[bool] = deque(maxlen=_REMEMBERED_REPLIES)
        self._hurried = self._late_reads = self._lumpy_reads = self._held_ends = 0
        # Whether a first token can wait a turn, with no second one coming to take its stamp.
        self.are_unhurried = False
        # A server that uses Nagle's algorithm holds its tokens until we acknowledge the last, which we do by reading.
        self.may_wait_for_us = False

    def observe_second_chunk(self, after_first_s: float) -> None:
        seen = self._were_hurried
        if len(seen) == _REMEMBERED_REPLIES:
            self._hurried -= seen[0]
        seen.append(after_first_s < _HURRIED_S)
        self._hurried += seen[-1]
        self.are_unhurried = len(seen) >= _FEWEST_REPLIES and self._hurried <= len(seen) * _MOST_HURRIED_SHARE

    def observe_late_read(self, is_lumpy: bool) -> None:
        self._late_reads += 1
        self._lumpy_reads += is_lumpy
        self.may_wait_for_us |= self._lumpy_reads >= max(_FEWEST_LUMPY_READS, self._late_reads * _MOST_LUMPY_SHARE)

    def observe_held_end(self) -> None:
        self._held_ends += 1
        self.may_wait_for_us |= self._held_ends >= _FEWEST_LUMPY_READS

    def observe_end(self, record: Request) -> None:
        if record.outcome == Outcome.OK and record.chunks:
            seen, per_asked = self._chunks_per_asked, record.chunks / (record.asked_output_tokens or 1)
            may_have_changed = not seen or per_asked < self._fewest_per_asked or seen[0] < per_asked
            seen.append(per_asked)
            if may_have_changed:
                self._fewest_per_asked = min(seen)

    def fewest_chunks(self, record: Request, is_awaited: bool) -> int:
        """A forced length is taken on trust at first, unless a mistake would hold up a user."""
        if len(self._chunks_per_asked) < (int(is_awaited) if record.forced_length else _FEWEST_REPLIES):
            return 0
        return round(self._fewest_per_asked * (record.asked_output_tokens or 1))


class ReadPacer:
    """For one reply."""

    __slots__ = ("_chunks", "_is_awaited", "_is_put_off", "_last_s", "_may_wait", "_recent", "_reply")

    def __init__(self, reply: HttpReply, recent: RecentReplies, is_awaited: bool, may_wait: bool) -> None:
        """`is_awaited` means that its user has more to do when it ends."""
        self._reply, self._recent, self._is_awaited, self._may_wait = reply, recent, is_awaited, may_wait
        self._chunks, self._last_s, self._is_put_off = 0, 0.0, False

    def before_first_token(self, is_busy: bool) -> Wait:
        record, recent = self._reply.record, self._recent
        may_wait = is_busy and self._may_wait and record.streamed and recent.are_unhurried
        return FIRST_IN_TURN if may_wait and not recent.may_wait_for_us else AT_ONCE

    def after_read(
        self, now_s: float, arrivals: int, received_bytes: int, is_busy: bool, longest_turn_s: float = TURN_S
    ) -> Wait:
        """For a reply that has begun. That read's bytes came in so many `arrivals`."""
        wait = self._next_wait(now_s, self._learn_from_read(arrivals, longest_turn_s), received_bytes, is_busy)
        self._is_put_off = wait.arrivals > 1
        return wait

    def after_end(self, ended_s: float, arrivals: int, longest_turn_s: float = TURN_S) -> None:
        """A reply that ended unread was held up by us, if its server waited for an acknowledgement."""
        reply = self._reply
        if not self._is_put_off or reply.chunks < 2 or _is_our_pause(longest_turn_s):
            return
        gap_s = (reply.last_s - reply.first_s) / (reply.chunks - 1)
        unread_chunks = reply.chunks - self._chunks
        were_tokens_held = unread_chunks > arrivals and _is_like_an_ack(reply.max_gap_s)
        # Where tokens come too slowly to bunch up, only the events that close a stream are held, and come together.
        was_closing_held = arrivals <= unread_chunks + 1 and _is_like_an_ack(ended_s - reply.last_s)
        if (were_tokens_held or was_closing_held) and not _is_like_an_ack(gap_s):
            self._recent.observe_held_end()
            reply.record.end_doubt_ms = to_ms(_ACK_DELAY_S)

    def _next_wait(self, now_s: float, chunks_per_arrival: int, received_bytes: int, is_busy: bool) -> Wait:
        reply, recent = self._reply, self._recent
        chunks, age_s = reply.chunks, reply.last_s - reply.first_s
        fewest_chunks = recent.fewest_chunks(reply.record, self._is_awaited)
        chunks_left = fewest_chunks - chunks
        gap_s = age_s / (chunks - 1) if chunks > 1 else _HURRIED_S * recent.are_unhurried
        # The last read may have been of a short turn, and those to come may run late.
        most_per_arrival = max(chunks_per_arrival, math.ceil(_HURRIED_S / gap_s) if gap_s else 1)
        arrivals_before_last = (chunks_left - 1) // most_per_arrival
        # With nothing known yet, a whole first wave of users would be read token by token, ahead of first tokens.
        may_be_ending = fewest_chunks and arrivals_before_last < 2
        if may_be_ending and self._is_awaited and now_s - reply.sent_s < _BRIEF_REPLY_S:
            return AT_ONCE
        if recent.may_wait_for_us and (may_be_ending or reply.record.finish_reason):
            return AT_ONCE
        silent_s = max(_LEAST_SILENCE_S, _SILENT_GAPS * gap_s)
        is_flowing = now_s - reply.last_s < silent_s and not reply.record.finish_reason
        if not (is_busy and is_flowing and self._may_wait) or recent.may_wait_for_us:
            return ONE_TURN

        room_chunks = _MOST_UNREAD_BYTES / (received_bytes / chunks + _PACKET_OVERHEAD_BYTES)
        seconds, most_arrivals = min(LONGEST_WAIT_S, room_chunks * gap_s), MOST_ARRIVALS
        if not self._is_awaited and chunks_per_arrival == 1 and (chunks + max(0, chunks_left)) * _LATE_SHARE >= 1:
            pass  # it is so long that its pace is right even if its last token is timed one gap out
        elif arrivals_before_last > 1:
            most_arrivals = min(arrivals_before_last, MOST_ARRIVALS)
        elif chunks_left < 0:  # it could end at any token
            seconds = min(seconds, age_s * _LATE_SHARE)
        else:
            return ONE_TURN
        return Wait(seconds, most_arrivals, silent_s) if seconds > ROUND_S else ONE_TURN

    def _learn_from_read(self, arrivals: int, longest_turn_s: float) -> int:
        """Returns the chunks in each arrival, rounded up."""
        reply = self._reply
        chunks, span_s = reply.chunks - self._chunks, reply.last_s - self._last_s
        if self._chunks < 2 <= reply.chunks:
            self._recent.observe_second_chunk(reply.second_s - reply.first_s)
        if arrivals > 1:
            is_lumpy = chunks >= _LUMP_CHUNKS * arrivals and span_s > _LUMP_GAP_S * arrivals
            is_lumpy |= chunks > arrivals and _is_like_an_ack(span_s / arrivals)
            if not _is_our_pause(longest_turn_s):
                self._recent.observe_late_read(is_lumpy)
            if is_lumpy:  # our own wait may have made its gaps
                reply.doubt_gaps(reply.max_gap_s)
        self._chunks, self._last_s = reply.chunks, reply.last_s
        return max(1, math.ceil(chunks / arrivals))
