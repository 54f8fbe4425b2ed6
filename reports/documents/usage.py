"""Who used the server, and which models."""

from collections.abc import Iterator, Mapping

from reports.blocks import Table
from reports.words import ms, number, percent
from telemetry.results import Usage


def usage_tables(by_client: Mapping[str, Usage], by_model: Mapping[str, Usage]) -> Iterator[Table]:
    """One model alone would only repeat the totals, unless it stands beside its clients."""
    if by_client:
        yield usage_table("client", by_client)
    if len(by_model) > (0 if by_client else 1):
        yield usage_table("model", by_model)


def usage_table(heading: str, usages: Mapping[str, Usage]) -> Table:
    header = [heading, "requests", "tokens in", "tokens out", "cached", "failed", "TTFT p95", "latency p95"]
    rows = [
        [
            name,
            *map(number, (usage.requests, usage.prompt_tokens, usage.output_tokens)),
            *map(percent, (usage.cached_share, usage.error_share)),
            *map(ms, (usage.ttft_p95_ms, usage.latency_p95_ms)),
        ]
        for name, usage in usages.items()
    ]
    return Table(header, rows)
