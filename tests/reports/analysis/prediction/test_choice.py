from perfmodel.estimates import SLOW_FIRST_TOKENS, SLOW_REPLIES, Estimate
from perfmodel.settings import Settings
from reports.analysis.prediction.choice import Prediction, choose


def predicted(max_seqs, ttft_ms):
    draws = {SLOW_REPLIES: [1800.0] * 24, SLOW_FIRST_TOKENS: [ttft_ms] * 24}
    return Prediction(None, Settings(max_seqs=max_seqs), {}, draws, {}, [], Estimate(1, 1, 1), False, 300, 0, 0)


def test_settings_with_equal_whole_replies_are_told_apart_by_their_first_tokens():
    choice = choose([predicted(8, 533), predicted(12, 55), predicted(24, 55)], is_closed_load=False)
    assert (choice.chosen.settings.max_seqs, choice.by) == (12, SLOW_FIRST_TOKENS)
    assert [other.settings.max_seqs for other in choice.as_good] == [24]


def test_replies_that_are_not_streamed_have_no_first_tokens_to_choose_by():
    assert choose([predicted(8, None), predicted(12, None)], is_closed_load=False).chosen is None
