"""Figures over time, in a bounded number of buckets. Each keeps its highest value, so no spike is lost.

Percentiles are the exception: each is of all the requests in its own window.
"""

import functools
import math
from dataclasses import dataclass, replace

from telemetry.figures.fpga_server import fpga_seconds
from telemetry.figures.overlap import open_sockets, sweep
from telemetry.figures.readings import BLOCK_S, PEAK_COLUMNS, Readings, readings_in
from telemetry.figures.scope import Scope
from telemetry.figures.windows import WINDOW_S
from telemetry.metrics import Timing
from telemetry.records import ALERT_CODES, PROXY_ROLES, Event, EventCode
from telemetry.results import HeatCell
from telemetry.signals import Signal, SignalKind
from telemetry.sql import (
    ANSWERED_OR_FAILED,
    END_US,
    FAILED,
    STALLED,
    START_US,
    TIMED,
    UNANSWERED,
    is_one_of,
    quote,
    second_of,
)
from telemetry.store.db import Db

MOST_POINTS = 240
_HEAT_COLUMNS = 60
_HEAT_ROWS = 16
_LEAST_HEAT_MS = 0.1  # the heat map's scale is logarithmic, so it cannot start at 0
_LEAST_HEAT_RANGE = 2  # its top is at least this many times its bottom
_MOST_EVENTS = 5000
_FEWEST_WINDOWS = 60  # a short span gets shorter windows, so that it has about this many
_LONGEST_ROLLUP_S = 3600
# A second that has only a tick or two, at a run's edge, would otherwise show a burst as a high rate.
_LEAST_TICKED_MS = 750
Points = list[tuple[float, float | None]]  # Unix seconds and a value; None is a gap
Lines = dict[str, Points]


def extent(db: Db, scope: Scope) -> tuple[float, float] | None:
    """From the first thing known in the scope to the last."""
    parts = [f"SELECT min(from_us) AS a, max(coalesce(to_us, from_us)) AS b FROM ({scope.in_flight})"]
    parts.append(f"SELECT min({START_US}), max({END_US}) FROM {scope.table('open_requests')} WHERE latency_ms NOT NULL")
    parts += [
        f"SELECT epoch_us(min(ts)), epoch_us(max(ts)) FROM {scope.table(t)}"
        for t in ("samples", "gpu_samples", "gpu_processes", "fpga_samples", "events", "probes")
    ]
    parts.append(
        f"SELECT epoch_us(min(ts - to_seconds(window_s))), epoch_us(max(ts)) FROM {scope.table('fpga_rollups')}"
    )
    first_s, last_s = db.values(f"SELECT min(a) / 1e6, max(b) / 1e6 FROM ({' UNION ALL '.join(parts)})")
    if first_s is None:
        return None
    return max(first_s, scope.since_s or 0), min(last_s, scope.until_s or math.inf)


_UNCHARTED_CODES = (
    EventCode.UNIT_STARTING,
    EventCode.REPLICA_ADDRESS,
    EventCode.UNREAD_POST,
    EventCode.SERVER_ERROR,
    EventCode.ENGINE_SILENT,
    EventCode.KV_FULL,
    EventCode.MEMORY_SHORT,
    *ALERT_CODES,
)


def noted_events(db: Db, scope: Scope) -> list[Event]:
    """What people and systemd did, as opposed to what the proxy saw."""
    return db.structs(
        Event,
        f"""SELECT epoch(e.ts) AS ts, source, code, subject, text FROM {scope.table("events")} e
            WHERE NOT coalesce({is_one_of("log_role", PROXY_ROLES)}, false)
                AND NOT {is_one_of("code", _UNCHARTED_CODES)}
            ORDER BY e.ts, text LIMIT {_MOST_EVENTS}""",
    )


def _negated(lines: Lines) -> Lines:
    return {name: [(at_s, value and -value) for at_s, value in points] for name, points in lines.items()}


@dataclass
class Series:
    db: Db
    scope: Scope
    start_s: float
    end_s: float
    now_s: float | None = None  # of a live run, whose open requests have lasted until then

    def __post_init__(self) -> None:
        self.step_s = max(1, math.ceil((self.end_s - self.start_s) / MOST_POINTS))
        self.first_s = math.floor(self.start_s)
        self.buckets = int(self.end_s - self.first_s) // self.step_s + 1
        # A short span would be one or two 30 s windows, and show nothing.
        self.window_s = max(1, min(WINDOW_S, math.ceil((self.end_s - self.start_s) / _FEWEST_WINDOWS)))
        if self.step_s > WINDOW_S:
            self.window_s = math.ceil(self.step_s / WINDOW_S) * WINDOW_S

    def lines(self, rows: str, absent: float | None = None, held_s: int = 1) -> Lines:
        """From rows of `second`, `name` and `value`. Each value stands for `held_s` seconds."""
        found: dict[str, dict[int, float]] = {}
        for name, bucket, value in self.db.tuples(
            f"""SELECT name, (second + shift - {self.first_s}) // {self.step_s} AS bucket, max(value)::DOUBLE AS value
                FROM ({rows}), range(0, {held_s}, {self.step_s}) r(shift) WHERE value IS NOT NULL
                GROUP BY ALL ORDER BY name"""
        ):
            found.setdefault(name, {})[bucket] = value
        return {
            name: [(self.first_s + n * self.step_s, values.get(n, absent)) for n in range(self.buckets)]
            for name, values in found.items()
        }

    def percentiles(self, timing: Timing) -> Lines:
        """A point for each `window_s`. Windows that are long enough to hide a spike also give their worst 30 s."""

        def by_window(window_s: int, quantiles: str) -> str:
            return f"""SELECT ({second_of("sent_at")} - {self.first_s}) // {window_s} AS place,
                quantile_disc({timing.sql}, {quantiles})::DOUBLE[] AS values_ms
                FROM {self.scope.requests} WHERE {TIMED} AND {timing.sql} NOT NULL GROUP BY ALL"""

        found = dict(self.db.tuples(by_window(self.window_s, "[0.50, 0.95, 0.99]")))
        names = ["p50", "p95", "p99"] if found else []
        if found and self.window_s > WINDOW_S:
            names.append(f"worst {WINDOW_S} s p95")
            worst = (
                f"SELECT place // {self.window_s // WINDOW_S}, max(values_ms[1]) FROM ({by_window(WINDOW_S, '[0.95]')})"
            )
            for place, worst_ms in self.db.tuples(f"{worst} GROUP BY ALL"):
                found[place].append(worst_ms)
        places = range(int(self.end_s - self.first_s) // self.window_s + 1)
        return {
            name: [(self.first_s + n * self.window_s, found[n][column] if n in found else None) for n in places]
            for column, name in enumerate(names)
        }

    @property
    def heat_step_s(self) -> int:
        return max(1, math.ceil((self.end_s - self.start_s) / _HEAT_COLUMNS))

    def latency_cells(self) -> list[HeatCell]:
        """Of ok requests, and of those that were waited for in vain. A quick refusal has no latency to speak of."""
        in_vain, step_s = f"outcome = 'timeout' OR http_status = 504 OR {UNANSWERED} OR {STALLED}", self.heat_step_s
        rows = f"(FROM {self.scope.requests} WHERE latency_ms NOT NULL AND ({TIMED} OR {in_vain}))"
        least_ms, most_ms = self.db.values(f"SELECT min(latency_ms), max(latency_ms) FROM {rows}")
        if least_ms is None:
            return []
        least_ms = max(least_ms, _LEAST_HEAT_MS)
        row_log = math.log(max(most_ms / least_ms, _LEAST_HEAT_RANGE)) / _HEAT_ROWS
        return self.db.structs(
            HeatCell,
            f"""SELECT (column_ * {step_s} + {self.first_s})::DOUBLE AS start_s, count(*) AS requests, is_answered,
                    {least_ms} * exp(row_ * {row_log}) AS low_ms, {least_ms} * exp((row_ + 1) * {row_log}) AS high_ms
                FROM (SELECT ({second_of("sent_at")} - {self.first_s}) // {step_s} AS column_,
                    least(floor(ln(greatest(latency_ms / {least_ms}, 1)) / {row_log}), {_HEAT_ROWS - 1}) AS row_,
                    outcome = 'ok' AS is_answered FROM {rows})
                GROUP BY column_, row_, is_answered ORDER BY column_, row_, is_answered DESC""",
        )

    @property
    def replicas(self) -> list[str]:
        """All that the runs have, whatever the span."""
        whole = Scope(self.scope.run_ids)
        scraped = self.db.remembered(f"SELECT DISTINCT replica FROM {whole.table('samples')} WHERE running NOT NULL")
        named = f"SELECT DISTINCT backend FROM {whole.requests} WHERE backend NOT NULL"
        return sorted(name for (name,) in scraped or self.db.remembered(named))

    def rollup_latency(self) -> Lines:
        held_s = self.db.value(f"SELECT round(median(window_s))::INT FROM {self.scope.table('fpga_rollups')}") or 1
        return self.lines(
            f"""SELECT {second_of("ts")} - {held_s} AS second, unnest(['p50', 'p95', 'p99']) AS name,
                unnest([lat_p50, lat_p95, lat_p99]) AS value FROM {self.scope.table("fpga_rollups")}""",
            held_s=min(held_s + 1, _LONGEST_ROLLUP_S),
        )

    def outcomes(self) -> Lines:
        return self.lines(
            f"""SELECT {second_of("sent_at")} AS second, if({FAILED}, 'failed', 'ok') AS name, count(*) AS value
                FROM {self.scope.requests} WHERE {ANSWERED_OR_FAILED} GROUP BY ALL""",
            absent=0,
        )

    def concurrency(self) -> Lines:
        in_flight = self.scope.in_flight
        if self.now_s:
            in_flight += f""" UNION ALL SELECT {START_US}, {round((self.now_s + self.step_s) * 1e6)}
                FROM {replace(self.scope, since_s=None).table("open_requests")}"""
        lines = {"in flight": self._levels(in_flight), "connections": self._levels(open_sockets(self.scope))}
        lines = {name: points for name, points in lines.items() if points}
        if "connections" not in lines:
            lines |= self.fpga({"connections": "connections", "typing": "active_users"})
        return lines

    def fpga(self, expressions: dict[str, str]) -> Lines:
        names = ", ".join(map(quote, expressions))
        return self.lines(
            f"""SELECT {second_of("ts")} - unnest([0, 1])::BIGINT AS second, name, value FROM (
                SELECT ts, unnest([{names}]) AS name, unnest([{", ".join(expressions.values())}]::DOUBLE[]) AS value
                FROM {fpga_seconds(self.scope)})"""
        )

    @functools.cached_property
    def _readings(self) -> Readings:
        return readings_in(self.db, self.scope)

    @property
    def _is_by_block(self) -> bool:
        return self._readings.blocks is not None and self.step_s >= BLOCK_S

    @property
    def rate_span_s(self) -> int:
        """The time that each of a counter's rates is a mean over."""
        return BLOCK_S if self._is_by_block else self._readings.step_s

    def _of_readings(self, rows: str, name: str, value: str, held_s: int) -> Lines:
        """Each reading stands for `held_s`. Where that is within a bucket, a month of them is summed up at once."""
        step_s = self.step_s if held_s <= self.step_s else 1
        return self.lines(
            f"""SELECT step * {step_s} + {self.first_s} AS second, concat_ws(' GPU ', {name}) AS name, value FROM (
                SELECT ({second_of("ts")} - {self.first_s}) // {step_s} AS step, {name}, max({value}) AS value
                FROM {rows} GROUP BY ALL)""",
            held_s=held_s + 1 if held_s > self.step_s else 1,
        )

    def gauge(self, expression: str, by_block: bool = False) -> Lines:
        """A line for each replica."""
        rows = self._readings.rows_by_block if by_block else self._readings.rows
        return self._of_readings(rows, "replica", expression, self._readings.step_s)

    def rate(self, counter: Signal, scale: float = 1, summed: bool = False) -> Lines:
        """A line for each replica, of the counter's growth a second."""
        readings, span_s, grown = self._readings, self.rate_span_s, counter.growth_column
        growth = readings.growth if span_s == readings.step_s else readings.growth_by_block
        each = f"""SELECT {second_of("ts")} // {span_s} * {span_s} AS second, replica AS name,
                {scale} * sum({grown}) / sum(span_s) AS value
            FROM {growth([counter])} WHERE {grown} NOT NULL GROUP BY ALL"""
        total = " UNION ALL SELECT second, 'all', sum(value) FROM rates GROUP BY second" if summed else ""
        lines = self.lines(f"WITH rates AS MATERIALIZED ({each}) FROM rates{total}", held_s=span_s)
        return {name: points for name, points in lines.items() if name != "all" or len(lines) > 2}

    def gpus(self, column: str, lowest_while: str | None = None) -> Lines:
        """A line for each GPU. With a condition, each bucket keeps its lowest value under it."""
        samples = self.scope.table("gpu_samples")
        [(held_s,)] = self.db.remembered(f"SELECT coalesce(ceil(avg(span_s) - 0.1), 1)::INT FROM {samples}")
        if not lowest_while:
            return self._of_readings(samples, "host, gpu", column, held_s)
        return _negated(self._of_readings(f"(FROM {samples} WHERE {lowest_while})", "host, gpu", f"-{column}", held_s))

    def received_tokens(self) -> Lines:
        """As our workers saw them arrive; for other sources, by each request's end."""
        ticks = f"""SELECT second, 'received' AS name, sum(rate) AS value FROM (
            SELECT {second_of("ts")} AS second,
                greatest(0, sum(output_tokens)) * 1000 / greatest(sum(span_ms), {_LEAST_TICKED_MS}) AS rate
            FROM {self.scope.table("ticks")} GROUP BY second, worker) GROUP BY second"""
        ends = (
            f"SELECT ({END_US}) // 1000000 AS second, 'finished' AS name, sum(output_tokens) AS value "
            f"FROM {self.scope.requests} GROUP BY ALL"
        )
        return self.lines(ticks) or self.lines(ends, absent=0) or self.fpga({"server's own": "tokens_per_s"})

    def signal(self, signal: Signal, scale: float = 1) -> Lines:
        """A line for each replica or host. A host's keeps each bucket's lowest value instead."""
        if signal.kind is SignalKind.COUNTER:
            return self.rate(signal, scale)
        if not signal.of_host:
            return self.gauge(f"{scale} * {signal.sql}", by_block=self._is_by_block and signal.name in PEAK_COLUMNS)
        samples = self.scope.table("samples")
        held_s = self.db.value(f"SELECT ceil(max(interval_s))::INT FROM {samples}") or 1
        known = f"(FROM {samples} WHERE {signal.sql} NOT NULL)"
        return _negated(self._of_readings(known, "replica", f"-{scale}::DOUBLE * {signal.sql}", held_s))

    def _levels(self, intervals: str) -> Points:
        bucket = f"(at_us // 1000000 - {self.first_s}) // {self.step_s}"
        rows = self.db.tuples(
            f"SELECT greatest({bucket}, -1) AS bucket, max(level) AS peak, sum(change) AS net "
            f"FROM ({sweep(intervals)}) GROUP BY ALL"
        )
        changes, points = {bucket: (peak, net) for bucket, peak, net in rows}, Points()
        _, level = changes.get(-1, (0, 0))  # what was open before the first bucket
        for n in range(self.buckets if rows else 0):
            peak, net = changes.get(n, (0, 0))
            points.append((self.first_s + n * self.step_s, max(level, peak)))
            level += net
        return points
