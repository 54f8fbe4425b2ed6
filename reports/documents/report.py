"""A run's report, as a document."""

import re
from collections.abc import Iterator, Sequence

from reports.analysis.report import Report
from reports.analysis.verdicts import RunProblem
from reports.blocks import Block, Bullets, Chart, Document, Heading, Table, Text, Tiles
from reports.documents.agents import agent_blocks
from reports.documents.cache_misses import cache_miss_blocks
from reports.documents.ceiling import ceiling_blocks
from reports.documents.check import check_blocks
from reports.documents.flaws import canary_blocks, flaw_rows, flaw_warnings
from reports.documents.generator import generator_reasons
from reports.documents.grid import grid_blocks, grid_document
from reports.documents.headlines import figure_tiles, verdict_tile
from reports.documents.peaks import peak_rows
from reports.documents.phrases import (
    LENGTH_TOLERANCE,
    SOURCE_WORDS,
    TONES,
    describe,
    hidden_failure_words,
    middle_and_tail,
    missing_records,
    predicted_label,
    simulated_label,
    slo_sentence,
)
from reports.documents.present import trouble_words
from reports.documents.server import server_blocks
from reports.documents.usage import usage_tables
from reports.words import UNKNOWN, capitalised, count, ms, number, percent, span
from telemetry.metrics import DRAFT_ACCEPTANCE, FLAWED_SHARE, REQUEST_SHARES, STALLED_SHARE, TIMINGS
from telemetry.records import OBSERVED, LoadModel, Run, RunSource, RunStatus
from telemetry.results import Figures, KindFigures, ReplicaFigures, Replicas, Totals, Typing
from telemetry.service.spells import Present
from telemetry.units import iso

_ENOUGH_FOR_P99 = 100
_IGNORE_EOS_ERRORS = re.compile(r"Unexpected token|ignore_eos")


def report_document(report: Report, charts: Sequence[Chart] = ()) -> Document:
    if report.grid and report.grid.is_imported:  # it has no requests
        return grid_document(report.grid)
    headlines = Tiles([verdict_tile(report), *figure_tiles(report)])
    blocks = [headlines, *caveats(report), *report_blocks(report, charts), *result_blocks(report)]
    return Document(f"Report: {report.run.title}", describe(report.run), blocks)


def result_blocks(report: Report) -> Iterator[Block]:
    if report.ceiling:
        yield from (Heading("Ceiling"), *ceiling_blocks(report.ceiling))
    if report.grid:
        yield from (Heading("Grid"), *grid_blocks(report.grid))
    if report.check:
        yield from (Heading("Check"), *check_blocks(report.check))


def caveats(report: Report) -> Iterator[Text]:
    """What a reader must know before any figure."""
    run, totals, generator = report.run, report.figures.totals, report.figures.generator
    yield from (*predicted_label(run), *simulated_label(run.simulated))
    if report.model:
        yield Text(f"Only the requests for {report.model} count here. The replicas' own figures are of every model.")
    if generator.limited:
        yield Text(
            f"Generator-limited: {'; '.join(generator_reasons(generator.health))}. These figures show the load "
            "generator's limit, not the server's. Add --workers, or use another machine.",
            "bad",
        )
    yield from flaw_warnings(report.figures)
    if RunProblem.MOSTLY_FAILED in report.run_verdict.problems:
        yield Text("Most requests failed or hung, so this run cannot pass.", "bad")
    if run.status is RunStatus.RUNNING:
        yield Text(f"This run is still going, with {count(report.figures.still_open, 'request')} open.", "warn")
        yield from (Text(words, "bad") for words in trouble_words(report.present or Present()))
    elif run.status is RunStatus.STOPPED and _had_an_end(run):
        yield Text("This run was stopped before its planned end.", "warn")
    if RunProblem.INTERRUPTED in report.run_verdict.problems:
        yield Text("This run was interrupted before its planned end.", "warn")
    if generator.cut_replies:
        cut = f"The recorder stopped with {number(generator.cut_replies)} of the replies still open, and cut them."
        yield Text(f"{cut} They count as failed. A longer --grace lets replies finish.", "bad")
    if totals.unanswered:
        left = count(totals.unanswered, "request")
        yield Text(f"Clients gave up on {left} after a long silence. Those are cancelled, and count as failed.", "bad")
    if totals.stalled:
        hung = f"{count(totals.stalled, 'request')} ({percent(totals.stalled_share)})"
        yield Text(
            f"{hung} stayed silent from the stop until cut off. They count as cancelled, and may have hung.", "warn"
        )
    yield from missing_records(generator.gaps)
    yield from (Text(note, "warn") for note in report_notes(report))


def _had_an_end(run: Run) -> bool:
    """A run from the web UI may be meant to go on until it is stopped."""
    settings = run.known_settings
    is_level = run.source is RunSource.RUN and settings.load_model in (LoadModel.USERS, LoadModel.RATE)
    return not is_level or bool(settings.duration_s or settings.requests)


def report_notes(report: Report) -> Iterator[str]:
    """Each note once, since those stored with a kept report may repeat those that are worked out from its figures."""
    yield from dict.fromkeys([*report.notes, *_worked_out_notes(report)])


def _worked_out_notes(report: Report) -> Iterator[str]:
    if restarts := len(report.run.continues):
        unrecorded_s = report.figures.generator.unrecorded_s
        between = f" For {span(unrecorded_s)} between them, none was running." if unrecorded_s else ""
        yield f"The {restarts + 1:,} runs that are called {report.run.title} are read as one.{between}"
    yield from _reply_notes(report)
    for unread in report.figures.unread_posts:
        failed = f", and {number(unread.failed)} of them failed" if unread.failed else ""
        yield f"{count(unread.requests, 'POST')} to {unread.path} could not be read{failed}. The figures lack them."
    yield from (f"{capitalised(clause)}." for clause in hidden_failure_words(report.figures.hidden_failures))
    if report.is_kept_copy:
        yield "The rows were pruned; this is the report kept then."
    if report.pruned_before_s is not None:
        yield f"Rows from before {iso(round(report.pruned_before_s))} were pruned, and are not counted."
    if report.warmup_requests is not None:
        warmup = f"{report.run.known_settings.warmup_s:g} s warm-up"
        yield f"The {report.warmup_requests:,} requests of the {warmup} are stored, and left out of the figures."
    if report.store_error:
        yield f"{report.store_error} This report comes from the run's journal, which a later command will load."
    if report.run_error:
        yield report.run_error


def _reply_notes(report: Report) -> Iterator[str]:
    replies = report.figures.replies
    is_ours = report.run.source not in OBSERVED
    if replies.length_was_forced and abs((replies.length_ratio_p50 or 1) - 1) > LENGTH_TOLERANCE:
        yield (
            f"Replies were {percent(replies.length_ratio_p50)} of the length asked, since this server or API does not "
            "honour ignore_eos. Requests a second and latency are not those of the length asked."
        )
    if replies.untimed:
        yield (
            f"Time per token is unknown for {count(replies.untimed, 'stream')}, whose tokens were hidden, held back "
            "or delivered in a lump."
        )
    if replies.chunks:
        yield (
            f"{count(replies.chunks, 'output chunk')} came for {count(replies.tokens, 'token')}. Something other than "
            "the model may write to the stream, and would then have set the first-token time."
        )
    if is_ours and any(_IGNORE_EOS_ERRORS.search(error.error or "") for error in report.figures.errors):
        yield (
            "Some servers and models, such as gpt-oss on vLLM, fail when sent ignore_eos. To leave it out, add "
            """--extra-body '{"ignore_eos": null}'. Replies may then be shorter than asked."""
        )


def report_blocks(report: Report, charts: Sequence[Chart] = ()) -> Iterator[Block]:
    figures = report.figures
    yield from _slos(report)
    yield from (Heading("Traffic"), Table(None, [*_traffic(figures)]))
    yield from _timings(figures.totals)
    if charts:
        yield Heading("Over time", is_for_charts=True)
        yield from charts
    if len(figures.by_kind) > 1:
        yield from (Heading("By kind"), _kinds(figures.by_kind))
    if usage := list(usage_tables(figures.by_client, figures.by_model)):
        yield Heading("Who used it")
        yield from usage
    yield from cache_miss_blocks(figures.cache_misses)
    if figures.errors:
        rows = [[number(e.requests), e.outcome, str(e.http_status or ""), e.error or ""] for e in figures.errors]
        yield from (Heading("Commonest failures"), Table(["requests", "outcome", "status", "error"], rows))
    if figures.typing:
        yield from _typing(figures.typing)
    if figures.agents:
        yield from agent_blocks(figures.agents)
    if figures.replicas:
        yield from _replicas(figures.replicas)
    yield from canary_blocks(figures)
    if figures.gpus:
        yield from _gpus(figures)
    yield from server_blocks(report.run)
    yield Heading("Peaks and worst moments")
    if figures.peaks_deferred:
        yield Text("With so many rows these take a moment. They follow, or appear if you zoom in.")
    else:
        yield Table(None, [*peak_rows(report)])


def _slos(report: Report) -> Iterator[Block]:
    if report.slos:
        yield Heading("SLOs")
    for result in report.slos:
        yield Text(slo_sentence(result, report.run.status is RunStatus.RUNNING), TONES[result.verdict])
    if (good := report.goodput) and good.share is not None:
        yield Text(
            f"{number(good.requests_per_s)} requests/s ({percent(good.share)}) met every limit.", label="Goodput:"
        )


def _timings(totals: Totals) -> Iterator[Block]:
    rows = [
        [timing.label, *map(ms, (spread.p50, spread.p95, spread.p99, spread.max)), number(spread.count)]
        for timing in TIMINGS
        if (spread := totals.timings.get(timing.key)) and spread.count
    ]
    if rows:
        yield from (Heading("Timing of ok requests"), Table(["", "p50", "p95", "p99", "max", "samples"], rows))
        if totals.latency_ms.count < _ENOUGH_FOR_P99:
            yield Text("Few samples: below 100, the p99 is just the slowest request; below 20, so is the p95.")


def _traffic(figures: Figures) -> Iterator[list[str]]:
    totals, prompts, generator = figures.totals, figures.prompts, figures.generator
    if own := figures.server_totals:
        counted = f"{count(own.requests, 'request')}, {count(own.tokens, 'token')}"
        yield ["Server's own count", f"{counted} ({SOURCE_WORDS[own.source]})"]
    if not totals.requests:
        yield ["Requests", "no per-request rows"]
        return
    outcomes = ", ".join(f"{number(amount)} {outcome}" for outcome, amount in totals.outcomes.items())
    yield ["Requests", f"{number(totals.requests)} in {span(totals.duration_s)}: {outcomes}"]
    for share in REQUEST_SHARES:
        value = totals.shares.get(share.key)
        has_own_words = share in (STALLED_SHARE, FLAWED_SHARE)
        if not has_own_words and (value is not None or share is not DRAFT_ACCEPTANCE):
            yield [share.label, percent(value)]
    yield from flaw_rows(figures)
    yield ["Rate", f"{number(totals.sent_per_s)}/s sent, {number(totals.requests_per_s)}/s ok"]
    tokens = f"{number(totals.output_tokens)}, or {number(totals.output_tokens_per_s)}/s"
    if estimated := totals.requests_with_estimated_tokens:
        tokens += f" (estimated from chunks for {count(estimated, 'request')} without the server's count)"
    yield ["Output tokens", UNKNOWN if totals.output_tokens is None else tokens]
    if totals.cached_share is not None:
        doubt = "" if totals.cached_share else ", says the server. Some always say so"
        yield ["Prompt tokens cached", percent(totals.cached_share) + doubt]
    if prompts.length_ratio_p50 is not None and abs(prompts.length_ratio_p50 - 1) > LENGTH_TOLERANCE:
        yield ["Prompt length", f"{percent(prompts.length_ratio_p50)} of what was asked, by the server's count"]
    if figures.replies.whole:
        yield ["Not streamed", f"{number(figures.replies.whole)}, which have no first-token time"]
    if prompts.over_context:
        yield ["Over the context", f"{count(prompts.over_context, 'prompt')}, sent uncut"]
    if generator.limited is False:
        cpu = f"{percent(generator.cpu_share)} of a core"
        lateness = f"sends {ms(generator.late_p99_ms)} late at p99"
        yield ["Generator", f"kept up: {cpu}, {lateness}, {generator.timestamps} timestamps"]
    if coarse := generator.coarse_gaps:
        within = f"timed to within {ms(coarse.p99_ms)} (at worst {ms(coarse.max_ms)})"
        yield ["Gaps between tokens", f"{within} in {number(coarse.replies)} of the replies, whose reads were batched"]


def _kinds(by_kind: dict[str, KindFigures]) -> Table:
    def row(kind: str, totals: Totals) -> list[str]:
        timings = (totals.ttft_ms.p50, totals.ttft_ms.p95, totals.latency_ms.p50, totals.latency_ms.p95)
        tokens_per_s = number(totals.output_tokens_per_s)
        return [kind, number(totals.requests), percent(totals.error_share), *map(ms, timings), tokens_per_s]

    header = ["kind", "requests", "failed", "TTFT p50", "TTFT p95", "latency p50", "latency p95", "tokens/s"]
    rows = [row(kind, figures.totals) for kind, figures in by_kind.items()]
    accepted = [figures.totals.shares.get(DRAFT_ACCEPTANCE.key) for figures in by_kind.values()]
    if all(share is None for share in accepted):
        return Table(header, rows)
    return Table([*header, "drafts accepted"], [[*own, percent(s)] for own, s in zip(rows, accepted, strict=True)])


def _typing(typing: Typing) -> Iterator[Block]:
    ready = f"{percent(typing.ready_at_enter)} ({number(typing.blits)} of {count(typing.enters, 'Enter')})"
    rows = [
        ["Ready at Enter", "unknown: a replay sends no blits" if typing.ready_at_enter is None else ready],
        ["Enter to reply, when not ready", middle_and_tail(typing.enter_to_reply_ms)],
        ["Unanswered or empty", number(typing.failed_enters)],
    ]
    yield from (Heading("At Enter"), Table(None, rows))


def _replicas(replicas: Replicas) -> Iterator[Block]:
    yield Heading("Replicas")
    if replicas.proxied:
        yield Bullets(
            [f"{url} is a proxy over several replicas, so its figures are left out." for url in replicas.proxied]
        )
    if replicas.each:
        header = [
            "replica",
            "tokens/s",
            "requests/min",
            "share",
            "KV peak",
            "prefix hits",
            "drafts accepted",
            "restarts",
        ]
        yield Table(header, [_replica_row(replica) for replica in (*replicas.each, replicas.sum)])
        yield Text(f"From {SOURCE_WORDS[replicas.source]}.")
    if phases := [
        [replica.replica, *map(ms, (own.queue_ms_mean, own.prefill_ms_mean, own.decode_ms_mean))]
        for replica in replicas.each
        if (own := replica.readings) and own.queue_ms_mean is not None
    ]:
        yield Table(["mean time of a request on", "queued", "prefill", "decode"], phases)


def _replica_row(replica: ReplicaFigures) -> list[str]:
    row = [
        replica.replica,
        number(replica.output_tokens_per_s),
        number(replica.requests_per_min),
        percent(replica.share),
    ]
    if not (own := replica.readings):
        return [*row, "", "", "", ""]
    return [*row, *map(percent, (own.kv_used_max, own.prefix_hit_share, own.draft_acceptance)), number(own.restarts)]


def _gpus(figures: Figures) -> Iterator[Block]:
    def known(value: float | None, unit: str) -> str:
        return UNKNOWN if value is None else f"{number(value)} {unit}"

    rows = [
        [
            f"{gpu.host} GPU {gpu.index}",
            gpu.name or "",
            UNKNOWN if gpu.energy_j is None else f"{number(gpu.energy_j / 3600)} Wh in {span(gpu.metered_s)}",
            percent(gpu.busy_share),
            known(gpu.clock_mhz_p50, "MHz"),
            known(gpu.temperature_c_max, "°C"),
        ]
        for gpu in figures.gpus
    ]
    yield from (Heading("GPUs"), Table(["GPU", "name", "energy", "busy", "median clock", "hottest"], rows))
    if figures.joules_per_output_token is None:
        yield Text("Energy per token is unknown: it needs token counts, and the power of each replica's GPU meanwhile.")
    else:
        yield Text(f"{number(figures.joules_per_output_token)} J per output token, idle time and prompts included.")
