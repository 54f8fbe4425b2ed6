"""vLLM's own log. Its times have no year and no zone, so an envelope's are taken where there are any."""

import re

from telemetry.files.times import TimeReader
from telemetry.importers.lines import Line
from telemetry.importers.server_log import Message, Replica, Server
from telemetry.records import EventCode, Sample
from telemetry.signals import LOGGED_TOKENS_PER_S

_PREFIX = re.compile(
    r"(?:\([^)]*+\) )*(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) (\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?) \[?[\w/.-]+:\d+\] ?"
    r"(?:Engine (\d{1,4}): |\d+ Engines Aggregated: )?"
)
_READING = re.compile(
    r"Avg prompt throughput: ([\d.]+) (?:tokens/s, Avg generation throughput: ([\d.]+) )?"
    r".*?Running: (\d+) reqs, .*?(?:Waiting|Pending): (\d+) reqs, .*?KV cache usage: ([\d.]+)%"
)
_DRAFTS = re.compile(r"SpecDecoding metrics: .*?Accepted: (\d{1,9}) tokens, Drafted: (\d{1,9}) tokens")
_AFTER_ITS_READING_S = 0.001  # the drafts' line has the same time as the reading before it, and needs its own
_SIGNS = {
    EventCode.SERVER_STARTING: re.compile(r"vLLM (API )?server version|non-default args"),
    EventCode.SERVER_STOPPING: re.compile(
        r"Shutting down FastAPI|Shutdown initiated|\[shutdown\] API server: shutdown triggered"
    ),
    EventCode.ENGINE_SILENT: re.compile(r"No available shared memory broadcast block found in \d+ seconds"),
    EventCode.KV_FULL: re.compile(r"Sequence group \S+ is preempted by \S+ mode because there is not enough KV cache"),
    EventCode.SERVER_DIED: re.compile(
        r"[\w.]*EngineDeadError|EngineCore (encountered a fatal error|failed to start|hit an exception)"
        r"|(Engine core proc|Worker proc) \S+ died unexpectedly|Engine background task failed"
        r"|(MQ|Async)LLMEngine is already dead|Fatal Python error"
    ),
}


def _as_text(line: Line) -> Line:
    """Its JSON formatter writes the fields of Python's log records."""
    fields = line.fields
    name, message = str(fields.get("name") or fields.get("logger")), fields.get("message")
    if not (isinstance(message, str) and name.startswith(("vllm", "uvicorn"))):
        return line
    prefix = "INFO: " if name.startswith("uvicorn") else f"{fields.get('levelname', 'INFO')} 01-01 00:00:00 [vllm:0] "
    stamp = line.stamp or str(fields.get("timestamp") or fields.get("asctime") or "no time")
    return Line(prefix + message.partition("\n")[0], {}, stamp, line.host, line.program)


def _message(prefix: re.Match[str], line: Line, times: TimeReader) -> Message:
    at_s = line.stamped_s(times) if line.stamp else times.read_yearless(prefix[1])
    return Message(line.text[prefix.end() :], at_s, int(prefix[2] or 0))


def _read(message: Message, replica: Replica) -> Sample | None:
    if drafts := _DRAFTS.match(message.text[:1000]):
        replica.accepted_tokens += int(drafts[1])
        replica.draft_tokens += int(drafts[2])
        if not replica.draft_tokens:
            return None
        at_s = message.at_s + _AFTER_ITS_READING_S * (1 + message.engine)
        return Sample(
            at_s, replica.name, draft_tokens_total=replica.draft_tokens, accepted_tokens_total=replica.accepted_tokens
        )
    if not (found := _READING.match(message.text[:1000])):
        return None
    running, waiting, kv_percent = map(float, found.groups()[2:])
    sample = Sample(message.at_s, replica.name, running=running, waiting=waiting, kv_used_share=kv_percent / 100)
    if found[2]:
        LOGGED_TOKENS_PER_S.write(sample, float(found[1]) + float(found[2]))
    return sample


FORMAT = Server(
    program="vLLM", prefix=_PREFIX, message=_message, signs=_SIGNS, read=_read, as_text=_as_text
).log_format()
