"""Requests over keep-alive HTTP/1.1, with no cap on connections.

A kept connection may be closed by the server just as we write to it. Only then, when TCP shows that the request was
never read, is it sent again on a new one.
"""

import math
import re
from collections import defaultdict
from time import monotonic
from typing import Any, ClassVar, NamedTuple

import msgspec

from loadgen.read_pacing import ReadPacer, RecentReplies
from loadgen.swarm.endpoint import describe_failure
from loadgen.swarm.http_connection import CancelLimits, HttpConnection
from loadgen.swarm.worker_run import WorkerRun
from loadgen.target import parse_url
from telemetry.records import Cancellation, Outcome, Request
from telemetry.units import to_ms
from telemetry.wire.api import Api, Prompt
from telemetry.wire.flaws import ReplyChecker
from telemetry.wire.http_reply import HttpReply
from telemetry.wire.prefixes import prefix_hashes, prompt_bytes
from telemetry.wire.upstreams import BACKEND_HEADERS

_NOT_ABOUT_THE_FIELD = re.compile("context|too large|exceed|must be", re.IGNORECASE)


class EncodedRequest(NamedTuple):
    api: Api
    fields: dict[str, Any]
    body: bytes
    prefix_hashes: str


class HttpClient:
    """One for each worker and run, shared by its users."""

    _latest: ClassVar["HttpClient | None"] = None

    @classmethod
    def of(cls, worker_run: WorkerRun) -> "HttpClient":
        """Its idle connections, and what it has learnt, outlast each request."""
        if cls._latest is None or cls._latest.worker_run is not worker_run:
            cls._latest = cls(worker_run)
        return cls._latest

    def __init__(self, worker_run: WorkerRun) -> None:
        self.worker_run, target = worker_run, worker_run.target
        self.default_api = target.api
        self.idle: dict[HttpConnection, None] = {}
        self.backend_headers = {name.lower().encode() for name in (*BACKEND_HEADERS, target.backend_header or "")}
        self._checker = ReplyChecker() if worker_run.plan.checks_replies else None
        self._heads: dict[tuple[str, bool], bytes] = {}
        self._refuses_usual_limit: set[str] = set()  # by API
        self._recent: defaultdict[object, RecentReplies] = defaultdict(RecentReplies)

    def _recent_like(self, record: Request) -> RecentReplies:
        """The recent replies that this request's is likely to resemble."""
        return self._recent[
            record.kind, record.model, record.api, record.forced_length, record.asked_output_tokens is None
        ]

    def _head(self, api: Api, is_stream: bool) -> bytes:
        if (api.name, is_stream) not in self._heads:
            target = self.worker_run.target
            fixed = {
                "Host": parse_url(target.url).netloc.encode("idna").decode(),
                "Content-Type": "application/json",
                "Accept": "text/event-stream" if is_stream else "application/json",
                "Accept-Encoding": "identity",  # nginx holds back a stream that it compresses
            }
            given = target.sent_headers(api)
            given_names = {name.lower() for name in given}
            headers = {name: value for name, value in fixed.items() if name.lower() not in given_names} | given
            lines = [f"POST {target.path(api.path)} HTTP/1.1", *map(": ".join, headers.items()), ""]
            self._heads[api.name, is_stream] = "\r\n".join(lines).encode()
        return self._heads[api.name, is_stream]

    def encode(self, api: Api, prompt: Prompt, fields: dict[str, Any]) -> EncodedRequest:
        """`fields` go into the body as they are. A null there, or in --extra-body, removes that field."""
        kept = self._with_accepted_limit(api, api.body(prompt, fields, self.worker_run.target.extra_body))
        hashes = prefix_hashes(prompt_bytes(kept, api.prompt_fields), self.worker_run.plan.prefix_salt)
        return EncodedRequest(api, kept, msgspec.json.encode(kept), hashes)

    def _with_accepted_limit(self, api: Api, fields: dict[str, Any]) -> dict[str, Any]:
        """The fields, with the limit on tokens under its other name if the server has refused the usual one."""
        if api.name not in self._refuses_usual_limit:
            return fields
        usual, other = api.limit_fields
        return {other if key == usual else key: value for key, value in fields.items()}

    def _connect(self) -> HttpConnection:
        return HttpConnection(self.worker_run, self.idle, self.backend_headers)

    def reserve(self) -> HttpConnection | None:
        """A connection made ahead of its request. A failure is left for the request to find."""
        try:
            return self.idle.popitem()[0] if self.idle else self._connect()
        except OSError:
            return None

    def send(
        self,
        request: EncodedRequest,
        record: Request,
        planned_s: float,
        limits: CancelLimits,
        reserved: HttpConnection | None,
        keep_text: bool,
    ) -> HttpReply:
        """Returns once the reply is closed and recorded."""
        api, fields = request.api, request.fields
        record.api, record.streamed, record.prefix_hashes = api.name, bool(fields.get("stream")), request.prefix_hashes
        model = fields.get("model")
        record.model = model if isinstance(model, str) else None
        keep_text = keep_text or self._checker is not None
        reply = api.reply(record, monotonic(), keep_text)
        self.worker_run.opened(reply)
        try:
            self._exchange(request, reply, planned_s, limits, reserved)
            if record.http_status == 400 and _asks_for_other_limit(request, record.error or ""):
                self._refuses_usual_limit.add(api.name)
                # The refusal was of our wording, so the record is opened again for a second try.
                record.outcome = Outcome.CANCELLED
                record.http_status = record.error = record.latency_ms = None
                reply = self.worker_run.open[record.request_id] = api.reply(record, monotonic(), keep_text)
                body = msgspec.json.encode(self._with_accepted_limit(api, fields))
                self._exchange(request._replace(body=body), reply, planned_s, limits, None)
        finally:
            self._recent_like(record).observe_end(record)
            if self._checker:
                self._checker.check(reply, api, fields, len(request.body))
            self.worker_run.finished(reply)
        return reply

    def _exchange(
        self,
        request: EncodedRequest,
        reply: HttpReply,
        planned_s: float,
        limits: CancelLimits,
        reserved: HttpConnection | None,
    ) -> None:
        api, body = request.api, request.body
        may_wait = limits.tokens == math.inf  # a user who cancels must see that token as it comes
        pacer = ReadPacer(reply, self._recent_like(reply.record), limits.awaits_end, may_wait)
        ids = f"X-Request-Id: {reply.record.request_id}\r\nContent-Length: {len(body)}\r\n\r\n"
        message = b"".join((self._head(api, bool(reply.record.streamed)), ids.encode(), body))
        connection = reserved if reserved and not reserved.socket.closed else None
        if connection is None and self.idle:
            connection, _ = self.idle.popitem()
        try:
            if connection:
                connection.exchange(message, reply, planned_s, limits, pacer)
            if not connection or connection.never_arrived:
                began_s = monotonic()
                connection = self._connect()
                reply.record.connect_ms = to_ms(monotonic() - began_s)
                connection.exchange(message, reply, planned_s, limits, pacer)
        except OSError as error:
            reply.close(monotonic(), Outcome.CONNECT_ERROR, describe_failure(error))
        finally:
            if reply.record.latency_ms is None:  # the user was killed
                reply.close(monotonic(), Outcome.CANCELLED, Cancellation.OPEN_AT_STOP)
                if connection:
                    connection.cut()


def _asks_for_other_limit(request: EncodedRequest, error: str) -> bool:
    """Some servers take only max_completion_tokens. Others name it when the limit is merely too large."""
    if len(request.api.limit_fields) < 2:
        return False
    usual, other = request.api.limit_fields
    is_named = usual in error or other in error
    sent_only_usual = usual in request.fields and other not in request.fields
    return sent_only_usual and is_named and not _NOT_ABOUT_THE_FIELD.search(error)
