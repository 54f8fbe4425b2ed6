"""Phrases that several documents share."""

from collections.abc import Iterable, Iterator

from reports.analysis.compare.verdict import ChangeVerdict
from reports.blocks import Text, Tone
from reports.words import count, moment, ms, number, percent, span
from telemetry.metrics import VALID_TOOL_CALLS, Metric, Unit
from telemetry.records import Run
from telemetry.results import HiddenFailures, SloResult, Verdict

LENGTH_TOLERANCE = 0.05  # a prompt or a reply this close to what was asked is not remarked on
TONES: dict[Verdict | ChangeVerdict, Tone] = {
    Verdict.PASS: "good",
    Verdict.FAIL: "bad",
    Verdict.UNKNOWN: "warn",
    ChangeVerdict.BETTER: "good",
    ChangeVerdict.WORSE: "bad",
    ChangeVerdict.SAME: "plain",
}


def describe(run: Run) -> str:
    parts = [run.run_id, run.scenario or run.source, run.target, run.model, moment(run.began_s)]
    return " | ".join([*filter(None, parts), *(f"{key}={value}" for key, value in (run.tags or {}).items())])


def simulated_label(simulated: bool | None) -> Iterator[Text]:
    if simulated:
        yield Text("Simulated: these figures come from a simulator, not from real hardware.", "warn")


def missing_records(gaps: Iterable[str]) -> list[Text]:
    return [Text(f"Records are missing: {gap}.", "warn") for gap in gaps]


def value_words(metric: Metric, value: float | None) -> str:
    return {Unit.SHARE: percent, Unit.MS: ms, Unit.SECONDS: span}.get(metric.unit, number)(value)


def change_words(metric: Metric, change: float | None) -> str:
    if change is None:
        return ""
    if metric.unit is Unit.SECONDS:
        return f"{change:+.1f} s"
    return f"{change * 100:+.1f}{' points' if metric.unit is Unit.SHARE else '%'}"


def slo_reason(result: SloResult) -> str | None:
    return result.reason.format(metric=result.slo.figure) if result.reason else None


def slo_sentence(result: SloResult, is_live: bool = False) -> str:
    return f"{result.verdict.upper()} {result.slo.text}: {slo_measure(result, is_live)}"


def slo_measure(result: SloResult, is_live: bool = False) -> str:
    """What was measured, from how much, and why that does not simply decide it."""
    value = [] if result.value is None else [value_words(result.slo.metric, result.value)]
    value += [result.slo.metric.unit] * (bool(value) and result.slo.metric.unit.endswith("/s"))
    counted = "call" if result.slo.metric is VALID_TOOL_CALLS else "request"
    samples = f"from {'only ' if result.few_samples and result.samples else ''}{count(result.samples, counted)}"
    if result.value is not None and not result.samples:
        samples = "by the replicas' own counters"
    text = " ".join([*value, samples])
    if result.open_past_limit:
        text += f"; {number(result.open_past_limit)} overdue at the stop, the oldest for {ms(result.oldest_open_ms)}"
    text += f" ({slo_reason(result)})" * bool(result.reason)
    return text.replace("were hanging at the stop", "are hanging").replace("at the stop", "now") if is_live else text


def hidden_failure_words(hidden: HiddenFailures) -> Iterator[str]:
    """Clauses."""
    if hidden.broken_off:
        yield (
            f"{count(hidden.broken_off, 'stream')} broke off, counted as cancelled because the proxy's log does not "
            "say whether the client or the replica ended them"
        )
    if hidden.logged_by_servers:
        yield f"the servers' own logs have {count(hidden.logged_by_servers, 'failed request')} that the figures lack"
