"""One step of a ceiling, judged while its load goes on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from telemetry.figures import verdicts
from telemetry.figures.generator import generator
from telemetry.figures.scope import END_US, FAILED, Scope
from telemetry.figures.summary import summarize
from telemetry.figures.totals import percentile, ratio
from telemetry.records import OPEN_AT_STOP
from telemetry.slo import Slo
from telemetry.store.db import Db, Row
from telemetry.units import iso

FEWEST_REQUESTS = 4
GROWING_QUEUE = "the queue was still growing"
ERROR_SPAN_S, ERROR_SHARE = 5.0, 0.5


@dataclass
class Step:
    """Measures the requests sent from `from_s` to `until_s`. The level is held until they have all ended, so that
    the slow ones are not left out and the next step's load does not touch them."""

    db: Db
    run_id: str
    slos: Sequence[Slo]
    is_open: bool
    began_s: float
    shortest_s: float
    longest_s: float
    warmup_s: float | None
    workers: int
    from_s: float = 0.0
    until_s: float | None = None

    def judge(self, now_s: float) -> Row | None:
        """The step's figures once it can end."""
        if self._errors_sustained(now_s):
            self.from_s, self.until_s = self.began_s, now_s
            return self._figures(now_s, "sustained errors")
        if now_s - self.began_s < self.shortest_s:
            return None
        overdue = now_s - self.began_s >= self.longest_s
        if self.until_s is None:
            self.from_s = min(self._warm_s(now_s), now_s - self.shortest_s / 2) if overdue else self._warm_s(now_s)
            if self.from_s >= now_s or not (overdue or self._queue_grows(now_s) or self._is_enough(now_s)):
                return None
            self.until_s = now_s
        if self._queue_grows(self.until_s):
            return self._figures(now_s, GROWING_QUEUE)
        return self._figures(now_s, None) if overdue or not self._still_open() else None

    def _scope(self, until_s: float) -> Scope:
        return Scope((self.run_id,), self.from_s, until_s)

    def _still_open(self) -> int:
        return int(self.db.value(f"SELECT count(*) FROM {self._scope(self.until_s or 0).table('open_requests')}"))

    def _errors_sustained(self, now_s: float) -> bool:
        ended = self.db.one(
            f"""SELECT count(*) FILTER ({FAILED}) AS failed, count(*) AS n
                FROM {Scope((self.run_id,), self.began_s).requests}
                WHERE ({FAILED} OR outcome = 'ok') AND {END_US} > {(now_s - ERROR_SPAN_S) * 1e6}"""
        )
        lasted = now_s - self.began_s >= min(ERROR_SPAN_S, self.shortest_s)
        return bool(lasted and ended["failed"] >= max(FEWEST_REQUESTS, ERROR_SHARE * ended["n"]))

    def _warm_s(self, now_s: float) -> float:
        """By default: a fifth of the step, or half while sessions build up; and until its first requests have ended."""
        if self.warmup_s is not None:
            return self.began_s + self.warmup_s
        early = Scope((self.run_id,), None, self.began_s + min(0.5, self.shortest_s / 10))
        lasting = self.db.one(
            f"SELECT count(*) AS n, {percentile(END_US, 90)} / 1e6 AS end_s FROM {early.requests} "
            f"WHERE {END_US} > {self.began_s * 1e6}"
        )
        still_open = self.db.value(f"SELECT count(*) FROM {early.table('open_requests')}")
        if still_open > lasting["n"] / 9:
            return now_s
        least_s = (now_s - self.began_s) / 2 if self._builds_sessions() else self.shortest_s / 5
        return float(max(self.began_s + least_s, lasting["end_s"] or 0))

    def _sent(self, scope: Scope) -> str:
        return f"(FROM {scope.requests} UNION ALL FROM {scope.table('open_requests')})"

    def _builds_sessions(self) -> bool:
        """Arrivals that each go on to send more bring their full load only once as many leave as come."""
        sent = self._sent(Scope((self.run_id,), self.began_s))
        return self.is_open and bool(self.db.value(f"SELECT count(*) > count(DISTINCT session_id) FROM {sent}"))

    def _sent_at_the_ends(self, until_s: float) -> tuple[int, int]:
        """In the window's first third, and in its last."""
        third_s = (until_s - self.from_s) / 3
        first, last = (
            self.db.value(f"SELECT count(*) FROM {self._sent(Scope((self.run_id,), at_s, at_s + third_s))}")
            for at_s in (self.from_s, until_s - third_s)
        )
        return first, last

    def _load_grows(self, until_s: float) -> bool:
        first, last = self._sent_at_the_ends(until_s)
        return self._builds_sessions() and last - first > max(0.1 * first, 2 * math.sqrt(first + last))

    def _needed(self) -> int:
        tails = [math.ceil(100 / (100 - slo.percent) - 1e-6) for slo in self.slos if slo.percent and slo.percent < 100]
        return max([20 if self.slos else FEWEST_REQUESTS, *tails])

    def _is_enough(self, now_s: float) -> bool:
        scope = self._scope(now_s)
        sent = self.db.one(
            f"SELECT count(*) AS n, {percentile('latency_ms', 50)} / 1000 AS usual_s FROM {scope.requests}"
        )
        open_now = self.db.value(f"SELECT count(*) FROM {scope.table('open_requests')}")
        if sent["n"] + open_now < self._needed() or now_s - self.from_s < max(
            self.shortest_s / 2, sent["usual_s"] or math.inf
        ):
            return False
        if self._load_grows(now_s):
            return False
        # A count of misses within one standard deviation of the allowance could fall either way.
        for slo in self.slos:
            result = verdicts.judge(self.db, scope.requests, slo, {"limited": False, "gaps": []})
            allowed = result["samples"] * slo.allowed_share
            if result["missed"] and abs(result["missed"] - allowed) < math.sqrt(allowed):
                return False
        return True

    def _queue_grows(self, until_s: float) -> bool:
        """More in flight in each third of the window, by more than chance or 3% of the arrivals."""
        if not self.is_open:
            return False
        scope, third_s = self._scope(until_s), (until_s - self.from_s) / 3
        thirds = self.db.value(
            f"""SELECT list(n ORDER BY third) FROM (SELECT third, sum(n) AS n FROM (
                SELECT least(2, floor((epoch(ts) - {self.from_s}) / {third_s})) AS third, avg(in_flight) AS n
                FROM {scope.table("ticks")} GROUP BY third, worker) GROUP BY third)"""
        )
        if len(thirds or ()) < 3:
            return False
        first, middle, last = thirds
        early, late = self._sent_at_the_ends(until_s)
        expected = first * max(1, late / max(early, 1)) if self._builds_sessions() else first
        noise = max(3, 0.03 * (early + late), 2 * math.sqrt(expected), 0.1 * expected)
        return bool(first < middle < last and last - expected > noise)

    def _figures(self, now_s: float, failure: str | None) -> Row:
        assert self.until_s
        scope, window_s = self._scope(self.until_s), self.until_s - self.from_s
        figures, unfinished = summarize(self.db, scope, by_kind=False), self._still_open()
        cut_off = f"""SELECT * REPLACE ('{OPEN_AT_STOP}' AS error, ({now_s} - epoch(sent_at)) * 1000 AS latency_ms)
            FROM {scope.table("open_requests")}"""
        strain = generator(self.db, self._scope(now_s))
        last_ticks = Scope((self.run_id,), self.until_s - 1).table("ticks")
        if silent := self.workers - self.db.value(f"SELECT count(DISTINCT worker) FROM {last_ticks}"):
            strain["gaps"].append(f"{silent} of {self.workers} workers fell silent, so this level was not reached")
        slos = [
            verdicts.judge(self.db, f"(FROM {scope.requests} UNION ALL {cut_off})", slo, strain) for slo in self.slos
        ]
        ticks = self.db.one(
            f"""SELECT sum(tokens) AS tokens, sum(in_flight) AS in_flight FROM (
                SELECT sum(output_tokens) * 1000 / sum(span_ms) AS tokens, avg(in_flight) AS in_flight
                FROM {self._scope(now_s).table("ticks")} GROUP BY worker)"""
        )
        verdict, why = verdicts.overall(slo["verdict"] for slo in slos) or "pass", failure
        too_few = figures["requests"] < self._needed() or unfinished > 0.01 * figures["requests"]
        too_short = not failure and verdict != "fail" and (too_few or self._load_grows(self.until_s))
        if strain["limited"] or strain["gaps"]:
            verdict, why = "unknown", "the generator was the limit" if strain["limited"] else "records are missing"
        elif failure or verdict == "fail":
            verdict, why = "fail", failure or ", ".join(slo["slo"] for slo in slos if slo["verdict"] == "fail")
        elif too_short:
            verdict, why = "unknown", "too short"
        elif verdict == "unknown":
            why = next(slo["why"] for slo in slos if slo["verdict"] == "unknown")
        # Closed users move in waves, which a window of a few replies' length miscounts. Tokens flow evenly.
        in_waves = not self.is_open and window_s * 1000 < 10 * (figures["latency_ms"]["p50"] or 0)
        busy_s = (in_waves and not unfinished and ratio(figures["output_tokens"], ticks["tokens"])) or window_s
        served = figures["outcomes"].get("ok", 0)
        if unfinished:  # many of the window's own are still queued, so count those that ended in it
            ended = f"{END_US} BETWEEN {self.from_s * 1e6} AND {self.until_s * 1e6}"
            served = self.db.value(f"SELECT count(*) FROM requests WHERE outcome = 'ok' AND {ended}")
        return figures | {
            "start": iso(self.from_s),
            "end": iso(self.until_s),
            "duration_s": window_s,
            "requests_per_s": served / busy_s,
            "output_tokens_per_s": ticks["tokens"],
            "user_tokens_per_s": ratio(ticks["tokens"], ticks["in_flight"]),
            "mean_in_flight": ticks["in_flight"],
            "still_open": unfinished,
            "generator": strain,
            "slos": slos,
            "verdict": verdict,
            "why": why,
            "too_short": too_short,
            "sustained_errors": failure == "sustained errors",
        }
