"""`tidegauge ui`: the command's side of Locust's web UI. It checks each start form, and keeps each run."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from dashboards.guard import check_listening
from dashboards.reported_tabs import reported_cells
from loadgen import plan
from loadgen.children import announcing_child, raise_file_limit
from loadgen.preflight import preflight
from loadgen.processes import LocustProcesses, error_of
from loadgen.sim.addresses import Addresses
from loadgen.sim.host import simulator
from loadgen.target import shown_url
from loadgen.traffic.arrivals import Stage, level_at
from reports.analysis.report import run_report
from reports.documents.ceiling import load_words
from reports.render.console import say, warn
from telemetry.errors import BadInput, TidegaugeError
from telemetry.figures.scope import Scope
from telemetry.records import LoadModel, RunSource
from telemetry.store.access import check_store, reading_run
from telemetry.units import parse_duration_s
from tidegauge.load import Load
from tidegauge.workflows.labelling import name_warning
from tidegauge.workflows.load_tests.load_test import POLL_S, Interrupts, LoadTest, get_ready
from tidegauge.workflows.load_tests.planning import plan_load
from tidegauge.workflows.load_tests.workers import start_locust
from tidegauge.workflows.targets import with_named_target
from tidegauge.workflows.ui.form import (
    LABELS,
    SIMULATORS,
    Form,
    UiSettings,
    form_fields,
    in_form_words,
    load_from_form,
    number_in,
    starting_users,
)

_FIXED_FOR_A_RUN = ("scenario", "host", "simulator", "slo", "run_name", "replicas")


def serve_ui(base: Load, store: Path, host: str, port: int, dashboard_port: int) -> None:
    check_listening(host)
    given, base = base, _with_named_target(base)
    trial = dataclasses.replace(base, target=base.target or "http://127.0.0.1", users=starting_users(base))
    planned = plan_load(trial, open_ended=True)
    if base.target:
        preflight(planned.plan.target)
    check_store(store)
    with ExitStack() as stack:
        dashboard_port = stack.enter_context(_dashboard(store, host, dashboard_port))
        settings = UiSettings(host, port, dashboard_port, shown_url(base.target), form_fields(base))
        processes = stack.enter_context(start_locust(base, None, msgspec.json.encode(settings).decode()))
        UiController(given, store, processes, stack).serve(settings)


def _with_named_target(load: Load) -> Load:
    """An empty Run time means no limit, whatever the named target's duration is."""
    return dataclasses.replace(with_named_target(load, RunSource.RUN), duration=load.duration)


@contextmanager
def _dashboard(store: Path, host: str, port: int) -> Iterator[int]:
    with announcing_child("tidegauge.workflows.ui.dashboard", store, host, port) as said:
        if not said.isdecimal():
            raise BadInput(said or "The dashboard did not start. Its message is above.")
        yield int(said)


class UiController:
    def __init__(self, given: Load, store: Path, processes: LocustProcesses, lifetime: ExitStack) -> None:
        self._given, self._base = given, _with_named_target(given)
        self._store, self._processes, self._lifetime = store, processes, lifetime
        self._stages: list[Stage] = []  # as last sent
        self._stages_from_s = 0.0
        self._warning: str | None = None
        self._simulators: dict[str, Addresses] = {}
        self._interrupts = Interrupts()
        self._load_test: LoadTest | None = None
        self._form: Form = {}  # as the live run has it
        self._defaults = {"simulator": "none"} | {field.name: field.value for field in form_fields(self._base)}
        self._during_run = lifetime.enter_context(ExitStack())

    def serve(self, settings: UiSettings) -> None:
        self._lifetime.enter_context(self._interrupts.caught())
        while self._load_test or not self._interrupts.count:
            notice = self._processes.notice(POLL_S)
            ended = notice if isinstance(notice, plan.Ended) else None
            if isinstance(notice, plan.Serving):
                site = f"http://{'127.0.0.1' if settings.host == '0.0.0.0' else settings.host}"
                say(
                    f"Locust's web UI: {site}:{notice.port}\nDashboard: "
                    f"{site}:{settings.dashboard_port}\nCtrl-C ends both."
                )
            elif isinstance(notice, plan.Asked):
                self._processes.send(self._answer(notice.form))
            if ended and (self._processes.master_died or not self._load_test):
                raise error_of(ended)
            if self._load_test:
                self._load_test.update(ended)
                if ended:
                    self._store_run(self._load_test)
                else:
                    self._tell_present(self._load_test)

    def _tell_present(self, load_test: LoadTest) -> None:
        told = load_test.stats.present
        load_test.judge_present()
        if load_test.stats.present is not told:
            self._processes.send(plan.Judged(load_test.stats.present))

    def _answer(self, given: Form) -> plan.Answer:
        try:
            self._check_intent(given)
            load_test = self._edit(self._load_test, given) if self._load_test else self._start(self._defaults | given)
        except TidegaugeError as error:
            return plan.Answer(in_form_words(str(error)))
        run_time = given.get("run_time", "").strip()
        return plan.Answer(None, load_test.run.target or "", parse_duration_s(run_time or 0, "") or None, self._warning)

    def _check_intent(self, given: Form) -> None:
        """The page may be in a tab that has not seen what another did."""
        run = self._load_test and self._load_test.run
        if run and given.get("intent") == "start":
            raise BadInput(f"The run {run.title} is already going. Reload this page to see it, or to stop it.")
        if given.get("intent") == "edit" and given.get("run_id") != (run and run.run_id):
            raise BadInput("That run has ended. Reload this page.")

    def _load(self, form: Form) -> Load:
        load, kind = load_from_form(self._base, form), form["simulator"]
        if load.target != self._base.target:  # so it gets none of the first target's keys and headers
            load = _with_named_target(load_from_form(self._given, form))
        raise_file_limit((load.users or 0) // (load.workers + load.remote_workers) if load.workers else 0)
        if kind not in SIMULATORS:
            raise BadInput(f"There is no simulator '{kind}'. Choose from {', '.join(SIMULATORS)}.")
        if kind == SIMULATORS[0]:
            if not load.target:
                raise BadInput("There is no default target. Type one under Host, or choose a simulator.")
            return load
        if load.target not in (self._base.target, *(own.target for own in self._simulators.values())):
            raise BadInput("Both a Host and a Simulator are given. Clear the Host, or choose no simulator.")
        if kind not in self._simulators:
            self._simulators[kind] = self._lifetime.enter_context(simulator(kind))
        return dataclasses.replace(load, target=self._simulators[kind].target, replica=self._simulators[kind].replicas)

    def _start(self, form: Form) -> LoadTest:
        planned = plan_load(self._load(form), open_ended=True)
        if users := planned.load.users:
            planned.plan.stages = _ramp(0, users, form)
        get_ready(planned, self._store, self._processes)
        self._warning = name_warning(self._store, planned.load.name)
        load_test = LoadTest(planned, self._store, self._processes, RunSource.RUN, self._interrupts)
        self._during_run.enter_context(load_test.started(show=False))
        self._load_test, self._form = load_test, form
        self._stages, self._stages_from_s = planned.plan.stages, time.monotonic()
        say(f"Run {load_test.run.run_id} started.")
        return load_test

    def _edit(self, load_test: LoadTest, given: Form) -> LoadTest:
        model, allowed = load_test.planned.plan.model, {"host": ("", load_test.run.target)}
        for name in (name for name in _FIXED_FOR_A_RUN if name in given):
            if given[name] not in (self._form[name], *allowed.get(name, ())):
                raise BadInput(f"{LABELS[name]} cannot change while a run goes on. Stop it, and start another.")
        form = self._form | given | {"host": self._form["host"]}
        load = self._load(form)
        if model is LoadModel.TRACE:
            raise BadInput("This run keeps to its trace's own times. Stop it to set a load.")
        level_field = "rate" if model is LoadModel.RATE else "user_count"
        if not (level := load.rate if model is LoadModel.RATE else load.users):
            if load.rate or load.users:
                raise BadInput("A run keeps to users or to a rate. Stop it to switch.")
            raise BadInput(f"Fill in {LABELS[level_field]}.")
        earlier = number_in(self._form, level_field)
        level_now = level_at(self._stages, time.monotonic() - self._stages_from_s)
        is_new_ramp = level_now < level and number_in(form, "spawn_rate") != number_in(self._form, "spawn_rate")
        if level != earlier or is_new_ramp:
            self._stages = [Stage(level, level)] if model is LoadModel.RATE else _ramp(level_now, level, form)
            self._stages_from_s = time.monotonic()
            self._processes.send(plan.SetLevel(self._stages, load_words(level, model)))
        self._form = form
        return load_test

    def _store_run(self, load_test: LoadTest) -> None:
        self._during_run.close()
        self._load_test = None
        reported = plan.Reported(None, {})
        try:
            with reading_run(self._store, load_test.run.run_id) as (db, run):
                report = run_report(db, run, Scope.of(run), with_peaks=False)
            reported = plan.Reported(report.verdict, reported_cells(report))
            if report.store_error:
                warn(f"{report.store_error} The run is safe in its journal.")
            else:
                say(f"Run {run.run_id} is stored.")
        except TidegaugeError as error:
            warn(f"{error} The run is safe in its journal.")
        self._processes.send(reported)
        if load_test.error:
            warn(str(load_test.error))


def _ramp(users_now: float, users: float, form: Form) -> list[Stage]:
    """As in Locust, the first of the added users start at once."""
    per_s = number_in(form, "spawn_rate") or users
    start = min(users_now + per_s, users)
    rise = [Stage(start, users, (users - start) / per_s)] if start < users else []
    return [*rise, Stage(users, users)]
