"""A check's verdict.

A wrong answer fails nothing by itself, since the model may be weak. Nonsense does, and so does a drop beyond chance.
A pass needs enough right answers for a drop to have shown.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from reports.analysis.check.changes import changes_of
from reports.analysis.check.contrasts import contrasts_of, scores_of
from reports.analysis.check.counts import largest_likely_share
from reports.analysis.check.results import Check, CheckDoubt, Contrast, Fault, Score, Suspect
from reports.analysis.slo_verdict import ENOUGH_MISSES
from telemetry.records import (
    FAILING_FLAWS,
    FAILURES,
    OTHER_WORK_FLAWS,
    Flaw,
    Outcome,
    Probe,
    Run,
    RunStatus,
    Skill,
    fact_question,
)
from telemetry.results import Fingerprint, Verdict
from telemetry.slo import FEWEST_SAMPLES

_FEWEST_RIGHT = 10  # with fewer right answers, no drop could show
_FEWEST_IN_A_PART = 3  # answers under load, and at each depth of context
_LEAST_FACTS_SHARE = 1 / 3  # of the facts at each depth that must be recalled
_SHOWN_REPLIES = 10
# The server took the question, and what came of it was of no use.
BROKEN = (Outcome.FLAWED, Outcome.EMPTY, Outcome.STREAM_ERROR, Outcome.TRUNCATED)


@dataclass(kw_only=True)
class CheckInputs:
    """What a check set out to ask, and what came of it."""

    run: Run
    probes: Sequence[Probe]
    fingerprints: list[Fingerprint]
    replicas: Sequence[str]
    depths: list[int]
    cases: int
    tools_refusal: str | None


def is_nonsense(probe: Probe) -> bool:
    """A weak model may loop by itself when it is let write at length, as in a user's case or in its reasoning."""
    may_be_its_own = probe.flaw is Flaw.REPETITION and (probe.skill is Skill.CASE or probe.is_thinking)
    return probe.flaw in FAILING_FLAWS and not may_be_its_own


def judge_check(asking: CheckInputs, earlier: Check | None) -> Check:
    probes = [p for p in asking.probes if not (asking.tools_refusal and p.skill is Skill.TOOL)]
    scores = scores_of(probes)
    contrasts = contrasts_of(scores, earlier.scores if earlier else ())
    ended = [probe for probe in probes if probe.outcome is not Outcome.CANCELLED]
    failed = [probe for probe in ended if probe.outcome in FAILURES and probe.is_right is None and not probe.flaw]
    replies, nonsense = len(ended) - len(failed), sum(map(is_nonsense, probes))
    flaws = Counter(probe.flaw for probe in probes)
    found = {
        Fault.FOREIGN_TEXT: flaws[Flaw.FOREIGN_TEXT],
        Fault.NONSENSE: nonsense - flaws[Flaw.FOREIGN_TEXT] >= ENOUGH_MISSES,
        Fault.MOSTLY_BROKEN: any(_is_mostly_broken(ended, replica) for replica in {p.replica for p in ended}),
    }
    faults = [fault for fault, is_found in found.items() if is_found]
    doubts = _doubts(asking, scores, contrasts, earlier)
    doubts |= {
        CheckDoubt.REQUESTS_FAILED: len(failed) >= ENOUGH_MISSES,
        CheckDoubt.STRAY_NONSENSE: bool(nonsense) and not faults,
        CheckDoubt.OTHER_WORK: any(flaws[flaw] for flaw in OTHER_WORK_FLAWS),
    }
    if faults or any(contrast.verdict is Verdict.FAIL for contrast in contrasts):
        verdict = Verdict.FAIL
    else:
        verdict = Verdict.UNKNOWN if any(doubts.values()) else Verdict.PASS
    return Check(
        run=asking.run,
        verdict=verdict,
        against=earlier.run.run_id if earlier else None,
        faults=faults,
        doubts=[doubt for doubt in CheckDoubt if doubts[doubt]],
        contrasts=contrasts,
        changes=list(changes_of(asking.run, asking.fingerprints, earlier)),
        replies=replies,
        failed_requests=len(failed),
        first_error=next((probe.reply for probe in failed), None),
        flaws={flaw: flaws[flaw] for flaw in Flaw},
        nonsense_rules_out=largest_likely_share(min(nonsense, replies), replies) if replies else None,
        depths=asking.depths,
        tools_refusal=asking.tools_refusal,
        scores=scores,
        fingerprints=asking.fingerprints,
        wrong_replies=_most_telling(probes, contrasts),
    )


def _is_mostly_broken(ended: Sequence[Probe], replica: str | None) -> bool:
    own = [probe.outcome in BROKEN for probe in ended if probe.replica == replica]
    return sum(own) >= ENOUGH_MISSES and 2 * sum(own) > len(own)


def _doubts(
    asking: CheckInputs, scores: Sequence[Score], contrasts: Sequence[Contrast], earlier: Check | None
) -> dict[CheckDoubt, bool]:
    def asked(own: Iterable[Score]) -> int:
        return sum(score.asked for score in own)

    by_depth = [[score for score in scores if score.question == fact_question(d)] for d in asking.depths]
    since = [contrast for contrast in contrasts if contrast.suspect is Suspect.TODAY]
    # Where an earlier run had those questions too, it shows whether the model is only weak.
    asked_earlier = {score.question for score in earlier.scores} if earlier else set()
    unexplained = [own for own in by_depth if own and own[0].question not in asked_earlier]
    answered_cases = {score.question for score in scores if score.skill is Skill.CASE}
    return {
        CheckDoubt.INTERRUPTED: asking.run.status is not RunStatus.FINISHED,
        CheckDoubt.TOO_FEW_ANSWERS: asked(scores) < FEWEST_SAMPLES,
        CheckDoubt.TOO_FEW_RIGHT: asked(scores) >= FEWEST_SAMPLES and sum(s.right for s in scores) < _FEWEST_RIGHT,
        CheckDoubt.NOT_UNDER_LOAD: asked(score for score in scores if score.is_loaded) < _FEWEST_IN_A_PART,
        CheckDoubt.DEPTH_UNMEASURED: any(asked(own) < _FEWEST_IN_A_PART for own in by_depth),
        CheckDoubt.FACTS_MISSED: any(
            sum(s.right for s in own) < _LEAST_FACTS_SHARE * asked(own) for own in unexplained
        ),
        CheckDoubt.REPLICA_UNMEASURED: any(
            asked(score for score in scores if score.replica == name) < _FEWEST_RIGHT for name in asking.replicas
        ),
        CheckDoubt.CASES_LEFT: len(answered_cases) < asking.cases,
        CheckDoubt.UNPROVEN_DROP: any(contrast.verdict is Verdict.UNKNOWN for contrast in contrasts),
        CheckDoubt.NOTHING_IN_COMMON: earlier is not None and not since,
    }


def _most_telling(probes: Sequence[Probe], contrasts: Sequence[Contrast]) -> list[Probe]:
    """Nonsense, then the answers behind a drop, then the user's own cases."""
    dropped = [contrast for contrast in contrasts if contrast.verdict is not Verdict.PASS]

    def rank(probe: Probe) -> tuple[bool, ...]:
        is_behind_a_drop = any(
            c.replica in (None, probe.replica) and c.questions in (probe.question, probe.skill) for c in dropped
        )
        return probe.flaw is Flaw.FOREIGN_TEXT, is_nonsense(probe), is_behind_a_drop, probe.skill is Skill.CASE

    # Where the model is never right, its replies are all alike and show nothing.
    within_reach = {Skill.CASE, *(probe.skill for probe in probes if probe.is_right)}
    is_all_wrong = within_reach == {Skill.CASE}

    def is_worth_showing(probe: Probe) -> bool:
        if is_nonsense(probe):
            return True
        return probe.is_right is False and (is_all_wrong or probe.skill in within_reach or any(rank(probe)))

    return sorted(filter(is_worth_showing, probes), key=rank, reverse=True)[:_SHOWN_REPLIES]
