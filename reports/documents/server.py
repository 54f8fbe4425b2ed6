"""What a server said of itself, and how that changed."""

from collections.abc import Iterator, Mapping

from reports.blocks import Block, Heading, Table
from telemetry.records import Run

# vLLM gives some thirty settings of its cache. A report shows these, and its JSON and a comparison have them all.
_SHOWN_CACHE_SETTINGS = ("enable_prefix_caching", "cache_dtype", "kv_cache_size_tokens", "gpu_memory_utilization")
_MOST_NAMED = 6


def server_blocks(run: Run) -> Iterator[Block]:
    facts = (run.server or {}).items()
    if rows := [[name, value] for name, value in facts if name.partition(".")[2] in ("", *_SHOWN_CACHE_SETTINGS)]:
        yield from (Heading("The server, in its own words"), Table(None, rows))


def changes_words(changes: Mapping[str, tuple[str, str]]) -> str:
    clauses = [f"{name} from {before} to {after}" for name, (before, after) in changes.items()]
    if len(clauses) > _MOST_NAMED:
        clauses = [*clauses[:_MOST_NAMED], f"and {len(clauses) - _MOST_NAMED} more"]
    return "; ".join(clauses)
