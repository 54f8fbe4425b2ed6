"""The list of runs, and its search."""

from collections.abc import Sequence
from dataclasses import dataclass

from reports.analysis.capacity.stored import stored_ceiling
from reports.analysis.check.results import stored_check
from reports.analysis.grid import stored_grid
from reports.analysis.report import stored_run_verdict
from reports.analysis.slo_verdict import worst_of
from reports.analysis.trends import NightRecord
from reports.blocks import Tone
from reports.documents.phrases import TONES
from reports.words import moment, number, percent
from telemetry.figures.scope import Scope, is_pruned
from telemetry.figures.totals import outcome_counts
from telemetry.records import Run, RunSource, RunStatus
from telemetry.results import Verdict
from telemetry.store.db import Db
from telemetry.units import ratio

LISTED_RUNS = 100


@dataclass
class Judged:
    verdict: Verdict | None = None
    requests: str = ""
    failed: str = ""  # empty if none did


@dataclass
class Row:
    run: Run
    began: str
    judged: Judged
    verdict: str
    tone: Tone
    note: str
    is_ticked: bool


class RunList:
    def __init__(self) -> None:
        self._judged: dict[object, Judged] = {}

    def rows(
        self, db: Db, runs: Sequence[Run], nights: Sequence[NightRecord], search: str, ticked: Sequence[str]
    ) -> tuple[list[Row], int]:
        """The newest that match, after any that are ticked, and how many match in all."""
        by_run, words = {night.run_id: night for night in nights}, search.lower().split()
        verdicts = set(words) & set(Verdict)

        def row(run: Run) -> Row:
            return self._row(db, run, by_run.get(run.run_id), run.run_id in ticked)

        def matches(run: Run) -> bool:
            missing = {word for word in words if word not in _searched_text(run)}
            return not missing or (missing <= verdicts and missing == {row(run).verdict})

        found = list(filter(matches, runs))
        kept = [run for run in runs if run.run_id in ticked and run not in found[:LISTED_RUNS]]
        return list(map(row, [*kept, *found[:LISTED_RUNS]])), len(found)

    def _row(self, db: Db, run: Run, night: NightRecord | None, is_ticked: bool) -> Row:
        is_live, key = run.status is RunStatus.RUNNING, (run.run_id, run.status, run.ended_at)
        if not is_live and key not in self._judged:
            self._judged[key] = _judge(db, run)
        judged = self._judged.get(key, Judged())
        verdict = worst_of(filter(None, (judged.verdict, night.verdict if night else None)))
        notes = ["by the nightly"] * (verdict is not judged.verdict)
        notes += [run.status] * (run.status is not RunStatus.FINISHED and bool(verdict or not is_live))
        notes += ["rows pruned"] * is_pruned(db, Scope.of(run))
        text, tone = verdict or ("running" if is_live else "no SLO"), TONES[verdict] if verdict else "plain"
        return Row(run, moment(run.began_s), judged, text, tone, ", ".join(notes), is_ticked)


def _searched_text(run: Run) -> str:
    tags = (f"{key}={value}" for key, value in (run.tags or {}).items())
    dates = moment(run.began_s, "%Y-%m-%d %H:%M:%S %B")
    own = (
        run.run_id,
        run.name,
        run.target,
        run.scenario,
        run.source,
        run.status,
        run.model,
        dates,
        "predicted" if run.is_predicted else "",
    )
    return " ".join(filter(None, (*own, *tags, *run.known_settings.replica, "simulated" * bool(run.simulated)))).lower()


def _judge(db: Db, run: Run) -> Judged:
    if run.source is RunSource.CEILING:
        return Judged(stored_ceiling(db, run).verdict)
    counts = outcome_counts(db, Scope.of(run))
    own = stored_grid(db, run) if run.source is RunSource.GRID else stored_check(db, run)
    verdict = (own or stored_run_verdict(db, run)).verdict
    failed = f"{percent(ratio(counts.failed, counts.ok + counts.failed))} failed" if counts.failed else ""
    return Judged(verdict, number(counts.requests) if counts.requests else "", failed)
