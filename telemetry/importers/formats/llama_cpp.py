"""llama-server's own log. It shows which slots are busy but not the queue, and it has no times but its envelope's."""

import re

from telemetry.errors import UnreadableFile
from telemetry.files.times import TimeReader
from telemetry.importers.lines import Line
from telemetry.importers.server_log import Message, Replica, Server
from telemetry.records import EventCode, Sample

_CHILD = r"(\[ *\d+\] )?"  # a router passes each model's lines on under that one's port
_PREFIX = re.compile(
    rf"{_CHILD}(?:\d+\.\d\d\.\d{{3}}\.\d{{3}} [DIWE] |(?=(?:srv|slot) +\w*: |main: (?:load|model|server)))"
)
_SLOT = re.compile(
    rf"{_CHILD}slot +(launch_slot_|release): id +(\d+) \| task +-?\d+ \| (?:processing task|stop processing)"
)
_SOURCE = rf"{_CHILD}(?:srv +[\w()]*: |main: )(?:main: )?"
_EXIT = r"srv +[\w()]*: .{0,20}cleaning up before exit"
_SIGNS = {
    EventCode.SERVER_STARTING: re.compile(rf"{_SOURCE}loading model"),
    EventCode.SERVER_READY: re.compile(rf"{_SOURCE}(model loaded|server is listening)"),
    EventCode.SERVER_STOPPING: re.compile(_EXIT),
    EventCode.MODEL_UNLOADED: re.compile(_CHILD + _EXIT),
    EventCode.KV_FULL: re.compile(rf"{_SOURCE}failed to find free space in the KV cache"),
    EventCode.SERVER_ERROR: re.compile(
        rf"{_CHILD}srv +send_error: task id = \d+, error: Context size has been exceeded"
    ),
    EventCode.SERVER_DIED: re.compile(
        rf"{_CHILD}\S*\s?(GGML_ASSERT|CUDA error)|terminate called|Segmentation fault"
        rf"|{_SOURCE}failed to load model|.{{0,20}}exiting due to \w+ loading error"
    ),
}
_START_ERROR = re.compile(rf"{_CHILD}\w+: (error loading model|failed to (open|allocate|initialize)).*")


def _message(prefix: re.Match[str], line: Line, times: TimeReader) -> Message:
    if not line.stamp:
        raise UnreadableFile("llama.cpp writes no dates. Take its log from 'docker logs -t' or from journalctl")
    return Message((prefix[1] or "") + line.text[prefix.end() :], line.stamped_s(times))


def _read(message: Message, replica: Replica) -> Sample | None:
    if not (found := _SLOT.match(message.text)):
        return None
    child, action, slot_id = found.groups()
    slot = f"{child}{slot_id}"
    if action == "release":
        replica.busy_slots.discard(slot)
    else:
        replica.busy_slots.add(slot)
    return Sample(message.at_s, replica.name, running=len(replica.busy_slots))


FORMAT = Server(
    program="llama.cpp", prefix=_PREFIX, message=_message, signs=_SIGNS, read=_read, start_error=_START_ERROR
).log_format()
