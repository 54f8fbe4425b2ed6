"""The what-if page: a prediction beside what was measured. It stores nothing, and its work is bounded."""

import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from dashboards.site.page import Page, run_link
from perfmodel.estimates import HEADLINES
from perfmodel.settings import as_written
from reports.analysis.compare.predicted import measured_headline
from reports.analysis.prediction.choice import Predictions
from reports.blocks import Block, Document, Heading, Table, Text
from reports.documents.phrases import estimate_words, headline_words
from reports.documents.prediction import prediction_blocks, server_flags, setting_name
from reports.words import clock_within, number
from telemetry.errors import BadInput, TidegaugeError
from telemetry.figures.scope import Scope
from telemetry.records import Run, RunSource
from telemetry.store.access import find_run, list_runs
from telemetry.store.db import Db

# These bound one prediction, since the dashboard makes no other page meanwhile.
MOST_REQUESTS = 10_000
MOST_SETTINGS = 6
MOST_USERS = 512
MOST_SPEED = 100

SCENARIOS = ("chat", "agent", "synthetic")
SCENARIO_DURATION = "5m"
_SCENARIO_PREFIX = "scenario:"
_MOST_LISTED = 100
SETTINGS = {
    "max_seqs": "Requests at once, such as 8,12",
    "token_budget": "Tokens in a step",
    "long_prefill_tokens": "Longest piece of a prompt",
    "kv_tokens": "Tokens in the KV cache",
    "replicas": "Replicas",
    "routing": "least_conn, round_robin or sticky",
    "prefix_cache": "on or off",
}


@dataclass
class Question:
    """Each field is the flag of `tidegauge predict` that has its name."""

    fit: str
    scenario: str
    changes: list[str]
    slo: list[str]
    model: str | None
    users: int | None = None
    from_run: str | None = None
    speed: float = 1
    trace_span_s: tuple[float, float] | None = None

    @property
    def load_words(self) -> list[str]:
        flags: dict[str, object] = {"--from-run": self.from_run, "--users": self.users, "--model": self.model}
        flags |= {"--duration": SCENARIO_DURATION} if self.users else {}
        flags |= {"--speed": f"{self.speed:g}"} if self.speed != 1 else {}
        if self.trace_span_s:
            flags |= {"--trace-from": f"{self.trace_span_s[0]:.3f}s", "--trace-to": f"{self.trace_span_s[1]:.3f}s"}
        pairs = [*flags.items(), *(("--slo", rule) for rule in self.slo)]
        return [self.scenario, *(str(word) for pair in pairs if pair[1] for word in pair)]


@dataclass
class _Measured:
    run: Run
    figures: dict[str, float | None]
    notes: Sequence[str]

    @classmethod
    def of(cls, db: Db, run: Run, scope: Scope, notes: Sequence[str] = ()) -> "_Measured":
        return cls(run, {name: measured_headline(db, scope, name) for name in HEADLINES}, notes)


# Scenarios and traces belong to the load generator, which the dashboard does not import.
Predictor = Callable[[Question, Path], Predictions]


@dataclass
class WhatIf:
    store: Path
    opened: Callable[[], AbstractContextManager[Db]]
    predictor: Predictor

    def page(self, form: Mapping[str, str]) -> Page:
        with self.opened() as db:
            runs = [run for run in list_runs(db) if not run.is_predicted and run.source is not RunSource.WATCH]
        blocks: list[Block] = []
        if not runs:
            blocks.append(Text("There is nothing to fit on yet. Run: tidegauge grid --profile fit"))
        try:
            if form.get("fit"):
                blocks += self._answer(form, runs)
        except TidegaugeError as error:
            blocks = [Text(str(error), "warn")]
        asked = {form.get("fit"), form.get("traffic")}
        listed = [run for place, run in enumerate(runs) if place < _MOST_LISTED or run.run_id in asked]
        traffic = {run.run_id: run.title for run in listed if run.source not in (RunSource.GRID, RunSource.CHECK)}
        traffic |= {_SCENARIO_PREFIX + name: f"The scenario {name}" for name in SCENARIOS}
        fits = {run.run_id: run.title for run in sorted(listed, key=lambda run: run.source is not RunSource.GRID)}
        values = {"form": form, "fits": fits, "traffic": traffic, "settings": SETTINGS}
        subtitle = "Predicts settings that you have not tried. No traffic is sent, and nothing is stored."
        return Page(Document("What if", subtitle, blocks), "what_if.html", values=values)

    def _answer(self, form: Mapping[str, str], runs: Sequence[Run]) -> list[Block]:
        question = _question(form)
        with self.opened() as db:
            fitted = find_run(db, question.fit)
            measured = (
                _measure_replayed_run(db, question)
                if question.from_run
                else _measure_similar_run(db, question, fitted, runs)
            )
        found = self.predictor(question, self.store)
        blocks: list[Block] = [
            Heading("Predicted, beside what was measured"),
            *_comparison_blocks(found, measured, question),
        ]
        blocks += [Heading("To confirm it"), *_confirmation_blocks(found, question, fitted)]
        return [*blocks, Heading("The prediction in full"), *prediction_blocks(found)]


def _question(form: Mapping[str, str]) -> Question:
    def text(name: str) -> str:
        return form.get(name, "").strip()

    def amount(name: str, label: str, most: int) -> float:
        try:
            if 0 < (value := float(text(name) or 1)) <= most:
                return value
        except ValueError:
            pass
        raise BadInput(f"{label} must be a number above 0, and at most {most}. 'tidegauge predict' takes more.")

    changes = [f"{key}={text(key)}" for key in SETTINGS if text(key)]
    if (settings := math.prod(len(change.split(",")) for change in changes)) > MOST_SETTINGS:
        raise BadInput(
            f"That is {settings:,} settings, and this page tries {MOST_SETTINGS}. 'tidegauge predict' takes more."
        )
    slo = [rule.strip() for rule in text("slo").split(",") if rule.strip()]
    question = Question(text("fit"), "replay", changes, slo, text("model") or None)
    if not (traffic := text("traffic")):
        raise BadInput("Choose some traffic.")
    if not traffic.startswith(_SCENARIO_PREFIX):
        return replace(question, from_run=traffic, speed=amount("speed", "Speed", MOST_SPEED))
    scenario = traffic.removeprefix(_SCENARIO_PREFIX)
    if scenario not in SCENARIOS:  # any other name would be taken for a file's
        raise BadInput(f"There is no scenario '{scenario}'. Choose one from the list.")
    return replace(question, scenario=scenario, users=max(1, round(amount("users", "Users", MOST_USERS))))


def _measure_replayed_run(db: Db, question: Question) -> _Measured:
    """The figures of the run that is replayed. For a large one, it also narrows `question` to its busiest stretch."""
    run = find_run(db, question.from_run)
    scope, notes = Scope(run.run_ids), []
    sent = f"SELECT epoch(sent_at) - coalesce(wait_ms, 0) / 1000 AS at_s FROM {scope.requests}"
    first_s, since_s, length_s = db.values(
        f"""SELECT min(at_s), arg_min(at_s, length_s), min(length_s)
            FROM (SELECT at_s, lead(at_s, {MOST_REQUESTS}) OVER (ORDER BY at_s) - at_s AS length_s FROM ({sent}))"""
    )
    if length_s is not None:
        question.trace_span_s = since_s - first_s, since_s - first_s + length_s
        scope, clock = scope.within(since_s, since_s + length_s), clock_within(first_s, since_s + length_s)
        notes = [f"Both are of its busiest {number(MOST_REQUESTS)} requests, from {clock(since_s)}."]
    if question.speed != 1:
        notes.append(f"The prediction is for {question.speed:g} times the measured rate.")
    if question.model and db.exists(f"FROM {scope.requests} WHERE model = ?", question.model):
        scope = replace(scope, model=question.model)
    return _Measured.of(db, run, scope, notes)


def _measure_similar_run(db: Db, question: Question, fitted: Run, runs: Sequence[Run]) -> _Measured | None:
    """The latest real run of that scenario with so many users, on the fitted target."""
    for run in runs:
        is_alike = (run.source, run.target, run.scenario) == (RunSource.RUN, fitted.target, question.scenario)
        if is_alike and (run.settings or {}).get("users") == question.users:
            return _Measured.of(db, run, Scope.of(run))
    return None


def _comparison_blocks(found: Predictions, measured: _Measured | None, question: Question) -> Iterator[Block]:
    rows = []
    for name in HEADLINES:
        label, words = headline_words(name)
        own = words(measured.figures[name]) if measured else "not run"
        rows.append([label, own, *(estimate_words(one.figures[name], words) for one in found.predictions)])
    yield Table(["", "measured", *(f"predicted, {setting_name(found, one)}" for one in found.predictions)], rows)
    if not measured:
        yield Text(f"No stored run is of {question.scenario} with {question.users} users on this target.")
        return
    yield run_link(measured.run, "Measured in ")
    yield from map(Text, measured.notes)


def _confirmation_blocks(found: Predictions, question: Question, fitted: Run) -> Iterator[Block]:
    chosen = found.choice.chosen or found.choice.closest or found.predictions[0]
    changes = [word for change in as_written(chosen.settings, found.varied) for word in ("--set", change)]
    flags = server_flags(found, chosen.settings)
    yield Text(f"Start the server with {flags}. Then run:" if flags else "Run:")
    for words in (
        ["predict", *question.load_words, "--fit", question.fit, *changes, "--name", "predicted"],
        ["run", *question.load_words, "--target", fitted.target or "URL", "--name", "confirmed"],
        ["compare", "predicted", "confirmed"],
    ):
        yield Text(shlex.join(["tidegauge", *words]))
