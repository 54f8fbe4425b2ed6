"""`tidegauge watch` and `tidegauge record`: runs that send no load of their own."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from dashboards.terminal import say, warn
from loadgen.children import raise_file_limit
from loadgen.target import Target, parse_url, protocol_of, replica_key, shown_url
from telemetry.errors import BadInput, TidegaugeError
from telemetry.files.text import read_small
from telemetry.journal import SCRAPER, JournalWriter, journal_path
from telemetry.privacy import recorder_salt
from telemetry.recorder.buffer import RecordBuffer
from telemetry.recorder.proxy import Recorder
from telemetry.records import Batch, Cancellation, Run, RunSource, RunStatus, ServerProtocol
from telemetry.scrape.scraper import Scraper, replicas_facts
from telemetry.scrape.server_facts import Facts
from telemetry.serving import Listener, until_stopped
from telemetry.slo import parse_slo
from telemetry.store.access import check_store
from telemetry.units import parse_duration_s
from tidegauge.load import Load
from tidegauge.workflows.alerting.launch import MonitorSettings, monitored
from tidegauge.workflows.labelling import say_if_name_is_taken
from tidegauge.workflows.runs import new_run
from tidegauge.workflows.targets import with_named_target
from tidegauge.workflows.upkeep import kept_small
from tidegauge.workflows.watched import Watched
from tidegauge.workflows.webhook import Webhook

_LONGEST_WINDOW_S = 3600
_LABEL_POLL_S = 1.0
_SETTLE_S = 0.05  # for the handlers of the dropped connections to close their requests


class ObserverOptions:
    """Checked before the run begins. Of `load`, only the flags that say what to follow are used."""

    def __init__(self, source: RunSource, load: Load, store: Path, slo_window: str, webhook_env: str | None) -> None:
        self.source, self.store, self.webhook_env = source, store, webhook_env
        self.load = load = with_named_target(load, source)
        self.watched = Watched(load.replica, load.node, load.gpu)
        self.duration_s = parse_duration_s(load.duration or 0, "--duration")
        self.slos, self.slo_window_s = list(map(parse_slo, load.slo)), parse_duration_s(slo_window, "--slo-window")
        if not 1 <= self.slo_window_s <= _LONGEST_WINDOW_S:
            raise BadInput("--slo-window must be from 1s to 1h.")
        if webhook_env:
            Webhook(webhook_env, "--webhook-env")  # raises if it holds no URL
        self.key = replica_key(load.replica_key_env)
        pem = read_small(Path(load.ca_cert)) if load.ca_cert else None
        self.tls: ssl.SSLContext | bool = (
            pem and Target(url="https://any", timeout_s=0, ca_pem=pem).tls_context()
        ) or True

    def run(self, **settings: Any) -> Run:
        load, watched = self.load, self.watched
        watched.check()
        settings |= watched.as_settings() | ({"slo": load.slo} if load.slo else {})
        protocol = next(map(protocol_of, filter(None, (load.target, *watched.urls))), ServerProtocol.OPENAI)
        target = shown_url(load.target) or None
        run = new_run(self.source, load.name, load.tag, target=target, protocol=protocol, settings=settings)
        check_store(self.store)
        say_if_name_is_taken(self.store, load.name)
        return run


@contextlib.asynccontextmanager
async def _journalled(
    run: Run, options: ObserverOptions, buffer: RecordBuffer | None = None
) -> AsyncIterator[JournalWriter]:
    run.started_at, watched = time.time(), options.watched
    facts = asyncio.create_task(replicas_facts(watched.replicas, options.tls, options.key))
    with (
        contextlib.closing(JournalWriter(journal_path(options.store, run.run_id), Batch(run=run))) as journal,
        contextlib.closing(JournalWriter(journal_path(options.store, run.run_id, SCRAPER), Batch())) as scrapes,
    ):
        scraper = Scraper(watched.replicas, watched.nodes, scrapes.append, warn, options.tls, options.key, watched.gpus)
        facts.add_done_callback(lambda _: _keep_facts(run, facts, journal))

        def is_simulated() -> bool | None:
            return (buffer and buffer.simulated) or scraper.simulated

        labelling = asyncio.create_task(_label_once_simulated(run, is_simulated, journal))
        alerts = MonitorSettings(
            store=str(options.store),
            run_id=run.run_id,
            slo_window_s=options.slo_window_s,
            webhook_env=options.webhook_env,
        )
        with monitored(alerts), scraper.in_background(), kept_small([journal, scrapes], options.store):
            yield journal
        facts.cancel()
        labelling.cancel()
        run.status = RunStatus.FINISHED if run.status == RunStatus.RUNNING else run.status
        run.ended_at, run.simulated = time.time(), is_simulated()
        journal.append(Batch(run=run))


async def _label_once_simulated(run: Run, is_simulated: Callable[[], bool | None], journal: JournalWriter) -> None:
    """So that a live page does not show a simulator's figures as real."""
    while not is_simulated():
        await asyncio.sleep(_LABEL_POLL_S)
    run.simulated = True
    with contextlib.suppress(TidegaugeError):  # the run's last line has it too
        journal.append(Batch(run=run))


def _keep_facts(run: Run, facts: asyncio.Task[Facts], journal: JournalWriter) -> None:
    if not facts.cancelled() and facts.result():
        run.server = facts.result()
        with contextlib.suppress(TidegaugeError):  # the run's last line has them too
            journal.append(Batch(run=run))


def watch(options: ObserverOptions) -> str:
    """Returns the run's id."""
    if (target := options.load.target) and protocol_of(target) == ServerProtocol.FPGA:
        options.watched = replace(options.watched, replicas=[*options.watched.replicas, target])
    if not options.watched:
        raise BadInput(
            "Say what to watch: each replica's own URL with --replica, a GPU with --gpu, "
            "or the FPGA server with --target."
        )
    run = options.run()
    for slo in (slo for slo in options.slos if not slo.is_in_counters):
        warn(f"watch sees no requests, so '{slo.text}' will stay unknown. 'tidegauge record' can judge it.")

    async def main() -> None:
        async with _journalled(run, options):
            say(f"Watching, as run {run.run_id}. Ctrl-C stops.")
            await until_stopped(options.duration_s)

    asyncio.run(main())
    return run.run_id


def record(options: ObserverOptions, host: str, port: int, keep_addresses: bool) -> str:
    """Returns the run's id."""
    target, keep_text = options.load.target, options.load.keep_text
    parts = parse_url(target)
    if parts.port == port and parts.hostname in (host, "localhost"):
        raise BadInput("--port is the target's own. The recorder needs another.")
    run = options.run(keep_text=keep_text, keep_addresses=keep_addresses)
    buffer = RecordBuffer(run.run_id, recorder_salt(options.store), keep_text, warn, keep_addresses)

    async def main() -> None:
        listener, stopping = Listener(Recorder(target, options.tls, buffer).app, host, port), asyncio.Event()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(listener.close)
            await listener.open()
            journal = await stack.enter_async_context(_journalled(run, options, buffer))
            writing = asyncio.create_task(buffer.keep_writing(journal, stopping))
            scheme = "ws" if run.protocol == ServerProtocol.FPGA else "http"
            say(f"Recording, as run {run.run_id}. Send visitors to {scheme}://{listener.address}")
            await until_stopped(options.duration_s)
            buffer.why_cut = Cancellation.OPEN_AT_STOP
            await listener.drop()
            await asyncio.sleep(_SETTLE_S)
            stopping.set()
            run.status = RunStatus.FINISHED if await writing else RunStatus.INTERRUPTED

    raise_file_limit()
    asyncio.run(main())
    return run.run_id
