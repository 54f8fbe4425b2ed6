"""One step of a ceiling, judged while its load goes on.

A step has three parts. Its warm-up is left out. Its window then grows until it holds enough requests for a verdict.
Last, the level is held until the window's requests have all ended, so that the slow ones are not left out and the next
step's load does not touch them. Sustained errors, a hang, or a queue that keeps growing fail the step early.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from reports.analysis.capacity.results import MOST_OPEN_SHARE, Level, Step, StepReason
from reports.analysis.slo_verdict import worst_of
from reports.analysis.verdicts import judge_slo
from telemetry.figures.generator import generator_figures
from telemetry.figures.scope import Scope
from telemetry.figures.slos import count_for_slo
from telemetry.figures.summary import summarize
from telemetry.metrics import ERROR_SHARE
from telemetry.records import LoadModel
from telemetry.results import Figures, SloReason, SloResult, Verdict
from telemetry.service.requests import open_as_if_cut, with_open
from telemetry.service.timeline import timeline_of
from telemetry.slo import FEWEST_SAMPLES, Slo
from telemetry.sql import END_US, START_US, percentile
from telemetry.store.db import Db
from telemetry.units import ratio, utc

FEWEST_REQUESTS = 4  # with no SLO to ask for more
# Errors are sustained when this share of the requests that ended in the last `ERROR_SPAN_S` failed.
SUSTAINED_ERROR_SHARE = 0.5
ERROR_SPAN_S = 5.0
_WARMUP_SHARE = 0.2  # of the shortest step
# The warm-up lasts until this many of the step's first requests have ended.
_FIRST_ENDED_PERCENT = 90
# The first requests are those sent within this time, or within this share of the shortest step if that is less.
_FIRST_REQUESTS_S = 0.5
_FIRST_REQUESTS_SHARE = 0.1
# A count has grown when it rose by this share and by this many standard deviations.
_GROWTH_SHARE = 0.1
_GROWTH_DEVIATIONS = 2
# A queue must also have risen by this many requests, and by this share of those that arrived.
_LEAST_QUEUE_GROWTH = 3
_QUEUE_SHARE_OF_ARRIVALS = 0.03
_MOST_OTHER_WORK_SHARE = 0.01  # of the ok replies, which may have had a cut prompt or come from another model
_WORKER_SILENT_S = 1  # a live worker sends four ticks in this time
_TIMELINE_LOOKBACK_S = 120  # the timeline learns what silence is usual from this much time before the step


@dataclass(frozen=True)
class StepRules:
    unit: LoadModel
    slos: Sequence[Slo]
    shortest_s: float
    longest_s: float
    warmup_s: float | None = None


class StepJudge:
    def __init__(self, db: Db, run_id: str, rules: StepRules, level: Level, began_s: float, workers: int) -> None:
        self._db = db
        self._run = Scope((run_id,), is_step=True)
        self._rules = rules
        self._level = level
        self._began_s = began_s
        self._workers = workers
        self._is_open_load = rules.unit is LoadModel.RATE
        self._from_s = began_s
        self._until_s: float | None = None  # set once the window is closed

    def judge(self, now_s: float) -> Step | None:
        """The judged step, or None if its load must go on."""
        rules = self._rules
        if self._errors_sustained(now_s):
            self._from_s = self._began_s
            return self._step(now_s, now_s, StepReason.SUSTAINED_ERRORS)
        overdue = now_s - self._began_s >= rules.longest_s
        if self._has_hung(overdue):
            self._from_s = self._began_s
            return self._step(now_s, now_s, StepReason.HUNG)
        if now_s - self._began_s < rules.shortest_s:
            return None
        if self._until_s is None:
            self._from_s = self._warmup_end_s(now_s)
            if overdue:  # there must be a window to judge, even if the warm-up never ended
                self._from_s = min(self._from_s, now_s - rules.shortest_s / 2)
            if self._from_s >= now_s or not (overdue or self._queue_grows(now_s) or self._is_enough(now_s)):
                return None
            self._until_s = now_s
        if self._queue_grows(self._until_s):
            return self._step(self._until_s, now_s, StepReason.GROWING_QUEUE)
        has_ended = not self._open_count(self._window(self._until_s))
        return self._step(self._until_s, now_s, None) if overdue or has_ended else None

    def _window(self, until_s: float) -> Scope:
        return self._run.within(self._from_s, until_s)

    def _open_count(self, scope: Scope) -> int:
        return int(self._db.value(f"SELECT count(*) FROM {scope.table('open_requests')}"))

    def _errors_sustained(self, now_s: float) -> bool:
        failed, ended = self._db.values(
            f"""SELECT {ERROR_SHARE.counts_sql} FROM {self._run.within(self._began_s, None).requests}
                WHERE {END_US} > {(now_s - ERROR_SPAN_S) * 1e6}"""
        )
        lasted = now_s - self._began_s >= min(ERROR_SPAN_S, self._rules.shortest_s)
        return bool(lasted and failed >= max(FEWEST_REQUESTS, SUSTAINED_ERROR_SHARE * ended))

    def _has_hung(self, is_overdue: bool) -> bool:
        """Whether the timeline finds hanging requests. Until a first reply has come, only an overdue step asks."""
        db, recent = self._db, self._run.within(self._began_s - _TIMELINE_LOOKBACK_S, None)
        if not db.exists(f"FROM {recent.table('open_requests')} WHERE latency_ms NOT NULL AND outcome != 'ok'"):
            return False
        if not (is_overdue or db.exists(f"FROM {self._run.requests} WHERE outcome = 'ok'")):
            return False
        return bool(timeline_of(db, recent, is_live=True).hanging)

    def _warmup_end_s(self, now_s: float) -> float:
        """When the warm-up ends, as far as is known yet. While sessions build up, it is half of the step so far."""
        rules = self._rules
        if rules.warmup_s is not None:
            return self._began_s + rules.warmup_s
        first = self._run.within(None, self._began_s + min(_FIRST_REQUESTS_S, rules.shortest_s * _FIRST_REQUESTS_SHARE))
        ended, most_ended_s = self._db.values(
            f"""SELECT count(*), {percentile(END_US, _FIRST_ENDED_PERCENT)} / 1e6 FROM {first.requests}
                WHERE {END_US} > {self._began_s * 1e6}"""
        )
        if 100 * ended < _FIRST_ENDED_PERCENT * (ended + self._open_count(first)):
            return now_s
        least_s = (now_s - self._began_s) / 2 if self._builds_sessions() else rules.shortest_s * _WARMUP_SHARE
        return float(max(self._began_s + least_s, most_ended_s or 0))

    def _builds_sessions(self) -> bool:
        """Whether arrivals go on to send more. The full load then comes only once as many sessions end as start."""
        repeats = f"SELECT count(*) > count(DISTINCT session_id) FROM {_sent(self._run.within(self._began_s, None))}"
        return self._is_open_load and bool(self._db.value(repeats))

    def _sent_early_and_late(self, until_s: float) -> tuple[int, int]:
        """How many requests were sent in the window's first third, and how many in its last."""
        third_s = (until_s - self._from_s) / 3
        early, late = (
            self._db.value(f"SELECT count(*) FROM {_sent(self._run.within(at_s, at_s + third_s))}")
            for at_s in (self._from_s, until_s - third_s)
        )
        return early, late

    def _load_grows(self, until_s: float) -> bool:
        if not self._builds_sessions():
            return False
        early, late = self._sent_early_and_late(until_s)
        return late - early > max(_GROWTH_SHARE * early, _GROWTH_DEVIATIONS * math.sqrt(early + late))

    def _is_enough(self, now_s: float) -> bool:
        """Whether the window is long enough, and holds enough requests, for a verdict on every SLO."""
        window = self._window(now_s)
        ended, usual_s = self._db.values(
            f"SELECT count(*), {percentile('latency_ms', 50)} / 1000 FROM {window.requests}"
        )
        still_open = self._open_count(window)
        if ended + still_open < FEWEST_REQUESTS:
            return False
        if now_s - self._from_s < max(self._rules.shortest_s / 2, usual_s or math.inf) or self._load_grows(now_s):
            return False
        for slo in self._rules.slos:
            counts = count_for_slo(self._db, window.requests, slo)
            if counts.samples + still_open < slo.fewest_samples and counts.missed < FEWEST_SAMPLES:
                return False
            # A count of misses within one standard deviation of the allowance could fall either way.
            allowed = counts.samples * slo.allowed_share
            if counts.missed and abs(counts.missed - allowed) < math.sqrt(allowed):
                return False
        return True

    def _queue_grows(self, until_s: float) -> bool:
        """Whether each third of the window had more in flight than the one before, by more than chance."""
        if not self._is_open_load:
            return False
        third_s = (until_s - self._from_s) / 3
        thirds = self._db.value(
            f"""SELECT list(n ORDER BY third) FROM (SELECT third, sum(n) AS n FROM (
                SELECT least(2, floor((epoch(ts) - {self._from_s}) / {third_s})) AS third, avg(in_flight) AS n
                FROM {self._window(until_s).table("ticks")} GROUP BY third, worker) GROUP BY third)"""
        )
        if len(thirds or ()) < 3:
            return False
        first, middle, last = thirds
        early, late = self._sent_early_and_late(until_s)
        expected = first * max(1, late / max(early, 1)) if self._builds_sessions() else first
        noise = max(
            _LEAST_QUEUE_GROWTH,
            _QUEUE_SHARE_OF_ARRIVALS * (early + late),
            _GROWTH_DEVIATIONS * math.sqrt(expected),
            _GROWTH_SHARE * expected,
        )
        return bool(first < middle < last and last - expected > noise)

    def _step(self, until_s: float, now_s: float, failure: StepReason | None) -> Step:
        """The workers' own figures run on to `now_s`, since the window's requests were being served until then."""
        db, window, held = self._db, self._window(until_s), self._window(now_s)
        figures = summarize(db, window, by_kind=False)
        figures.generator = generator = generator_figures(db, held)
        last_ticks = self._run.within(until_s - _WORKER_SILENT_S, None).table("ticks")
        silent_workers = self._workers - db.value(f"SELECT count(DISTINCT worker) FROM {last_ticks}")
        records_missing = bool(generator.gaps or silent_workers)
        with_open_cut_off = with_open(db, window.requests, open_as_if_cut(db, window))
        slos = [judge_slo(db, with_open_cut_off, slo, generator.limited, records_missing) for slo in self._rules.slos]
        slo_verdict = worst_of(result.verdict for result in slos) or Verdict.PASS
        verdict = Verdict.FAIL if failure else slo_verdict
        too_short = verdict is not Verdict.FAIL and self._is_too_short(figures, slos, until_s)
        reason = failure
        if generator.limited:
            verdict, reason = Verdict.UNKNOWN, StepReason.GENERATOR_LIMITED
        elif records_missing:
            verdict, reason = Verdict.UNKNOWN, StepReason.RECORDS_MISSING
        elif not failure and figures.outcome_counts.other_work > _MOST_OTHER_WORK_SHARE * figures.totals.ok:
            # A gateway that falls back under load would otherwise lend this server another's capacity.
            verdict, reason = Verdict.FAIL, StepReason.OTHER_WORK
        elif too_short:
            verdict, reason = Verdict.UNKNOWN, StepReason.TOO_SHORT
        in_flight = db.value(
            f"SELECT sum(n) FROM (SELECT avg(in_flight) AS n FROM {held.table('ticks')} GROUP BY worker)"
        )
        served_per_s, tokens_per_s = self._rates(until_s, now_s)
        return Step(
            unit=self._rules.unit,
            level=self._level,
            start=utc(self._from_s),
            end=utc(until_s),
            duration_s=until_s - self._from_s,
            figures=figures,
            requests_per_s=served_per_s,
            output_tokens_per_s=tokens_per_s,
            user_tokens_per_s=ratio(tokens_per_s, in_flight),
            mean_in_flight=in_flight,
            slos=slos,
            verdict=verdict,
            reason=reason,
            too_short=too_short,
            sustained_errors=failure is StepReason.SUSTAINED_ERRORS,
            silent_workers=silent_workers,
            workers=self._workers,
        )

    def _is_too_short(self, figures: Figures, slos: Sequence[SloResult], until_s: float) -> bool:
        requests = figures.totals.requests
        too_few = requests < FEWEST_REQUESTS or any(result.reason is SloReason.TOO_FEW_SAMPLES for result in slos)
        return too_few or figures.still_open > MOST_OPEN_SHARE * requests or self._load_grows(until_s)

    def _rates(self, until_s: float, now_s: float) -> tuple[float, float | None]:
        """Replies and tokens a second. Each request counts for the share of its time that lay in the window.

        Whole replies would miscount closed users' waves, and chunks would miscount tokens. But a request that is
        still open has no share yet, so where many are, it goes by what arrived.
        """
        from_us, until_us, window_s = self._from_s * 1e6, until_s * 1e6, until_s - self._from_s
        sent = self._run.within(None, until_s)
        share = f"(least({END_US}, {until_us}) - greatest({START_US}, {from_us})) / nullif({END_US} - {START_US}, 0)"
        requests, served, tokens, ended = self._db.values(
            f"""SELECT count(*), sum(share) FILTER (outcome = 'ok'), sum(share * output_tokens),
                count(*) FILTER (outcome = 'ok' AND {END_US} <= {until_us})
                FROM (SELECT *, coalesce({share}, 1) AS share FROM {sent.requests} WHERE {END_US} > {from_us})"""
        )
        if self._open_count(sent) <= MOST_OPEN_SHARE * requests:
            return (served or 0) / window_s, (tokens or 0) / window_s
        ticks = self._window(now_s).table("ticks")
        each = f"SELECT sum(output_tokens) * 1000 / sum(span_ms) AS n FROM {ticks} GROUP BY worker"
        return ended / window_s, self._db.value(f"SELECT sum(n) FROM ({each})")


def _sent(scope: Scope) -> str:
    return f"(FROM {scope.requests} UNION ALL FROM {scope.table('open_requests')})"
