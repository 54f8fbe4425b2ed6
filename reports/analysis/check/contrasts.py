"""A model held to itself: under load, from the cache, on each replica, and since an earlier run."""

from collections import Counter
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
_LARGE_DROP, _SUSPICIOUS_CHANCE = 0.5, 0.02


def scores_of(probes: Sequence[Probe]) -> list[Score]:
    asked = Counter((p.skill, p.question, p.replica, p.is_loaded, p.is_warm, p.is_twin, p.is_right) for p in probes)
    keys = dict.fromkeys(key[:-1] for key in asked if key[-1] is not None)
    return [
        Score(
            skill=key[0], question=key[1], replica=key[2], is_loaded=key[3], is_warm=key[4], is_twin=key[5],
            asked=asked[*key, True] + asked[*key, False], right=asked[*key, True],
        )
        for key in keys
    ]  # fmt: skip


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
        return 0 < drop >= _LARGE_DROP * contrast.usual_share
    return drop >= _LARGE_DROP and contrast.chance < _SUSPICIOUS_CHANCE


def _each_contrast(scores: Sequence[Score], earlier: Sequence[Score]) -> Iterator[Contrast]:
    fresh = [score for score in scores if not score.is_twin]
    loaded, alone = ([score for score in fresh if score.is_loaded is side] for side in (True, False))
    yield from _by_question(Suspect.LOADED, loaded, alone, lambda s: (s.replica, s.is_warm))
    warm, cold = ([score for score in scores if score.is_warm is side] for side in (True, False))
    yield from _by_question(Suspect.WARM, warm, cold, lambda s: (s.replica, s.is_loaded))
    yield from _by_question(Suspect.COLD, [s for s in cold if not s.is_twin], warm, lambda s: (s.replica, s.is_loaded))
    for replica in sorted({score.replica for score in fresh}, key=str):  # None: through a proxy that names none
        own, others = ([score for score in fresh if (score.replica == replica) is side] for side in (True, False))
        yield from _by_question(Suspect.REPLICA, own, others, lambda s: s.is_loaded, replica)
    yield from _by_question(Suspect.TODAY, fresh, [s for s in earlier if not s.is_twin], lambda s: s.is_loaded)


def _by_question(
    suspect: Suspect,
    own: Sequence[Score],
    usual: Sequence[Score],
    condition: Callable[[Score], Hashable],
    replica: str | None = None,
) -> Iterator[Contrast]:
    """Each kind of question by itself, since a fault may show in only one, and ours all together."""
    counts: dict[tuple[str, str, Hashable], list[int]] = {}
    for side, scores in enumerate((own, usual)):
        for score in scores:
            cell = counts.setdefault((group_of(score), score.question, condition(score)), [0, 0, 0, 0])
            cell[2 * side] += score.asked
            cell[2 * side + 1] += score.right
    groups: dict[str | None, list[Stratum]] = {}
    for (group, _, _), cell in counts.items():
        if (stratum := Stratum(*cell)).asked and stratum.usual_asked:
            groups.setdefault(group, []).append(stratum)
    groups = {group: strata for group, strata in groups.items() if any(s.right or s.usual_right for s in strata)}
    if len(ours := [strata for group, strata in groups.items() if group != Skill.CASE]) > 1:
        groups = {None: [stratum for strata in ours for stratum in strata], **groups}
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
