"""A check's verdict, on answers that are made up."""

import itertools
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reports.analysis.check.canary import CanaryHistory
from reports.analysis.check.counts import Stratum, chance_of_so_few, least_possible_chance
from reports.analysis.check.verdict import CheckInputs, judge_check
from reports.documents.check import check_document
from telemetry.records import Flaw, Outcome, Probe, Run, RunSource, RunStatus, Skill
from telemetry.results import Fingerprint

RUN = Run("r", RunSource.CHECK, 0, RunStatus.FINISHED)


def answers(right, wrong=0, question="echo", outcome=Outcome.OK, **fields):
    skill = Skill(question.split()[0])
    return [Probe(0, "p", skill, question, outcome, is_right=n < right, **fields) for n in range(right + wrong)]


def sound(**fields):
    return answers(40, **fields) + answers(40, is_loaded=True, **fields)


def judged(probes, earlier=None, **fields):
    usual = {"fingerprints": [], "replicas": [], "depths": [], "cases": 0, "tools_refusal": None, "run": RUN}
    check = judge_check(CheckInputs(probes=probes, **usual | fields), earlier)
    assert check_document(check).blocks
    return check


@given(st.lists(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=2, max_size=5), min_size=1, max_size=2))
def test_the_chance_is_that_of_every_way_to_deal_the_answers(groups):
    strata, ways = [], []
    for group in groups:
        own = [is_right for is_own, is_right in group if is_own]
        right = sum(is_right for _, is_right in group)
        strata.append(Stratum(len(own), sum(own), len(group) - len(own), right - sum(own)))
        ways.append([sum(dealt) for dealt in itertools.combinations([answer for _, answer in group], len(own))])
    totals = [sum(each) for each in itertools.product(*ways)]
    seen = sum(stratum.right for stratum in strata)
    assert chance_of_so_few(strata) == pytest.approx(sum(total <= seen for total in totals) / len(totals))
    assert least_possible_chance(strata) == pytest.approx(totals.count(min(totals)) / len(totals))


@pytest.mark.e2e
def test_a_weak_model_hardly_ever_fails():
    random = Random(0)

    def weak():
        conditions = itertools.product(("echo", "tool", "fact @ 2048"), "ab", (False, True), (False, True))
        return [
            probe
            for question, replica, is_loaded, is_warm in conditions
            for right in [sum(random.random() < 0.6 for _ in range(12))]
            for probe in answers(right, 12 - right, question, replica=replica, is_loaded=is_loaded, is_warm=is_warm)
        ]

    verdicts = [judged(weak(), judged(weak())).verdict for _ in range(200)]
    assert verdicts.count("fail") <= 2 and verdicts.count("pass") >= 195


@pytest.mark.parametrize(
    ("suspect", "probes"),
    [
        ("loaded", answers(100) + answers(85, 15, is_loaded=True)),
        ("warm", sound() + answers(5, 10, is_warm=True, is_twin=True)),
        ("cold", sound() + answers(0, 4, "fact @ 8192") + answers(40, 0, "fact @ 8192", is_warm=True)),
        ("replica", sound(replica="a") + answers(25, 15, replica="b")),
    ],
)
def test_a_drop_beyond_chance_fails(suspect, probes):
    check = judged(probes)
    assert (check.verdict, {c.suspect for c in check.contrasts if c.verdict == "fail"}) == ("fail", {suspect})


def test_lost_recall_is_unknown_by_itself_and_fails_against_an_earlier_run():
    lost, depths = sound() + answers(1, 11, "fact @ 2048"), {"depths": [2048]}
    assert (judged(lost, **depths).verdict, judged(lost, **depths).doubts) == ("unknown", ["facts_missed"])
    assert judged(lost, judged(sound() + answers(12, 0, "fact @ 2048")), **depths).verdict == "fail"
    assert judged(lost, judged(lost), **depths).verdict == "pass"


def test_a_few_cases_that_were_all_lost_do_not_pass():
    def cases(right):
        return sound() + [probe for n in range(3) for probe in answers(right, 1 - right, f"case #{n}")]

    assert judged(cases(0), judged(cases(1)), cases=3).doubts == ["unproven_drop"]


@pytest.mark.parametrize(
    ("probes", "fields", "verdict"),
    [
        (sound(), {}, "pass"),
        ([], {}, "unknown"),
        (answers(80), {}, "unknown"),
        (answers(0, 40) + answers(0, 40, is_loaded=True), {}, "unknown"),
        (sound(), {"depths": [8192]}, "unknown"),
        (sound(replica="a"), {"replicas": ["a", "frozen"]}, "unknown"),
        (sound() + [Probe(0, "p", Skill.ECHO, "echo", Outcome.HTTP_ERROR)] * 3, {}, "unknown"),
        (sound() + answers(0, 1, outcome=Outcome.FLAWED, flaw=Flaw.GARBLED), {}, "unknown"),
        (sound() + answers(0, 3, outcome=Outcome.FLAWED, flaw=Flaw.GARBLED), {}, "fail"),
        (sound() + answers(0, 1, outcome=Outcome.FLAWED, flaw=Flaw.FOREIGN_TEXT), {}, "fail"),
        (answers(0, 30, outcome=Outcome.EMPTY), {}, "fail"),
    ],
)
def test_no_pass_without_evidence(probes, fields, verdict):
    assert judged(probes, **fields).verdict == verdict


def test_a_clean_run_says_what_it_rules_out():
    assert judged(answers(300) + answers(300, is_loaded=True)).nonsense_rules_out == pytest.approx(0.005, abs=0.0001)


def test_what_merely_changed_passes():
    def with_prints(tokens, share, earlier=None):
        return judged(sound(), earlier, fingerprints=[Fingerprint(None, tokens, {"p": {"a": share, "b": 1 - share}})])

    assert with_prints(34, 0.62, with_prints(34, 0.6)).changes == []
    changed = with_prints(30, 0.9, with_prints(34, 0.6))
    assert (changed.verdict, [change.what for change in changed.changes]) == ("pass", ["prompt_tokens", "first_token"])


def test_a_canary_holds_a_replica_to_its_own_past():
    weak, good = CanaryHistory(), CanaryHistory()
    assert not weak.is_alarming(answers(2, 7)) and not weak.is_alarming(answers(0, 9))
    assert not good.is_alarming(answers(9)) and not good.is_alarming(answers(8, 1))
    assert [good.is_alarming(answers(0, 9)) for _ in range(5)] == [True] * 5
    assert weak.is_alarming(answers(7) + answers(0, 2, outcome=Outcome.FLAWED, flaw=Flaw.REPETITION))
