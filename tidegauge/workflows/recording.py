"""`tidegauge record`, from claiming its port to letting the last reply finish."""

import asyncio
import contextlib
import signal

from loadgen.children import raise_file_limit
from loadgen.target import parse_url
from reports.render.console import say, warn
from reports.words import count, span
from telemetry.errors import BadInput
from telemetry.privacy import Pseudonyms, salts_of
from telemetry.recorder.buffer import RecordBuffer
from telemetry.recorder.drain import Drain
from telemetry.recorder.handover import Handover, Identity, sockets_from_systemd
from telemetry.recorder.proxy import Recorder
from telemetry.records import Run, RunStatus, ServerProtocol
from telemetry.serving import Listener
from telemetry.units import parse_duration_s
from tidegauge.workflows.observing import Observation, ObserverOptions, observed, records_lost


def record(options: ObserverOptions, host: str, port: int, keep_addresses: bool, grace: str) -> str:
    """Returns the run's id."""
    grace_s, parts = parse_duration_s(grace, "--grace"), parse_url(options.load.target)
    if parts.port == port and parts.hostname in (host, "localhost"):
        raise BadInput("--port is the target's own. The recorder needs another.")
    run = options.run(keep_text=options.load.keep_text, keep_addresses=keep_addresses)
    raise_file_limit()
    asyncio.run(_Recording(run, options, host, port, keep_addresses, grace_s).serve())
    return run.run_id


class _Recording:
    def __init__(
        self, run: Run, options: ObserverOptions, host: str, port: int, keep_addresses: bool, grace_s: float
    ) -> None:
        self._run, self._options, self._grace_s = run, options, grace_s
        pseudonyms, losses = Pseudonyms(salts_of(options.store)), records_lost(run, options)
        keep_text, checks_replies = options.load.keep_text, not options.load.no_reply_checks
        self._buffer = RecordBuffer(run.run_id, pseudonyms, keep_text, warn, losses, keep_addresses, checks_replies)
        self._drain, self._stopping, self._was_taken_over = Drain(), asyncio.Event(), False
        self._listener = Listener(Recorder(options.load.target, options.tls, self._buffer, self._drain).app, host, port)
        self._handover = Handover(options.store, Identity(host, run.name, run.target))

    async def serve(self) -> None:
        listener, buffer, all_written = self._listener, self._buffer, asyncio.Event()
        self._listen_for_a_stop()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(listener.close)
            # No client is let in before its row can be kept, and no run begins on a port that cannot be had.
            from_systemd = sockets_from_systemd()
            await listener.open(from_systemd or self._handover.take_sockets(listener.port), is_accepting=False)
            observation = await stack.enter_async_context(observed(self._run, self._options, lambda: buffer.simulated))
            writing = asyncio.create_task(buffer.keep_writing(observation.journal, all_written))
            try:
                await self._pass_traffic()
            finally:
                await self._stop(observation)
                all_written.set()
                self._run.status = RunStatus.FINISHED if await writing else RunStatus.INTERRUPTED

    def _listen_for_a_stop(self) -> None:
        """Only Ctrl-C hurries a stop that is under way. A script may send SIGTERM to a recorder it has replaced."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stopping.set)
        loop.add_signal_handler(
            signal.SIGINT, lambda: self._drain.hurry() if self._stopping.is_set() else self._stopping.set()
        )
        if self._options.duration_s:
            loop.call_later(self._options.duration_s, self._stopping.set)

    async def _pass_traffic(self) -> None:
        def taken_over() -> None:
            self._was_taken_over = True
            self._stopping.set()

        with self._handover.offered(self._listener, taken_over):
            await self._listener.accept()
            self._handover.say_serving()
            scheme = "ws" if self._run.protocol == ServerProtocol.FPGA else "http"
            say(f"Recording, as run {self._run.run_id}. Send visitors to {scheme}://{self._listener.address}")
            await self._stopping.wait()

    async def _stop(self, observation: Observation) -> None:
        if self._was_taken_over:
            say("Another recorder has taken over the port.")
        if still_open := self._drain.open_requests:
            say(f"Stopping. {count(still_open, 'open request')} may take {span(self._grace_s)}; Ctrl-C cuts them now.")
        handing_over = [asyncio.to_thread(observation.hand_over)] if self._was_taken_over else []
        await asyncio.gather(self._drain.run(self._listener, self._grace_s), *handing_over)
