"""LiteLLM's spend logs: the rows of its table, as JSON or CSV. Prompts and replies in them are left out."""

import functools
import hashlib
import re
from typing import Any

import msgspec

from telemetry.files.tables import NULLS, plain_name
from telemetry.files.times import TimeReader
from telemetry.importers.access_log import whole_number
from telemetry.importers.lines import Line, json_object
from telemetry.importers.log_format import LineParser, LogFile, LogFormat
from telemetry.importers.staging import CLIENT_CLOSED
from telemetry.privacy import MOST_CLIENT_CHARS, Pseudonyms
from telemetry.records import LogRole, Outcome, Request, ServerProtocol
from telemetry.wire.upstreams import address_in

_INFERENCE = re.compile(r"complet|embed|respons|messages|rerank|generat|pass_?through")
_NOT_INFERENCE = re.compile(r"^a?(get|delete|cancel|list|retrieve)_|image|video|count_tokens")
_FAILURES = {"Timeout": Outcome.TIMEOUT, "APIConnectionError": Outcome.CONNECT_ERROR}
_USED = {
    "requestid": "request_id", "starttime": "sent_at", "endtime": "latency_ms", "completionstarttime": "ttft_ms",
    "prompttokens": "prompt_tokens", "completiontokens": "output_tokens", "status": "outcome", "model": "model",
    "apibase": "backend", "apikey": "visitor", "sessionid": "session_id", "calltype": "kind", "metadata": "error",
    "cachehit": "backend", "enduser": "client",
}  # fmt: skip
_LEAST_STREAM_MS = 1  # a reply that ends sooner than this after its first token was not streamed


class _Failure(msgspec.Struct):
    error_code: str | int | None = None
    error_class: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _PromptDetails | None = None


class _Metadata(msgspec.Struct):
    status: str | None = None  # where older versions kept it
    user_api_key_alias: str | None = None
    error_information: _Failure | None = None
    usage_object: _Usage | None = None


def _is_header(names: list[str]) -> bool:
    return {"starttime", "endtime"} <= set(names) and bool({"calltype", "completionstarttime"} & set(names))


def _parse(line: Line, times: TimeReader, pseudonyms: Pseudonyms) -> Request | None:
    row: dict[str, Any] = {plain_name(key): value for key, value in line.fields.items()}

    def text(name: str) -> str:
        value = str(row.get(name)).strip()
        return "" if value.lower() in NULLS else value

    if (call := text("calltype").lower()) and (_NOT_INFERENCE.search(call) or not _INFERENCE.search(call)):
        return None
    sent_s, ended_s = times.read(text("starttime")), times.read(text("endtime"))
    if ended_s < sent_s:
        raise ValueError("endTime is before startTime")
    written = row.get("metadata")
    fields = written if isinstance(written, dict) else json_object(text("metadata"))
    metadata = msgspec.convert(fields, _Metadata, strict=False)
    details = metadata.usage_object and metadata.usage_object.prompt_tokens_details
    key = text("apikey") and pseudonyms.visitor(text("apikey"))  # a refused key may be there in full
    log_key = pseudonyms.log_key(
        hashlib.blake2b(f"{text('requestid')} {sent_s} {ended_s}".encode(), digest_size=8).hexdigest()
    )
    request = Request(
        request_id=text("requestid")[:200] or log_key,
        sent_at=sent_s,
        kind="request",
        outcome=Outcome.OK,
        session_id=text("sessionid")[:200] or None,
        visitor=pseudonyms.name((metadata.user_api_key_alias or key)[:MOST_CLIENT_CHARS]) or None,
        client=pseudonyms.client(text("enduser") or metadata.user_api_key_alias, text("apikey"), None),
        latency_ms=round((ended_s - sent_s) * 1000, 3),
        prompt_tokens=whole_number(text("prompttokens")) or None,
        cached_tokens=details.cached_tokens if details else None,
        backend=None if text("cachehit").lower() in ("true", "t") else address_in(text("apibase")),
        model=text("model")[:200] or None,
        log_key=log_key,
    )
    match (text("status") or metadata.status or "success").lower():
        case "success":
            first_s = times.read(text("completionstarttime")) if text("completionstarttime") else ended_s
            _add_reply(request, first_s, whole_number(text("completiontokens")), "complet" in call)
            # What a client had got before it left is billed as a success.
            if (left := metadata.error_information) and whole_number(str(left.error_code)) == CLIENT_CLOSED:
                _add_failure(request, left)
        case "failure":
            _add_failure(request, metadata.error_information or _Failure())
        case other:
            raise ValueError(f"the status '{other[:40]}' is neither success nor failure")
    return request


def _add_reply(request: Request, first_s: float, tokens: int | None, is_completion: bool) -> None:
    """For a reply that was not streamed, LiteLLM gives its end as its first token."""
    request.output_tokens = tokens
    first_ms = round((first_s - request.sent_at) * 1000, 3)
    rest_ms = (request.latency_ms or 0) - first_ms
    request.streamed = first_ms >= 0 and rest_ms >= _LEAST_STREAM_MS
    if request.streamed:
        request.ttft_ms = first_ms
        if tokens and tokens > 1:
            request.tpot_ms = rest_ms / (tokens - 1)
    if is_completion and tokens == 0 and request.prompt_tokens:
        request.outcome, request.error = Outcome.EMPTY, "no output tokens"


def _add_failure(request: Request, failure: _Failure) -> None:
    status = whole_number(str(failure.error_code))
    request.http_status = status if status and 100 <= status < 600 else None
    request.outcome = _FAILURES.get(failure.error_class or "", Outcome.HTTP_ERROR)
    if status == CLIENT_CLOSED:
        request.outcome = Outcome.CANCELLED
    request.error = (failure.error_class or "failure")[:200]  # its message may quote the prompt
    request.latency_ms = request.latency_ms or None  # older versions stamp a failure's start and end together


def _parser_for(line: Line, file: LogFile) -> LineParser | None:
    if not _is_header(names := list(map(plain_name, line.fields))):
        return None
    file.tally.used_columns = {key: _USED[name] for key in line.fields if (name := plain_name(key)) in _USED}
    file.tally.ignored_columns = [key for key in line.fields if key not in file.tally.used_columns]
    if not {"status", "metadata"} & set(names):
        file.warn("it has no status column, so every request counts as ok. Export that column too.")
    times = TimeReader(date_order=file.options.times.date_order)  # its table is in UTC, though it names no zone
    return functools.partial(_parse, times=times, pseudonyms=file.options.pseudonyms)


FORMAT = LogFormat(
    name="LiteLLM spend log",
    role=LogRole.PROXY_ACCESS,
    parser_for=_parser_for,
    protocol=ServerProtocol.OPENAI,
    is_header=_is_header,
)
