"""What is wrong with what a reply says. Each flaw that can be seen in any reply has a file here.

A false flaw is worse than a missed one, so each check flags only what no sound reply looks like. Run
`benchmarks/flaws.py` after any change.
"""

from collections.abc import Callable, Mapping
from typing import Any

from telemetry.records import FAILING_FLAWS, Flaw, Outcome, Request
from telemetry.wire.api import Api
from telemetry.wire.flaws import bad_vector, garbled, leaked_markup, other_model, prompt_cut, repetition
from telemetry.wire.flaws.exchange import Exchange
from telemetry.wire.http_reply import HttpReply

# The first that is found is the reply's.
CHECKS: tuple[tuple[Flaw, Callable[[Exchange], bool]], ...] = (
    (Flaw.GARBLED, garbled.is_found),
    (Flaw.REPETITION, repetition.is_found),
    (Flaw.BAD_VECTOR, bad_vector.is_found),
    (Flaw.OTHER_MODEL, other_model.is_found),
    (Flaw.PROMPT_CUT, prompt_cut.is_found),
    (Flaw.LEAKED_MARKUP, leaked_markup.is_found),
)
_MOST_NAME_CHARS = 200


def flaw_of(exchange: Exchange) -> Flaw | None:
    for flaw, is_found in CHECKS:
        if is_found(exchange):
            return flaw
    return None


def mark(record: Request, flaw: Flaw | None) -> None:
    """A user who stops a looping reply was failed by it too."""
    record.checked, record.flaw = True, flaw
    if flaw in FAILING_FLAWS and record.outcome in (Outcome.OK, Outcome.CANCELLED):
        record.outcome, record.error = Outcome.FLAWED, flaw


def check_completion(record: Request, prompt: str, completion: str) -> None:
    """For the FPGA's, which is only text."""
    if completion:
        mark(record, flaw_of(Exchange(record=record, content=completion, prompt_parts=[prompt])))


class ReplyChecker:
    """For the replies of one HTTP server."""

    def __init__(self) -> None:
        self._names = other_model.ModelNames()

    def check(self, reply: HttpReply, api: Api, body: Mapping[str, Any], request_bytes: int) -> None:
        """Once the reply is closed. It must have kept its text."""
        if not reply.chunks:
            return
        record, named = reply.record, reply.named_model
        is_another = False
        if isinstance(named, str) and named and record.model:
            is_another = self._names.is_another(record.model, named)
            record.answered_by = None if named == record.model else named[:_MOST_NAME_CHARS]
        exchange = Exchange(
            record=record,
            content="".join(reply.text or ()),
            reasoning="".join(reply.reasoning),
            vectors=reply.vectors,
            prompt_parts=[body.get(name) for name in api.prompt_fields if name != "tools"],
            request_bytes=request_bytes,
            has_split_characters=reply.has_split_characters,
            is_by_other_model=is_another or other_model.says_it_fell_back(reply.fallbacks),
        )
        mark(record, flaw_of(exchange))
