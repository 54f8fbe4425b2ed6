"""How long a stream that is past its first token may go unread.

The kernel stamps only the newest bytes of a read. So the first token and the last need reads of their own, and a
closed-loop user must learn promptly that its reply has ended. Between them a busy worker can leave the bytes to wait.

Time passes in turns. At each turn the batcher asks epoll which streams got bytes, and a turn in which a stream got some
is one of its arrivals. After each read, `ReadPacer` chooses one of three waits:

1. Read as soon as bytes come, if the reply may be about to end and even one turn's delay would matter.
2. Read at the turn after bytes come, if the worker has time to spare, or the stream is silent or near its end.
3. Otherwise defer the read, for fewer arrivals than the reply is expected to have left, and for less time than would
   fill the socket's buffer.

Deferring has one danger. A server with Nagle's algorithm on holds its bytes until we acknowledge the last ones, so our
wait would slow it. Its tokens then come in bunches, one delayed acknowledgement apart. `RecentReplies` counts such
signs, and once there are enough, no read of that kind of reply is deferred again.
"""

import math
from collections import deque
from typing import NamedTuple

from telemetry.records import Outcome, Request
from telemetry.units import to_ms
from telemetry.wire.http_reply import HttpReply

TURN_S = 0.006  # how often epoll is asked which streams got bytes
MOST_ARRIVALS = 36  # for which one read may be deferred
# Work that can wait is done in rounds. After a sleep the CPU's caches are cold, so the first job costs the most.
ROUND_S = 0.048
BUSY_TOKENS_PER_S = 5000  # a worker that gets fewer defers no read
LONGEST_WAIT_S = 0.7

# A stream is silent once it has sent nothing for this many of its mean gaps, and for at least this long.
_SILENT_GAPS = 2.5
_LEAST_SILENCE_S = 0.05
_LATE_SHARE = 0.01  # a reply that might end at any token may be read late by this share of its time so far
_BRIEF_REPLY_S = 0.5  # in a shorter one, even half a turn's delay shows in a closed loop's throughput
# Unread bytes must stay well within a socket's buffer, or the server would have to wait for us.
_MOST_UNREAD_BYTES = 48 << 10
_PACKET_OVERHEAD_BYTES = 1 << 10  # what the kernel charges to that buffer for each packet, besides its data
# An acknowledgement that no read prompts is sent after 40 ms and the rest of a kernel's tick.
_ACK_DELAY_S = 0.044
# A deferred read is bunched if its arrivals held this many chunks each, and yet came this far apart.
_BUNCH_CHUNKS = 1.4
_BUNCH_GAP_S = 0.025
# A server is taken to wait for our acknowledgements after this many bunched reads, or this many held ends.
_FEWEST_SIGNS_OF_HOLDING = 5
_MOST_BUNCHED_SHARE = 0.15  # the bunched reads must also be this share of the deferred ones
_REMEMBERED_REPLIES = 400
_FEWEST_REPLIES = 100  # before anything is inferred from them
# A second chunk that follows the first this quickly could be read with it, and would then take its stamp.
_QUICK_GAP_S = 2 * TURN_S
_MOST_QUICK_SHARE = 0.005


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
    return turn_s > _BUNCH_GAP_S


class RecentReplies:
    """What the latest replies of one kind say of the next.

    The tokens that were asked for do not settle a reply's length in chunks, since a chunk may hold several tokens and
    a server may stop when it likes. So the next is expected to be no shorter, in proportion, than the shortest of late.
    """

    def __init__(self) -> None:
        self._chunks_per_asked_token: deque[float] = deque(maxlen=_REMEMBERED_REPLIES)
        self._fewest_per_asked_token = 1.0
        self._was_second_chunk_quick: deque[bool] = deque(maxlen=_REMEMBERED_REPLIES)
        self._quick_second_chunks = self._deferred_reads = self._bunched_reads = self._held_ends = 0
        # Whether a first token can wait a turn, with no second one coming to take its stamp.
        self.first_token_can_wait = False
        # A server that uses Nagle's algorithm holds its tokens until we acknowledge the last, which we do by reading.
        self.may_wait_for_us = False

    def observe_second_chunk(self, after_first_s: float) -> None:
        seen, is_quick = self._was_second_chunk_quick, after_first_s < _QUICK_GAP_S
        if len(seen) == _REMEMBERED_REPLIES and seen[0]:  # the oldest is about to be forgotten
            self._quick_second_chunks -= 1
        seen.append(is_quick)
        if is_quick:
            self._quick_second_chunks += 1
        are_few_quick = self._quick_second_chunks <= len(seen) * _MOST_QUICK_SHARE
        self.first_token_can_wait = len(seen) >= _FEWEST_REPLIES and are_few_quick

    def observe_deferred_read(self, is_bunched: bool) -> None:
        self._deferred_reads += 1
        if is_bunched:
            self._bunched_reads += 1
        if self._bunched_reads >= max(_FEWEST_SIGNS_OF_HOLDING, self._deferred_reads * _MOST_BUNCHED_SHARE):
            self.may_wait_for_us = True

    def observe_held_end(self) -> None:
        self._held_ends += 1
        if self._held_ends >= _FEWEST_SIGNS_OF_HOLDING:
            self.may_wait_for_us = True

    def observe_end(self, record: Request) -> None:
        if record.outcome == Outcome.OK and record.chunks:
            seen, per_asked = self._chunks_per_asked_token, record.chunks / (record.asked_output_tokens or 1)
            may_have_changed = not seen or per_asked < self._fewest_per_asked_token or seen[0] < per_asked
            seen.append(per_asked)
            if may_have_changed:
                self._fewest_per_asked_token = min(seen)

    def fewest_chunks(self, record: Request, is_awaited: bool) -> int:
        """The fewest chunks that this reply is expected to have, or zero if that is not known yet."""
        replies_needed = _FEWEST_REPLIES
        if record.forced_length:  # it is taken on trust at first, unless a mistake would hold up a user
            replies_needed = 1 if is_awaited else 0
        if len(self._chunks_per_asked_token) < replies_needed:
            return 0
        return round(self._fewest_per_asked_token * (record.asked_output_tokens or 1))


class ReadPacer:
    """Chooses the wait before each read of one reply."""

    __slots__ = ("_chunks", "_is_awaited", "_is_deferred", "_last_s", "_may_wait", "_recent", "_reply")

    def __init__(self, reply: HttpReply, recent: RecentReplies, is_awaited: bool, may_wait: bool) -> None:
        """`is_awaited` means that its user has more to do when it ends."""
        self._reply, self._recent, self._is_awaited, self._may_wait = reply, recent, is_awaited, may_wait
        self._chunks, self._last_s, self._is_deferred = 0, 0.0, False

    def before_first_token(self, is_busy: bool) -> Wait:
        record, recent = self._reply.record, self._recent
        may_wait = is_busy and self._may_wait and record.streamed and recent.first_token_can_wait
        return FIRST_IN_TURN if may_wait and not recent.may_wait_for_us else AT_ONCE

    def after_read(
        self, now_s: float, arrivals: int, received_bytes: int, is_busy: bool, longest_turn_s: float = TURN_S
    ) -> Wait:
        """The next wait of a reply that has begun. `arrivals` counts the turns in which the last read's bytes came."""
        chunks_per_arrival = self._learn_from_read(arrivals, longest_turn_s)
        wait = self._next_wait(now_s, chunks_per_arrival, received_bytes, is_busy)
        self._is_deferred = wait.arrivals > 1
        return wait

    def after_end(self, ended_s: float, arrivals: int, longest_turn_s: float = TURN_S) -> None:
        """Check whether we held up a reply that ended during a deferred read, by making its server wait for an ACK."""
        reply = self._reply
        if not self._is_deferred or reply.chunks < 2 or _is_our_pause(longest_turn_s):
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
        if chunks > 1:
            gap_s = age_s / (chunks - 1)
        elif recent.first_token_can_wait:  # it has no gap of its own yet, but others of its kind had at least this
            gap_s = _QUICK_GAP_S
        else:
            gap_s = 0.0
        # The last read may have been of a short turn, and those to come may run late.
        most_per_arrival = max(chunks_per_arrival, math.ceil(_QUICK_GAP_S / gap_s) if gap_s else 1)
        arrivals_before_last = (chunks_left - 1) // most_per_arrival
        # A reply of unknown length does not count as ending. If it did, a whole first wave of users would be read
        # token by token, ahead of other users' first tokens.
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
            is_bunched = chunks >= _BUNCH_CHUNKS * arrivals and span_s > _BUNCH_GAP_S * arrivals
            is_bunched |= chunks > arrivals and _is_like_an_ack(span_s / arrivals)
            if not _is_our_pause(longest_turn_s):
                self._recent.observe_deferred_read(is_bunched)
            if is_bunched:  # our own wait may have made its gaps
                reply.doubt_gaps(reply.max_gap_s)
        self._chunks, self._last_s = reply.chunks, reply.last_s
        return max(1, math.ceil(chunks / arrivals))
