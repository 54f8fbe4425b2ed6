"""The list of runs, and its search."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dashboards.site.findings import incidents_tile, state_of
from dashboards.site.recent import RecentDays
from reports.analysis.capacity.stored import stored_ceiling
from reports.analysis.check.results import stored_check
from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.grid import stored_grid
from reports.analysis.report import stored_run_verdict
from reports.analysis.slo_verdict import worst_of
from reports.analysis.trends import NightRecord
from reports.blocks import Tile, Tone
from reports.documents.phrases import TONES
from reports.words import count, moment, number, percent
from telemetry.figures.scope import Scope, is_pruned
from telemetry.figures.totals import outcome_counts
from telemetry.records import OVERLOADED_ON_PURPOSE, Run, RunSource, RunStatus
from telemetry.results import Verdict
from telemetry.store.db import Db
from telemetry.units import ratio

LISTED_RUNS = 100
_MOST_CAUSES = 3
# The words that a row can show only once its run has been judged or diagnosed.
_WORKED_OUT_WORDS = {
    *Verdict,
    *(word for code in FindingCode for word in code.split("_")),
    *("no", "slo", "by", "the", "nightly", "rows", "pruned", "failed", "incident", "none", "found"),
}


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
    incidents: Tile
    verdict: str
    tone: Tone
    note: str
    is_ticked: bool

    @property
    def worked_out_words(self) -> set[str]:
        shown = (self.judged.requests, self.judged.failed, self.incidents.value, self.incidents.note)
        return set(_words(" ".join((*shown, self.verdict, self.note))))


class RunList:
    def __init__(self) -> None:
        self._judged: dict[object, Judged] = {}

    def rows(
        self, recent: RecentDays, runs: Sequence[Run], nights: Sequence[NightRecord], search: str, ticked: Sequence[str]
    ) -> tuple[list[Row], int]:
        """The newest that match, after any that are ticked, and how many match in all."""
        by_run, words = {night.run_id: night for night in nights}, _words(search)

        def row(run: Run) -> Row:
            return self._row(recent, run, by_run.get(run.run_id), run.run_id in ticked)

        def matches(run: Run) -> bool:
            """Judging every run is slow, so it is done only for words that could come of it."""
            missing = {word for word in words if word not in _stored_text(run)}
            if not missing:
                return True
            return all(map(_may_be_worked_out, missing)) and missing <= row(run).worked_out_words

        found = list(filter(matches, runs))
        kept = [run for run in runs if run.run_id in ticked and run not in found[:LISTED_RUNS]]
        return list(map(row, [*kept, *found[:LISTED_RUNS]])), len(found)

    def _row(self, recent: RecentDays, run: Run, night: NightRecord | None, is_ticked: bool) -> Row:
        is_live, key = run.status is RunStatus.RUNNING, state_of(recent.db, run)
        if not is_live and key not in self._judged:
            self._judged[key] = _judge(recent.db, run)
        judged = self._judged.get(key, Judged())
        verdict = worst_of(filter(None, (judged.verdict, night.verdict if night else None)))
        notes = {
            "by the nightly": verdict is not judged.verdict,
            run.status: run.status is not RunStatus.FINISHED and bool(verdict or not is_live),
            "rows pruned": is_pruned(recent.db, Scope.of(run)),
        }
        note = ", ".join(text for text, applies in notes.items() if applies)
        text = verdict or ("running" if is_live else "no SLO")
        tone = TONES[verdict] if verdict else "plain"
        return Row(run, moment(run.began_s), judged, _incidents(recent, run), text, tone, note, is_ticked)


def _incidents(recent: RecentDays, run: Run) -> Tile:
    if run.is_predicted or run.source in OVERLOADED_ON_PURPOSE:
        return Tile("Incidents", "")
    if not (found := recent.of_whole(run)):
        return Tile("Incidents", "…" if recent.is_pending else "")
    tile = replace(incidents_tile([found]), note=", ".join(found.causes[:_MOST_CAUSES]))
    return replace(tile, value=count(found.incidents, "incident")) if found.incidents else tile


def _words(text: str) -> list[str]:
    words = (word.strip("(),") for word in text.lower().split())
    return ["incident" if word == "incidents" else word for word in words if word]


def _may_be_worked_out(word: str) -> bool:
    return word in _WORKED_OUT_WORDS or bool(re.fullmatch(r"[<>]?[\d,.]+%?", word))


def _stored_text(run: Run) -> str:
    tags = (f"{key}={value}" for key, value in (run.tags or {}).items())
    dates = moment(run.began_s, "%Y-%m-%d %H:%M:%S UTC %B")
    labels = ("predicted" if run.is_predicted else "", "simulated" if run.simulated else "")
    own = (run.run_id, run.name, run.target, run.scenario, run.source, run.status, run.model, dates)
    return " ".join(filter(None, (*own, *labels, *tags, *run.known_settings.replica))).lower()


def _judge(db: Db, run: Run) -> Judged:
    if run.source is RunSource.CEILING:
        return Judged(stored_ceiling(db, run).verdict)
    counts = outcome_counts(db, Scope.of(run))
    own = stored_grid(db, run) if run.source is RunSource.GRID else stored_check(db, run)
    verdict = (own or stored_run_verdict(db, run)).verdict
    failed = f"{percent(ratio(counts.failed, counts.ok + counts.failed))} failed" if counts.failed else ""
    return Judged(verdict, number(counts.requests) if counts.requests else "", failed)
