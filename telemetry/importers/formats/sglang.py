"""SGLang's own log."""

import re
from datetime import datetime

from telemetry.files.times import TimeReader
from telemetry.importers.lines import Line
from telemetry.importers.server_log import Message, Replica, Server
from telemetry.records import EventCode, Sample

_TIME = r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d+)?)(?: DP(\d{1,4}))?(?: [A-Z_]+\d+)*\] "
_PREFIX = re.compile(rf"{_TIME}(?:INFO: +)?")
# Many programs open a line with a time in brackets, so it takes one of SGLang's own messages to tell.
_OWN_LINE = re.compile(
    rf"{_TIME}(server_args=|(Prefill|Decode) batch|The server is fired up|Scheduler hit an exception)"
)
_GAUGES = tuple(
    re.compile(pattern)
    for pattern in (r"#running-req: (\d+)", r"#queue-req: (\d+)", r"(?:token|mamba) usage: (\d+\.?\d*)")
)
_SIGNS = {
    EventCode.SERVER_STARTING: re.compile(r"server_args="),
    EventCode.SERVER_READY: re.compile(r"The server is fired up"),
    EventCode.SERVER_STOPPING: re.compile(r"SIGTERM received|Gracefully exiting|Shutting down$"),
    EventCode.ENGINE_SILENT: re.compile(r"Health check failed"),
    EventCode.KV_FULL: re.compile(r"KV cache pool is full|Decode out of memory happened"),
    EventCode.SERVER_DIED: re.compile(
        r"\w+ hit an exception|Received sigquit|SIGQUIT received|(Scheduler )?[Ww]atchdog timeout|Fatal Python error"
    ),
}


def _message(prefix: re.Match[str], line: Line, times: TimeReader) -> Message:
    at_s = line.local_s(datetime.fromisoformat(prefix[1]), times)
    return Message(line.text[prefix.end() :], at_s, int(prefix[2] or 0))


def _read(message: Message, replica: Replica) -> Sample | None:
    if not message.text.startswith(("Prefill batch", "Decode batch")):
        return None
    # A model with sliding windows has several pools, and the fullest is the one that runs out.
    running, waiting, used = (max(map(float, gauge.findall(message.text)), default=None) for gauge in _GAUGES)
    return Sample(message.at_s, replica.name, running=running, waiting=waiting, kv_used_share=used)


FORMAT = Server(
    program="SGLang", prefix=_PREFIX, own_line=_OWN_LINE, message=_message, signs=_SIGNS, read=_read
).log_format()
