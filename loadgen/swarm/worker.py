"""A worker's side of the link: it polls the master, follows its assignment, and keeps each batch until acknowledged.

Each poll carries the batches that the master has not acknowledged, and the times from which the two clocks' difference
is worked out. A worker that is cut off keeps to its plan, and catches up when the link returns.
"""

import gc
import importlib.metadata
from time import monotonic
from typing import Any

import gevent
import msgspec
from gevent.event import Event
from locust.rpc import Message
from locust.runners import STATE_INIT, STATE_RUNNING, Runner, WorkerRunner

from loadgen.clock import SAMPLES_TO_SYNC, Skew
from loadgen.plan import Assignment, Poll, Response
from loadgen.swarm.driver import Driver
from loadgen.swarm.locustfile import explain
from loadgen.swarm.read_batcher import read_batcher
from loadgen.swarm.worker_run import WorkerRun
from telemetry.errors import TidegaugeError
from telemetry.records import LoadModel

# The types of our two Locust messages.
POLL = "tidegauge_poll"
RESPONSE = "tidegauge_response"
POLL_S = 0.25
VERSION = importlib.metadata.version("tidegauge")
_BATCHES_PER_POLL = 40
_USERS_END_WITHIN_S = 5
_GC_THRESHOLDS = (20_000, 10, 100)  # far above Python's own, so that collections are rare


class Worker:
    def __init__(self, runner: Runner, name: str) -> None:
        self._runner, self._name = runner, name
        self.refusal: str | None = None
        self._skew = Skew()
        self._assignment: Assignment | None = None
        self._assignment_version = 0
        self._worker_run: WorkerRun | None = None
        self._driver: Driver | None = None
        self._error: str | None = None
        self._unacknowledged: dict[int, bytes] = {}
        self._last_queued = self._last_sent = 0
        self._wake = Event()
        runner.register_message(RESPONSE, self._on_response)
        runner.environment.events.user_error.add_listener(self._on_user_error)
        runner.greenlet.spawn(self._keep_polling)

    def finish(self) -> None:
        """Cut whatever is open, and hand over the last batch."""
        if worker_run := self._worker_run:
            self._worker_run = WorkerRun.current = None
            worker_run.stop(0)
            if self._driver:
                self._driver.halt()
            for socket in list(worker_run.sockets):
                socket.cut()
            self._runner.user_greenlets.kill(timeout=_USERS_END_WITHIN_S)
            for socket in list(worker_run.sockets):
                socket.cut()
            self._queue(worker_run)
            read_batcher().stop()
            self._set_state(STATE_INIT)
            self._poll()

    def _poll(self) -> None:
        numbers = [number for number in self._unacknowledged if number > self._last_sent][:_BATCHES_PER_POLL]
        self._last_sent = max(numbers, default=self._last_sent)
        feed = self._driver.feed if self._driver and self._worker_run else None
        poll = Poll(
            worker=self._name,
            version=VERSION,
            sent_s=monotonic(),
            synced=self._skew.samples >= SAMPLES_TO_SYNC,
            assignment_version=self._assignment_version,
            run_id=self._assignment.run_id if self._assignment else None,
            batches=[(number, self._unacknowledged[number]) for number in numbers],
            newest=self._last_sent,
            done=self._worker_run is None and self._last_sent == self._last_queued,
            error=self._error,
            trace_offset=feed.wanted_offset() if feed else None,
        )
        self._runner.send_message(POLL, msgspec.msgpack.encode(poll))

    def _keep_polling(self) -> None:
        queued_s = 0.0
        while True:
            self._wake.clear()
            if worker_run := self._worker_run:
                if worker_run.out_of_work and not self._runner.user_greenlets:
                    worker_run.stop(worker_run.plan.grace_s)
                now_s = monotonic()
                is_over = now_s >= worker_run.stop_s and (not worker_run.open or now_s >= worker_run.cut_s)
                if self._driver and is_over:  # with no driver, plain Locust ends the run
                    self.finish()
                elif monotonic() - queued_s > POLL_S / 2:
                    self._queue(worker_run)
                    queued_s = monotonic()
            self._poll()
            self._wake.wait(POLL_S)

    def _queue(self, worker_run: WorkerRun) -> None:
        batch = worker_run.take_batch()
        self._last_queued += 1
        batch.worker, batch.number = self._name, self._last_queued
        self._unacknowledged[self._last_queued] = msgspec.json.encode(batch)

    def _on_response(self, msg: Message, **_: Any) -> None:
        response = msgspec.msgpack.decode(msg.data, type=Response)
        if response.refusal:
            self.refusal = response.refusal
            self._runner.greenlet.kill(block=False)
            return
        if response.poll_sent_s is not None:
            self._skew.observe(response.poll_sent_s, response.now_s, monotonic(), running=self._worker_run is not None)
            if self._skew.samples <= SAMPLES_TO_SYNC:
                self._wake.set()
        if response.assignment and response.assignment_version > self._assignment_version:
            self._assignment_version = response.assignment_version
            self._apply(response.assignment)
        if self._assignment and response.run_id == self._assignment.run_id:
            self._unacknowledged = {
                number: batch for number, batch in self._unacknowledged.items() if number > response.acknowledged
            }
            if response.resend:
                self._last_sent = response.acknowledged
            if response.trace_offset is not None and self._driver and self._driver.feed:
                self._driver.feed.add_page(response.trace_offset, response.trace_page)
                self._wake.set()

    def _apply(self, assignment: Assignment) -> None:
        earlier, self._assignment = self._assignment, assignment
        is_new = earlier is None or earlier.run_id != assignment.run_id
        has_new_level = earlier is not None and earlier.level_number != assignment.level_number
        if is_new:
            self.finish()
            self._begin(assignment)
            self._wake.set()
        if self._worker_run and assignment.stop_grace_s is not None:
            self._worker_run.stop(assignment.stop_grace_s)
            self._wake.set()
        elif self._worker_run and self._driver and (is_new or has_new_level):
            from_s = assignment.level_s - self._skew.seconds
            self._driver.follow(assignment.plan.stages, from_s, assignment.level_number)

    def _begin(self, assignment: Assignment) -> None:
        self._unacknowledged, self._last_queued, self._last_sent, self._error = {}, 0, 0, None
        try:
            worker_run = WorkerRun.current = WorkerRun(
                self._runner.environment, self._name, assignment, lambda: self._skew.seconds
            )
            self._driver = None if assignment.plan.model == LoadModel.LOCUST else Driver(self._runner, worker_run)
        except TidegaugeError as error:
            self._error = str(error)
            return
        # Full collections would stall the loop for tens of milliseconds, mostly to walk imported modules.
        gc.freeze()
        gc.set_threshold(*_GC_THRESHOLDS)
        self._worker_run = worker_run
        self._set_state(STATE_RUNNING)
        read_batcher().start()

    def _set_state(self, state: str) -> None:
        if self._driver and isinstance(self._runner, WorkerRunner):
            self._runner.worker_state = state
            if state == STATE_RUNNING:
                self._runner.stats.clear_all()
                self._runner.environment.events.test_start.fire(environment=self._runner.environment)
            else:
                self._runner.environment.events.test_stop.fire(environment=self._runner.environment)
                self._runner._send_stats()

    def _on_user_error(self, exception: Exception, **_: Any) -> None:
        """A scenario that raises is not the load that was asked for, so the run ends."""
        if self._worker_run and self._driver:
            self._error = self._error or self._worker_run.target.scrub(
                explain(exception, self._worker_run.plan.locustfile_name)
            )
            self._worker_run.stop(0)
            self._wake.set()
            gevent.sleep(POLL_S)
