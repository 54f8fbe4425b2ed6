"""AIPerf's export of each request, `profile_export.jsonl`. Its warm-up is passed over."""

import functools
from typing import Any

import msgspec

from telemetry.files.times import TimeReader
from telemetry.importers.lines import Line
from telemetry.importers.log_format import LineParser, LogFile, LogFormat
from telemetry.importers.staging import LARGEST_VALUE
from telemetry.records import Cancellation, LogRole, Outcome, Request, ServerProtocol

_MS_IN = {"ns": 1e-6, "us": 1e-3, "ms": 1, "s": 1e3, "sec": 1e3}
_FAILURES = {
    "Timeout": Outcome.TIMEOUT,
    "Connect": Outcome.CONNECT_ERROR,
    "Payload": Outcome.TRUNCATED,
    "InvalidInferenceResult": Outcome.EMPTY,
}
# These happen after the server has answered 200, so any code that they have is AIPerf's own.
_UNDER_A_200 = ("SSEResponseError", "InvalidInferenceResultError")


class _Metadata(msgspec.Struct):
    request_start_ns: int
    request_end_ns: int | None = None
    x_request_id: str | None = None
    x_correlation_id: str | None = None
    benchmark_phase: str = "profiling"
    was_cancelled: bool = False


class _Metric(msgspec.Struct):
    value: Any
    unit: str = ""


class _Error(msgspec.Struct):
    code: int | None = None
    type: str | None = None
    message: str | None = None


class _Exported(msgspec.Struct):
    metadata: _Metadata
    metrics: dict[str, _Metric]
    error: _Error | None = None

    def amount(self, name: str, scales: dict[str, float] | None = None) -> float | None:
        if (metric := self.metrics.get(name)) is None or metric.value is None:
            return None
        if not isinstance(metric.value, int | float) or not 0 <= metric.value < LARGEST_VALUE * 1e6:
            raise ValueError(f"{name} is not a number of zero or more")
        if scales and metric.unit not in scales:
            raise ValueError(f"{name} is in '{metric.unit[:20]}', which is not a unit of time")
        return metric.value * scales[metric.unit] if scales else metric.value

    def count(self, name: str) -> int | None:
        amount = self.amount(name)
        return None if amount is None else round(amount)


def _parse(line: Line, times: TimeReader) -> Request | None:
    exported = msgspec.convert(line.fields, _Exported, strict=False)
    metadata, error = exported.metadata, exported.error
    if metadata.benchmark_phase == "warmup":
        return None
    latency_ms = exported.amount("request_latency", _MS_IN)
    if latency_ms is None and metadata.request_end_ns:
        latency_ms = max(0, metadata.request_end_ns - metadata.request_start_ns) / 1e6
    if latency_ms and latency_ms > LARGEST_VALUE:
        raise ValueError("request_latency is out of range")
    request = Request(
        request_id=metadata.x_request_id or str(metadata.request_start_ns),
        sent_at=times.read(str(metadata.request_start_ns)),
        kind="request",
        outcome=Outcome.OK,
        session_id=metadata.x_correlation_id,
        ttft_ms=exported.amount("time_to_first_token", _MS_IN),
        latency_ms=latency_ms,
        tpot_ms=exported.amount("inter_token_latency", _MS_IN),
        prompt_tokens=exported.count("input_sequence_length"),
        output_tokens=exported.count("output_sequence_length"),
        cached_tokens=exported.count("usage_prompt_cache_read_tokens"),
    )
    if metadata.was_cancelled:  # by AIPerf's own schedule, not by a user who gave up
        request.outcome, request.error = Outcome.CANCELLED, Cancellation.OPEN_AT_STOP
    elif error:
        is_a_status = error.code and 100 <= error.code < 600 and error.type not in _UNDER_A_200
        request.http_status = error.code if is_a_status else None
        named = (outcome for word, outcome in _FAILURES.items() if word in (error.type or ""))
        request.outcome = Outcome.HTTP_ERROR if request.http_status else next(named, Outcome.STREAM_ERROR)
        request.error = ": ".join(filter(None, (error.type, error.message)))[:200]
    return request


def _parser_for(line: Line, file: LogFile) -> LineParser | None:
    is_own = isinstance(metadata := line.fields.get("metadata"), dict) and "request_start_ns" in metadata
    return functools.partial(_parse, times=file.options.times) if is_own else None


FORMAT = LogFormat(
    name="AIPerf export", role=LogRole.REQUEST_TABLE, parser_for=_parser_for, protocol=ServerProtocol.OPENAI
)
