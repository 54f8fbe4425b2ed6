"""The settings that a stored run was served under, as far as the store knows them."""

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from perfmodel.settings import Server
from reports.analysis.prediction.request_evidence import Requests
from telemetry.figures.scope import Scope
from telemetry.records import Run, ServerProtocol
from telemetry.store.db import Db

_FEWEST_FULL_READINGS = 3  # in which a replica ran its most while others waited
_AMPLE_KV_SHARE = 0.8  # with more in use, it may be the KV cache that keeps requests waiting
# Tokens in a chunk that point to speculative decoding. More than the upper bound is a buffer's doing.
_LEAST_SPECULATION = 1.3
_MOST_SPECULATION = 8
_USUAL_ACCEPTANCE = 0.4  # of draft tokens, where the server does not count them
_LEAST_ACCEPTANCE = 0.05  # so that the number of drafts stays bounded
_LONGEST_TEMPLATE_TOKENS = 80


class Basis(StrEnum):
    """How a setting is known. Surest first."""

    GIVEN = "given"  # by --was
    SAID = "said"  # by the server
    SEEN = "seen"  # in its gauges or its replies
    INFERRED = "inferred"  # from the timings
    ASSUMED = "assumed"  # the server's default


class Known(NamedTuple):
    value: object
    basis: Basis


def known_settings(db: Db, run: Run, requests: Requests) -> dict[str, Known]:
    said = _said(run.server or {}) if run.protocol is not ServerProtocol.FPGA else {"server": Server.FPGA}
    seen = {"replicas": requests.replicas or len(run.known_settings.replica), "max_seqs": _full_at(db, Scope.of(run))}
    if run.protocol is not ServerProtocol.FPGA:
        seen |= _speculation(db, Scope.of(run), requests) | {"template_tokens": _template_tokens(requests)}
    known = {name: Known(value, Basis.SEEN) for name, value in seen.items() if value}
    return known | {name: Known(value, Basis.SAID) for name, value in said.items() if value is not None}


def _said(facts: Mapping[str, str]) -> dict[str, object]:
    def least(name: str) -> int | None:
        """Where replicas differ, a fact lists each one's value."""
        counts = (int(part) for part in facts.get(name, "").split(" / ") if part.isdecimal() and len(part) < 10)
        return min(counts, default=None) or None

    blocks, block_tokens = least("cache.num_gpu_blocks"), least("cache.block_size")
    caching = facts.get("cache.enable_prefix_caching")
    server = None
    if "slots" in facts:
        server = Server.LLAMA_CPP
    elif caching:
        server = Server.VLLM
    return {
        "server": server,
        "max_seqs": least("slots"),
        "context_tokens": least("context"),
        "block_tokens": block_tokens,
        "kv_tokens": least("cache.kv_cache_size_tokens") or (blocks and block_tokens and blocks * block_tokens),
        "prefix_cache": caching and caching == "True",
    }


def _full_at(db: Db, scope: Scope) -> float | None:
    """The most that a replica ran, if others then waited although there was room for them."""
    has_room = f"coalesce(kv_used_share < {_AMPLE_KV_SHARE}, true)"
    most, readings = db.values(
        f"""SELECT max(running)::INTEGER, count(*) FILTER (waiting > 0 AND {has_room})
            FROM (FROM {scope.table("samples")} WHERE running < 1e6 QUALIFY running = max(running) OVER ())"""
    )
    return int(most) if readings >= _FEWEST_FULL_READINGS else None


def _template_tokens(requests: Requests) -> int:
    """What the server found cached of nearly every prompt, if that is too little to be a user's system prompt."""
    counted = requests.cached_tokens[np.isfinite(requests.cached_tokens)]
    tokens = int(np.quantile(counted, 0.25)) if len(counted) else 0
    return tokens if tokens <= _LONGEST_TEMPLATE_TOKENS else 0


def _speculation(db: Db, scope: Scope, requests: Requests) -> dict[str, float]:
    """A server sends one chunk a step, with all the tokens that were accepted in it."""
    streamed = requests.chunks > 2
    each = (requests.output_tokens[streamed] - 1) / (requests.chunks[streamed] - 1)
    if not np.isfinite(each).any():
        return {}
    gain = float(np.nanmedian(each))
    if not _LEAST_SPECULATION < gain < _MOST_SPECULATION:
        return {}
    accepted = db.value(
        f"SELECT max(accepted_tokens_total) / nullif(max(draft_tokens_total), 0) FROM {scope.table('samples')}"
    )
    drafts = round((gain - 1) / min(max(accepted or _USUAL_ACCEPTANCE, _LEAST_ACCEPTANCE), 1))
    return {"tokens_per_step": round(gain, 2), "draft_tokens": max(drafts, math.ceil(gain - 1))}
