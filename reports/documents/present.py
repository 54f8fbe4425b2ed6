"""What is wrong with a run that is still going, in words."""

from collections.abc import Iterator

from reports.words import count, listed, number, span
from telemetry.service.spells import Present, Sign, Spell, State


def trouble_words(present: Present) -> Iterator[str]:
    """Worst first."""
    for spell in present.told:
        if spell.sign is Sign.HEALTH and spell.lane.replica:
            yield f"{spell.lane.replica} is not answering health checks."
        else:
            yield _spell_words(spell, present.at_s)


def _spell_words(spell: Spell, now_s: float) -> str:
    which = f" for {spell.lane.name}" if spell.lane.name else ""
    if spell.sign is Sign.CANARY:
        return f"{spell.lane.replica} is giving bad replies to its canary."
    if spell.is_flawed:
        return (
            f"Replies are garbled or looping{which}: {number(spell.failed)} of {number(spell.failed + spell.served)}."
        )
    if spell.state is State.FAILING:
        return f"Requests are failing{which}: {number(spell.failed)} of {number(spell.failed + spell.served)}."
    parts = [f"{count(spell.held, 'request')} {'is' if spell.held == 1 else 'are'} waiting"] if spell.held else []
    parts += [f"{count(spell.failed, 'request')} failed"] if spell.failed else []
    counts = f", and {listed(parts)}" if parts else ""
    what = f"{spell.lane.replica} has stalled" if spell.lane.replica else "Nothing is being answered"
    return f"{what}{which}: no output for {span(round(now_s - spell.start_s))}{counts}."
