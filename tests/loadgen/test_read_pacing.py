"""When a stream is read, on a fake clock."""

import pytest

from loadgen.read_pacing import AT_ONCE, FIRST_IN_TURN, LONGEST_WAIT_S, ONE_TURN, TURN_S, ReadPacer, RecentReplies
from support.rows import request
from support.servers import event
from telemetry.wire.apis.chat import ChatReply

GAP_S = 0.02
TOKEN = event({"content": " word"}, id="1")


class Stream:
    def __init__(self, recent, asked=100, forced=True, is_awaited=True, may_wait=True):
        record = request(0, None, "cancelled", asked_output_tokens=asked, forced_length=forced, http_status=200)
        record.streamed = True
        self.reply, self.now_s = ChatReply(record, 0), 1
        self.pacer = ReadPacer(self.reply, recent, is_awaited, may_wait)

    def read(self, arrivals, per_arrival=1, gap_s=GAP_S, after_s=0.003, is_busy=True):
        times_s = [self.now_s + gap_s * (n + 1) for n in range(arrivals)]
        self.now_s = times_s[-1]
        self.reply.feed_all([TOKEN] * arrivals * per_arrival, times_s)
        return self.pacer.after_read(self.now_s + after_s, arrivals, self.reply.chunks * len(TOKEN), is_busy)


def after_replies(chunks, forced=True, second_after_s=GAP_S, count=100):
    recent = RecentReplies()
    for _ in range(count):
        recent.observe_second_chunk(second_after_s)
        recent.observe_end(request(0, chunks=chunks, asked_output_tokens=100, forced_length=forced))
    return recent


def chunks_at_each_read(stream, length):
    seen, wait = [1], stream.read(1)
    while seen[-1] < length:
        arrivals = max(1, min(wait.arrivals, int(min(wait.seconds, 9) / GAP_S), length - seen[-1]))
        wait = stream.read(arrivals)
        seen.append(stream.reply.chunks)
    return seen


def test_a_reply_of_known_length_takes_a_few_reads_and_its_last_token_has_its_own():
    seen = chunks_at_each_read(Stream(after_replies(100)), 100)
    assert (len(seen) <= 7, seen[-2:]) == (True, [99, 100])


def test_tokens_that_come_faster_than_turns_do_not_carry_a_wait_past_the_end():
    stream = Stream(after_replies(100))
    wait = stream.read(60, gap_s=TURN_S / 2)  # each had a turn of its own, as extra turns allow
    assert 1 < wait.arrivals < (100 - 60) / 2


def test_the_length_is_learnt_from_replies_and_not_from_what_was_asked():
    assert chunks_at_each_read(Stream(after_replies(40)), 100)[-62:] == list(range(39, 101))


@pytest.mark.parametrize(("forced", "count"), [(True, 0), (False, 99)])
def test_a_user_is_not_kept_waiting_on_too_little_evidence(forced, count):
    stream = Stream(after_replies(100, forced, count=count), forced=forced)
    assert chunks_at_each_read(stream, 100) == list(range(1, 101))


def test_a_long_reply_of_unknown_length_is_found_within_a_hundredth_of_its_time():
    stream = Stream(RecentReplies(), asked=None, forced=None)
    assert stream.read(1000).seconds == pytest.approx(0.2, abs=0.001)
    assert stream.read(9000).seconds == LONGEST_WAIT_S


def test_every_token_is_read_when_the_worker_is_idle_or_its_time_matters():
    assert Stream(after_replies(100)).read(5, is_busy=False) is ONE_TURN
    assert Stream(after_replies(100), may_wait=False).read(5) is ONE_TURN
    assert Stream(after_replies(100)).read(5, after_s=0.06) is ONE_TURN  # the end of a stall


def test_the_end_of_a_brief_reply_is_read_at_once_if_a_user_waits_for_it():
    for is_awaited, expected in ((True, AT_ONCE), (False, ONE_TURN)):
        stream = Stream(after_replies(10), is_awaited=is_awaited)
        stream.now_s = 0.05
        assert stream.read(8) is expected


def test_a_first_token_waits_for_a_turn_only_where_no_second_follows_closely():
    assert Stream(after_replies(100)).pacer.before_first_token(is_busy=True) is FIRST_IN_TURN
    assert Stream(after_replies(100)).pacer.before_first_token(is_busy=False) is AT_ONCE
    assert Stream(after_replies(100, second_after_s=0.005)).pacer.before_first_token(is_busy=True) is AT_ONCE
    assert Stream(RecentReplies()).pacer.before_first_token(is_busy=True) is AT_ONCE


def test_a_fast_stream_is_read_before_it_fills_the_sockets_buffer():
    wait = Stream(after_replies(100_000)).read(10, per_arrival=3, gap_s=0.006)
    assert 0.05 < wait.seconds < 0.1


def test_tokens_that_bunch_up_while_we_wait_end_the_waiting_and_put_their_gaps_in_doubt():
    recent = after_replies(100)
    for _ in range(5):
        stream = Stream(recent)
        assert stream.read(1) is not ONE_TURN
        stream.read(6, per_arrival=2, gap_s=0.04)
    assert stream.reply.record.gap_doubt_ms == pytest.approx(40)
    assert Stream(recent).read(1) is ONE_TURN


def test_with_nobody_waiting_only_a_long_reply_may_end_unread():
    assert chunks_at_each_read(Stream(after_replies(100), is_awaited=False), 100)[-2] < 99
    assert chunks_at_each_read(Stream(after_replies(40), is_awaited=False), 60)[-22:] == list(range(39, 61))


@pytest.mark.parametrize(("per_arrival", "gap_s", "doubt_ms"), [(2, 0.044, 44), (1, GAP_S, None), (3, 0.06, None)])
def test_an_end_that_came_unread_is_in_doubt_only_if_its_tokens_waited_for_an_acknowledgement(
    per_arrival, gap_s, doubt_ms
):
    stream = Stream(after_replies(100))
    stream.read(20)
    times_s = [stream.now_s + gap_s * n for n in (1, 2, 3)]
    stream.reply.feed_all([TOKEN] * 3 * per_arrival, times_s)
    stream.pacer.after_end(times_s[-1], 3)
    assert stream.reply.record.end_doubt_ms == doubt_ms


def test_after_a_few_held_ends_the_last_tokens_of_every_reply_are_read_at_once():
    recent = after_replies(100)
    for _ in range(5):
        stream = Stream(recent)
        stream.read(20, gap_s=0.1)
        stream.pacer.after_end(stream.now_s + 0.042, 1)
    assert (Stream(recent).read(20), Stream(recent).read(99)) == (ONE_TURN, AT_ONCE)


def test_a_server_that_takes_its_time_over_each_closing_event_was_not_held():
    stream = Stream(after_replies(100))
    stream.read(20, gap_s=0.02)
    stream.pacer.after_end(stream.now_s + 0.042, arrivals=2)
    assert stream.reply.record.end_doubt_ms is None


@pytest.mark.parametrize(("longest_turn_s", "is_held"), [(TURN_S, True), (0.05, False)])
def test_a_pause_of_our_own_is_not_taken_for_a_server_that_waits_for_us(longest_turn_s, is_held):
    recent = after_replies(100)
    for _ in range(9):
        stream = Stream(recent)
        stream.read(20)
        stream.reply.feed_all([TOKEN] * 5, [stream.now_s + 0.044, stream.now_s + 0.088])
        stream.pacer.after_end(stream.now_s + 0.088, 2, longest_turn_s)
        stream.pacer.after_read(stream.now_s + 0.09, 2, 9000, True, longest_turn_s)
    assert recent.may_wait_for_us is is_held
