"""Why a request or a session took as long as it did."""

from collections import Counter
from collections.abc import Iterator, Sequence

from reports.analysis.explanation import Explanation, Parts, Pause, Turn
from reports.blocks import Block, Chart, Document, Heading, Table, Text
from reports.charts.data import Bar, Waterfall
from reports.documents.cache_misses import miss_remedies, miss_words
from reports.documents.phrases import describe, predicted_label, simulated_label
from reports.words import UNKNOWN, capitalised, clock, count, listed, ms, number, percent

_MOST_ROWS = 60
_MOST_HOLDERS = 5
_PARTS = {name: name.replace("_", " ") for name in Parts.__struct_fields__}
_PAUSES = {Pause.TOOL: "tools", Pause.HUMAN: "humans"}


def explanation_document(found: Explanation) -> Document:
    turns = found.turns
    has_several = len(turns) > 1
    slowest = max(turns, key=lambda turn: turn.latency_ms)
    # Only the slowest turns of a long session are shown.
    kept = {turn.request_id for turn in sorted(turns, key=lambda turn: -turn.latency_ms)[:_MOST_ROWS]}
    shown = [(place, turn) for place, turn in enumerate(turns, 1) if turn.request_id in kept]
    blocks: list[Block] = [
        *predicted_label(found.run),
        *simulated_label(found.run.simulated),
        Text(explanation_summary(found)),
    ]
    if found.is_rough:
        blocks.append(
            Text(f"Only {count(found.fitted_on, 'request')} could be fitted, so what is modelled is rough.", "warn")
        )
    bars: list[Bar] = []
    for place, turn in shown:
        bars += _bars(f"turn {place}" if has_several else "request", turn, turns[0])
    blocks.append(Chart("Where the time went", Waterfall(bars, [*_PARTS.values(), *_PAUSES.values()])))
    if has_several:
        blocks += [Heading("The session"), _totals(found), Heading("Its turns"), _turns(shown)]
        blocks.append(Heading(f"Its slowest turn: {slowest.request_id}"))
    blocks += _turn_blocks(slowest)
    blocks += miss_remedies([turn.cache_miss for turn in turns if turn.cache_miss])
    title = f"Session {found.session_id}" if found.session_id else f"Request {turns[0].request_id}"
    return Document(title, f"{found.run.title}: {describe(found.run)}", blocks)


def _times_ms(found: Explanation) -> dict[str, float]:
    times_ms = {label: sum(getattr(turn.parts_ms, name) for turn in found.turns) for name, label in _PARTS.items()}
    return times_ms | {label: found.paused_ms(pause) for pause, label in _PAUSES.items()}


def explanation_summary(found: Explanation) -> str:
    times_ms, turns = _times_ms(found), found.turns
    largest = [f"{label} {ms(time_ms)}" for label, time_ms in Counter(times_ms).most_common(3) if time_ms >= 1]
    took = f"{count(len(turns), 'turn')} took" if len(turns) > 1 else f"Sent at {clock(turns[0].start_s)}, it took"
    parts = f": {listed(largest)}" if largest else ""
    text = f"{took} {ms(sum(times_ms.values()))}{parts}."
    if failed := Counter(turn.outcome for turn in turns if turn.outcome != "ok"):
        return f"{text} {count(failed.total(), 'request')} did not end well ({listed(list(failed))})."
    if not any(turn.alone_ms for turn in turns):
        return text
    alone_ms = sum(turn.alone_ms or 0 for turn in turns) + sum(map(found.paused_ms, Pause))
    return f"{text} Alone on the server it would have taken about {ms(alone_ms)} (modelled)."


def _bars(name: str, turn: Turn, first: Turn) -> Iterator[Bar]:
    at_s = turn.start_s - first.start_s
    if turn.pause_for:
        yield Bar(name, _PAUSES[turn.pause_for], at_s - turn.pause_ms / 1000, at_s)
    early = {part: getattr(turn.before_first_token_ms, part) for part in _PARTS}
    late = {part: getattr(turn.parts_ms, part) - early[part] for part in _PARTS}
    for part, time_ms in (*early.items(), *late.items()):
        if time_ms > 0:
            end_s = at_s + time_ms / 1000
            yield Bar(name, _PARTS[part], at_s, end_s)
            at_s = end_s


def _totals(found: Explanation) -> Table:
    times_ms = _times_ms(found)
    whole_ms = sum(times_ms.values()) or 1
    return Table(
        ["part", "time", "share"], [[capitalised(k), ms(v), percent(v / whole_ms)] for k, v in times_ms.items()]
    )


def _turns(shown: Sequence[tuple[int, Turn]]) -> Table:
    rows = [
        [
            str(place),
            f"{ms(turn.pause_ms)} ({turn.pause_for})" if turn.pause_for else "",
            *(ms(getattr(turn.parts_ms, part)) for part in _PARTS),
            ms(turn.alone_ms),
            miss_words(turn.cache_miss) if turn.cache_miss else "",
        ]
        for place, turn in shown
    ]
    return Table(["turn", "pause before", *_PARTS.values(), "alone", "cache miss"], rows)


def _turn_blocks(turn: Turn) -> Iterator[Block]:
    def source(part: str) -> str:
        if part == "unexplained":
            return "what is left"
        return "the server's own timings" if part in turn.by_the_server else "modelled"

    rows = [[capitalised(label), ms(getattr(turn.parts_ms, part)), source(part)] for part, label in _PARTS.items()]
    rows += [["Whole", ms(turn.latency_ms), "measured"], ["Alone on the server", ms(turn.alone_ms), "modelled"]]
    yield Table(["part", "time", "from"], rows)
    if holders := turn.held_by[:_MOST_HOLDERS]:
        rows = [[one.request_id, one.client or UNKNOWN, number(one.prompt_tokens), ms(one.ms)] for one in holders]
        yield Table(["queued behind or held by", "whose", "prompt tokens", "time (modelled)"], rows)
    if miss := turn.cache_miss:
        lost = f", which took about {ms(miss.lost_ms)}" if miss.lost_ms else ""
        yield Text(
            f"{count(miss.tokens, 'token')} had to be read again{lost}: {miss_words(miss)}.", label="Cache miss:"
        )
