"""Recording a locustfile that runs under the plain `locust` command. Locust spawns the users; we keep the rows."""

import json
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import gevent
import locust
import msgspec
from locust.env import Environment
from locust.runners import MasterRunner, WorkerRunner

from loadgen.plan import Plan, Start
from loadgen.scenario import Scenario
from loadgen.swarm.collector import Collector
from loadgen.swarm.users import FpgaUser, OpenAIUser
from loadgen.swarm.worker import Worker
from loadgen.swarm.worker_run import WorkerRun
from loadgen.target import Target
from telemetry.errors import BadInput, TidegaugeError
from telemetry.journal import journal_path
from telemetry.records import LoadModel, RunSource, RunStatus
from tidegauge.load import DEFAULT_STORE, Load
from tidegauge.workflows.load_tests.planning import Planned, plan_target

__all__ = ["FpgaUser", "OpenAIUser"]

_log = logging.getLogger("tidegauge")
_WAIT_FOR_WORKERS_S = 5  # for workers to join, and to hand over their last records
_POLL_S = 0.02


def _attach(environment: Environment, **_: Any) -> None:
    runner = environment.runner
    assert runner
    if WorkerRun.current:  # one of our own workers is loading the file
        return
    if not isinstance(runner, MasterRunner):
        worker = Worker(runner, f"{socket.gethostname()}-{os.getpid()}")
        environment.events.test_stop.add_listener(lambda **_: worker.finish())
    if not isinstance(runner, WorkerRunner):
        recording = _Recording(environment, Collector(runner))
        environment.events.test_start.add_listener(recording.begin)
        environment.events.test_stop.add_listener(recording.end)
        environment.events.quit.add_listener(recording.end)


class _Recording:
    def __init__(self, environment: Environment, collector: Collector) -> None:
        self._environment, self._collector = environment, collector

    def begin(self, **_: Any) -> None:
        environment, store = self._environment, Path(os.environ.get("TIDEGAUGE_STORE", DEFAULT_STORE))
        assert environment.runner
        workers = environment.runner.worker_count if isinstance(environment.runner, MasterRunner) else 1
        try:
            url = environment.host or next((user.host for user in environment.user_classes if user.host), None)
            if url is None:
                raise BadInput("There is no default target. Give one with --host.")
            load = Load(environment.locustfile or "locustfile", url, model=os.environ.get("TIDEGAUGE_MODEL"))
            load.no_reply_checks = bool(os.environ.get("TIDEGAUGE_NO_REPLY_CHECKS"))
            plan = Plan(
                target=_checked(plan_target(load)), scenario=Scenario(), model=LoadModel.LOCUST, grace_s=0, seed=0,
                checks_replies=not load.no_reply_checks,
            )  # fmt: skip
            with gevent.Timeout(_WAIT_FOR_WORKERS_S, False):
                while len(self._collector.ready_workers()) < workers:
                    gevent.sleep(_POLL_S)
            run = Planned(load, plan, [], 0).new_run(RunSource.RUN)
            self._collector.begin(Start(plan, run, str(journal_path(store, run.run_id))))
        except TidegaugeError as error:
            _log.error(str(error))
            environment.process_exit_code = error.exit_code
            gevent.spawn(environment.runner.quit)
        else:
            _log.info("Recording run %s in %s", run.run_id, store)

    def end(self, **_: Any) -> None:
        if self._collector.run:
            self._collector.stop(0, RunStatus.FINISHED)
            with gevent.Timeout(_WAIT_FOR_WORKERS_S, False):
                while self._collector.run and not self._collector.is_over():
                    gevent.sleep(_POLL_S)
        if self._collector.run and (error := self._collector.end().error):
            _log.error(error)


def _checked(target: Target) -> Target:
    """The start-up check uses aiohttp, which cannot run in a process that gevent has patched."""
    command = [sys.executable, "-P", "-m", "loadgen.preflight"]
    checked = subprocess.run(command, input=msgspec.json.encode(target), stdout=subprocess.PIPE, check=False)
    if checked.returncode:
        error = TidegaugeError(json.loads(checked.stdout or '"The start-up check failed."'))
        error.exit_code = checked.returncode
        raise error
    return msgspec.json.decode(checked.stdout, type=Target)


locust.events.init.add_listener(_attach)
