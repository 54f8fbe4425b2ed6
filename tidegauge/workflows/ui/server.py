"""`tidegauge ui`: the command's side of Locust's web UI. It checks each start form, and keeps each run."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from dashboards.guard import check_listening
from dashboards.terminal import say, warn
from loadgen import plan
from loadgen.children import announcing_child, raise_file_limit
from loadgen.preflight import preflight
from loadgen.processes import LocustProcesses, error_of
from loadgen.sim.addresses import Addresses
from loadgen.sim.host import simulator
from loadgen.target import shown_url
from loadgen.traffic.arrivals import Stage
from telemetry.errors import BadInput, TidegaugeError
from telemetry.records import LoadModel, RunSource
from telemetry.store.access import check_store, writing
from tidegauge.load import Load
from tidegauge.workflows.load_tests.load_test import POLL_S, Interrupts, LoadTest, get_ready
from tidegauge.workflows.load_tests.planning import plan_load
from tidegauge.workflows.load_tests.workers import start_locust
from tidegauge.workflows.targets import with_named_target
from tidegauge.workflows.ui.form import SIMULATORS, UiSettings, form_fields, load_from_form


def serve_ui(base: Load, store: Path, host: str, port: int, dashboard_port: int) -> None:
    check_listening(host)
    base = dataclasses.replace(with_named_target(base, RunSource.RUN), duration=base.duration)
    trial = dataclasses.replace(
        base, target=base.target or "http://127.0.0.1", users=base.users or (None if base.rate else 1)
    )
    planned = plan_load(trial, open_ended=True)
    if base.target:
        preflight(planned.plan.target)
    check_store(store)
    with ExitStack() as stack:
        dashboard_port = stack.enter_context(_dashboard(store, host, dashboard_port))
        settings = UiSettings(host, port, dashboard_port, shown_url(base.target), base.users or 1, form_fields(base))
        processes = stack.enter_context(start_locust(base, None, msgspec.json.encode(settings).decode()))
        UiController(base, store, processes, stack).serve(settings)


@contextmanager
def _dashboard(store: Path, host: str, port: int) -> Iterator[int]:
    with announcing_child("dashboards.site", store, host, port) as said:
        if not said.isdecimal():
            raise BadInput(said or "The dashboard did not start. Its message is above.")
        yield int(said)


class UiController:
    def __init__(self, base: Load, store: Path, processes: LocustProcesses, lifetime: ExitStack) -> None:
        self._base, self._store, self._processes, self._lifetime = base, store, processes, lifetime
        self._simulators: dict[str, Addresses] = {}
        self._interrupts = Interrupts()
        self._load_test: LoadTest | None = None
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
                self._processes.send(plan.Answer(self._answer(notice.form)))
            if ended and (self._processes.master_died or not self._load_test):
                raise error_of(ended)
            if self._load_test:
                self._load_test.update(ended)
                if ended:
                    self._store_run(self._load_test)

    def _answer(self, form: dict[str, str]) -> str | None:
        try:
            load = self._with_target(load_from_form(self._base, form), form.get("simulator", "none"))
            raise_file_limit((load.users or 0) // (load.workers + load.remote_workers) if load.workers else 0)
            self._change(self._load_test, load) if self._load_test else self._start(load)
        except TidegaugeError as error:
            return str(error)
        return None

    def _with_target(self, load: Load, kind: str) -> Load:
        if kind in SIMULATORS[1:]:
            if kind not in self._simulators:
                self._simulators[kind] = self._lifetime.enter_context(simulator(kind))
            addresses = self._simulators[kind]
            return dataclasses.replace(load, target=addresses.target, replica=addresses.replicas)
        if not load.target and self._load_test:
            return dataclasses.replace(load, target=self._load_test.planned.load.target)
        if not load.target:
            raise BadInput("There is no default target. Type one under Host, or choose a simulator.")
        return load

    def _start(self, load: Load) -> None:
        planned = plan_load(load, open_ended=True)
        get_ready(planned, self._store, self._processes)
        load_test = LoadTest(planned, self._store, self._processes, RunSource.RUN, self._interrupts)
        if planned.plan.model == LoadModel.USERS:
            planned.plan.stages = [Stage(0, 0)]  # Locust's own start gives the ramp
        self._during_run.enter_context(load_test.started(show=False))
        self._load_test = load_test
        say(f"Run {load_test.run.run_id} started.")

    def _change(self, load_test: LoadTest, load: Load) -> None:
        if bool(load.rate) != bool(load_test.planned.load.rate):
            raise BadInput("A run keeps to users or to a rate. Stop it to switch.")
        if load.rate:
            self._processes.send(plan.SetLevel([Stage(load.rate, load.rate)]))

    def _store_run(self, load_test: LoadTest) -> None:
        self._during_run.close()
        self._load_test = None
        try:
            with writing(self._store):
                say(f"Run {load_test.run.run_id} is stored.")
        except TidegaugeError as error:
            warn(f"{error} The run is safe in its journal.")
        if load_test.error:
            warn(str(load_test.error))
