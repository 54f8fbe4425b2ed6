"""A night's verdict: first on each job by itself, then against that job's history."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from enum import Enum, StrEnum, auto
from statistics import fmean

import msgspec

from reports.analysis.capacity.results import Ceiling
from reports.analysis.compare.runs import changed_facts
from reports.analysis.compare.verdict import ChangeVerdict
from reports.analysis.diagnosis.codes import FindingCode, HarmKind
from reports.analysis.diagnosis.incidents import Incident
from reports.analysis.grid import Grid
from reports.analysis.report import Report
from reports.analysis.trends import (
    MIN_NIGHTLY_CHANGE_MS,
    TREND_NIGHTS,
    NightChange,
    NightRecord,
    baseline_of,
    has_regressed,
    night_changes,
)
from reports.analysis.verdicts import RunProblem
from telemetry.figures import totals as figure_totals
from telemetry.figures.models import services
from telemetry.figures.scope import Scope
from telemetry.metrics import (
    CEILING,
    COMPARED_PERCENTILES,
    DRAFT_ACCEPTANCE,
    ERROR_SHARE,
    EXPECTED_TOOL,
    OF_MODEL,
    OUTPUT_RATE,
    REQUEST_SHARES,
    STALLED_SHARE,
    VALID_TOOL_CALLS,
)
from telemetry.records import OBSERVED, LoadModel
from telemetry.results import SloResult, Usage, Verdict
from telemetry.slo import FEWEST_SAMPLES
from telemetry.store.db import Db

# A run that met one of these measured a server that was not all there, so it must not become a baseline.
_SPOILS_A_RUN = (FindingCode.OUTAGE, FindingCode.RESTART_LOOP)
# A job with no SLO to judge it by fails on these. Slowness alone is reported, and left to its history to judge.
_FAILS_WITHOUT_SLO = (HarmKind.OUTAGE, HarmKind.ERRORS, HarmKind.STALL)


class JobKind(StrEnum):
    RUN = "run"
    CEILING = "ceiling"
    GRID = "grid"
    CHECK = "check"
    TRAFFIC = "traffic"


class JobProblem(Enum):
    """What keeps a job from passing, besides a `RunProblem`."""

    TARGET_STOPPED = auto()
    USERS_HARMED = auto()
    CEILING_LIMITED = auto()
    NO_CEILING = auto()
    GRID_INCOMPLETE = auto()


class BaselineState(Enum):
    HISTORY_UNKNOWN = auto()
    ACCEPTED = auto()
    NONE_YET = auto()


@dataclass
class JobVerdict:
    verdict: Verdict
    problem: RunProblem | JobProblem | None
    values: dict[str, int | float]  # what is followed from night to night, by each metric's key


class JobResult(msgspec.Struct, kw_only=True):
    """One job, as the night's folder keeps it."""

    name: str
    kind: JobKind
    verdict: Verdict = Verdict.UNKNOWN
    about: str = ""
    problem: str | None = None
    run_id: str | None = None
    simulated: bool | None = None
    key: str | None = None  # nights are comparable when this is equal. None: it measured nothing to compare
    unit: LoadModel | None = None
    values: dict[str, int | float] = {}
    slos: list[SloResult] = []
    incidents: list[FindingCode] = []  # each one's cause
    harms: list[HarmKind] = []  # and what it did to users
    summaries: list[str] = []  # the post-mortem's sentence for each of the worst incidents
    postmortem: str | None = None  # the file's name
    changes: list[NightChange] = []
    baseline_state: BaselineState | None = None
    trend: list[NightRecord] = []  # tonight last
    by_client: dict[str, Usage] = {}
    by_model: dict[str, Usage] = {}
    server: dict[str, str] = {}  # as in a NightRecord
    server_changes: dict[str, tuple[str, str]] | None = None  # since the baseline's last night. None: unknown


class Night(msgspec.Struct, kw_only=True):
    verdict: Verdict
    started: datetime
    config: str
    folder: str
    results: list[JobResult]


class IndexedNight(msgspec.Struct):
    """As much of a night's `nightly.json` as the index of all nights reads."""

    verdict: Verdict
    started: datetime


def history_key(name: str, kind: JobKind, workload: object) -> str:
    return hashlib.sha256(json.dumps([name, kind, workload], sort_keys=True).encode()).hexdigest()[:16]


def judge_report_job(report: Report, incidents: Sequence[Incident]) -> JobVerdict:
    """For a run of ours, or a day of real traffic. With no SLO, its incidents and its history decide."""
    judged = report.run_verdict
    is_our_load = report.run.source not in OBSERVED
    values = {} if report.figures.generator.limited else _followed_values(report)
    verdict = judged.verdict or Verdict.PASS
    codes = {finding.code for incident in incidents for finding in incident.findings}
    if is_our_load and verdict is Verdict.PASS and not codes.isdisjoint(_SPOILS_A_RUN):
        return JobVerdict(Verdict.UNKNOWN, JobProblem.TARGET_STOPPED, values)
    has_harmed_users = any(incident.harm in _FAILS_WITHOUT_SLO for incident in incidents)
    if verdict is Verdict.PASS and not report.slos and has_harmed_users:
        return JobVerdict(Verdict.FAIL, JobProblem.USERS_HARMED, values)
    return JobVerdict(verdict, next(iter(judged.problems), None), values)


def _followed_values(report: Report) -> dict[str, int | float]:
    totals, agents = report.figures.totals, report.figures.agents
    values: dict[str, float | None] = {
        metric.key: totals.timings[metric.timing.key].at(metric.percent) for metric in COMPARED_PERCENTILES
    }
    values |= {share.key: totals.shares.get(share.key) for share in REQUEST_SHARES if share is not STALLED_SHARE}
    if values[DRAFT_ACCEPTANCE.key] is None and (replicas := report.figures.replicas) and replicas.sum.readings:
        values[DRAFT_ACCEPTANCE.key] = replicas.sum.readings.draft_acceptance
    if agents:
        values |= {VALID_TOOL_CALLS.key: agents.valid_share, EXPECTED_TOOL.key: agents.expected_tool_share}
    if report.run.source not in OBSERVED:  # real traffic has no stop to hang at
        values[STALLED_SHARE.key] = totals.stalled_share
    if report.run.known_settings.load_model is LoadModel.USERS:  # elsewhere, throughput follows the demand
        values[OUTPUT_RATE.key] = totals.output_tokens_per_s
    return {key: value for key, value in values.items() if value is not None}


def values_by_model(db: Db, scope: Scope) -> dict[str, float]:
    """The times of each model that had enough requests, where there are several."""
    models = services(db, scope)
    if len(models) < 2:
        return {}
    values: dict[str, float] = {}
    for name, service in models.items():
        timings = figure_totals.totals(db, replace(scope, service=service.key)).timings
        for metric in COMPARED_PERCENTILES:
            own = timings[metric.timing.key]
            if own.count >= FEWEST_SAMPLES and (value := own.at(metric.percent)) is not None:
                values[f"{metric.key}{OF_MODEL}{name}"] = value
    return values


def judge_ceiling_job(ceiling: Ceiling) -> JobVerdict:
    if ceiling.at_least and any(step.figures.generator.limited for step in ceiling.steps):
        return JobVerdict(Verdict.UNKNOWN, JobProblem.CEILING_LIMITED, {})
    if not (ceiling.level and ceiling.throughput_peak):
        return JobVerdict(ceiling.verdict, JobProblem.NO_CEILING, {})
    held = [step for step in ceiling.steps if step.level <= ceiling.level]
    values = {
        CEILING.key: ceiling.level,
        OUTPUT_RATE.key: ceiling.throughput_peak.throughput,
        ERROR_SHARE.key: max(step.figures.totals.error_share or 0 for step in held),
    }
    if ceiling.has_unjudged_step:  # its level is only a lower bound, which would read as a fall
        del values[CEILING.key]
    return JobVerdict(ceiling.verdict, None, values)


def judge_grid_job(grid: Grid) -> JobVerdict:
    if grid.generator_limited:
        return JobVerdict(grid.verdict, JobProblem.CEILING_LIMITED, {})
    values = {row: fmean(repeats) for row, repeats in grid.repeats_by_row().items() if repeats}
    return JobVerdict(grid.verdict, None if grid.is_whole else JobProblem.GRID_INCOMPLETE, values)


def against_history(
    job: JobResult,
    history: Sequence[NightRecord] | None,
    min_change: float,
    started_s: float,
    accept: bool,
    min_change_ms: float = MIN_NIGHTLY_CHANGE_MS,
) -> JobResult:
    """`history` is None when the store cannot be had. With `accept`, tonight starts a new baseline."""
    accept = accept and not job.problem  # a night that measured nothing must not replace the baseline
    own = [night for night in history or () if night.name == job.name]
    key = job.key or (own[-1].key if own else None)  # with the server down, it joins the nights before it
    earlier = [night for night in own if night.key in (key, None)]
    found = [] if accept else night_changes(job.values, earlier, min_change, min_change_ms)
    verdict = Verdict.FAIL if has_regressed(found) else job.verdict
    baseline = baseline_of(earlier)
    # A creep is judged against the baseline's first nights.
    has_crept = any(change.verdict is ChangeVerdict.CREEPING for change in found)
    server_changes = changed_facts(baseline[0 if has_crept else -1].server, job.server) if baseline else None
    state = None
    if history is None:
        state = BaselineState.HISTORY_UNKNOWN
    elif accept:
        state = BaselineState.ACCEPTED
    elif not baseline:
        state = BaselineState.NONE_YET
    tonight = NightRecord(
        name=job.name,
        key=key,
        verdict=verdict,
        values=job.values,
        unit=job.unit,
        simulated=job.simulated,
        ts=started_s,
        baseline=accept or verdict is Verdict.PASS,
        reset=accept,
        run_id=job.run_id,
        problem=job.problem,
        server=job.server,
        unmet_slos=[result for result in job.slos if result.verdict is not Verdict.PASS],
        changes=[change for change in found if change.verdict is not ChangeVerdict.SAME],
        server_changes=server_changes,
        incidents=job.incidents,
        remarks=job.summaries,
    )
    return msgspec.structs.replace(
        job,
        verdict=verdict,
        changes=found,
        server_changes=server_changes,
        baseline_state=state if job.key else None,
        trend=[*earlier[-TREND_NIGHTS:], tonight],
    )
