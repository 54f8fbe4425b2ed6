"""Findings about replies that were flawed."""

from collections.abc import Iterator

from reports.analysis.diagnosis.checks.lesser_flaws import LesserFlaws
from reports.analysis.diagnosis.harms.bad_replies import BadReplies
from reports.charts.panels import Panel
from reports.documents.flaws import REMEDIES, flaw_words
from reports.documents.postmortem.wording import Wording, WordingContext, words_for
from reports.words import capitalised, count, number
from telemetry.records import Flaw


def _shared(facts: BadReplies) -> Iterator[str]:
    if facts.client:
        yield f"nearly all were for {facts.client}"
    if above := facts.prompt_tokens:
        yield f"their prompts were long, at {number(above.flawed)} tokens against {number(above.sound)}"
    if above := facts.cached_tokens:
        yield f"they had hit the prefix cache, for {number(above.flawed)} tokens against {number(above.sound)}"
    if above := facts.in_flight:
        yield f"they came under load, with {number(above.flawed)} in flight against {number(above.sound)}"


@words_for.register
def _bad_replies(facts: BadReplies, context: WordingContext) -> Wording:
    who, shared = facts.replica or "the server", list(_shared(facts))
    among = count(facts.requests, "canary probe" if facts.is_by_canary else "request")
    observed = [
        f"From {context.clock(context.finding.start_s)}, of {among}, {flaw_words(facts.flaws) or 'most failed'}"
    ]
    observed += map(capitalised, shared)
    if not facts.came_back:
        observed.append("It was not seen to recover")
    return Wording(
        title=f"{who} gave bad replies for {context.lasting}",
        reason="; ".join([f"{who} gave bad replies ({flaw_words(facts.flaws) or 'empty or broken off'})", *shared]),
        observed=". ".join(observed) + ".",
        inferred="It may have begun as early as the round before." if facts.is_by_canary else None,
        remedy=(
            f"Restart {who}, which clears a corrupted cache or kernel state. If it comes back, run 'tidegauge check' "
            "on that replica with speculation and then prefix caching turned off, to find which brings it on."
        ),
        panel=Panel.OUTCOMES,
    )


@words_for.register
def _lesser_flaws(facts: LesserFlaws, context: WordingContext) -> Wording:
    which = "".join(f" {word} {name}" for word, name in (("for", facts.model), ("on", facts.replica)) if name)
    title = f"of {count(facts.requests, 'request')}, {flaw_words({facts.flaw: facts.flawed})}"
    by = f" {facts.answered_by} answered them." if facts.flaw is Flaw.OTHER_MODEL and facts.answered_by else ""
    return Wording(
        title=title + (f", all{which}" if which else ""),
        observed=f"From {context.clock(context.finding.start_s)}, {title}.{by}",
        remedy=REMEDIES[facts.flaw],
        panel=Panel.OUTCOMES,
    )
