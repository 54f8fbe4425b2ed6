"""Compares a model's answers with its own: under load, from the cache, on each replica, and since an earlier run.

Each such contrast is an exact test from `counts.py`. All of a check's contrasts share one allowance for false alarms.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from reports.analysis.check.counts import (
    Stratum,
    chance_of_so_few,
    largest_likely_drop,
    least_possible_chance,
    shared_threshold,
    usual_share,
)
from reports.analysis.check.results import Contrast, Score, Suspect, group_of
from telemetry.records import Probe, Skill
from telemetry.results import Verdict

FALSE_ALARM_CHANCE = 0.005  # for all of a check's contrasts together
# A drop that is not proven still keeps a check from passing if it is this large, and this unlikely by chance.
_LARGE_DROP = 0.5
_SUSPICIOUS_CHANCE = 0.02


def scores_of(probes: Sequence[Probe]) -> list[Score]:
    scores: dict[Hashable, Score] = {}
    for probe in probes:
        if probe.is_right is None:
            continue
        key = probe.skill, probe.question, probe.replica, probe.is_loaded, probe.is_warm, probe.is_twin
        if key not in scores:
            scores[key] = Score(
                skill=probe.skill,
                question=probe.question,
                replica=probe.replica,
                is_loaded=probe.is_loaded,
                is_warm=probe.is_warm,
                is_twin=probe.is_twin,
                asked=0,
                right=0,
            )
        scores[key].asked += 1
        if probe.is_right:
            scores[key].right += 1
    return list(scores.values())


def contrasts_of(scores: Sequence[Score], earlier: Sequence[Score]) -> list[Contrast]:
    found = list(_each_contrast(scores, earlier))
    threshold = shared_threshold([contrast.least_chance for contrast in found], FALSE_ALARM_CHANCE)
    for contrast in found:
        if contrast.chance <= threshold:
            contrast.verdict = Verdict.FAIL
        elif _is_suspicious(contrast):
            contrast.verdict = Verdict.UNKNOWN
    return found


def _is_suspicious(contrast: Contrast) -> bool:
    drop = contrast.usual_share - contrast.right / contrast.asked
    if contrast.questions == Skill.CASE and contrast.suspect is Suspect.TODAY:
        # A few cases can never show more than chance, and their owner would still want to know that half were lost.
        return drop > 0 and drop >= _LARGE_DROP * contrast.usual_share
    return drop >= _LARGE_DROP and contrast.chance < _SUSPICIOUS_CHANCE


def _each_contrast(scores: Sequence[Score], earlier: Sequence[Score]) -> Iterator[Contrast]:
    fresh = [score for score in scores if not score.is_twin]
    loaded = [score for score in fresh if score.is_loaded]
    alone = [score for score in fresh if not score.is_loaded]
    yield from _by_question(Suspect.LOADED, loaded, alone, lambda s: (s.replica, s.is_warm))
    warm, cold = ([score for score in scores if score.is_warm is side] for side in (True, False))
    yield from _by_question(Suspect.WARM, warm, cold, lambda s: (s.replica, s.is_loaded))
    yield from _by_question(Suspect.COLD, [s for s in cold if not s.is_twin], warm, lambda s: (s.replica, s.is_loaded))
    for replica in sorted({score.replica for score in fresh}, key=str):  # None: through a proxy that names none
        own = [score for score in fresh if score.replica == replica]
        others = [score for score in fresh if score.replica != replica]
        yield from _by_question(Suspect.REPLICA, own, others, lambda s: s.is_loaded, replica)
    yield from _by_question(Suspect.TODAY, fresh, [s for s in earlier if not s.is_twin], lambda s: s.is_loaded)


def _asked_and_right(scores: Sequence[Score]) -> tuple[int, int]:
    return sum(score.asked for score in scores), sum(score.right for score in scores)


def _by_question(
    suspect: Suspect,
    own: Sequence[Score],
    usual: Sequence[Score],
    condition: Callable[[Score], Hashable],
    replica: str | None = None,
) -> Iterator[Contrast]:
    """A contrast for each kind of question, since a fault may show in only one, and one for all but the user's cases.

    Answers are compared only with those to the same question that have the same `condition`.
    """
    by_stratum: dict[tuple[str, str, Hashable], tuple[list[Score], list[Score]]] = defaultdict(lambda: ([], []))
    for side, scores in enumerate((own, usual)):
        for score in scores:
            by_stratum[group_of(score), score.question, condition(score)][side].append(score)
    groups: dict[str | None, list[Stratum]] = {}
    for (group, _, _), (own_scores, usual_scores) in by_stratum.items():
        stratum = Stratum(*_asked_and_right(own_scores), *_asked_and_right(usual_scores))
        if stratum.asked and stratum.usual_asked:
            groups.setdefault(group, []).append(stratum)
    # No drop can show in questions that neither side ever got right.
    groups = {group: strata for group, strata in groups.items() if any(s.right or s.usual_right for s in strata)}
    built_in = [strata for group, strata in groups.items() if group != Skill.CASE]
    if len(built_in) > 1:
        groups = {None: [stratum for strata in built_in for stratum in strata], **groups}
    for questions, strata in groups.items():
        yield Contrast(
            suspect=suspect,
            replica=replica,
            questions=questions,
            asked=sum(stratum.asked for stratum in strata),
            right=sum(stratum.right for stratum in strata),
            usual_share=usual_share(strata),
            chance=chance_of_so_few(strata),
            least_chance=least_possible_chance(strata),
            rules_out=largest_likely_drop(strata),
        )
