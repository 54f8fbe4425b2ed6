"""`tidegauge watch`, and what it shares with `record`: a run that sends no load of its own."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loadgen.probing.servers import replica_target
from loadgen.target import Target, protocol_of, replica_key, shown_url
from reports.render.console import say, warn
from telemetry.errors import BadInput, TidegaugeError
from telemetry.files.text import read_small
from telemetry.journal import SCRAPER, JournalWriter, journal_path
from telemetry.records import Batch, Run, RunSource, RunStatus, ServerProtocol
from telemetry.scrape.scraper import Scraper, replica_name, replicas_facts
from telemetry.scrape.server_facts import Facts
from telemetry.serving import until_stopped
from telemetry.slo import parse_slo
from telemetry.store.access import check_store
from telemetry.units import parse_duration_s
from telemetry.wire.upstreams import address_in
from tidegauge.load import Load
from tidegauge.workflows.alerting.launch import MonitorProcess, MonitorSettings
from tidegauge.workflows.alerting.outbox import Outbox
from tidegauge.workflows.alerting.own_trouble import OwnTrouble
from tidegauge.workflows.labelling import say_if_name_is_taken
from tidegauge.workflows.load_tests.planning import plan_target
from tidegauge.workflows.runs import new_run
from tidegauge.workflows.targets import with_named_target
from tidegauge.workflows.upkeep import kept_small
from tidegauge.workflows.watched import Watched

_LONGEST_WINDOW_S = 3600
_LABEL_POLL_S = 1.0


class ObserverOptions:
    """Checked before the run begins. Of `load`, only the flags that say what to follow are used."""

    def __init__(
        self,
        source: RunSource,
        load: Load,
        store: Path,
        slo_window: str,
        webhook_env: str | None,
        keep_raw: str | None,
        canary: str | None = None,
    ) -> None:
        self.source, self.store, self.webhook_env = source, store, webhook_env
        self.load = load = with_named_target(load, source)
        self.watched = Watched(load.replica, load.node, load.gpu)
        self.duration_s = parse_duration_s(load.duration or 0, "--duration")
        self.slos, self.slo_window_s = list(map(parse_slo, load.slo)), parse_duration_s(slo_window, "--slo-window")
        if not 1 <= self.slo_window_s <= _LONGEST_WINDOW_S:
            raise BadInput("--slo-window must be from 1s to 1h.")
        self.keep_raw_s = None if keep_raw is None else parse_duration_s(keep_raw, "--keep-raw")
        if self.keep_raw_s == 0:
            raise BadInput("--keep-raw must be more than 0, as in --keep-raw 30d.")
        self.canary_s = None if canary is None else parse_duration_s(canary, "--canary")
        if self.canary_s is not None and self.canary_s < 1:
            raise BadInput("--canary must be at least 1s, as in --canary 5m.")
        self.canary_servers = _canary_servers(load) if self.canary_s else {}
        self.outbox = Outbox(webhook_env)
        self.key = replica_key(load.replica_key_env)
        pem = read_small(Path(load.ca_cert)) if load.ca_cert else None
        own_context = Target(url="https://any", timeout_s=0, ca_pem=pem).tls_context() if pem else None
        self.tls: ssl.SSLContext | bool = own_context or True  # True makes aiohttp trust the system's certificates

    def run(self, **settings: Any) -> Run:
        load, watched = self.load, self.watched
        watched.check()
        settings |= watched.as_settings() | ({"slo": load.slo} if load.slo else {})
        settings |= {"keep_raw_s": self.keep_raw_s} if self.keep_raw_s else {}
        settings |= {"canary_s": self.canary_s} if self.canary_s else {}
        protocol = next(map(protocol_of, filter(None, (load.target, *watched.urls))), ServerProtocol.OPENAI)
        target = shown_url(load.target) or None
        run = new_run(self.source, load.name, load.tag, target=target, protocol=protocol, settings=settings)
        check_store(self.store)
        say_if_name_is_taken(self.store, load.name, source=self.source)
        return run


def _canary_servers(load: Load) -> dict[str, Target]:
    """Each replica, or the target if none is named."""
    Watched(load.replica).check()
    urls = load.replica or list(filter(None, [load.target]))
    if not urls or any(protocol_of(url) is ServerProtocol.FPGA for url in urls):
        raise BadInput("--canary asks questions of a chat API. Give each replica's http:// URL with --replica.")
    target = plan_target(replace(load, target=load.target or urls[0]))
    replicas = {replica_name(url): replica_target(target, url, load.replica_key_env) for url in load.replica}
    return replicas or {address_in(target.url) or target.url: target}


@dataclass
class Observation:
    """A run that is under way."""

    journal: JournalWriter
    hand_over: Callable[[], None]  # stops its scraping and its alerts, which a successor does from now on


@contextlib.asynccontextmanager
async def observed(
    run: Run, options: ObserverOptions, has_seen_a_simulator: Callable[[], bool] = lambda: False
) -> AsyncIterator[Observation]:
    run.started_at, watched = time.time(), options.watched
    facts = asyncio.create_task(replicas_facts(watched.replicas, options.tls, options.key))
    with (
        contextlib.closing(options.outbox),
        contextlib.closing(JournalWriter(journal_path(options.store, run.run_id), Batch(run=run))) as journal,
        contextlib.closing(JournalWriter(journal_path(options.store, run.run_id, SCRAPER), Batch())) as scrapes,
    ):
        keep = _keeper_of_readings(scrapes, records_lost(run, options))
        scraper = Scraper(watched.replicas, watched.nodes, keep, warn, options.tls, options.key, watched.gpus)
        facts.add_done_callback(lambda _: _keep_facts(run, facts, journal))

        def is_simulated() -> bool | None:
            return has_seen_a_simulator() or scraper.simulated

        labelling = asyncio.create_task(_label_once_simulated(run, is_simulated, journal))
        canary = asyncio.create_task(_run_canary(run, options, journal))
        with contextlib.ExitStack() as alerting, contextlib.ExitStack() as scraping:
            monitor = _start_monitor(run, options)
            alerting.callback(monitor.stop)
            scraping.enter_context(scraper.in_background())
            scraping.enter_context(kept_small([journal, scrapes], options.store, options.keep_raw_s))

            def hand_over() -> None:
                monitor.hand_over()
                scraping.close()

            yield Observation(journal, hand_over)
            run.ended_at = time.time()
        facts.cancel()
        canary.cancel()
        labelling.cancel()
        if run.status == RunStatus.RUNNING:
            run.status = RunStatus.FINISHED
        run.simulated = is_simulated()
        with contextlib.suppress(TidegaugeError):  # a run without its last line reads as interrupted
            journal.append(Batch(run=run))


async def _run_canary(run: Run, options: ObserverOptions, journal: JournalWriter) -> None:
    if not options.canary_s:
        return
    from tidegauge.workflows.alerting.canary import Canary  # it needs numpy, which a recorder can otherwise do without

    def trouble(replica: str) -> OwnTrouble:
        return OwnTrouble(run, options.outbox, "canary_unanswered", f"The canary has answers from {replica} again.")

    try:
        await Canary(options.canary_servers, options.canary_s, options.load.keep_text, journal, trouble).run()
    except Exception as error:  # it must neither stop the traffic nor pass for good news
        trouble("").began(f"The canary has stopped ({type(error).__name__}). Replies are unchecked until a restart.")


def records_lost(run: Run, options: ObserverOptions) -> OwnTrouble:
    return OwnTrouble(run, options.outbox, "records_lost", "The journal can be written again.")


def _keeper_of_readings(journal: JournalWriter, losses: OwnTrouble) -> Callable[[Batch], None]:
    def keep(batch: Batch) -> None:
        try:
            journal.append(batch)
        except TidegaugeError as error:
            journal.mark_behind(True)
            losses.began(f"Readings are being lost. {error}")
            raise
        journal.mark_behind(False)
        losses.ended()

    return keep


def _start_monitor(run: Run, options: ObserverOptions) -> MonitorProcess:
    settings = MonitorSettings(
        store=str(options.store), run_id=run.run_id, slo_window_s=options.slo_window_s, webhook_env=options.webhook_env
    )
    return MonitorProcess(settings, OwnTrouble(run, options.outbox, "alerts_stopped", "Live alerts are working again."))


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
    if not (options.watched or options.canary_s):
        raise BadInput(
            "Say what to watch: each replica's own URL with --replica, a GPU with --gpu, "
            "or the FPGA server with --target."
        )
    run = options.run()
    for slo in (slo for slo in options.slos if not slo.is_in_counters):
        warn(f"watch sees no requests, so '{slo.text}' will stay unknown. 'tidegauge record' can judge it.")

    async def main() -> None:
        async with observed(run, options):
            say(f"Watching, as run {run.run_id}. Ctrl-C stops.")
            await until_stopped(options.duration_s)

    asyncio.run(main())
    return run.run_id
