"""What is different about a server, with no word on whether it is worse."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from reports.analysis.check.results import Changed, Check
from reports.analysis.compare.runs import changed_facts
from telemetry.records import Run
from telemetry.results import Fingerprint

_MOVED_SHARE = 0.1  # of the first token's probability. Other batch sizes and kernels move only a few hundredths


def changes_of(run: Run, fingerprints: Sequence[Fingerprint], earlier: Check | None) -> Iterator[Changed]:
    for own in fingerprints[1:]:
        yield from _between(fingerprints[0], own, fingerprints[0].replica)
    if earlier is None:
        return
    before = {fingerprint.replica: fingerprint for fingerprint in earlier.fingerprints}
    if before:
        for own in fingerprints:
            yield from _between(before.get(own.replica, earlier.fingerprints[0]), own, None)
    sides = ((side.server or {}) | {"model": side.model or ""} for side in (earlier.run, run))
    for fact, (was, now) in (changed_facts(*sides) or {}).items():
        yield Changed(what=fact, before=was, now=now)


def _between(before: Fingerprint, now: Fingerprint, other_replica: str | None) -> Iterator[Changed]:
    if before.prompt_tokens and now.prompt_tokens and before.prompt_tokens != now.prompt_tokens:
        yield Changed(
            what="prompt_tokens", replica=now.replica, other_replica=other_replica, before=str(before.prompt_tokens),
            now=str(now.prompt_tokens),
        )  # fmt: skip
    common = before.first_tokens.keys() & now.first_tokens.keys()
    moved = [_moved_share(before.first_tokens[prompt], now.first_tokens[prompt]) for prompt in common]
    if moved and (share := statistics.fmean(moved)) >= _MOVED_SHARE:
        yield Changed(what="first_token", replica=now.replica, other_replica=other_replica, moved_share=share)


def _moved_share(before: Mapping[str, float], now: Mapping[str, float]) -> float:
    """The least probability that can have moved. A token that a side does not list may lie just below its last."""
    floor_before, floor_now = (min(side.values(), default=0) for side in (before, now))
    gained = sum(max(0, share - before.get(token, floor_before)) for token, share in now.items())
    lost = sum(max(0, share - now.get(token, floor_now)) for token, share in before.items())
    return max(gained, lost)
