"""`tidegauge ui`: the command's side of Locust's web UI. It checks each start form, and keeps each run."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from dashboards.guard import check_listening
from dashboards.terminal import say, warn
from loadgen import plan
from loadgen.crew import Crew, announcing_child, failure, raise_file_limit
from loadgen.preflight import preflight
from loadgen.sim.host import simulator
from loadgen.target import shown_url
from loadgen.traffic.arrivals import Stage
from telemetry.errors import BadInput, TidegaugeError
from telemetry.store.access import check_store, writing
from tidegauge.form import SIMULATORS, UiSettings, form_fields, load_from_form
from tidegauge.hiring import hire
from tidegauge.load import Load
from tidegauge.planning import plan_load
from tidegauge.session import POLL_S, Interrupts, Session, get_ready


def serve_ui(base: Load, store: Path, host: str, port: int, dashboard_port: int) -> None:
    check_listening(host)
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
        crew = stack.enter_context(hire(base, None, msgspec.json.encode(settings).decode()))
        _Desk(base, store, crew, stack).attend(settings)


@contextmanager
def _dashboard(store: Path, host: str, port: int) -> Iterator[int]:
    with announcing_child("dashboards.site", store, host, port) as said:
        if not said.isdecimal():
            raise BadInput(said or "The dashboard did not start. Its message is above.")
        yield int(said)


class _Desk:
    def __init__(self, base: Load, store: Path, crew: Crew, lifetime: ExitStack) -> None:
        self._base, self._store, self._crew, self._lifetime = base, store, crew, lifetime
        self._simulators: dict[str, dict[str, Any]] = {}
        self._interrupts = Interrupts()
        self._session: Session | None = None
        self._during_run = lifetime.enter_context(ExitStack())

    def attend(self, settings: UiSettings) -> None:
        self._lifetime.enter_context(self._interrupts.caught())
        while self._session or not self._interrupts.count:
            notice = self._crew.notice(POLL_S)
            ended = notice if isinstance(notice, plan.Ended) else None
            if isinstance(notice, plan.Serving):
                site = f"http://{'127.0.0.1' if settings.host == '0.0.0.0' else settings.host}"
                say(
                    f"Locust's web UI: {site}:{notice.port}\nDashboard: "
                    f"{site}:{settings.dashboard_port}\nCtrl-C ends both."
                )
            elif isinstance(notice, plan.Asked):
                self._crew.send(plan.Answer(self._answer(notice.form)))
            if ended and (self._crew.master_died or not self._session):
                raise failure(ended)
            if self._session:
                self._session.take_in(ended)
                if ended:
                    self._put_away(self._session)

    def _answer(self, form: dict[str, str]) -> str | None:
        try:
            load = self._with_target(load_from_form(self._base, form), form.get("simulator", "none"))
            raise_file_limit((load.users or 0) // (load.workers + load.remote_workers) if load.workers else 0)
            self._change(self._session, load) if self._session else self._start(load)
        except TidegaugeError as error:
            return str(error)
        return None

    def _with_target(self, load: Load, kind: str) -> Load:
        if kind in SIMULATORS[1:]:
            if kind not in self._simulators:
                self._simulators[kind] = self._lifetime.enter_context(simulator(kind))
            addresses = self._simulators[kind]
            return dataclasses.replace(load, target=addresses["target"], replica=addresses.get("replicas", []))
        if not load.target and self._session:
            return dataclasses.replace(load, target=self._session.planned.load.target)
        if not load.target:
            raise BadInput("There is no default target. Type one under Host, or choose a simulator.")
        return load

    def _start(self, load: Load) -> None:
        planned = plan_load(load, open_ended=True)
        get_ready(planned, self._store, self._crew)
        session = Session(planned, self._store, self._crew, "run", self._interrupts)
        if planned.plan.model == "users":
            planned.plan.stages = [Stage(0, 0)]  # Locust's own start gives the ramp
        self._during_run.enter_context(session.started(show=False))
        self._session = session
        say(f"Run {session.run.run_id} started.")

    def _change(self, session: Session, load: Load) -> None:
        if bool(load.rate) != bool(session.planned.load.rate):
            raise BadInput("A run keeps to users or to a rate. Stop it to switch.")
        if load.rate:
            self._crew.send(plan.SetLevel([Stage(load.rate, load.rate)]))

    def _put_away(self, session: Session) -> None:
        self._during_run.close()
        self._session = None
        try:
            with writing(self._store):
                say(f"Run {session.run.run_id} is stored.")
        except TidegaugeError as error:
            warn(f"{error} The run is safe in its journal.")
        if session.error:
            warn(str(session.error))
