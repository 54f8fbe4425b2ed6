"""A stream is delivered in one lump."""

from collections.abc import Iterator

from reports.analysis.diagnosis.codes import FindingCode
from reports.analysis.diagnosis.context import CheckContext, CheckResult, Finding, NotChecked, RuledOut
from reports.charts.panels import Panel
from reports.words import count, ms, number

CODES = (FindingCode.BUFFERING,)
_FEWEST = 5


def check(context: CheckContext) -> Iterator[CheckResult]:
    if context.is_fpga:
        return
    # A recorded reply in one chunk may never have been asked to stream.
    streams = (
        "outcome = 'ok' AND output_tokens >= 10 AND ttft_ms >= 100 AND (chunks IS DISTINCT FROM 1 OR late_ms NOT NULL)"
    )
    lump = (
        f"latency_ms - ttft_ms < least({context.limits.lump_tpot_ms} * output_tokens, 0.05 * latency_ms) "
        f"AND coalesce(doubt_ms, 0) < 20"
    )
    if not (total := context.db.value(f"SELECT count(*) FROM {context.scope.requests} WHERE {streams}")) >= _FEWEST:
        yield NotChecked(
            FindingCode.BUFFERING,
            f"at least {_FEWEST} streamed replies with a first token after 100 ms (a run, or 'tidegauge record')",
        )
        return
    lumps = f"""SELECT 0 AS subject, epoch(sent_at) AS at_s, latency_ms FROM {context.scope.requests}
        WHERE {streams} AND {lump}"""
    sums = "median(latency_ms) AS latency_ms", "max(at_s + latency_ms / 1000) AS until_s"
    stretches = context.stretches(lumps, 300, *sums)
    if sum(stretch["n"] for stretch in stretches) > total / 2:  # then it is one setting, however far apart they are
        stretches = context.stretches(lumps, 1e9, *sums)
    for stretch in stretches:
        start_s, end_s = stretch["start_s"], stretch["until_s"]
        during = context.during(start_s, stretch["end_s"] + 0.001).requests
        if stretch["n"] >= _FEWEST and stretch["n"] >= 0.25 * (
            among := context.db.value(f"SELECT count(*) FROM {during} WHERE {streams}")
        ):
            yield Finding(
                code=FindingCode.BUFFERING,
                start_s=start_s,
                end_s=end_s,
                stories=("buffering",),
                rank=35,
                chart=Panel.TTFT,
                title="replies arrived in one lump instead of streaming",
                observed=(
                    f"In {number(stretch['n'])} of {count(among, 'stream')}, every token came at once, "
                    f"after {ms(stretch['latency_ms'])} at the median."
                ),
                inferred=(
                    "Something between the server and the client holds the stream until it ends, "
                    "so time to first token is the whole reply's."
                ),
                remedy="Set 'proxy_buffering off' for this location, and take text/event-stream out of gzip_types.",
                evidence={"lumps": stretch["n"], "streams": among},
                query=(
                    f"SELECT sent_at, ttft_ms, latency_ms, output_tokens, "
                    f"chunks {context.where('requests', start_s, end_s)} ORDER BY sent_at"
                ),
            )
    yield RuledOut(FindingCode.BUFFERING, f"the tokens of {count(total, 'stream')} came spread over time")
