"""`tidegauge ceiling`: steer the crew through levels of load, judging each from the journal."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dashboards.terminal import say
from loadgen.plan import SetLevel, Stop
from loadgen.search import Search
from loadgen.traffic.arrivals import Stage
from reports.ceiling import ceiling_of, headroom, load_words
from reports.words import ms, number
from telemetry.errors import BadInput
from telemetry.figures.scope import Scope
from telemetry.figures.step import Step
from telemetry.figures.summary import summarize
from telemetry.journal import journal_path
from telemetry.records import Batch, Result
from telemetry.store.access import reading_run
from telemetry.store.db import Row, in_memory
from telemetry.store.loader import load_run
from telemetry.units import Timeline, parse_duration_s
from tidegauge.load import DEFAULT_STORE, Duration, Load
from tidegauge.planning import Planned, check_ranges, plan_load
from tidegauge.session import Session, conducted

DEFAULT_CAPS = {"users": 4096, "rate": 1000}
_LONGEST_STEPS = 4  # times --step-duration
_JUDGE_EVERY_S = 0.5


@dataclasses.dataclass
class Climb:
    planned: Planned
    search: Search
    shortest_s: float
    longest_s: float
    warmup_s: float | None


def plan_ceiling(
    load: Load,
    steps: Sequence[float],
    step_duration: Duration,
    max_step_duration: Duration | None,
    max_load: float | None,
) -> Climb:
    unit = "rate" if load.rate else "users"
    if load.duration or load.requests:
        raise BadInput("A ceiling ends by itself. Use --step-duration, not --duration or --requests.")
    for level in (*steps, max_load or 1):
        if not 0 < level < math.inf or (unit == "users" and level != int(level)):
            raise BadInput(
                "--steps and --max-load count users, so take whole numbers above 0. For rates, add --rate 1."
            )
        check_ranges(dataclasses.replace(load, **{unit: level}))  # type: ignore[arg-type]
    if max_load and max(steps, default=0) > max_load:
        raise BadInput("--steps goes past --max-load. Lower one or raise the other.")
    shortest_s = parse_duration_s(step_duration, "--step-duration")
    longest_s = parse_duration_s(max_step_duration or _LONGEST_STEPS * shortest_s, "--max-step-duration")
    warmup_s = None if load.warmup is None else parse_duration_s(load.warmup, "--warmup")
    if not 1 <= shortest_s <= longest_s or (warmup_s or 0) >= shortest_s:
        raise BadInput("--step-duration must be at least 1s, longer than --warmup and within --max-step-duration.")
    whole: Any = int if unit == "users" else float
    cap = whole(max_load or max(steps, default=DEFAULT_CAPS[unit]))
    search = Search(unit, load.rate or load.users or 1, cap, bool(load.slo), list(map(whole, steps)))
    load = dataclasses.replace(
        load, users=load.users or (None if load.rate else 1), warmup=None, loop=load.scenario == "replay"
    )
    planned = plan_load(load, open_ended=True)
    planned.plan.stages = [Stage(0, 0)]
    planned.extra_settings = {"steps": search.levels, "step_duration_s": shortest_s, "max_load": cap}
    return Climb(planned, search, shortest_s, longest_s, warmup_s)


def ceiling(
    load: Load,
    store: str | Path = DEFAULT_STORE,
    *,
    steps: Sequence[float] = (),
    step_duration: Duration = "20s",
    max_step_duration: Duration | None = None,
    max_load: float | None = None,
    against: str | None = None,
    progress: bool = False,
    time_limit_s: float = math.inf,
) -> dict[str, Any]:
    """Returns what `ceiling --json` prints. `load.rate` makes the levels rates; else they are users."""
    climb, store, real = plan_ceiling(load, steps, step_duration, max_step_duration, max_load), Path(store), None
    if against:
        with reading_run(store, against) as (db, run):
            real = summarize(db, Scope.of(run), by_kind=False)
    most_users = climb.search.cap if climb.search.unit == "users" else None
    with conducted(climb.planned, store, "ceiling", most_users, progress, time_limit_s) as session:
        _Climber(session, climb, progress).climb()
    with reading_run(store, session.run.run_id) as (db, run):
        result = ceiling_of(db, run)
    return result | {"headroom": real and headroom(result, real)}


class _Climber:
    def __init__(self, session: Session, climb: Climb, progress: bool) -> None:
        self._session, self._climb, self._progress = session, climb, progress
        self._mirror = in_memory()  # the store may be held, and a step must not wait for it
        self._mirror.execute("SET threads = 1")
        self._steps: list[Row] = []
        self._timeline = Timeline()

    def climb(self) -> None:
        search, session = self._climb.search, self._session
        with session.side_journal("steps") as journal, contextlib.closing(self._mirror.connection):
            while self._wait() and (level := search.next_level(self._steps)) is not None:
                self._recover_before(level)
                if (figures := self._measure(level)) is None:
                    return
                self._steps.append({search.unit: level} | figures)
                journal.append(Batch(results=[Result(self._timeline.now(), "step", self._steps[-1])]))
                if self._progress:
                    tokens, p95 = number(figures["output_tokens_per_s"]), ms(figures["latency_ms"]["p95"])
                    say(f"{load_words(level, search.unit)}: {figures['verdict']}, {tokens} tokens/s, p95 {p95}")
            if search.ended_by:
                journal.append(Batch(results=[Result(self._timeline.now(), "search", {"ended_by": search.ended_by})]))
                session.crew.send(Stop(0, "finished"))

    def _wait(self, seconds: float = 0) -> bool:
        """False once the run is ending for any other reason."""
        session, until_s = self._session, time.monotonic() + seconds
        while not session.stopping and (time.monotonic() < until_s or session.stats.elapsed_s <= 0):
            session.follow()
        return not session.stopping

    def _set(self, level: float) -> None:
        self._session.crew.send(SetLevel([Stage(level, level)]))
        self._session.view.caption = f"{load_words(level, self._climb.search.unit)}  "

    def _recover_before(self, level: float) -> None:
        """An overloaded step leaves a queue, which would fail the next. Ease off, unmeasured, until it has gone."""
        unit, stats = self._climb.search.unit, self._session.stats
        if unit == "rate" and self._steps and self._steps[-1]["verdict"] == "fail" and level < self._steps[-1][unit]:
            usual = max((step["mean_in_flight"] or 0 for step in self._steps if step["verdict"] == "pass"), default=0)
            self._set(level / 4)
            until_s = stats.now_s + self._climb.longest_s
            while stats.in_flight > usual + 1 and stats.now_s < until_s and self._wait(_JUDGE_EVERY_S):
                pass

    def _measure(self, level: float) -> Row | None:
        climb, session, run_id = self._climb, self._session, self._session.run.run_id
        self._set(level)
        for table, column in (("requests", "sent_at"), ("ticks", "ts")):  # keeps memory flat
            self._mirror.execute(f"DELETE FROM {table} WHERE epoch({column}) < {session.stats.now_s}")
        is_open = climb.search.unit == "rate"
        step = Step(
            self._mirror,
            run_id,
            climb.planned.slos,
            is_open,
            self._timeline.now(),
            climb.shortest_s,
            climb.longest_s,
            climb.warmup_s,
            session.crew.size,
        )
        journals = [journal_path(session.store, run_id)]
        while self._wait(_JUDGE_EVERY_S):
            load_run(self._mirror, run_id, journals)
            # Every worker has reported up to this moment.
            heard_s = self._mirror.value("SELECT min(s) FROM (SELECT max(epoch(ts)) AS s FROM ticks GROUP BY worker)")
            if figures := step.judge(max(heard_s or 0, session.stats.now_s - 5)):
                return figures
        return None
