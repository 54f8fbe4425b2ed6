"""What `vllm bench serve --save-result --save-detailed` writes. Its requests are numbered as if each were a line."""

import functools
import re
from datetime import datetime
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

import msgspec

from telemetry.errors import BadInput
from telemetry.files.text import read_small
from telemetry.files.times import TimeReader
from telemetry.importers.lines import Line
from telemetry.importers.log_format import LineParser, LogFile, LogFormat
from telemetry.records import LogRole, Outcome, Request, ServerProtocol
from telemetry.units import to_ms

OPENING = re.compile(r'\s*\{\s*"date"\s*:\s*"\d{8}-\d{6}".*?"num_prompts"\s*:', re.DOTALL)
MAX_FILE_BYTES = 256 << 20
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e10)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
_STATUSES = {status.phrase: status.value for status in HTTPStatus if status >= 300}
_FAILURES = {"Timeout": Outcome.TIMEOUT, "Connect": Outcome.CONNECT_ERROR, "Payload": Outcome.TRUNCATED}


class _Result(msgspec.Struct):
    date: str  # when it ended, in the machine's own time
    duration: _Seconds
    model_id: str | None = None
    start_times: list[_Seconds] = []  # on a monotonic clock
    input_lens: list[_Count] = []
    output_lens: list[_Count] = []
    ttfts: list[_Seconds] = []
    itls: list[list[_Seconds]] = []
    errors: list[str] = []


class _Sent(msgspec.Struct):
    number: int
    date: str
    before_date_s: float  # how long before `date` it was sent
    model: str | None
    prompt_tokens: int
    output_tokens: int
    ttft_s: float
    gaps_s: list[float]
    error: str


def request_lines(path: Path) -> list[Line]:
    """With --append-result, a file has several results."""
    try:
        results = msgspec.json.Decoder(_Result).decode_lines(read_small(path, MAX_FILE_BYTES))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} cannot be read as a result of 'vllm bench serve': {error}. Save it again.") from None
    lines = []
    for result in results:
        columns = result.input_lens, result.output_lens, result.ttfts, result.itls, result.errors
        if not result.start_times or any(len(column) != len(result.start_times) for column in columns):
            raise BadInput(
                f"{path} is a result of 'vllm bench serve' that lacks each request's start. "
                "Run it with --save-result --save-detailed, on a vLLM that writes start_times."
            )
        ended_s = min(filter(None, result.start_times), default=0) + result.duration
        for number, (start_s, *own) in enumerate(zip(result.start_times, *columns, strict=True)):
            before_date_s = ended_s - start_s if start_s else result.duration
            sent = _Sent(number, result.date, before_date_s, result.model_id, *own)
            lines.append(Line("", {"sent": sent}))
    return lines


def _parse(line: Line, times: TimeReader) -> Request:
    sent: _Sent = line.fields["sent"]
    sent_s = times.local(datetime.strptime(sent.date, "%Y%m%d-%H%M%S")) - sent.before_date_s
    request = Request(f"{sent.date}-{sent.number}", sent_s, "request", Outcome.OK, prompt_tokens=sent.prompt_tokens)
    request.model = sent.model and sent.model[:200]
    if sent.ttft_s:
        request.ttft_ms, request.output_tokens = to_ms(sent.ttft_s), sent.output_tokens or None
    if error := sent.error.strip().rpartition("\n")[2][:200]:  # a traceback ends with what went wrong
        request.error, request.http_status = error, _STATUSES.get(error)
        named = (outcome for word, outcome in _FAILURES.items() if word in error.partition(":")[0])
        request.outcome = Outcome.HTTP_ERROR if request.http_status else next(named, Outcome.STREAM_ERROR)
    elif not sent.ttft_s:
        request.outcome, request.error = Outcome.EMPTY, "the reply held no output"
    else:
        request.latency_ms = to_ms(sent.ttft_s + sum(sent.gaps_s))
        if sent.gaps_s and sent.output_tokens > 1:
            request.max_gap_ms = to_ms(max(sent.gaps_s))
            request.tpot_ms = to_ms(sum(sent.gaps_s) / (sent.output_tokens - 1))
    return request


def _parser_for(_: Line, file: LogFile) -> LineParser:
    return functools.partial(_parse, times=file.options.times)


FORMAT = LogFormat(
    name="vllm bench serve", role=LogRole.REQUEST_TABLE, parser_for=_parser_for, protocol=ServerProtocol.OPENAI
)
