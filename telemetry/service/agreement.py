"""Makes the spells of several feeds agree: those of one lane that overlap are one, and a wider lane's come first."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from telemetry.service.spells import WHOLE, Lane, Sign, Spell, State
from telemetry.spans import join_neighbours

_SAME_EDGE_S = 5  # two feeds may see the same start or end this far apart


def is_within(spell: Spell, others: Sequence[Spell]) -> bool:
    """Whether it touches a silent or down spell of its own lane, or of a wider one."""
    return any(
        other.state is not State.FAILING
        and other.lane.contains(spell.lane)
        and other.overlaps(spell.start_s - 1, spell.end_s + 1)
        for other in others
    )


def in_agreement(spells: list[Spell], shortest_s: float) -> list[Spell]:
    def widest_first(lane: Lane) -> tuple[bool, bool, str]:
        return lane.replica is not None, lane != WHOLE, str(lane)

    agreed: list[Spell] = []
    for lane in sorted({spell.lane for spell in spells}, key=widest_first):
        own = sorted((spell for spell in spells if spell.lane == lane), key=lambda spell: spell.start_s)
        wider = sorted((spell for spell in agreed if spell.lane.contains(lane)), key=lambda spell: spell.start_s)
        for spell in join_neighbours(own, lambda first, second: second.start_s < first.end_s, _merged):
            agreed += [part for part in _outside(spell, wider) if part.duration_s >= shortest_s]
    return agreed


def _merged(first: Spell, second: Spell) -> Spell:
    """One spell from two that overlap. The one with the more direct sign is trusted, or else the one that came first.

    A less direct sign moves the start or the end only if it differs by more than `_SAME_EDGE_S`.
    """
    trusted, other = sorted((first, second), key=lambda spell: list(Sign).index(spell.sign))
    slack_s = 0 if trusted.sign is other.sign else _SAME_EDGE_S
    start_s = other.start_s if other.start_s < trusted.start_s - slack_s else trusted.start_s
    last = other if other.end_s > trusted.end_s + slack_s else trusted
    doubt_s = (min(trusted.doubt_s[0], other.doubt_s[0]), last.doubt_s[1])
    return replace(trusted, start_s=start_s, end_s=last.end_s, is_over=last.is_over, doubt_s=doubt_s)


def _outside(spell: Spell, wider: Sequence[Spell]) -> Iterator[Spell]:
    """The parts of a spell that no spell of a wider lane covers.

    Two feeds never see an edge at quite the same time, so a part that only just overhangs a wider spell is dropped.
    """
    start_s, overhang_s = spell.start_s, 0.0
    for other in (other for other in wider if other.overlaps(spell.start_s, spell.end_s)):
        overhang_s = max(_SAME_EDGE_S, other.duration_s / 4)
        if other.start_s - start_s > overhang_s:
            yield replace(spell, start_s=start_s, end_s=other.start_s, is_over=True)
        start_s = max(start_s, other.end_s)
    if spell.end_s - start_s > overhang_s:
        yield replace(spell, start_s=start_s)
