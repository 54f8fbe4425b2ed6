"""Backfilling readings from Prometheus. Each of its scrapes becomes the reading that `watch` would have taken."""

import contextlib
import itertools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from telemetry.errors import BadInput
from telemetry.importers import history, merge
from telemetry.importers.prometheus_api import Labels, Prometheus, RawSeries
from telemetry.importers.staging import ImportTally, Options, ParsedRecord, open_staging, stage
from telemetry.records import LogRole, Run, Sample
from telemetry.scrape.gpu_meter import GpuMeter
from telemetry.scrape.gpu_page import GPU_NAMES, gpus_in
from telemetry.scrape.page import SIGNAL_NAMES, Page, Point, names_pattern, plain_metric, signals_in
from telemetry.serving import SIMULATED_METRIC
from telemetry.signals import MEMORY_AVAILABLE, OUTPUT_TOKENS, PROCESS_STARTED, RUNNING
from telemetry.store.db import Db
from telemetry.units import DAY_S, iso

FORMAT_NAME = "Prometheus"
LONGEST_SPAN_S = 400 * DAY_S
_OF_REPLICAS = names_pattern((*RUNNING.exporter_names, *OUTPUT_TOKENS.exporter_names))
_OF_HOSTS = names_pattern(MEMORY_AVAILABLE.exporter_names)
_USUAL_INTERVAL_S = 15  # assumed until a target has been seen to be scraped twice
_MOST_TARGETS = 1000
_MOST_WARNINGS = 3


class _Target(NamedTuple):
    job: str
    instance: str

    @classmethod
    def of(cls, labels: Labels) -> "_Target":
        return cls(labels.get("job", ""), labels.get("instance", ""))


def _selector(**patterns: str) -> str:
    return "{" + ",".join(f"{label}=~{msgspec.json.encode(text).decode()}" for label, text in patterns.items()) + "}"


def _any_of(texts: set[str]) -> str:
    return "|".join(re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", text) for text in sorted(texts))


class Backfill:
    def __init__(self, server: Prometheus, since_s: float, until_s: float) -> None:
        if until_s - since_s > LONGEST_SPAN_S:
            raise BadInput(f"--since: the limit is {LONGEST_SPAN_S // DAY_S:.0f} days at a time.")
        self._server, self._span_s, self._meter = server, (since_s, until_s), GpuMeter()
        self._intervals_s: dict[_Target, float] = {}
        self._replicas, self._hosts, self._gpus = map(self._named_targets, (_OF_REPLICAS, _OF_HOSTS, GPU_NAMES))
        self.simulated = False

    def _named_targets(self, names: str) -> dict[_Target, str]:
        """The targets that have any of these metrics, and our name for each.

        It looks a day further back, since a replica that was down all through the span has no metrics in it.
        """
        found = self._server.series(_selector(__name__=names), self._span_s[0] - DAY_S, self._span_s[1])
        targets = set(map(_Target.of, found))
        if len(targets) > _MOST_TARGETS:
            raise BadInput(f"--prometheus: it has {len(targets):,} such targets, and the limit is {_MOST_TARGETS:,}.")
        jobs_at = Counter(target.instance for target in targets)

        def name_of(target: _Target) -> str:
            is_unique = target.instance and jobs_at[target.instance] == 1
            return target.instance if is_unique else f"{target.instance}/{target.job}"

        return {target: name_of(target) for target in targets}

    def store(self, db: Db, run: Run, options: Options) -> ImportTally:
        tally = ImportTally(file=self._server.url, format=FORMAT_NAME)
        open_staging(db, tally)
        stage(db, self._records(options), tally, options)
        if not tally.rows:
            since, until = (iso(round(at_s)) for at_s in self._span_s)
            raise BadInput(
                f"--prometheus: {self._server.url} has no readings of vLLM, SGLang, llama.cpp, a GPU or a host from "
                f"{since} to {until}. Check --since, and that it scrapes them."
            )
        if said := list(self._server.warnings)[:_MOST_WARNINGS]:
            tally.warnings.append(f"its answers may be partial, so a gap may not be an outage: {'; '.join(said)}")
        if not self._replicas:
            tally.warnings.append("it has no metrics of vLLM, SGLang or llama.cpp, so only hosts and GPUs were read.")
        for table, key in (("samples", "replica"), ("gpu_samples", "host, gpu"), ("gpu_processes", "host, pid")):
            tally.keys[table] = f"ts, {key}"
        history.remember_backfill(db, run.run_id, tally)
        tally.added = merge.merge(db, run, tally, LogRole.METRICS)
        return tally

    def _records(self, options: Options) -> Iterator[ParsedRecord]:
        targets = {*self._replicas, *self._hosts, *self._gpus}
        if not targets:
            return
        selector = _selector(
            __name__=f"up|{SIMULATED_METRIC}|{SIGNAL_NAMES}|{GPU_NAMES}",
            job=_any_of({target.job for target in targets}),
            instance=_any_of({target.instance for target in targets}),
        )
        for reached_s, page in self._server.pages(selector, *self._span_s):
            options.progress(f"Prometheus: read up to {iso(round(reached_s))}")
            for target, scrapes in sorted(_scrapes(page).items()):
                self._note_interval(target, sorted(scrapes))
                for at_s in sorted(scrapes):
                    yield from self._readings(target, at_s, scrapes[at_s])

    def _note_interval(self, target: _Target, times_s: list[float]) -> None:
        if len(times_s) > 1:
            interval_s = statistics.median_low(later - earlier for earlier, later in itertools.pairwise(times_s))
            self._intervals_s[target] = max(1, round(interval_s))

    def _readings(self, target: _Target, at_s: float, page: Page) -> Iterator[ParsedRecord]:
        self.simulated |= SIMULATED_METRIC in page
        if name := self._replicas.get(target) or self._hosts.get(target):
            sample = Sample(at_s, name, interval_s=self._intervals_s.get(target, _USUAL_INTERVAL_S))
            values, is_up = signals_in(page), all(point.value for point in page.get("up", ()))
            for signal, value in values.items():
                signal.write(sample, value)
            if not values.keys() - {PROCESS_STARTED}:
                sample.error = "no known metrics" if is_up else "down"
            # Prometheus does not ask /health, so a replica counts as healthy while its metrics can be read.
            sample.healthy = is_up if target in self._replicas else None
            yield sample
        if host := self._gpus.get(target):
            batch = gpus_in(page, at_s, host, self._meter)
            yield from batch.gpu_samples
            yield from batch.gpu_processes


def _scrapes(page: list[RawSeries]) -> dict[_Target, dict[float, Page]]:
    """The samples of one scrape share its time."""
    found: dict[_Target, dict[float, Any]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for series in page:
        name, scrapes = plain_metric(series.metric.get("__name__", "")), found[_Target.of(series.metric)]
        for at_s, text in series.values:
            with contextlib.suppress(ValueError):
                scrapes[at_s][name].append(Point(series.metric, float(text)))
    return found
