"""`tidegauge watch` and `tidegauge record`: runs that send no load of their own."""

import asyncio
import contextlib
import secrets
import ssl
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dashboards.terminal import say, warn
from loadgen.children import raise_file_limit
from loadgen.target import Target, parse_url, protocol_of, replica_key, shown_url
from telemetry.errors import BadInput
from telemetry.files.text import read_small
from telemetry.journal import JournalWriter, journal_path
from telemetry.recorder.buffer import RecordBuffer
from telemetry.recorder.proxy import Recorder
from telemetry.records import Batch, Cancellation, Run, RunSource, RunStatus, ServerProtocol
from telemetry.scrape.scraper import Scraper
from telemetry.serving import Listener, until_stopped
from telemetry.store.access import check_store
from telemetry.units import parse_duration_s
from tidegauge.workflows.runs import new_run
from tidegauge.workflows.upkeep import kept_small
from tidegauge.workflows.watched import Watched

_SETTLE_S = 0.05  # for the handlers of the dropped connections to close their requests


@dataclass
class ObserverOptions:
    store: Path
    duration: str | None
    name: str | None
    tags: list[str]
    ca_cert: str | None
    replica_key_env: str | None = None

    def __post_init__(self) -> None:
        self.duration_s = parse_duration_s(self.duration or 0, "--duration")
        self.key = replica_key(self.replica_key_env)
        pem = read_small(Path(self.ca_cert)) if self.ca_cert else None
        self.tls: ssl.SSLContext | bool = (
            pem and Target(url="https://any", timeout_s=0, ca_pem=pem).tls_context()
        ) or True

    def run(self, source: RunSource, target: str | None, watched: Watched, **settings: Any) -> Run:
        watched.check()
        settings |= watched.as_settings()
        protocol = next(map(protocol_of, filter(None, (target, *watched.urls))), ServerProtocol.OPENAI)
        run = new_run(
            source, self.name, self.tags, target=target and shown_url(target), protocol=protocol, settings=settings
        )
        check_store(self.store)
        return run


@contextlib.asynccontextmanager
async def _journalled(run: Run, options: ObserverOptions, watched: Watched) -> AsyncIterator[JournalWriter]:
    run.started_at = time.time()
    with (
        contextlib.closing(JournalWriter(journal_path(options.store, run.run_id), Batch(run=run))) as journal,
        contextlib.closing(JournalWriter(journal_path(options.store, run.run_id, "scraper"), Batch())) as scrapes,
    ):
        scraper = Scraper(watched.replicas, watched.nodes, scrapes.append, warn, options.tls, options.key, watched.gpus)
        with scraper.in_background(), kept_small([journal, scrapes], options.store):
            yield journal
        run.status = RunStatus.FINISHED if run.status == RunStatus.RUNNING else run.status
        run.ended_at, run.simulated = time.time(), run.simulated or scraper.simulated
        journal.append(Batch(run=run))


def watch(watched: Watched, target: str | None, options: ObserverOptions) -> str:
    """Returns the run's id."""
    if target and protocol_of(target) == ServerProtocol.FPGA:
        watched = replace(watched, replicas=[*watched.replicas, target])
    if not watched:
        raise BadInput(
            "Say what to watch: each replica's own URL with --replica, a GPU with --gpu, "
            "or the FPGA server with --target."
        )
    run = options.run(RunSource.WATCH, target, watched)

    async def main() -> None:
        async with _journalled(run, options, watched):
            say(f"Watching, as run {run.run_id}. Ctrl-C stops.")
            await until_stopped(options.duration_s)

    asyncio.run(main())
    return run.run_id


def record(
    target: str,
    host: str,
    port: int,
    watched: Watched,
    options: ObserverOptions,
    keep_text: bool,
    keep_addresses: bool,
) -> str:
    """Returns the run's id."""
    parts = parse_url(target)
    if parts.port == port and parts.hostname in (host, "localhost"):
        raise BadInput("--port is the target's own. The recorder needs another.")
    run = options.run(RunSource.RECORD, target, watched, keep_text=keep_text, keep_addresses=keep_addresses)
    # The salt is never stored, so nobody can work back from a key to an address.
    buffer = RecordBuffer(run.run_id, None if keep_addresses else secrets.token_hex(16), keep_text, warn)

    async def main() -> None:
        listener, stopping = Listener(Recorder(target, options.tls, buffer).app, host, port), asyncio.Event()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(listener.close)
            await listener.open()
            journal = await stack.enter_async_context(_journalled(run, options, watched))
            writing = asyncio.create_task(buffer.keep_writing(journal, stopping))
            scheme = "ws" if run.protocol == ServerProtocol.FPGA else "http"
            say(f"Recording, as run {run.run_id}. Send visitors to {scheme}://{listener.address}")
            await until_stopped(options.duration_s)
            buffer.why_cut = Cancellation.OPEN_AT_STOP
            await listener.drop()
            await asyncio.sleep(_SETTLE_S)
            stopping.set()
            run.status = RunStatus.FINISHED if await writing else RunStatus.INTERRUPTED
            run.simulated = buffer.simulated

    raise_file_limit()
    asyncio.run(main())
    return run.run_id
