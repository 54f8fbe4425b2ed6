"""What a server says of itself: its version, model file, slots, context and cache settings.

Only known fields are kept, since these pages may also hold a prompt template or a key.
"""

import asyncio
import contextlib
import math
from collections.abc import Mapping, Sequence

import aiohttp

from telemetry.importers.lines import json_object
from telemetry.records import Event, EventCode, Sample
from telemetry.scrape.counters import SAME_START_S
from telemetry.scrape.page import names_pattern, plain_metric, read_page
from telemetry.serving import read_body
from telemetry.wire.upstreams import UPSTREAM_HEADERS

Facts = dict[str, str]
_TIMEOUT = aiohttp.ClientTimeout(total=2)
_MOST_CACHE_SETTINGS = 60
_MOST_CHARS = 200  # of a fact's name or value
_MOST_CHANGES = 5  # that one event lists
_CACHE_CONFIG = "vllm:cache_config_info"
# For each page of JSON, the path to each fact. Of two pages that have one, the later counts.
_PLACES: dict[str, dict[str, tuple[str, ...]]] = {
    "/v1/models": {
        "program": ("owned_by",),
        "model_file": ("root",),
        "context": ("max_model_len",),
        "model_bytes": ("meta", "size"),
    },
    "/version": {"version": ("version",)},
    "/props": {
        "version": ("build_info",),
        "model_file": ("model_path",),
        "slots": ("total_slots",),
        "context": ("default_generation_settings", "n_ctx"),
    },
}


async def read_facts(
    session: aiohttp.ClientSession, roots: Mapping[str, Mapping[str, str]], model: str | None = None
) -> Facts:
    """`roots` has each server's URL and the headers for it. Where they differ on a fact, all their values are kept."""
    each = await asyncio.gather(*(_of_one(session, root, headers, model) for root, headers in roots.items()))
    names = dict.fromkeys(name for facts in each for name in facts)
    return {name: " / ".join(sorted({facts[name] for facts in each if name in facts})) for name in names}


async def _of_one(session: aiohttp.ClientSession, root: str, headers: Mapping[str, str], model: str | None) -> Facts:
    is_proxy = False

    async def get(path: str) -> str:
        nonlocal is_proxy
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with session.get(root + path, headers=headers, timeout=_TIMEOUT, allow_redirects=False) as response:
                is_proxy |= any(name in response.headers for name in (*UPSTREAM_HEADERS, "Via"))
                is_proxy |= response.headers.get("Server", "").startswith("nginx")
                return (await read_body(response)).decode(errors="replace") if response.status == 200 else ""
        return ""

    pages = dict(zip(_PLACES, await asyncio.gather(*map(get, _PLACES)), strict=True))
    # In a proxy's log, a request for /metrics looks like a monitor that mixes the replicas' counters.
    # llama.cpp, which has /props, puts no settings there.
    is_llama_cpp = "total_slots" in pages["/props"]
    metrics = "" if is_proxy or is_llama_cpp else await get("/metrics")
    return facts_in(pages, metrics, model)


def facts_in(pages: Mapping[str, str], metrics: str, model: str | None) -> Facts:
    found: dict[str, object] = {}
    for path, text in pages.items():
        page: object = json_object(text)
        if isinstance(listed := _at(page, ("data",)), list):
            page = next((entry for entry in listed if model in (None, _at(entry, ("id",)))), None)
        values = {name: _at(page, steps) for name, steps in _PLACES[path].items()}
        found |= {name: value for name, value in values.items() if isinstance(value, str | int | float)}
    for point in read_page(metrics, names_pattern([_CACHE_CONFIG])).get(plain_metric(_CACHE_CONFIG), [])[:1]:
        settings = [item for item in point.labels.items() if item[0] != "engine" and not item[0].startswith("_")]
        found |= {f"cache.{name[:_MOST_CHARS]}": value for name, value in settings[:_MOST_CACHE_SETTINGS]}
    return {name: str(value)[:_MOST_CHARS] for name, value in found.items()}


def _at(value: object, steps: Sequence[str]) -> object:
    for step in steps:
        value = value.get(step) if isinstance(value, dict) else None
    return value


def changes(before: Facts, now: Facts) -> str:
    """What changed, in words. A fact that only one side has is left out, since it may just not have been read."""
    changed = [name for name in before if name in now and not _are_alike(before[name], now[name])]
    return ", ".join(f"{name} from {before[name]} to {now[name]}" for name in changed[:_MOST_CHANGES])


def _are_alike(before: str, now: str) -> bool:
    """The size of a cache depends a little on the memory that was free at the start."""
    return before == now or (
        before.isdecimal() and now.isdecimal() and math.isclose(int(before), int(now), rel_tol=0.05)
    )


def _may_have_restarted(earlier: Sample, later: Sample) -> bool:
    """Unlike `counters.has_restarted`, it also counts a value that has gone missing."""
    has_fallen = (later.output_tokens_total or 0) < (earlier.output_tokens_total or 0)
    start_moved_s = abs((later.process_started_s or 0) - (earlier.process_started_s or 0))
    return has_fallen or start_moved_s > SAME_START_S


class FactsWatch:
    """Reads a replica's facts at first, and again whenever it may have restarted. No reading waits for that."""

    def __init__(self, session: aiohttp.ClientSession, root: str, headers: Mapping[str, str]) -> None:
        self._session, self._roots, self._known = session, {root: headers}, Facts()
        self._last: Sample | None = None  # None after a reading that failed
        self._reading: tuple[float, asyncio.Task[Facts]] | None = None

    def observe(self, sample: Sample) -> list[Event]:
        events = []
        if self._reading and self._reading[1].done():
            (at_s, task), self._reading = self._reading, None
            if changed := changes(self._known, task.result()):
                events.append(Event(at_s, "tidegauge", EventCode.CONFIG_CHANGED, changed, sample.replica))
            self._known |= task.result()
        if sample.error:
            self._last = None
        elif not self._reading:
            last, self._last = self._last, sample
            if not last or _may_have_restarted(last, sample):
                self._reading = sample.ts, asyncio.create_task(read_facts(self._session, self._roots))
        return events

    async def close(self) -> None:
        if self._reading:
            self._reading[1].cancel()
            await asyncio.wait([self._reading[1]])
