"""One load test from start to end, as the command sees it.

Locust's master writes the journal. The command only follows that file, to feed the live view and to notice a run that
is hopeless. It also runs the scraper, and turns Ctrl-C and the deadline into a stop for the master.
"""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from dashboards.terminal import TerminalView
from loadgen.plan import Ended, Start, Stop
from loadgen.processes import LocustProcesses, error_of
from loadgen.target import replica_key
from reports.analysis.live import LiveStats
from reports.render.console import say, warn
from telemetry.errors import TidegaugeError
from telemetry.journal import SCRAPER, JournalReader, JournalWriter, journal_path
from telemetry.live.recent import RecentRows
from telemetry.records import Batch, RunSource, RunStatus
from tidegauge.workflows.load_tests.models import choose_models, settle_models
from tidegauge.workflows.load_tests.planning import GRACE_S, Planned
from tidegauge.workflows.load_tests.refusals import Refusals, unlisted_model
from tidegauge.workflows.load_tests.workers import start_locust

POLL_S = 0.25


def get_ready(planned: Planned, store: Path, processes: LocustProcesses) -> None:
    # Imported here, so that DuckDB and aiohttp load while Locust's processes are starting.
    from loadgen.preflight import calibrate_locally, preflight
    from telemetry.store.access import check_store
    from tidegauge.workflows.load_tests.replay import prepare_trace

    if planned.load.scenario == "replay":
        prepare_trace(planned, store, processes.trace)
    choose_models(planned)
    preflight(planned.plan.target, planned.load.replica, replica_key(planned.load.replica_key_env))
    settle_models(planned)
    target = planned.plan.target
    for model in dict.fromkeys((target.model, *target.other_models)):
        if target.about(model).is_unlisted:
            planned.notes.append(f"{unlisted_model(target, model)} It was asked for all the same.")
            warn(planned.notes[-1])
    check_store(store)
    if planned.load.tokenizer:
        calibrate_locally(planned.plan.target, planned.load.tokenizer)


class Interrupts:
    """Counts Ctrl-C and SIGTERM instead of dying of them."""

    count = 0

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        def note(*_: object) -> None:
            self.count += 1

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        earlier = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)


class LoadTest:
    def __init__(
        self,
        planned: Planned,
        store: Path,
        processes: LocustProcesses,
        source: RunSource,
        interrupts: Interrupts | None = None,
        time_limit_s: float = math.inf,
    ) -> None:
        self.planned, self.store, self.processes = planned, store, processes
        self.run = planned.new_run(source)
        self.stats = LiveStats()
        self._rows = RecentRows(self.run.run_id)
        self.view = TerminalView(self.stats, planned.plan.duration_s, planned.plan.requests)
        self.interrupts = interrupts or Interrupts()
        self.error: TidegaugeError | None = None
        self.over = False
        self._deadline_s = time.monotonic() + time_limit_s
        self._journal = JournalReader(journal_path(store, self.run.run_id))
        self._heeded_interrupts = 0
        self._refusals = Refusals(planned)

    @contextlib.contextmanager
    def started(self, show: bool) -> Iterator[None]:
        self._show = show
        self.processes.await_ready(self._deadline_s)
        with ExitStack() as stack:
            stack.enter_context(self.interrupts.caught())
            self.processes.send(Start(self.planned.plan, self.run, str(self._journal.path)))
            if self.planned.watched:
                stack.enter_context(self._scraping())
            if show:
                stack.enter_context(self.view)
            yield

    @property
    def stopping(self) -> bool:
        return bool(self.over or self.error or self.interrupts.count or time.monotonic() > self._deadline_s)

    def follow(self) -> None:
        """Wait a moment, and take in what has happened."""
        notice = self.processes.notice(POLL_S)
        self.update(notice if isinstance(notice, Ended) else None)

    def update(self, ended: Ended | None) -> None:
        for batch in self._journal.batches():
            self.stats.add(batch)
            self._rows.add(batch)
            if refused := self._refusals.error_after(batch.requests, is_ending=ended is not None):
                self.error = refused
                self.processes.send(Stop(0, RunStatus.INTERRUPTED, str(refused)))
        if ended:
            self.over = True
            self.error = self.error or (error_of(ended) if ended.error else None)
        elif self.interrupts.count > self._heeded_interrupts:
            self._heeded_interrupts = self.interrupts.count
            grace_s = min(GRACE_S, self.planned.plan.grace_s) if self._heeded_interrupts == 1 else 0
            say(f"Stopping. Open requests get {grace_s:g} s" + ("; Ctrl-C again cuts them now." if grace_s else "."))
            self.processes.send(Stop(grace_s))
        elif time.monotonic() > self._deadline_s:
            self.processes.send(Stop(0))
        if self._show and not self.over:
            self.judge_present()
            self.view.refresh()

    def judge_present(self) -> None:
        self.stats.present = self._rows.present(self.stats.now_s)

    def side_journal(self, writer: str) -> contextlib.closing[JournalWriter]:
        return contextlib.closing(JournalWriter(journal_path(self.store, self.run.run_id, writer), Batch()))

    @contextlib.contextmanager
    def _scraping(self) -> Iterator[None]:
        from telemetry.scrape.scraper import Scraper

        load, tls = self.planned.load, self.planned.plan.target.tls_context() or True
        with self.side_journal(SCRAPER) as journal:
            key = replica_key(load.replica_key_env)
            scraper = Scraper(load.replica, load.node, journal.append, warn, tls, key, load.gpu)
            with scraper.in_background():
                yield


@contextlib.contextmanager
def running_load_test(
    planned: Planned,
    store: Path,
    source: RunSource,
    most_users: float | None,
    show: bool,
    time_limit_s: float,
    adjust: Callable[[Planned], None] = lambda _: None,
) -> Iterator[LoadTest]:
    """Starts a run, lets the block steer it, and follows it to its end. `adjust` sees what the target said."""
    with start_locust(planned.load, most_users) as processes:
        get_ready(planned, store, processes)
        adjust(planned)
        if show and planned.load.name:
            from tidegauge.workflows.labelling import say_if_name_is_taken  # with DuckDB, as in `get_ready`

            say_if_name_is_taken(store, planned.load.name)
        load_test = LoadTest(planned, store, processes, source, time_limit_s=time_limit_s)
        with load_test.started(show):
            yield load_test
            while not load_test.over:
                load_test.follow()
        # If the master died once the run had begun, what it journalled is reported instead.
        has_partial_run = processes.master_died and load_test.stats.run
        if load_test.error and not has_partial_run:
            raise load_test.error
