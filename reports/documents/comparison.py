"""A comparison, as a document."""

import itertools
import json
from collections.abc import Iterator

from reports.analysis.compare.changes import CONFIDENCE, Change, ChangeVerdict
from reports.analysis.compare.runs import Comparison
from reports.blocks import Block, Document, Heading, Table, Text
from reports.charts.results import ceiling_charts, change_charts
from reports.documents.ceiling import ceiling_headline, load_words
from reports.documents.phrases import TONES, change_words, simulated_label, value_words
from reports.words import listed, percent

_SENTENCES = {
    ChangeVerdict.WORSE: "B is worse than A",
    ChangeVerdict.BETTER: "B is better than A",
    ChangeVerdict.SAME: "No difference that matters between A and B",
    ChangeVerdict.UNKNOWN: "Unknown: the data cannot tell whether B differs from A",
}
_MOST_SETTING_CHARS = 200


def comparison_document(comparison: Comparison) -> Document:
    a, b, verdict = comparison.a, comparison.b, comparison.verdict
    has_changed = verdict in (ChangeVerdict.WORSE, ChangeVerdict.BETTER)
    deciding = ", ".join(change.metric.label for change in comparison.changes if change.verdict is verdict)
    blocks: list[Block] = [
        *simulated_label(a.simulated or b.simulated),
        Text(f"{_SENTENCES[verdict]}{f': {deciding}' if has_changed else ''}.", TONES[verdict]),
        *(Text(warning, "warn") for warning in comparison_warnings(comparison)),
    ]
    if level := compared_at(comparison):
        blocks.append(Text(f"Apart from the ceiling, the figures are those at {level}."))
    header = ["", "A", "B", "change", f"{percent(CONFIDENCE)} interval", "verdict"]
    blocks.append(Table(header, list(map(_change_row, comparison.changes))))
    blocks.append(
        Text(f"Changes under {percent(comparison.min_change)} are ignored. Longer runs narrow the intervals.")
    )
    if comparison.ceilings:
        blocks += ceiling_charts(dict(zip("AB", comparison.ceilings, strict=True)))
    else:
        blocks += change_charts(comparison.changes)
    if differing := comparison.settings_that_differ:
        settings = [row for key, pair in differing.items() for row in _setting_rows(key, *pair)]
        blocks += [Heading("Settings that differ"), Table(["", "A", "B"], settings)]
    name_a, name_b = (" ".join(filter(None, (run.name, run.run_id))) for run in (a, b))
    return Document("Comparison", f"A: {name_a} | B: {name_b}", blocks)


def comparison_warnings(comparison: Comparison) -> Iterator[str]:
    if workload := comparison.workload_differences:
        yield f"The workloads differ ({listed(workload)}), so a change may come from the traffic, not the server."
    if comparison.slos_differ:
        yield "The SLOs differ, so the two ceilings answer different questions and are not judged."
    for name, ceiling in zip("AB", comparison.ceilings or (), strict=False):
        if ceiling.has_unjudged_step:
            yield f"{name} has a step with no verdict, so its ceiling is only a range. {ceiling_headline(ceiling)}"
    for name in itertools.compress("AB", comparison.pruned):
        yield f"Rows of run {name} were pruned, so what happened in them is unknown."
    for name in itertools.compress("AB", comparison.limited):
        yield f"Run {name} was generator-limited, so its figures are not the server's."


def compared_at(comparison: Comparison) -> str | None:
    steps = comparison.common_steps
    return load_words(steps[0].level, steps[0].unit) if steps else None


def _change_row(change: Change) -> list[str]:
    metric = change.metric
    return [
        metric.label,
        value_words(metric, change.a),
        value_words(metric, change.b),
        change_words(metric, change.change),
        " to ".join(change_words(metric, edge) for edge in change.interval or ()) or "too little data",
        change.verdict or "not judged",
    ]


def _setting_rows(key: str, a: object, b: object) -> Iterator[list[str]]:
    """Of a mix or of stages, only the parts that differ."""
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        for index, pair in enumerate(zip(a, b, strict=True)):
            yield from _setting_rows(f"{key}[{index}]", *pair)
    elif isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        for name in a:
            yield from _setting_rows(f"{key}.{name}", a[name], b[name])
    elif a != b:
        yield [
            key,
            *(
                "not set" if v is None else v if isinstance(v, str) else json.dumps(v)[:_MOST_SETTING_CHARS]
                for v in (a, b)
            ),
        ]
