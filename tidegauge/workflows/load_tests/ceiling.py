"""`tidegauge ceiling`: holds each level of load until its step can be judged.

Which level comes next, and when a step is over, is decided in `reports.analysis.capacity`. Steps are judged on an
in-memory copy of the journal, since the store may be held and a step must not wait for it.
"""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from loadgen.plan import SetLevel, Stop
from loadgen.traffic.arrivals import Stage
from reports.analysis.capacity.ceiling import headroom
from reports.analysis.capacity.results import Ceiling, Ending, Level, SearchEnd, Step
from reports.analysis.capacity.search import DEFAULT_CAPS, Drain, Search
from reports.analysis.capacity.step import StepJudge, StepRules
from reports.analysis.capacity.stored import stored_ceiling
from reports.documents.ceiling import load_words, step_progress
from reports.render.console import say
from telemetry.errors import BadInput
from telemetry.figures.models import scope_for_ceiling
from telemetry.figures.scope import Scope
from telemetry.figures.summary import summarize
from telemetry.journal import journal_path
from telemetry.records import Batch, LoadModel, Result, ResultKind, RunSource, RunStatus
from telemetry.store.access import reading_run
from telemetry.store.db import in_memory
from telemetry.store.loader import load_run
from telemetry.store.schema import TIME_COLUMNS
from telemetry.units import UnixClock, parse_duration_s
from tidegauge.load import Duration, Load
from tidegauge.workflows.load_tests.load_test import LoadTest, running_load_test
from tidegauge.workflows.load_tests.planning import Planned, check_ranges, plan_load
from tidegauge.workflows.targets import with_named_target

_LONGEST_STEPS = 4  # times --step-duration
_JUDGE_EVERY_S = 0.5
_LONGEST_WAIT_FOR_TICKS_S = 5  # so that a lost worker cannot hold a step open


@dataclass
class CeilingPlan:
    planned: Planned
    search: Search
    rules: StepRules


def plan_ceiling(
    load: Load,
    steps: Sequence[float],
    step_duration: Duration,
    max_step_duration: Duration | None,
    max_load: float | None,
) -> CeilingPlan:
    load = with_named_target(load, RunSource.CEILING)
    unit = LoadModel.RATE if load.rate else LoadModel.USERS
    as_level: Callable[[float], Level] = float if load.rate else int
    if load.duration or load.requests:
        raise BadInput("A ceiling ends by itself. Use --step-duration, not --duration or --requests.")
    for level in (*steps, max_load or 1):
        if not 0 < level < math.inf or level != as_level(level):
            raise BadInput(
                "--steps and --max-load count users, so take whole numbers above 0. For rates, add --rate 1."
            )
        check_ranges(replace(load, rate=level) if load.rate else replace(load, users=int(level)))
    if max_load and max(steps, default=0) > max_load:
        raise BadInput("--steps goes past --max-load. Lower one or raise the other.")
    shortest_s = parse_duration_s(step_duration, "--step-duration")
    longest_s = parse_duration_s(max_step_duration or _LONGEST_STEPS * shortest_s, "--max-step-duration")
    warmup_s = None if load.warmup is None else parse_duration_s(load.warmup, "--warmup")
    if not 1 <= shortest_s <= longest_s or (warmup_s or 0) >= shortest_s:
        raise BadInput("--step-duration must be at least 1s, longer than --warmup and within --max-step-duration.")
    cap = as_level(max_load or max(steps, default=DEFAULT_CAPS[unit]))
    search = Search(unit, load.rate or load.users or 1, cap, bool(load.slo), list(map(as_level, steps)))
    load = replace(load, users=load.users or (None if load.rate else 1), warmup=None, loop=load.scenario == "replay")
    planned = plan_load(load, open_ended=True)
    if whole := [slo.text for slo in planned.slos if not slo.is_of_each_request]:
        raise BadInput(
            f"--slo '{whole[0]}': a ceiling is found by limits on ttft, latency, tpot or errors. Use it with run."
        )
    planned.plan.stages = [Stage(0, 0)]
    planned.extra_settings = {"steps": search.levels, "step_duration_s": shortest_s, "max_load": cap}
    return CeilingPlan(planned, search, StepRules(unit, planned.slos, shortest_s, longest_s, warmup_s))


def run_ceiling(
    plan: CeilingPlan,
    store: Path,
    *,
    against: str | None = None,
    progress: bool = False,
    time_limit_s: float = math.inf,
) -> Ceiling:
    if against:
        with reading_run(store, against) as (_, real):
            if real.is_predicted:
                raise BadInput(f"--against: {real.title} is a prediction. Headroom is over traffic that really came.")
            against = real.reference  # the ceiling may take its name
    most_users = plan.search.cap if plan.search.unit is LoadModel.USERS else None
    with running_load_test(plan.planned, store, RunSource.CEILING, most_users, progress, time_limit_s) as load_test:
        CeilingRunner(load_test, plan, progress).run()
    with reading_run(store, load_test.run.run_id) as (db, run):
        ceiling = stored_ceiling(db, run)
    if against:
        with reading_run(store, against) as (db, real):
            peaks = summarize(db, scope_for_ceiling(db, Scope.of(real), run), by_kind=False).peaks
        ceiling.headroom = headroom(ceiling, peaks)
    return ceiling


class CeilingRunner:
    def __init__(self, load_test: LoadTest, plan: CeilingPlan, progress: bool) -> None:
        self._load_test, self._plan, self._progress = load_test, plan, progress
        self._mirror = in_memory()
        self._mirror.execute("SET threads = 1")
        self._unix_clock = UnixClock()

    def run(self) -> None:
        search, steps = self._plan.search, list[Step]()
        with self._load_test.side_journal("steps") as journal, contextlib.closing(self._mirror.connection):

            def keep(kind: ResultKind, result: Step | Ending) -> None:
                journal.append(Batch(results=[Result.of(self._unix_clock.now(), kind, result)]))

            while self._wait():
                if isinstance(level := search.next_level(steps), SearchEnd):
                    keep(ResultKind.SEARCH, Ending(level))
                    self._load_test.processes.send(Stop(0, RunStatus.FINISHED))
                    return
                if drain := search.drain_before(level, steps):
                    self._drain(drain)
                if step := self._measure(level):
                    steps.append(step)
                    keep(ResultKind.STEP, step)
                    if self._progress:
                        say(step_progress(step))

    def _wait(self, seconds: float = 0) -> bool:
        """False once the run is ending for any other reason."""
        load_test, until_s = self._load_test, time.monotonic() + seconds
        while not load_test.stopping and (time.monotonic() < until_s or load_test.stats.elapsed_s <= 0):
            load_test.follow()
        return not load_test.stopping

    def _set_level(self, level: float) -> None:
        self._load_test.processes.send(SetLevel([Stage(level, level)]))
        self._load_test.view.caption = f"{load_words(level, self._plan.search.unit)}  "

    def _drain(self, drain: Drain) -> None:
        stats = self._load_test.stats
        self._set_level(drain.level)
        until_s = stats.now_s + self._plan.rules.longest_s
        while stats.in_flight > drain.until_in_flight and stats.now_s < until_s and self._wait(_JUDGE_EVERY_S):
            pass

    def _measure(self, level: Level) -> Step | None:
        load_test, mirror, run_id = self._load_test, self._mirror, self._load_test.run.run_id
        self._set_level(level)
        for table in ("requests", "ticks"):  # earlier steps' rows, so that memory stays flat
            mirror.execute(f"DELETE FROM {table} WHERE epoch({TIME_COLUMNS[table]}) < {load_test.stats.now_s}")
        judge = StepJudge(mirror, run_id, self._plan.rules, level, self._unix_clock.now(), load_test.processes.size)
        while self._wait(_JUDGE_EVERY_S):
            load_run(mirror, run_id, [journal_path(load_test.store, run_id)])
            all_heard_s = mirror.value("SELECT min(s) FROM (SELECT max(epoch(ts)) AS s FROM ticks GROUP BY worker)")
            if step := judge.judge(max(all_heard_s or 0, load_test.stats.now_s - _LONGEST_WAIT_FOR_TICKS_S)):
                return step
        return None
