"""Predictions, as a document."""

import math
import shlex
from collections.abc import Callable, Iterator

from perfmodel.estimates import COVERAGE, HEADLINES, SLOW_FIRST_TOKENS, SLOW_REPLIES, THROUGHPUT, Estimate
from perfmodel.evidence import Span
from perfmodel.forecast import Quantity
from perfmodel.headroom import LEAST_TIMES
from perfmodel.settings import Routing, Server, Settings, as_written
from reports.analysis.prediction.choice import NoChoice, Prediction, Predictions
from reports.analysis.prediction.fitting import Fitted
from reports.analysis.prediction.run_settings import Basis
from reports.blocks import Block, Bullets, Chart, Document, Heading, Table, Text, TonedText
from reports.charts.data import TradeOff, TradeOffPoint
from reports.documents.phrases import TONES, estimate_words, headline_words, simulated_label
from reports.words import count, listed, number, percent
from telemetry.records import RunSource

_POOR_FIT = 0.25  # the median miss on held-out requests, as a share, above which the reader is warned
_BEYOND = {
    Quantity.RUNNING: "{needed} requests would run at once on a replica, and at most {measured} were measured",
    Quantity.CONTEXT_TOKENS: "contexts reach {needed} tokens, and the longest that was measured had {measured}",
    Quantity.STEP_TOKENS: "a step would take {needed} tokens, and the largest that was measured had {measured}",
    Quantity.HELD_TOKENS: "the KV cache would need to hold {needed} tokens, and is known to hold only {measured}",
}
_BEST = {
    THROUGHPUT: "has the most throughput",
    SLOW_REPLIES: "has the quickest whole replies at p95",
    SLOW_FIRST_TOKENS: "has the quickest first tokens at p95 of those that are otherwise as good",
}
_BASES = {
    Basis.GIVEN: "from --was",
    Basis.SAID: "the server said so",
    Basis.SEEN: "seen in its gauges or replies",
    Basis.INFERRED: "inferred from the timings",
    Basis.ASSUMED: "assumed",
}
_SPANS = {
    Span.FIRST_TOKEN: "first token",
    Span.DECODE: "time per token",
    Span.WHOLE: "whole reply",
    Span.SERVICE: "the server's own time",
}
_SHOWN_SETTINGS = {
    Server.VLLM: ("server", "max_seqs", "token_budget", "kv_tokens", "prefix_cache", "tokens_per_step", "replicas"),
    Server.LLAMA_CPP: ("server", "max_seqs", "token_budget", "context_tokens", "tokens_per_step", "replicas"),
    Server.FPGA: ("server", "max_seqs"),
}
_FLAGS: dict[Server, dict[str, Callable[[Settings], str]]] = {
    Server.VLLM: {
        "max_seqs": lambda s: f"--max-num-seqs {s.max_seqs}",
        "token_budget": lambda s: f"--max-num-batched-tokens {s.token_budget}",
        "long_prefill_tokens": lambda s: f"--long-prefill-token-threshold {s.long_prefill_tokens}",
        "kv_tokens": lambda s: f"--num-gpu-blocks-override {math.ceil((s.kv_tokens or 0) / s.block_tokens)}",
        "prefix_cache": lambda s: "--enable-prefix-caching" if s.prefix_cache else "--no-enable-prefix-caching",
    },
    Server.LLAMA_CPP: {
        # Its context is divided among the slots, so that must grow with them.
        "max_seqs": lambda s: (
            f"--parallel {s.max_seqs}"
            + (f" --ctx-size {s.max_seqs * s.context_tokens}" if s.context_tokens and not s.kv_tokens else "")
        ),
        "token_budget": lambda s: f"--batch-size {s.token_budget}",
        "kv_tokens": lambda s: f"--kv-unified --ctx-size {s.kv_tokens}",
        "prefix_cache": lambda s: "--cache-prompt" if s.prefix_cache else "--no-cache-prompt",
    },
    Server.FPGA: {"max_seqs": lambda s: f"a batch of {s.max_seqs}"},
}
_NGINX = {
    Routing.LEAST_CONN: "nginx's 'least_conn;'",
    Routing.ROUND_ROBIN: "nginx's default round robin",
    Routing.STICKY: "nginx's 'hash $remote_addr consistent;'",
}


def predictions_document(found: Predictions) -> Document:
    stored = Table(None, [[p.run.title, p.run.run_id] for p in found.predictions])
    fitted_on = listed([run.title for run in found.fitted.runs])
    subtitle = " | ".join(filter(None, (f"fitted on {fitted_on}", found.fitted.model)))
    return Document(
        f"Prediction: {found.scenario}", subtitle, [*prediction_blocks(found), Heading("Stored as"), stored]
    )


def prediction_blocks(found: Predictions) -> list[Block]:
    fitted = found.fitted
    return [
        Text("Predicted: no traffic was sent. Confirm the setting that you choose with one real run.", "warn"),
        *simulated_label(any(run.simulated for run in fitted.runs)),
        Text(choice_sentence(found), "good" if found.choice.chosen else "plain"),
        *(Text(warning, "warn") for warning in prediction_warnings(found)),
        *_figure_tables(found),
        Text(
            f"In brackets are {percent(COVERAGE)} intervals, which cover the fit's error and chance. "
            "Headroom is how many times this traffic, at its busiest, a setting could take while it keeps up"
            f"{' and meets the SLOs' if found.slos else ''}."
        ),
        *_chart(found),
        *_extrapolation_blocks(found),
        *_fit_blocks(fitted),
    ]


def setting_name(found: Predictions, prediction: Prediction) -> str:
    return " ".join(as_written(prediction.settings, found.varied)) or "as fitted"


def server_flags(found: Predictions, settings: Settings) -> str:
    flags = [word(settings) for key, word in _FLAGS[settings.server].items() if key in found.varied]
    parts = [" ".join(flags)]
    if "replicas" in found.varied:
        parts.append(count(settings.replicas, "replica"))
    if "routing" in found.varied and settings.replicas > 1:
        parts.append(_NGINX[settings.routing])
    return ", with ".join(filter(None, parts))


def choice_sentence(found: Predictions) -> str:
    choice = found.choice
    if chosen := choice.chosen:
        reasons = ["meets the SLOs"] if found.slos else []
        if found.slos and any(p.settings.replicas > chosen.settings.replicas for p in found.predictions):
            reasons = ["meets the SLOs with the fewest replicas"]
        if choice.by:
            reasons.append(_BEST[choice.by])
        others = listed([setting_name(found, other) for other in choice.as_good])
        tie = f" The data cannot tell it from {others}." if others else ""
        why = listed(reasons) or "fails the fewest requests"
        return f"Recommended: {server_flags(found, chosen.settings)}. It {why}.{tie}"
    if choice.why_none is NoChoice.CANNOT_TELL:
        return "No recommendation: the data cannot tell these settings apart on this traffic."
    if choice.why_none is NoChoice.ONLY_ONE:
        return f"Headroom: {headroom_words(found.predictions[0])} this traffic."
    if choice.closest:
        flags = server_flags(found, choice.closest.settings)
        return f"No recommendation: no setting is sure to meet the SLOs. The one to try is {flags}, which may."
    return "No recommendation: none of these settings meets the SLOs."


def headroom_words(prediction: Prediction) -> str:
    room = prediction.headroom
    if not room.high:
        return f"under {LEAST_TIMES:.2g} times"
    times = estimate_words(room, lambda value: number(float(f"{value or 0:.2g}")))
    return f"{'at least ' if prediction.is_headroom_a_floor else ''}{times} times"


def prediction_warnings(found: Predictions) -> Iterator[str]:
    fitted = found.fitted
    if any(prediction.extrapolations for prediction in found.predictions):
        yield "Some of this is outside what was measured, so its intervals are wider. See below."
    for run in fitted.limited_runs:
        yield f"The generator was the limit in {run.title}, so the fit includes its delay."
    if poor := [_SPANS[miss.span] for miss in fitted.fit.misses if miss.median > _POOR_FIT]:
        yield f"The model fits this server poorly for {listed(poor)}. Correct any setting below with --was."
    for prediction in (prediction for prediction in found.predictions if prediction.failed):
        failed = f"{number(prediction.failed)} of {count(prediction.requests, 'request')} would fail"
        late = f", {number(prediction.timed_out)} of them by --timeout. The times below include their whole wait"
        yield f"{setting_name(found, prediction)}: {failed}{late if prediction.timed_out else ''}."
    usual = fitted.fit.settings
    most_budget = max(prediction.settings.token_budget for prediction in found.predictions)
    if usual.server is Server.VLLM and most_budget > usual.token_budget and "kv_tokens" not in found.varied:
        yield "A larger token budget takes memory from vLLM's KV cache. That is not counted; try --set kv_tokens too."
    if any(prediction.settings.replicas > usual.replicas for prediction in found.predictions):
        yield "Each added replica is taken to be on a machine of its own, as fast as the one that was measured."
    yield from found.notes


def _figure_tables(found: Predictions) -> Iterator[Table]:
    """Two narrow tables, so that a terminal need not fold them."""
    for names in (list(HEADLINES)[:3], list(HEADLINES)[3:]):
        rows = [
            [setting_name(found, p), *(estimate_words(p.figures[name], headline_words(name)[1]) for name in names)]
            for p in found.predictions
        ]
        yield Table(["", *(headline_words(name)[0] for name in names)], rows)
    header = ["", "Headroom", *(slo.text for slo in found.slos)]
    verdicts = (
        [
            setting_name(found, p),
            headroom_words(p),
            *(TonedText(v.upper(), TONES[v]) for v in p.slos.values()),
        ]
        for p in found.predictions
    )
    yield Table(header, list(verdicts))


def _chart(found: Predictions) -> Iterator[Chart]:
    def edges(figure: Estimate) -> tuple[float, float, float]:
        return figure.value or 0, figure.low or 0, figure.high or 0

    points = [
        TradeOffPoint(setting_name(found, p), edges(p.figures[THROUGHPUT]), edges(p.figures[SLOW_REPLIES]))
        for p in found.predictions
        if p.figures[SLOW_REPLIES].value
    ]
    if points:
        yield Chart("Predicted throughput against latency", TradeOff(points, "output tokens/s", "whole reply p95, ms"))


def extrapolation_words(prediction: Prediction) -> list[str]:
    """A clause for each way in which the prediction goes beyond what was measured."""
    return [
        _BEYOND[e.of].format(needed=number(e.needed), measured=number(e.measured)) for e in prediction.extrapolations
    ]


def grid_command(found: Predictions) -> str | None:
    """The one measurement that would cover every prediction."""
    fitted = found.fitted
    needed: dict[Quantity, float] = {}
    for prediction in found.predictions:
        for beyond in prediction.extrapolations:
            needed[beyond.of] = max(needed.get(beyond.of, 0), beyond.needed)
    if not needed:
        return None
    replicas = fitted.fit.settings.replicas
    users = int(needed.get(Quantity.RUNNING, fitted.fit.reach.running))
    prompt_tokens = int(max(needed.get(Quantity.STEP_TOKENS, 0) / users, 1024))
    # vLLM tells a grid the size of its KV cache. Another server's must be filled to be known.
    held_tokens = 0 if fitted.fit.settings.server is Server.VLLM else needed.get(Quantity.HELD_TOKENS, 0)
    depth = max(needed.get(Quantity.CONTEXT_TOKENS, 0), held_tokens / users) - prompt_tokens
    target = next((run.target for run in fitted.runs if run.target and run.source is not RunSource.IMPORT), "URL")
    depths = ",".join(map(str, dict.fromkeys((0, max(0, math.ceil(depth))))))
    counts = ",".join(map(str, sorted({1, max(1, users // 3) * replicas, users * replicas})))
    sizes = f"--depth {depths} --users {counts} --prompt-tokens {prompt_tokens}"
    return f"tidegauge grid --target {shlex.quote(target)} {sizes} --name wider"


def _extrapolation_blocks(found: Predictions) -> Iterator[Block]:
    if command := grid_command(found):
        beyond = [(p, extrapolation_words(p)) for p in found.predictions if p.extrapolations]
        yield Heading("Outside what was measured")
        yield Bullets([f"{setting_name(found, prediction)}: {'; '.join(words)}." for prediction, words in beyond])
        limits = [key for key in ("max_seqs", "token_budget") if key in found.varied]
        largest = max((prediction.settings for prediction, _ in beyond), key=lambda s: (s.max_seqs, s.token_budget))
        flags = " ".join(_FLAGS[largest.server][key](largest) for key in limits)
        yield Text(
            f"To settle it, run this{f' on a server started with {flags}' if flags else ''}, and add --fit wider:"
        )
        yield Text(command)
        if any(own.of is Quantity.HELD_TOKENS for prediction, _ in beyond for own in prediction.extrapolations):
            yield Text("A proxy hides the KV cache's size. Add --replica URL there, or give --was kv_tokens=N here.")


def _fit_blocks(fitted: Fitted) -> Iterator[Block]:
    settings, bases = fitted.fit.settings, fitted.bases
    yield Heading("The fit")
    yield Text(
        f"It rests on {count(fitted.requests, 'request')}. A quarter were first kept from it, and it missed those by:"
    )
    rows = [[_SPANS[m.span], percent(m.median), percent(m.p90), number(m.readings)] for m in fitted.fit.misses]
    yield Table(["", "median", "p90", "readings"], rows)
    shown = [key for key in _SHOWN_SETTINGS[settings.server] if key != "tokens_per_step" or settings.draft_tokens]
    known = [
        [key, "unknown", ""] if getattr(settings, key) is None else [key, written.partition("=")[2], _BASES[bases[key]]]
        for key, written in zip(shown, as_written(settings, shown), strict=True)
    ]
    yield Table(["setting", "was", "how it is known"], known)
