"""A worker's side of the link: it polls the master, obeys its orders, and keeps each batch until acknowledged."""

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
from loadgen.plan import Orders, Poll, Response
from loadgen.swarm.driver import Driver
from loadgen.swarm.locustfile import explain
from loadgen.swarm.shift import Shift
from loadgen.swarm.transport import pulse
from telemetry.errors import TidegaugeError

POLL, RESPONSE = "tidegauge_poll", "tidegauge_response"
POLL_S = 0.25
VERSION = importlib.metadata.version("tidegauge")
_BATCHES_PER_POLL = 40


class Worker:
    def __init__(self, runner: Runner, name: str) -> None:
        self._runner, self._name = runner, name
        self.refusal: str | None = None
        self._skew = Skew()
        self._orders: Orders | None = None
        self._orders_version = 0
        self._shift: Shift | None = None
        self._driver: Driver | None = None
        self._error: str | None = None
        self._unacknowledged: dict[int, bytes] = {}
        self._newest = self._sent = 0
        self._wake = Event()
        runner.register_message(RESPONSE, self._on_response)
        runner.environment.events.user_error.add_listener(self._on_user_error)
        runner.greenlet.spawn(self._keep_polling)

    def finish(self) -> None:
        """Cut whatever is open, and hand over the last batch."""
        if shift := self._shift:
            self._shift = Shift.current = None
            shift.stop(0)
            if self._driver:
                self._driver.halt()
            for socket in list(shift.sockets):
                socket.cut()
            self._runner.user_greenlets.kill(timeout=5)
            for socket in list(shift.sockets):
                socket.cut()
            self._queue(shift)
            pulse().stop()
            self._set_state(STATE_INIT)
            self._poll()

    def _poll(self) -> None:
        numbers = [number for number in self._unacknowledged if number > self._sent][:_BATCHES_PER_POLL]
        self._sent = max(numbers, default=self._sent)
        feed = self._driver.feed if self._driver and self._shift else None
        poll = Poll(
            worker=self._name,
            version=VERSION,
            sent_s=monotonic(),
            synced=self._skew.samples >= SAMPLES_TO_SYNC,
            orders_version=self._orders_version,
            run_id=self._orders.run_id if self._orders else None,
            batches=[(number, self._unacknowledged[number]) for number in numbers],
            newest=self._sent,
            done=self._shift is None and self._sent == self._newest,
            error=self._error,
            trace_offset=feed.wanted_offset() if feed else None,
        )
        self._runner.send_message(POLL, msgspec.msgpack.encode(poll))

    def _keep_polling(self) -> None:
        queued_s = 0.0
        while True:
            self._wake.clear()
            if shift := self._shift:
                if shift.out_of_work and not self._runner.user_greenlets:
                    shift.stop(shift.plan.grace_s)
                if self._driver and monotonic() >= shift.stop_s and (not shift.open or monotonic() >= shift.cut_s):
                    self.finish()
                elif monotonic() - queued_s > POLL_S / 2:
                    self._queue(shift)
                    queued_s = monotonic()
            self._poll()
            self._wake.wait(POLL_S)

    def _queue(self, shift: Shift) -> None:
        batch = shift.take_batch()
        self._newest += 1
        batch.worker, batch.number = self._name, self._newest
        self._unacknowledged[self._newest] = msgspec.json.encode(batch)

    def _on_response(self, msg: Message, **_: Any) -> None:
        response = msgspec.msgpack.decode(msg.data, type=Response)
        if response.refusal:
            self.refusal = response.refusal
            self._runner.greenlet.kill(block=False)
            return
        if response.poll_sent_s is not None:
            self._skew.observe(response.poll_sent_s, response.now_s, monotonic(), running=self._shift is not None)
            if self._skew.samples <= SAMPLES_TO_SYNC:
                self._wake.set()
        if response.orders and response.orders_version > self._orders_version:
            self._orders_version = response.orders_version
            self._obey(response.orders)
        if self._orders and response.run_id == self._orders.run_id:
            self._unacknowledged = {n: b for n, b in self._unacknowledged.items() if n > response.acknowledged}
            if response.resend:
                self._sent = response.acknowledged
            if response.trace_offset is not None and self._driver and self._driver.feed:
                self._driver.feed.add_page(response.trace_offset, response.trace_page)
                self._wake.set()

    def _obey(self, orders: Orders) -> None:
        earlier, self._orders = self._orders, orders
        is_new = earlier is None or earlier.run_id != orders.run_id
        if is_new:
            self.finish()
            self._begin(orders)
            self._wake.set()
        if self._shift and orders.stop_grace_s is not None:
            self._shift.stop(orders.stop_grace_s)
            self._wake.set()
        elif self._shift and self._driver and (is_new or (earlier and earlier.level_number != orders.level_number)):
            self._driver.follow(orders.plan.stages, orders.level_s - self._skew.seconds, orders.level_number)

    def _begin(self, orders: Orders) -> None:
        self._unacknowledged, self._newest, self._sent, self._error = {}, 0, 0, None
        try:
            shift = Shift.current = Shift(self._runner.environment, self._name, orders, lambda: self._skew.seconds)
            self._driver = None if orders.plan.model == "locust" else Driver(self._runner, shift)
        except TidegaugeError as error:
            self._error = str(error)
            return
        # Full collections would stall the loop for tens of milliseconds, mostly to walk imported modules.
        gc.freeze()
        gc.set_threshold(20_000, 10, 100)
        self._shift = shift
        self._set_state(STATE_RUNNING)
        pulse().start()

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
        if self._shift and self._driver:
            self._error = self._error or self._shift.target.scrub(explain(exception, self._shift.plan.locustfile_name))
            self._shift.stop(0)
            self._wake.set()
            gevent.sleep(POLL_S)
