"""Locust's master, steered by the command over a pipe."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

import gevent
import msgspec
import zmq
from gevent.event import Event
from gevent.fileobject import FileObjectPosix
from gevent.queue import Queue
from locust import runners
from locust.env import Environment
from locust.stats import RequestStats

from loadgen import plan
from loadgen.swarm.collector import ABANDONED_S, Collector
from telemetry.errors import BadInput, TidegaugeError
from telemetry.records import RunStatus
from telemetry.service.spells import Present

# Locust gives a worker up after 3 s and then stops the test. A cut link must outlast that.
runners.HEARTBEAT_LIVENESS = int(ABANDONED_S)

_LAST_BATCHES_S = 0.6  # how long workers get to hand over their records once the command has gone
_REPORT_WAIT_S = 30  # how long the web UI waits for the report's figures before it shows that a run has stopped
_QUIT_LINGER_MS = 200  # for the message that tells the workers to quit
_JOIN_POLL_S = 0.005
_END_POLL_S = 0.05


def stdin_lines() -> Iterator[bytes]:
    """Ends when the parent closes the pipe or dies."""
    return iter(FileObjectPosix(0, "rb", close=False).readline, b"")


def tell(notice: plan.Notice) -> None:
    with contextlib.suppress(BrokenPipeError):  # the command is gone; our stdin says so too
        os.write(1, msgspec.json.encode(notice) + b"\n")


class _StatsOnTheClock(RequestStats):
    """Locust counts its current rates back from the last request that ended, so they stand still in a hang."""

    def __init__(self, is_running: Callable[[], bool]) -> None:
        self._is_running = is_running
        super().__init__()

    @property
    def last_request_timestamp(self) -> float | None:
        return time.time() if self._is_running() else self.total.last_request_timestamp


class Master(runners.MasterRunner):
    def __init__(self, environment: Environment, host: str, port: int, trace_fd: int) -> None:
        environment.stats = _StatsOnTheClock(lambda: self.state == runners.STATE_RUNNING)
        try:
            super().__init__(environment, host, port)
        except (SystemExit, Exception):
            error = f"--listen: cannot listen on {host}:{port}. Choose a free port on this machine."
            tell(plan.Ended(error, BadInput.exit_code))
            sys.exit(2)
        self.server.socket.setsockopt(zmq.ROUTER_HANDOVER, 1)  # a worker may reconnect before we see it leave
        self.collector = Collector(self, trace_fd)
        self.answers: Queue[plan.Answer] = Queue()
        self.present = Present()
        self.reported: plan.Reported | None = None
        self.last_error: str | None = None
        self._watcher: gevent.Greenlet | None = None
        self._has_shown_end = Event()

    def serve(self, workers: int) -> None:
        """Do as the command says until it closes the pipe."""
        tell(plan.Listening(self.server.port))
        self.greenlet.spawn(self._await_workers, workers)
        for line in stdin_lines():
            self._apply(msgspec.json.decode(line, type=plan.Command))
        self.collector.stop(0, RunStatus.INTERRUPTED)
        if self._watcher:
            self._watcher.join(_LAST_BATCHES_S)
        if self.collector.run:
            self.collector.end()
        for client in self.clients.all:
            self.send_message("quit", None, client.id)
        self.server.close(linger=_QUIT_LINGER_MS)
        self.server.socket.context.term()

    def stop(self, send_stop_to_client: bool = True) -> None:
        """Locust's Stop. The state stays `running` through the grace: a page that sees `stopping` never asks again."""
        if self.collector.run and self._watcher:
            self.collector.stop(self.collector.run.assignment.plan.grace_s, RunStatus.STOPPED)
            self._watcher.join()

    def finish(self) -> None:
        """The run has come to its planned end."""
        if self.collector.run:
            self.collector.stop(self.collector.run.assignment.plan.grace_s, RunStatus.FINISHED)

    def check_stopped(self) -> None:
        """Locust would stop a run that has no users just now. The collector decides that instead."""

    def _await_workers(self, workers: int) -> None:
        while len(self.collector.ready_workers()) < workers:
            gevent.sleep(_JOIN_POLL_S)
        tell(plan.Ready())

    def _apply(self, command: plan.Command) -> None:
        match command:
            case plan.Start():
                self._begin(command)
            case plan.SetLevel():
                self.collector.set_level(command.stages, command.by_hand)
            case plan.Stop():
                self.collector.stop(command.grace_s, command.status, command.reason)
            case plan.WorkerDied():
                self.collector.worker_died(command.worker)
            case plan.Answer():
                self.answers.put(command)
            case plan.Judged():
                self.present = command.present
            case plan.Reported():
                self.reported = command
                self._show_end()

    def _begin(self, start: plan.Start) -> None:
        try:
            self.collector.begin(start)
        except TidegaugeError as error:
            self.last_error = str(error)
            tell(plan.Ended(str(error), error.exit_code))
            return
        self.stats.clear_all()
        self.last_error, self.present, self.reported = None, Present(), None
        self._has_shown_end.clear()
        self.update_state(runners.STATE_RUNNING)
        self.environment.events.test_start.fire(environment=self.environment)
        self._watcher = gevent.spawn(self._await_end)

    def _await_end(self) -> None:
        while self.collector.run and not self.collector.is_over():
            gevent.sleep(_END_POLL_S)
        if self.collector.run:
            reason = self.collector.run.stop_reason
            ended = self.collector.end()
            self.last_error = reason or ended.error
            self.environment.events.test_stop.fire(environment=self.environment)
            tell(ended)
            # Locust's page asks for no more figures once it has seen the run stop, so the report's must come first.
            if not (self.environment.web_ui and self._has_shown_end.wait(_REPORT_WAIT_S)):
                self._show_end()

    def _show_end(self) -> None:
        self.update_state(runners.STATE_STOPPED)
        self._has_shown_end.set()
