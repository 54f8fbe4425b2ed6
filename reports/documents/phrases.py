"""Phrases that several documents share."""

from collections.abc import Callable, Iterable, Iterator

from perfmodel.estimates import HEADLINES, Estimate
from reports.analysis.compare.verdict import ChangeVerdict
from reports.blocks import Text, Tone
from reports.words import clock_within, count, moment, ms, number, percent, span
from telemetry.metrics import EXPECTED_TOOL, VALID_TOOL_CALLS, Metric, Timing, Unit
from telemetry.records import Run
from telemetry.results import FigureSource, HiddenFailures, SloReason, SloResult, Spread, Verdict

LENGTH_TOLERANCE = 0.05  # a prompt or a reply this close to what was asked is not remarked on
TONES: dict[Verdict | ChangeVerdict, Tone] = {
    Verdict.PASS: "good",
    Verdict.FAIL: "bad",
    Verdict.UNKNOWN: "warn",
    ChangeVerdict.BETTER: "good",
    ChangeVerdict.WORSE: "bad",
    ChangeVerdict.SAME: "plain",
}
SOURCE_WORDS = {
    FigureSource.SERVICE_TIMES: "service times; debounce and network count as waiting",
    FigureSource.REPLICA_GAUGES: "the replicas' own gauges, read once a second",
    FigureSource.REPLICA_GAUGES_SELDOM: "the replicas' own gauges, read too seldom to show a brief peak",
    FigureSource.SERVER_LOGS: "the servers' own logs, which have no counters",
    FigureSource.REPLICA_COUNTERS: "each replica's own counters",
    FigureSource.REQUEST_BACKENDS: "the requests' backend",
    FigureSource.FPGA_QUEUE_DEPTH: "the server's own queue_depth, which stays 0 until more than 16 clients wait",
    FigureSource.FPGA_GAUGE_BY_SECOND: "the server's own gauge, read once a second",
    FigureSource.FPGA_GAUGE_BY_ROLLUP: "the server's own gauge, read once a rollup",
    FigureSource.FPGA_VISITOR_COUNT: "the server's own count, which starts again at each restart",
    FigureSource.FPGA_LOG: "its per-second log; tokens are summed from its rates",
    FigureSource.FPGA_STATS: "between its first and last stats frames",
    FigureSource.FPGA_ROLLUPS: "its rollups, which lose a window at a restart",
}
_SLO_REASONS = {
    SloReason.GENERATOR_LIMITED: "the generator was the limit",
    SloReason.NO_SAMPLES: "no samples",
    SloReason.NOT_MEASURED: "no request has a {metric}",
    SloReason.MOSTLY_UNMEASURED: "most requests have no {metric}",
    SloReason.FILLED_BY_FAILURES: "failed or unfinished requests fill the percentile",
    SloReason.HANGING: "requests were hanging at the stop",
    SloReason.RECORDS_MISSING: "records are missing",
    SloReason.TOO_FEW_SAMPLES: "a pass needs {more} more",
    SloReason.INTERRUPTED: "the run was interrupted",
    SloReason.FAILURES_HIDDEN: "streams may have died unseen",
    SloReason.ONLY_PREDICTED: "it is predicted, and its interval was not found to meet this",
    SloReason.UNANSWERED_NOW: "nothing is being answered now",
}


def describe(run: Run) -> str:
    where = "predicted" if run.is_predicted else run.target
    parts = [run.run_id, run.scenario or run.source, where, run.model, moment(run.began_s)]
    return " | ".join([*filter(None, parts), *(f"{key}={value}" for key, value in (run.tags or {}).items())])


def simulated_label(simulated: bool | None) -> Iterator[Text]:
    if simulated:
        yield Text("Simulated: these figures come from a simulator, not from real hardware.", "warn")


def predicted_label(run: Run, name: str = "this run") -> Iterator[Text]:
    if run.is_predicted:
        yield Text(f"Predicted: {name} comes from a model of the server. No traffic was sent.", "warn")


def estimate_words(estimate: Estimate, words: Callable[[float | None], str]) -> str:
    if estimate.value is None:
        return "none"
    if estimate.low is None:
        return words(estimate.value)
    return f"{words(estimate.value)} ({words(estimate.low)} to {words(estimate.high)})"


def headline_words(name: str) -> tuple[str, Callable[[float | None], str]]:
    """The label of one of a prediction's figures, and how its values are written."""
    metric, percent = HEADLINES[name]
    return (metric.percentile(percent).label, ms) if isinstance(metric, Timing) else (metric.label, number)


def missing_records(gaps: Iterable[str]) -> list[Text]:
    return [Text(f"Records are missing: {gap}.", "warn") for gap in gaps]


def value_words(metric: Metric, value: float | None) -> str:
    return {Unit.SHARE: percent, Unit.MS: ms, Unit.SECONDS: span}.get(metric.unit, number)(value)


def middle_and_tail(spread: Spread) -> str:
    return f"p50 {ms(spread.p50)}, p95 {ms(spread.p95)}, from {number(spread.count)}" if spread.count else "no samples"


def change_words(metric: Metric, change: float | None) -> str:
    if change is None:
        return ""
    if metric.unit is Unit.SECONDS:
        return f"{change:+.1f} s"
    return f"{change * 100:+.1f}{' points' if metric.unit is Unit.SHARE else '%'}"


def slo_reason(result: SloResult) -> str | None:
    return result.reason and _SLO_REASONS[result.reason].format(
        metric=result.slo.figure, more=number(result.more_needed)
    )


def slo_sentence(result: SloResult, is_live: bool = False) -> str:
    return f"{result.verdict.upper()} {result.slo.text}: {slo_measure(result, is_live)}"


def slo_measure(result: SloResult, is_live: bool = False) -> str:
    """What was measured, from how much, and why that does not simply decide it."""
    metric = result.slo.metric
    value = [] if result.value is None else [value_words(metric, result.value)]
    if value and metric.unit.endswith("/s"):
        value.append(metric.unit)
    counted = {VALID_TOOL_CALLS.key: "call", EXPECTED_TOOL.key: "task"}.get(metric.key, "request")
    samples = f"from {'only ' if result.more_needed and result.samples else ''}{count(result.samples, counted)}"
    if result.value is not None and not result.samples:
        samples = "by the replicas' own counters"
    text = " ".join([*value, samples])
    if result.open_past_limit:
        text += f"; {number(result.open_past_limit)} overdue at the stop, the oldest for {ms(result.oldest_open_ms)}"
    if result.reason:
        text += f" ({slo_reason(result)})"
    return text.replace("were hanging at the stop", "are hanging").replace("at the stop", "now") if is_live else text


def hidden_failure_words(hidden: HiddenFailures) -> Iterator[str]:
    """A clause for each sign of failures that the figures do not count."""
    if hidden.broken_off:
        yield (
            f"{count(hidden.broken_off, 'stream')} broke off, counted as cancelled because the proxy's log does not "
            "say whether the client or the replica ended them"
        )
    if hidden.logged_by_servers:
        yield f"the servers' own logs have {count(hidden.logged_by_servers, 'failed request')} that the figures lack"
    if hidden.cut_prompts:
        cut = count(hidden.cut_prompts, "prompt")
        yield f"the server's log says that it cut {cut} to fit its context, and answered as if nothing were missing"
    for spell in hidden.short_replies:
        clock = clock_within(spell.start.timestamp(), spell.end.timestamp())
        source = f" from {spell.replica}" if spell.replica else ""
        yield (
            f"from {clock(spell.start)} to {clock(spell.end)}, {number(spell.requests)} replies{source} were "
            "unusually short, as streams that die are"
        )
    if hidden.unverified:
        yield (
            "the access log shows a stream that died as answered, so dead streams cannot be counted without the "
            "proxy's error log (or Traefik's JSON log)"
        )
