"""A run's figures, as a document."""

from collections.abc import Iterator

from reports import words
from reports.account import Cells, account
from reports.document import TONES, Block, Bullets, Chart, Document, Heading, Table, Text
from reports.words import count, ms, number, percent
from telemetry.store.db import Row

_TIMINGS = {
    "ttft_ms": "First token",
    "latency_ms": "Whole reply",
    "tpot_ms": "Per output token",
    "max_gap_ms": "Longest gap",
    "wait_ms": "Wait before sending",
}


def summary_document(report: Row, charts: list[Chart] | None = None) -> Document:
    run = report["run"]
    blocks: list[Block] = [*caveats(report), *slo_blocks(report), Heading("Traffic"), Table(None, [*_traffic(report)])]
    if timings := [_spread_row(label, report[key]) for key, label in _TIMINGS.items() if report[key]["count"]]:
        blocks += [Heading("Timing of ok requests"), Table(["", "p50", "p95", "p99", "max", "samples"], timings)]
        if report["latency_ms"]["count"] < 100:
            blocks.append(Text("Few samples: below 100, the p99 is just the slowest request; below 20, so is the p95."))
    blocks += charts or []
    if len(report["by_kind"]) > 1:
        blocks += [Heading("By kind"), _kinds(report["by_kind"])]
    if report["errors"]:
        rows: list[Cells] = [
            [number(e["requests"]), e["outcome"], str(e["http_status"] or ""), e["error"] or ""]
            for e in report["errors"]
        ]
        blocks += [Heading("Commonest failures"), Table(["requests", "outcome", "status", "error"], rows)]
    blocks += [*_typing(report["typing"]), *_agents(report["agents"]), *replica_blocks(report["replicas"])]
    later = Text("With so many requests these take a moment. They appear once the run is over, or if you zoom in.")
    blocks += [Heading("Peaks and worst moments"), Table(None, [*account(report)]) if "sources" in report else later]
    return Document(f"Report: {run['name'] or run['run_id']}", describe(run), blocks)


def describe(run: Row) -> str:
    started = run["started_at"] or run["created_at"]
    parts = [run["run_id"], run["scenario"] or run["source"], run["target"], run["model"], words.moment(started)]
    return " | ".join([*filter(None, parts), *(f"{key}={value}" for key, value in (run["tags"] or {}).items())])


def simulated_label(simulated: bool | None) -> Iterator[Text]:
    if simulated:
        yield Text("Simulated: these figures come from a simulator, not from real hardware.", "warn")


def caveats(report: Row) -> Iterator[Text]:
    run, generator = report["run"], report["generator"]
    yield from simulated_label(run["simulated"])
    if generator["limited"]:
        yield Text(
            f"Generator-limited: {'; '.join(generator['reasons'])}. These figures show the load generator's limit, "
            "not the server's. Add --workers, or use another machine.",
            "bad",
        )
    if run["status"] == "running":
        yield Text(f"This run is still going, with {count(report['still_open'], 'request')} open.", "warn")
    elif run["status"] != "finished":
        yield Text(f"This run was {run['status']} before its planned end.", "warn")
    if report["stalled"]:
        hung = f"{count(report['stalled'], 'request')} ({percent(report['stalled_share'])})"
        yield Text(
            f"{hung} stayed silent from the stop until cut off. They count as cancelled, and may have hung.", "warn"
        )
    for text in (*(f"Records are missing: {gap}." for gap in generator["gaps"]), *report["notes"]):
        yield Text(text, "warn")


def slo_blocks(report: Row) -> Iterator[Block]:
    if not report["slos"]:
        return
    yield Heading("SLOs")
    for slo in report["slos"]:
        yield Text(slo_sentence(slo), TONES[slo["verdict"]])
    good = report["goodput"]
    if good["share"] is not None:
        yield Text(
            f"{number(good['requests_per_s'])} requests/s ({percent(good['share'])}) met every limit.", label="Goodput:"
        )


def slo_sentence(slo: Row) -> str:
    value = [] if slo["value"] is None else [(percent if slo["unit"] == "share" else ms)(slo["value"])]
    samples = f"from {'only ' if slo['few_samples'] and slo['samples'] else ''}{count(slo['samples'], 'request')}"
    text = f"{slo['verdict'].upper()} {slo['slo']}: {' '.join([*value, samples])}"
    if slo["open_past_limit"]:
        text += f"; {number(slo['open_past_limit'])} overdue at the stop, the oldest for {ms(slo['oldest_open_ms'])}"
    return f"{text} ({slo['why']})" if slo["why"] else text


def _spread_row(label: str, spread: Row) -> Cells:
    return [label, *(ms(spread[key]) for key in ("p50", "p95", "p99", "max")), number(spread["count"])]


def _traffic(report: Row) -> Iterator[Cells]:
    if own := report["server_totals"]:
        yield [
            "Server's own count",
            f"{count(own['requests'], 'request')}, {count(own['tokens'], 'token')} ({own['source']})",
        ]
    if not report["requests"]:
        yield ["Requests", "no per-request rows"]
        return
    outcomes = ", ".join(f"{number(n)} {outcome}" for outcome, n in report["outcomes"].items())
    yield ["Requests", f"{number(report['requests'])} in {words.span(report['duration_s'])}: {outcomes}"]
    yield ["Failed", percent(report["error_share"])]
    yield ["Rate", f"{number(report['sent_per_s'])}/s sent, {number(report['requests_per_s'])}/s ok"]
    tokens = f"{number(report['output_tokens'])}, or {number(report['output_tokens_per_s'])}/s"
    if estimated := report["requests_with_estimated_tokens"]:
        tokens += f" (estimated from chunks for {count(estimated, 'request')} without the server's count)"
    yield ["Output tokens", words.UNKNOWN if report["output_tokens"] is None else tokens]
    if report["cached_share"] is not None:
        yield ["Prompt tokens cached", percent(report["cached_share"])]
    prompts = report["prompts"]
    if prompts["length_ratio_p50"] is not None and abs(prompts["length_ratio_p50"] - 1) > 0.05:
        yield ["Prompt length", f"{percent(prompts['length_ratio_p50'])} of what was asked, by the server's count"]
    if prompts["over_context"]:
        yield ["Over the context", f"{count(prompts['over_context'], 'prompt')}, sent uncut"]
    if (generator := report["generator"])["limited"] is False:
        lateness = f"sends {ms(generator['late_p99_ms'])} late at p99"
        yield [
            "Generator",
            f"kept up: {percent(generator['cpu_share'])} of a core, {lateness}, {generator['timestamps']} timestamps",
        ]


def _kinds(by_kind: Row) -> Table:
    rows: list[Cells] = [
        [
            kind,
            number(figures["requests"]),
            percent(figures["error_share"]),
            *(ms(figures[key][p]) for key in ("ttft_ms", "latency_ms") for p in ("p50", "p95")),
            number(figures["output_tokens_per_s"]),
        ]
        for kind, figures in by_kind.items()
    ]
    return Table(["kind", "requests", "failed", "TTFT p50", "TTFT p95", "latency p50", "latency p95", "tokens/s"], rows)


def _middle_and_tail(spread: Row) -> str:
    if not spread["count"]:
        return "no samples"
    return f"p50 {ms(spread['p50'])}, p95 {ms(spread['p95'])}, from {number(spread['count'])}"


def _typing(typing: Row | None) -> Iterator[Block]:
    if typing:
        ready = f"{percent(typing['ready_at_enter'])} ({number(typing['blits'])} of {count(typing['enters'], 'Enter')})"
        yield Heading("At Enter")
        yield Table(
            None,
            [
                ["Ready at Enter", "unknown: a replay sends no blits" if typing["ready_at_enter"] is None else ready],
                ["Enter to reply, when not ready", _middle_and_tail(typing["enter_to_reply_ms"])],
                ["Unanswered or empty", number(typing["failed_enters"])],
            ],
        )


def _agents(agents: Row | None) -> Iterator[Block]:
    if not agents:
        return
    yield Heading("Agents")
    rows: list[Cells] = [["Tasks", f"{number(agents['completed_tasks'])} of {number(agents['tasks'])} completed"]]
    if agents["completed_tasks"]:
        rows.append(["Whole task", _middle_and_tail(agents["task_ms"])])
        rows.append(["Time spent on", ", ".join(f"{part} {percent(s)}" for part, s in agents["time_share"].items())])
    if agents["tool_calls"]:
        rows.append(["Valid tool calls", f"{percent(agents['valid_share'])} of {number(agents['tool_calls'])}"])
        rows.append(["Visible to dispatchable", _middle_and_tail(agents["dispatch_lead_ms"])])
    else:
        yield Text("The model made no tool call, so each task was one request. Is the server's tool parser on?", "warn")
    if agents["scored_tasks"]:
        rows.append(
            [
                "Expected tool picked",
                f"{percent(agents['expected_tool_share'])} of {count(agents['scored_tasks'], 'task')}",
            ]
        )
    yield Table(None, rows)


def replica_blocks(replicas: Row | None) -> Iterator[Block]:
    if not replicas:
        return
    yield Heading("Replicas")
    if replicas["proxied"]:
        yield Bullets(
            [f"{url} is a proxy over several replicas, so its figures are left out." for url in replicas["proxied"]]
        )
    rows: list[Cells] = [
        [
            row["replica"],
            *(number(row[key]) for key in ("output_tokens_per_s", "requests_per_min")),
            percent(row["share"]),
            *(
                percent(row.get(key)) if "restarts" in row else ""
                for key in ("kv_used_max", "prefix_hit_share", "draft_acceptance")
            ),
            number(row["restarts"]) if "restarts" in row else "",
        ]
        for row in (*replicas["each"], replicas["sum"])
    ]
    if replicas["each"]:
        yield Table(
            ["replica", "tokens/s", "requests/min", "share", "KV peak", "prefix hits", "drafts accepted", "restarts"],
            rows,
        )
        yield Text(f"From {replicas['source']}.")
