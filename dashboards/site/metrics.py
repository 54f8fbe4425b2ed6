"""Live runs in Prometheus's format, read from their journals without touching the store."""

import time
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dashboards.live import METRICS, PERCENTS, LiveStats
from telemetry.journal import JournalReader, is_live, journal_path, journals_by_run
from telemetry.records import OUTCOMES


class LiveMetrics(Collector):
    def __init__(self, store: Path) -> None:
        self._store = store
        self._stats: dict[str, LiveStats] = {}
        self._readers: dict[Path, JournalReader] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        self._follow()
        run = ["run_id", "name"]
        requests = CounterMetricFamily("tidegauge_requests", "Requests that have ended.", labels=[*run, "outcome"])
        tokens = CounterMetricFamily("tidegauge_output_tokens", "Tokens received.", labels=run)
        in_flight = GaugeMetricFamily("tidegauge_in_flight", "Requests open now.", labels=run)
        limited = GaugeMetricFamily("tidegauge_generator_limited", "1 if the generator is the limit.", labels=run)
        timings = {
            m: GaugeMetricFamily(f"tidegauge_{m}_seconds", "Over the last 30 s.", labels=[*run, "quantile"])
            for m in METRICS
        }
        gauges = {
            name: GaugeMetricFamily(f"tidegauge_replica_{name}", "At the last scrape.", labels=[*run, "replica"])
            for name in ("running", "waiting", "kv_used_share")
        }
        for run_id, stats in self._stats.items():
            labels, (recent, whole) = [run_id, (stats.run and stats.run.name) or ""], stats.tallies()
            for outcome in OUTCOMES:
                requests.add_metric([*labels, outcome], whole.outcomes[outcome])
            tokens.add_metric(labels, whole.counts["tokens"])
            in_flight.add_metric(labels, stats.in_flight)
            limited.add_metric(labels, bool(recent.strain_reasons()))
            for metric, family in timings.items():
                for percent, value_ms in zip(PERCENTS, recent.percentiles_ms(metric), strict=True):
                    if value_ms is not None:
                        family.add_metric([*labels, str(percent / 100)], value_ms / 1000)
            for replica in sorted(stats.replicas.keys() - stats.proxied):
                for name, family in gauges.items():
                    if (value := getattr(stats.replicas[replica][-1], name)) is not None:
                        family.add_metric([*labels, replica], value)
        yield GaugeMetricFamily("tidegauge_live_runs", "Runs going on now.", len(self._stats))
        yield from (requests, tokens, in_flight, limited, *timings.values(), *gauges.values())

    def _follow(self) -> None:
        live = {
            run: paths for run, paths in journals_by_run(self._store).items() if is_live(journal_path(self._store, run))
        }
        self._stats = {run: self._stats.get(run) or LiveStats() for run in live}
        self._readers = {
            path: self._readers.get(path) or JournalReader(path) for paths in live.values() for path in paths
        }
        for run, paths in live.items():
            for batch in (batch for path in paths for batch in self._readers[path].batches()):
                self._stats[run].add(batch)
            self._stats[run].now_s = time.time()  # a quiet recorder writes nothing, yet its last 30 s move on
