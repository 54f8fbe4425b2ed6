"""A comparison, as a document."""

import itertools
import json
from collections.abc import Iterator

from reports.analysis.compare.changes import CONFIDENCE, Change
from reports.analysis.compare.paired import FAR_SLOWER
from reports.analysis.compare.runs import Comparison
from reports.analysis.compare.verdict import ChangeVerdict
from reports.analysis.verdicts import RunProblem
from reports.blocks import Block, Bullets, Document, Heading, Table, Text, TonedText
from reports.charts.changes import change_charts
from reports.charts.results import ceiling_charts, grid_charts
from reports.documents.ceiling import ceiling_headline, load_words
from reports.documents.grid import grid_warnings
from reports.documents.phrases import (
    TONES,
    change_words,
    estimate_words,
    headline_words,
    predicted_label,
    simulated_label,
    value_words,
)
from reports.words import listed, moment, number, percent
from telemetry.records import Run
from telemetry.results import Verdict

_SENTENCES = {
    ChangeVerdict.WORSE: "B is worse than A",
    ChangeVerdict.BETTER: "B is better than A",
    ChangeVerdict.SAME: "No difference that matters between A and B",
    ChangeVerdict.UNKNOWN: "Unknown: the data cannot tell whether B differs from A",
}
_PROBLEMS = {
    RunProblem.INTERRUPTED: "was interrupted, so it did not measure what was planned",
    RunProblem.RECORDS_MISSING: "has records missing, so its figures are of only part of its traffic",
    RunProblem.FAILURES_HIDDEN: "had a spell of short replies, so it may have dead streams that count as ok",
    RunProblem.GENERATOR_LIMITED: "was generator-limited, so its figures are not the server's",
    RunProblem.NONE_SUCCEEDED: "had no request that succeeded",
    RunProblem.MOSTLY_FAILED: "had more requests that failed or hung than succeeded",
    RunProblem.MOSTLY_OTHER_WORK: "had most of its prompts cut, or answered by another model",
}
_MOST_SETTING_CHARS = 200
_MOST_NAMED = 8  # of the changes that decided the verdict


def comparison_document(comparison: Comparison) -> Document:
    a, b, verdict = comparison.a, comparison.b, comparison.verdict
    blocks: list[Block] = [
        *predicted_label(a, "A"),
        *predicted_label(b, "B"),
        *simulated_label(a.simulated or b.simulated),
        *_prediction_error_blocks(comparison),
        Text(_verdict_sentence(comparison), TONES[verdict]),
        *(Text(warning, "warn") for warning in comparison_warnings(comparison)),
    ]
    if level := compared_at(comparison):
        blocks.append(Text(f"Apart from the ceiling, the figures are those at {level}."))
    header = ["", "A", "B", "change", f"{percent(CONFIDENCE)} interval", "verdict"]
    blocks.append(Table(header, list(map(_change_row, comparison.changes))))
    blocks.append(
        Text(f"Changes under {percent(comparison.min_change)} are ignored. Longer runs narrow the intervals.")
    )
    if pairing := comparison.pairing:
        tallies = [
            f"{t.timing.label}: {number(t.slower_in_b)} took over {FAR_SLOWER} times as long in B as in A, "
            f"and {number(t.slower_in_a)} the reverse."
            for t in pairing.tallies
        ]
        blocks += [
            Text(f"Both sent the same {number(pairing.requests)} requests, so their times are compared in pairs."),
            Bullets(tallies),
        ]
    if comparison.ceilings:
        blocks += ceiling_charts(dict(zip("AB", comparison.ceilings, strict=True)))
    elif comparison.grids:
        blocks += grid_charts(dict(zip("AB", comparison.grids, strict=True)))
    else:
        blocks += change_charts(comparison.changes)
    for part, by_part in (("kind", comparison.by_kind), ("model", comparison.by_model)):
        if part_rows := [[name, *_change_row(change)] for name, found in by_part.items() for change in found]:
            blocks += [Heading(f"By {part}"), Table([part, *header], part_rows)]
    blocks += _server_blocks(comparison)
    if differing := comparison.settings_that_differ:
        settings = [row for key, pair in differing.items() for row in _setting_rows(key, *pair)]
        blocks += [Heading("Settings that differ"), Table(["", "A", "B"], settings)]
    return Document("Comparison", f"A: {_run_words(a)} | B: {_run_words(b)}", blocks)


def _run_words(run: Run) -> str:
    name = " ".join(filter(None, (run.name, run.run_id)))
    return f"{name}, from {moment(run.began_s)}"


def _verdict_sentence(comparison: Comparison) -> str:
    """If there is a change, the sentence names the figures that show it."""
    verdict = comparison.verdict
    if verdict not in (ChangeVerdict.WORSE, ChangeVerdict.BETTER):
        return f"{_SENTENCES[verdict]}."
    labels = [change.metric.label for change in comparison.changes if change.verdict is verdict]
    for part, found in (*comparison.by_kind.items(), *comparison.by_model.items()):
        labels += [f"{change.metric.label} of {part}" for change in found if change.verdict is verdict]
    deciding = ", ".join(labels[:_MOST_NAMED])
    if len(labels) > _MOST_NAMED:
        deciding += f" and {len(labels) - _MOST_NAMED} more"
    return f"{_SENTENCES[verdict]}: {deciding}."


def _prediction_error_blocks(comparison: Comparison) -> Iterator[Block]:
    rows = []
    for miss in comparison.prediction_errors:
        label, words = headline_words(miss.figure)
        within = TonedText("inside", "good") if miss.is_within else TonedText("outside", "bad")
        rows.append([label, estimate_words(miss.predicted, words), words(miss.measured), f"{miss.error:+.1%}", within])
    if rows:
        yield Table(["", "predicted", "measured", "out by", "its interval"], rows)


def _server_blocks(comparison: Comparison) -> Iterator[Block]:
    if changed := comparison.server_changes:
        rows = [[name, *pair] for name, pair in changed.items()]
        yield from (Heading("What changed on the server"), Table(["", "A", "B"], rows))
    elif changed is not None:
        yield Text("The server's own account of itself is the same in both.")
    elif comparison.a.server or comparison.b.server:
        yield Text("Whether the server changed is unknown: only one of the runs has its account of itself.")


def comparison_warnings(comparison: Comparison) -> Iterator[str]:
    if comparison.has_mix_changed:
        yield "The mix of models changed, so times are judged for each model, and not for the whole."
    if workload := comparison.workload_differences:
        yield f"The workloads differ ({listed(workload)}), so a change may come from the traffic, not the server."
    if comparison.slos_differ:
        yield "The SLOs differ, so the two ceilings answer different questions and are not judged."
    for name, ceiling in zip("AB", comparison.ceilings or (), strict=False):
        if ceiling.has_unjudged_step:
            yield f"{name} has a step with no verdict, so its ceiling is only a range. {ceiling_headline(ceiling)}"
    for name, grid in zip("AB", comparison.grids or (), strict=False):
        yield from (f"{name}: {warning}" for warning in grid_warnings(grid))
    for name in itertools.compress("AB", comparison.pruned):
        yield f"Rows of run {name} were pruned, so what happened in them is unknown."
    for name, own in zip("AB", comparison.own_verdicts, strict=True):
        yield from (f"Run {name} {_PROBLEMS[problem]}." for problem in own.problems)
        if own.verdict is Verdict.FAIL:
            yield f"Run {name} missed an SLO of its own, as its report shows."


def compared_at(comparison: Comparison) -> str | None:
    steps = comparison.common_steps
    return load_words(steps[0].level, steps[0].unit) if steps else None


def _change_row(change: Change) -> list[str]:
    metric = change.metric
    return [
        metric.label,
        value_words(metric, change.a),
        value_words(metric, change.b),
        TonedText(change_words(metric, change.change), TONES.get(change.verdict or ChangeVerdict.SAME, "plain")),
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
        yield [key, _setting_words(a), _setting_words(b)]


def _setting_words(value: object) -> str:
    if value is None:
        return "not set"
    return value if isinstance(value, str) else json.dumps(value)[:_MOST_SETTING_CHARS]
