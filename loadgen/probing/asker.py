"""Puts one question to one server, and judges its answer."""

import asyncio
import contextlib
import math
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

import aiohttp
import msgspec

from loadgen.probing.questions import Question, Questions
from loadgen.target import Target
from telemetry.records import FAILING_FLAWS, OTHER_WORK_FLAWS, Cancellation, Flaw, Outcome, Probe, Request
from telemetry.units import UnixClock
from telemetry.wire.api import Prompt
from telemetry.wire.flaws import ReplyChecker, mark
from telemetry.wire.flaws.other_model import FALLBACK_HEADER
from telemetry.wire.http_reply import HttpReply
from telemetry.wire.upstreams import BACKEND_HEADERS, backend_of

_THINKING_TOKENS = 2048  # added to every limit once a model has run out of tokens while still thinking
_MOST_KEPT_CHARS = 300  # of a reply that was not right
_THOUGHT = re.compile(r"\A.*</think>|<think>.*\Z", re.DOTALL)
_ANSWERED = (Outcome.OK, Outcome.FLAWED, Outcome.EMPTY)


@dataclass
class Asked:
    request: Request
    probe: Probe


def new_session(target: Target) -> aiohttp.ClientSession:
    """The caller sets the deadline. No connection is used twice, since llama.cpp may close one after a stream."""
    connector = aiohttp.TCPConnector(limit=0, ssl=target.tls_context() or True, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(sock_connect=10))


class Asker:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        target: Target,
        replica: str | None,
        questions: Questions,
        keep: Callable[[Asked], None] = lambda _: None,
    ) -> None:
        """`replica` is None for a target that may be a proxy. `keep` gets every question, even a cancelled one."""
        self.target, self.replica = target, replica
        self._session, self._questions, self._keep = session, questions, keep
        self._checker = ReplyChecker()
        self._unix_clock = UnixClock()
        self._thinking_tokens = 0

    async def ask(self, question: Question, is_loaded: bool = False, cancel_after_chunks: float = math.inf) -> Asked:
        api, limit = self.target.api, question.max_tokens + self._thinking_tokens
        body = self.body(
            Prompt(model=self.target.model, messages=question.messages, max_tokens=limit, tools=question.tools)
        )
        sent_s, data = monotonic(), msgspec.json.encode(body)
        record = Request(
            secrets.token_hex(8), round(sent_s + self._unix_clock.offset_s, 6), question.skill, Outcome.CANCELLED,
            api=api.name, model=self.target.model, streamed=True, backend=self.replica, asked_output_tokens=limit,
            asked_prompt_tokens=question.prompt_tokens, forced_length=False,
        )  # fmt: skip
        reply = api.reply(record, sent_s, True)
        try:
            await self._exchange(data, reply, cancel_after_chunks)
        finally:
            if record.latency_ms is None:
                reply.close(monotonic(), Outcome.CANCELLED, Cancellation.ON_PURPOSE)
            elif record.outcome is not Outcome.CANCELLED and record.error:
                record.error = self.target.scrub(record.error)
            self._checker.check(reply, api, body, len(data))
            asked = Asked(record, self._judged(question, reply, is_loaded))
            self._keep(asked)
        return asked

    def body(self, prompt: Prompt, **fields: object) -> dict[str, Any]:
        return self.target.api.body(prompt, {"temperature": 0}, fields, self.target.extra_body)

    async def post(self, data: bytes) -> aiohttp.ClientResponse:
        target = self.target
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"} | target.sent_headers()
        return await self._session.post(
            target.address(target.api.path), data=data, headers=headers, allow_redirects=False
        )

    async def _exchange(self, data: bytes, reply: HttpReply, cancel_after_chunks: float) -> None:
        record = reply.record
        try:
            async with await self.post(data) as response:
                record.http_status, reply.fallbacks = response.status, response.headers.get(FALLBACK_HEADER)
                upstreams = next(filter(None, map(response.headers.get, BACKEND_HEADERS)), "")
                record.backend = self.replica or backend_of(upstreams.encode(errors="replace").decode())
                async for piece in response.content.iter_any():
                    reply.feed(piece, monotonic())
                    if reply.chunks >= cancel_after_chunks and not record.finish_reason:
                        reply.close(monotonic(), Outcome.CANCELLED, Cancellation.ON_PURPOSE)
                        return response.close()
                    if reply.overflow or reply.done_s:
                        break
            return reply.end(monotonic())
        except (aiohttp.ClientError, OSError) as error:
            return reply.end(monotonic(), f"the connection failed ({type(error).__name__})")

    def _judged(self, question: Question, reply: HttpReply, is_loaded: bool) -> Probe:
        record, calls, content = reply.record, list(reply.calls.values()), "".join(reply.text or ())
        answer = _THOUGHT.sub("", content)
        said = " ".join([answer.strip(), *(f"{call.name}({call.arguments})" for call in calls)]).strip()
        if self._questions.foreign_code(question, f"{''.join(reply.reasoning)} {content} {said}"):
            mark(record, Flaw.FOREIGN_TEXT)
        is_still_thinking = not said and record.finish_reason == "length" and (reply.reasoning or "<think>" in content)
        is_right = None
        if record.flaw in FAILING_FLAWS:
            is_right = False if question.expected else None
        elif is_still_thinking:
            self._thinking_tokens = _THINKING_TOKENS
        elif record.outcome in _ANSWERED and record.flaw not in OTHER_WORK_FLAWS and question.expected:
            is_right = question.expected.is_met_by(answer, calls)
            wrong_answer = None if is_right else Flaw.WRONG_ANSWER
            mark(record, record.flaw or wrong_answer)
        is_uncached = record.cached_tokens is not None and 2 * record.cached_tokens < (record.prompt_tokens or 0)
        shown = said or "".join(reply.reasoning) or content or record.error or ""
        return Probe(
            ts=record.sent_at,
            request_id=record.request_id,
            skill=question.skill,
            question=question.name,
            outcome=record.outcome,
            latency_ms=record.latency_ms,
            replica=record.backend,
            model=record.model,
            is_loaded=is_loaded,
            is_warm=question.is_warm and not is_uncached,
            is_twin=question.is_twin,
            is_thinking=bool(self._thinking_tokens),
            is_right=is_right,
            flaw=record.flaw,
            expected=None if is_right else str(question.expected),
            reply=None if is_right else self.target.scrub(shown)[:_MOST_KEPT_CHARS],
        )


async def within(seconds: float, work: "asyncio.Future[Any]") -> None:
    """Wait for the work, and cancel it if it has not ended in that many seconds."""
    # `wait_for` would lose our own cancellation if the work ended at that moment, and the check would never end.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(max(0, seconds)):
            await work
