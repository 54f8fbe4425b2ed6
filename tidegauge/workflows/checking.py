"""`tidegauge check`."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

import msgspec

from loadgen.preflight import preflight
from loadgen.probing.asker import Asked, Asker, new_session
from loadgen.probing.cases import read_cases
from loadgen.probing.questions import Question, Questions
from loadgen.probing.schedule import LEAST_DEPTH, Schedule
from loadgen.probing.servers import check_replica, replica_target
from loadgen.target import Target, replica_key, shown_url, without_secrets
from reports.analysis.check.results import Check, stored_check
from reports.analysis.check.verdict import CheckInputs, judge_check
from reports.render.console import say
from telemetry.errors import BadInput
from telemetry.journal import JournalWriter, journal_path
from telemetry.records import Batch, Probe, Result, ResultKind, Run, RunSource, RunStatus, ServerProtocol, Skill
from telemetry.scrape.scraper import replica_name
from telemetry.store.access import check_store, reading_run
from telemetry.units import parse_duration_s
from telemetry.wire.api import Prompt
from tidegauge.load import Load
from tidegauge.workflows.labelling import say_if_name_is_taken
from tidegauge.workflows.load_tests.load_test import Interrupts
from tidegauge.workflows.load_tests.planning import plan_target
from tidegauge.workflows.runs import new_run, parse_tags
from tidegauge.workflows.targets import with_named_target
from tidegauge.workflows.watched import Watched

_USUAL_USERS = 8
_MOST_USERS = 512
_USUAL_DURATION = "2m"
_MOST_DEPTH_TOKENS = 2_000_000
_MOST_DEPTHS = 8
_POLL_S = 0.1
_NOT_FOR_A_CHECK = ("rate", "requests", "slo", "warmup", "no_stream", "no_reply_checks", "remote_workers")


@dataclass
class CheckPlan:
    load: Load
    target: Target
    users: int
    duration_s: float
    depths: list[int] | None
    cases: list[Question]
    against: str | None


def plan_check(load: Load, depths: Sequence[int], cases: str | Path | None, against: str | None) -> CheckPlan:
    if given := [name for name in _NOT_FOR_A_CHECK if getattr(load, name)]:
        raise BadInput(f"A check sets its own load and has no SLO, so it takes no --{given[0].replace('_', '-')}.")
    load = with_named_target(load, RunSource.CHECK)
    target, users = plan_target(load), _USUAL_USERS if load.users is None else load.users
    if target.protocol is ServerProtocol.FPGA or not target.api.generates:
        raise BadInput("A check needs a model that follows instructions. Give an http:// target, and its chat API.")
    if not 1 <= users <= _MOST_USERS:
        raise BadInput(f"--users is {users}. It must be at least 1 and at most {_MOST_USERS}.")
    if not (duration_s := parse_duration_s(_USUAL_DURATION if load.duration is None else load.duration, "--duration")):
        raise BadInput("--duration must be above zero.")
    if len(depths) > _MOST_DEPTHS or any(depth and not LEAST_DEPTH <= depth <= _MOST_DEPTH_TOKENS for depth in depths):
        raise BadInput(
            f"--depth takes up to {_MOST_DEPTHS} lengths, each 0 or from {LEAST_DEPTH} to {_MOST_DEPTH_TOKENS:,}."
        )
    parse_tags(load.tag)
    Watched(load.replica).check()
    replica_key(load.replica_key_env)  # raises if the variable is not set
    own_cases = read_cases(Path(cases)) if cases else []
    if any(case.tools for case in own_cases) and not target.api.supports_tools:
        raise BadInput(f"{cases} has tools, and the {target.api.name} API has no tool calls. Use --api chat.")
    for case in own_cases:
        try:
            target.api.encode(Prompt(model=None, messages=case.messages, tools=case.tools))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise BadInput(f"{cases}, {case.name}: write its messages and tools as for OpenAI's chat.") from None
    return CheckPlan(load, target, users, duration_s, list(depths) or None, own_cases, against)


def run_check(plan: CheckPlan, store: Path, *, progress: bool = False, time_limit_s: float = math.inf) -> Check:
    load, target = plan.load, plan.target
    earlier = _earlier_check(store, plan.against) if plan.against else None
    preflight(target, load.replica, replica_key(load.replica_key_env))
    check_store(store)
    if progress:
        say_if_name_is_taken(store, load.name)
    if earlier and plan.depths is None:  # only like questions can be compared
        plan.depths = earlier.depths
    run = _new_run(plan)
    with (
        contextlib.closing(JournalWriter(journal_path(store, run.run_id), Batch(run=run))) as journal,
        (interrupts := Interrupts()).caught(),
    ):
        checking = _Checking(plan, run, journal, progress)
        try:
            asking = asyncio.run(checking.ask(interrupts, time.monotonic() + time_limit_s))
        finally:
            run.ended_at = time.time()
            if run.status is RunStatus.RUNNING:
                run.status = RunStatus.INTERRUPTED
            journal.append(Batch(run=run))
        check = judge_check(asking, earlier)
        kept = msgspec.structs.replace(check, wrong_replies=list(map(checking.as_stored, check.wrong_replies)))
        journal.append(Batch(results=[Result.of(run.ended_at, ResultKind.CHECK, kept)]))
    with reading_run(store, run.run_id):  # which loads its journal
        return check


def _earlier_check(store: Path, name: str) -> Check:
    with reading_run(store, name) as (db, run):
        if (check := stored_check(db, run)) is None:
            raise BadInput(f"--against: {run.title} is not a finished check. Name a run of 'tidegauge check'.")
        return check


def _new_run(plan: CheckPlan) -> Run:
    load, target = plan.load, plan.target
    settings = {
        "replica": list(map(shown_url, load.replica)),
        "users": plan.users,
        "depth": plan.depths,
        "cases": len(plan.cases),
        "api": target.api.name,
        "extra_body": without_secrets(target.extra_body),
    }
    return new_run(
        RunSource.CHECK, load.name, load.tag, scenario=RunSource.CHECK, target=shown_url(target.url),
        protocol=target.protocol, model=target.model, simulated=target.simulated, settings=settings,
        server=target.facts or None, started_at=time.time(),
    )  # fmt: skip


class _Checking:
    def __init__(self, plan: CheckPlan, run: Run, journal: JournalWriter, progress: bool) -> None:
        self._plan, self._run, self._journal, self._progress = plan, run, journal, progress
        self._probes: list[Probe] = []

    def as_stored(self, probe: Probe) -> Probe:
        """The user's own cases may hold private text, so their answers are stored only with --keep-text."""
        is_kept = probe.skill is not Skill.CASE or self._plan.load.keep_text
        return probe if is_kept else msgspec.structs.replace(probe, expected=None, reply=None)

    def _keep(self, asked: Asked) -> None:
        self._probes.append(asked.probe)
        self._journal.append(Batch(requests=[asked.request], probes=[self.as_stored(asked.probe)]))

    async def ask(self, interrupts: Interrupts, deadline_s: float) -> CheckInputs:
        plan, load, random = self._plan, self._plan.load, Random()
        replicas = {replica_name(url): replica_target(plan.target, url, load.replica_key_env) for url in load.replica}
        await asyncio.gather(*map(check_replica, replicas.values()))
        async with new_session(plan.target) as session:
            questions = Questions(random)
            whole = Asker(session, plan.target, None, questions, self._keep)
            each = [Asker(session, target, name, questions, self._keep) for name, target in replicas.items()]
            schedule = Schedule(
                each or [whole], [whole, *each], questions, random, plan.users, plan.duration_s, plan.cases,
                plan.depths, say if self._progress else lambda _: None,
            )  # fmt: skip
            asking = asyncio.ensure_future(schedule.run())
            while not (asking.done() or interrupts.count or time.monotonic() > deadline_s):
                await asyncio.wait([asking], timeout=_POLL_S)
            was_stopped = asking.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await asking
        self._run.status = RunStatus.STOPPED if was_stopped else RunStatus.FINISHED
        return CheckInputs(
            run=self._run,
            probes=self._probes,
            fingerprints=schedule.fingerprints,
            replicas=list(replicas),
            depths=schedule.asked_depths,
            cases=len(plan.cases),
            tools_refusal=schedule.tools_refusal,
        )
