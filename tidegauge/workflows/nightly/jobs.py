"""A night's jobs. Each gives one result, and none can stop the others."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from loadgen.sim.host import simulator
from reports.analysis.capacity.results import Ceiling
from reports.analysis.check.results import Check, stored_check
from reports.analysis.compare.runs import ADDED_WORKLOAD, WORKLOAD
from reports.analysis.diagnosis.postmortem import Diagnosis, diagnose
from reports.analysis.grid import Grid
from reports.analysis.nights import (
    JobKind,
    JobResult,
    JobVerdict,
    history_key,
    judge_ceiling_job,
    judge_grid_job,
    judge_report_job,
    values_by_model,
)
from reports.analysis.report import Report, run_report
from reports.analysis.trends import baseline_of, stored_nights
from reports.blocks import Link
from reports.documents.ceiling import ceiling_headline
from reports.documents.check import changed_words, check_headline, check_reasons
from reports.documents.grid import grid_headline, grid_warnings
from reports.documents.night import about_report, ceiling_problem, problem_words, report_problem
from reports.documents.postmortem.document import postmortem_document
from reports.documents.postmortem.sentences import incident_sentence
from reports.render.files import write_document
from telemetry.errors import CannotMeasure, TidegaugeError
from telemetry.figures.scope import Scope
from telemetry.figures.series import extent
from telemetry.records import OBSERVED, Run, RunSource, RunStatus
from telemetry.slo import parse_slo
from telemetry.sql import is_one_of
from telemetry.store.access import list_runs, reading, reading_run
from telemetry.units import DAY_S
from tidegauge.workflows.checking import run_check
from tidegauge.workflows.importing import ImportFlags, import_into_store
from tidegauge.workflows.load_tests.ceiling import run_ceiling
from tidegauge.workflows.load_tests.grid import run_grid
from tidegauge.workflows.load_tests.run import run_load
from tidegauge.workflows.nightly.config import CeilingJob, CheckJob, GridJob, LoadJob, LogsJob, NightConfig

_TOLD_INCIDENTS = 5


@dataclass
class Jobs:
    config: NightConfig
    store: Path
    folder: Path
    deadline_s: float  # on the monotonic clock
    progress: bool
    is_accepted: Callable[[str], bool]  # by a job's name

    def all(self) -> Iterator[JobResult]:
        imported = []
        for logs in self.config.logs:  # first, so that the deadline cannot cost us the real traffic
            try:
                self._import(logs)
                imported.append(logs)
            except TidegaugeError as error:
                yield JobResult(name=logs.name, kind=JobKind.TRAFFIC, problem=str(error))
        try:
            yield from self._traffic(imported)
        except TidegaugeError as error:
            if imported:
                yield JobResult(name="real traffic", kind=JobKind.TRAFFIC, problem=str(error))
        for job in self.config.load_jobs:
            try:
                yield self._load(job)
            except TidegaugeError as error:
                yield JobResult(name=job.name, kind=job.kind, problem=str(error))

    def _left_s(self) -> float:
        if (left_s := self.deadline_s - time.monotonic()) <= 0:
            raise CannotMeasure("Not run: the night's deadline had passed, or it was interrupted.")
        return left_s

    def _import(self, job: LogsJob) -> None:
        self._left_s()  # raises if the deadline has passed
        flags = ImportFlags(
            name=job.name, target=job.target, timezone=job.timezone, date_order=job.date_order, columns=job.map,
            log_format=job.log_format, host=job.host, prometheus=job.prometheus, since=job.prometheus and "24h",
        )  # fmt: skip
        import_into_store(job.paths(), self.store, flags)

    def _traffic(self, imported: list[LogsJob]) -> list[JobResult]:
        """The last 24 hours of everything imported, recorded or watched. Runs of one name count as one."""
        now_s, results = time.time(), []
        own_rules = {job.name: job.slo for job in imported}
        readings_only = {job.name for job in imported if not job.files and not job.slo}
        groups: dict[str, list[Run]] = {job.name: [] for job in imported}
        with reading(self.store) as db:
            for run in list_runs(db, is_one_of("source", OBSERVED)):
                if extent(db, Scope((run.run_id,), now_s - DAY_S, now_s)):
                    groups.setdefault(run.name or f"{run.source} {run.target or ''}".strip(), []).append(run)
            for name, runs in groups.items():
                result = JobResult(name=name, kind=JobKind.TRAFFIC)
                if not runs:
                    results.append(
                        msgspec.structs.replace(result, problem="The logs hold nothing from the last 24 hours.")
                    )
                    continue
                sees_requests = runs[0].source is not RunSource.WATCH and name not in readings_only
                nightly_rules = (own_rules.get(name) or self.config.traffic_slo) if sees_requests else ()
                slos = dict.fromkeys(map(parse_slo, [*runs[0].known_settings.slo, *nightly_rules]))
                scope = Scope(tuple(run.run_id for run in runs), now_s - DAY_S, now_s)
                report = run_report(db, runs[0], scope, list(slos))
                results.append(self._judged(result, report, diagnose(db, runs, scope), workload=None))
        return results

    def _load(self, job: LoadJob) -> JobResult:
        measured, result = self._measure(job), JobResult(name=job.name, kind=job.kind)
        run = measured.run
        if run.status is not RunStatus.FINISHED:
            if run.status is RunStatus.STOPPED:  # Ctrl-C or the deadline ends the jobs that are left, too
                self.deadline_s = -math.inf
            problem = f"The run was {run.status} before its end, by the deadline, a signal or a crash."
            return msgspec.structs.replace(result, run_id=run.run_id, problem=problem)
        workload = [job.target or job.simulator, job.simulator_speed, *map((run.settings or {}).get, WORKLOAD)]
        workload += [(key, value) for key, value in (run.settings or {}).items() if key in ADDED_WORKLOAD]
        if isinstance(measured, Ceiling):
            return _judged_ceiling(result, measured, [*workload, job.slo])
        if isinstance(measured, Check):
            return _judged_check(result, measured, workload)
        if isinstance(measured, Grid):
            return _judged_grid(result, measured, workload)
        with reading_run(self.store, run.run_id) as (db, _):
            return self._judged(result, measured, diagnose(db, [run], Scope.of(run)), workload)

    def _measure(self, job: LoadJob) -> Report | Ceiling | Grid | Check:
        with contextlib.ExitStack() as stack:
            left_s, load = self._left_s(), job.load()
            if job.simulator:
                sim = stack.enter_context(simulator(job.simulator, speed=job.simulator_speed))
                load = job.load(target=sim.target, replica=sim.replicas)
            if isinstance(job, CeilingJob):
                return run_ceiling(job.plan(load), self.store, progress=self.progress, time_limit_s=left_s)
            if isinstance(job, GridJob):
                return run_grid(job.plan(load), self.store, progress=self.progress, time_limit_s=left_s)
            if isinstance(job, CheckJob):
                plan = job.plan(load)
                plan.against = plan.against or self._first_of_baseline(job)
                return run_check(plan, self.store, progress=self.progress, time_limit_s=left_s)
            return run_load(load, self.store, progress=self.progress, time_limit_s=left_s)

    def _first_of_baseline(self, job: CheckJob) -> str | None:
        """Were each night held to the last, answers could get a little worse every night and never fail."""
        if self.is_accepted(job.name) or not self.store.exists():
            return None
        with reading(self.store) as db:
            own = [night for night in stored_nights(db) if night.name == job.name]
            runs = (run for night in baseline_of(own) for run in list_runs(db, "run_id = ?", night.run_id))
            return next((run.run_id for run in runs if stored_check(db, run)), None)

    def _judged(self, result: JobResult, report: Report, diagnosis: Diagnosis, workload: object) -> JobResult:
        incidents = diagnosis.incidents
        judged = judge_report_job(report, incidents)
        if judged.values and not report.is_kept_copy:
            judged.values |= values_by_model(diagnosis.context.db, diagnosis.asked)
        return msgspec.structs.replace(
            _with_verdict(result, report.run, judged, workload),
            about=about_report(report),
            problem=report_problem(judged.problem, report),
            slos=report.slos,
            by_client=report.figures.by_client,
            by_model=report.figures.by_model,
            incidents=[incident.cause.code for incident in incidents],
            harms=[incident.harm for incident in incidents],
            summaries=[incident_sentence(diagnosis, incident) for incident in incidents[:_TOLD_INCIDENTS]],
            postmortem=self._write_postmortem(diagnosis, result.name) if incidents else None,
        )

    def _write_postmortem(self, diagnosis: Diagnosis, name: str) -> str:
        page = self.folder / f"postmortem-{''.join(c if c.isalnum() else '-' for c in name)}.html"
        document = postmortem_document(diagnosis)
        document.back = [Link("Nightly report", "nightly.html")]
        write_document(document, page, page.with_suffix(".md"))
        return page.name


def _judged_ceiling(result: JobResult, ceiling: Ceiling, workload: object) -> JobResult:
    judged = judge_ceiling_job(ceiling)
    return msgspec.structs.replace(
        _with_verdict(result, ceiling.run, judged, workload),
        about=ceiling_headline(ceiling),
        problem=ceiling_problem(judged.problem, ceiling),
        unit=ceiling.unit,
    )


def _judged_grid(result: JobResult, grid: Grid, workload: object) -> JobResult:
    judged = judge_grid_job(grid)
    return msgspec.structs.replace(
        _with_verdict(result, grid.run, judged, workload),
        about=" ".join((grid_headline(grid), *grid_warnings(grid))),
        problem=problem_words(judged.problem),
    )


def _judged_check(result: JobResult, check: Check, workload: object) -> JobResult:
    judged = _with_verdict(result, check.run, JobVerdict(check.verdict, None, {}), workload)
    changes = [f"Changed: {changed_words(change)}" for change in check.changes]
    return msgspec.structs.replace(
        judged, about=check_headline(check), problem=next(check_reasons(check), None), summaries=changes
    )


def _with_verdict(result: JobResult, run: Run, judged: JobVerdict, workload: object) -> JobResult:
    key = history_key(result.name, result.kind, workload)
    server = (run.server or {}) | {f"tag {name}": value for name, value in (run.tags or {}).items()}
    server |= {"model": run.model} if run.model else {}
    return msgspec.structs.replace(
        result,
        verdict=judged.verdict,
        values=judged.values,
        run_id=run.run_id,
        simulated=run.simulated,
        key=key,
        server=server,
    )
