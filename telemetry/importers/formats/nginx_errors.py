"""nginx's error log. The client's address and request are left out."""

import functools
import re
from datetime import datetime

from telemetry.files.times import TimeReader
from telemetry.importers.lines import Line
from telemetry.importers.log_format import LineParser, LogFile, LogFormat
from telemetry.importers.staging import MAX_PROXY_MESSAGE_CHARS
from telemetry.records import Event, EventCode, LogRole

_LINE = re.compile(r"(\d{4}/\d\d/\d\d \d\d:\d\d:\d\d) \[(\w+)\] \d+#\d+: (.*?)(?:, client: .*)?$")
# If nginx was passing on a chunk just then, it names that as its step.
_DIED_WHILE_SENDING = re.compile(
    r"(upstream (prematurely|timed out)|(recv|readv)\(\) failed).* while sending to client"
)
_MOST_LINE_CHARS = 4096
_CODES = {
    "no live upstreams": EventCode.NO_LIVE_UPSTREAMS,
    "limiting requests": EventCode.RATE_LIMITED,
    "limiting connections": EventCode.RATE_LIMITED,
    "temporarily disabled": EventCode.UPSTREAM_DISABLED,
    "while connecting to upstream": EventCode.UPSTREAM_REFUSED,
    "while reading response header from upstream": EventCode.UPSTREAM_FAILED,
    "while reading upstream": EventCode.STREAM_DIED,
}


def _parse(line: Line, times: TimeReader) -> Event | None:
    found = _LINE.match(line.text[:_MOST_LINE_CHARS])
    if found is None:
        raise ValueError("the line is not from nginx's error log")
    when, level, text = found.groups()
    if level in ("debug", "info") or (level == "notice" and "signal process started" not in text):
        return None
    code = next((code for words, code in _CODES.items() if words in text), EventCode.PROXY_MESSAGE)
    if code is EventCode.STREAM_DIED and level == "warn":  # "buffered to a temporary file while reading upstream"
        code = EventCode.PROXY_MESSAGE
    elif _DIED_WHILE_SENDING.search(text):
        code = EventCode.STREAM_DIED
    upstream = re.search(r'upstream: "\w+://([^/"]+)', line.text)
    at_s = line.local_s(datetime.fromisoformat(when.replace("/", "-")), times)
    return Event(at_s, "nginx", code, text[:MAX_PROXY_MESSAGE_CHARS], upstream and upstream[1])


def _parser_for(line: Line, file: LogFile) -> LineParser | None:
    return functools.partial(_parse, times=file.options.times) if _LINE.match(line.text[:_MOST_LINE_CHARS]) else None


FORMAT = LogFormat(name="nginx error log", role=LogRole.PROXY_ERRORS, parser_for=_parser_for)
