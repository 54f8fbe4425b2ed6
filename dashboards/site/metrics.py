"""Live runs in Prometheus's format, read from their journals without touching the store."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.core import Metric as MetricFamily
from prometheus_client.registry import Collector

from dashboards.site.live_runs import LiveRuns
from reports.analysis.live import LiveStats
from telemetry.live.tally import LIVE_TIMINGS, PERCENTS
from telemetry.records import EventCode, Outcome
from telemetry.signals import SIGNALS, Signal, SignalKind

_RUN = ["run_id", "name"]  # the labels of every series


class LiveMetrics(Collector):
    def __init__(self, runs: LiveRuns) -> None:
        self._runs = runs
        self._stats: dict[str, LiveStats] = {}
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def page(self) -> bytes:
        with self._runs.now() as self._stats:
            return generate_latest(self._registry)

    def collect(self) -> Iterator[MetricFamily]:
        yield GaugeMetricFamily("tidegauge_live_runs", "Runs going on now.", len(self._stats))
        yield from self._of_requests()
        yield from self._of_health()
        yield from map(self._of_replicas, (signal for signal in SIGNALS if signal.on_metrics_page))

    def _labelled(self) -> Iterator[tuple[list[str], LiveStats]]:
        for run_id, stats in self._stats.items():
            yield [run_id, (stats.run and stats.run.name) or ""], stats

    def _of_requests(self) -> Iterator[MetricFamily]:
        requests = CounterMetricFamily("tidegauge_requests", "Requests that have ended.", labels=[*_RUN, "outcome"])
        tokens = CounterMetricFamily("tidegauge_output_tokens", "Tokens received.", labels=_RUN)
        in_flight = GaugeMetricFamily("tidegauge_in_flight", "Requests open now.", labels=_RUN)
        limited = GaugeMetricFamily("tidegauge_generator_limited", "1 if the generator is the limit.", labels=_RUN)
        timings = {
            timing: GaugeMetricFamily(
                f"tidegauge_{timing.slo_name}_seconds", "Over the last 30 s.", labels=[*_RUN, "quantile"]
            )
            for timing in LIVE_TIMINGS
        }
        for labels, stats in self._labelled():
            recent, whole = stats.tallies()
            for outcome in Outcome:
                requests.add_metric([*labels, outcome], whole.outcomes[outcome])
            tokens.add_metric(labels, whole.output_tokens)
            in_flight.add_metric(labels, stats.in_flight)
            limited.add_metric(labels, bool(recent.health.limits()))
            for timing, family in timings.items():
                for percent, value_ms in zip(PERCENTS, recent.percentiles_ms(timing), strict=True):
                    if value_ms is not None:
                        family.add_metric([*labels, str(percent / 100)], value_ms / 1000)
        yield from (requests, tokens, in_flight, limited, *timings.values())

    def _of_health(self) -> Iterator[MetricFamily]:
        """A run that nothing is judging has no count of incidents, and not a count of zero."""
        up = GaugeMetricFamily("tidegauge_replica_up", "1 if it passed its last check.", labels=[*_RUN, "replica"])
        alerts = {
            EventCode.INCIDENT_FIRING: GaugeMetricFamily("tidegauge_open_incidents", "Not yet over.", labels=_RUN),
            EventCode.SLO_FIRING: GaugeMetricFamily("tidegauge_missed_slos", "Over their window.", labels=_RUN),
        }
        for labels, stats in self._labelled():
            for name, replica in sorted(stats.replicas.items()):
                if replica.is_up is not None:
                    up.add_metric([*labels, name], replica.is_up)
            if self._runs.is_judged(labels[0]):
                for code, family in alerts.items():
                    family.add_metric(labels, sum(event.code == code for event in stats.alerts.values()))
        yield from (up, *alerts.values())

    def _of_replicas(self, signal: Signal) -> MetricFamily:
        kind = CounterMetricFamily if signal.kind is SignalKind.COUNTER else GaugeMetricFamily
        family = kind(f"tidegauge_replica_{signal.name}", "At the last scrape.", labels=[*_RUN, "replica"])
        for labels, stats in self._labelled():
            for name, replica in sorted(stats.replicas.items()):
                if (value := signal.read(replica.latest)) is not None:
                    family.add_metric([*labels, name], value)
        return family
