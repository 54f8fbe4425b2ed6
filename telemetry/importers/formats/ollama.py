"""Ollama's log: a line for each request, with no tokens, among the server's own messages."""

import contextlib
import functools
import re
from datetime import datetime

from telemetry.files.times import TimeReader
from telemetry.importers.access_log import AccessEntry, AccessLogParser, go_duration_s
from telemetry.importers.lines import Line
from telemetry.importers.log_format import LineParser, LogFile, LogFormat
from telemetry.importers.server_log import quoted_error
from telemetry.records import Event, EventCode, LogRole, ServerProtocol

_PROGRAM = "Ollama"
_REQUEST = re.compile(
    r"\[GIN\] (?P<ended>\S++ - \S++) \| *(?P<status>\d{3}) *\| *(?P<duration>\S++) *\| *(?P<client>\S*+) *\| *"
    r'(?P<method>[A-Z]++) +"?(?P<path>[^"\s]*+)'
)
_MESSAGE = re.compile(r'time=(\S++) level=[A-Z]++ source=\w++\.go:\d++ msg=(?:"([^"]*+)"|(\S++))(.*)')
_ERROR = re.compile(r' error="?([^"]*)')
_CUT = re.compile(r" prompt=(\d+).* new=(\d+)")
_RUNNERS = re.compile(r" count=(\d{1,4})")
_SIGNS = {
    EventCode.SERVER_STARTING: ("server config",),
    EventCode.SERVER_READY: ("Listening on ",),
    EventCode.MODEL_LOADED: ("llama runner started in ", "llama-server started in "),
    EventCode.MODEL_UNLOADED: ("runner terminated and removed from list", "runner released"),  # with OLLAMA_DEBUG
    EventCode.PROMPT_CUT: ("truncating input prompt",),
    EventCode.START_ERROR: ("error loading llama server", "Load failed"),
    EventCode.SERVER_DIED: ("llama runner terminated", "llama runner process no longer running"),
}
_REPEAT_WITHIN_S = 1  # two messages of one kind this close together tell of one event


def _read_entry(times: TimeReader, line: Line) -> AccessEntry:
    if not (found := _REQUEST.match(line.text)):
        raise ValueError("the line is not one of Ollama's requests")
    ended_s = line.local_s(datetime.fromisoformat(found["ended"].replace("/", "-").replace(" - ", " ")), times)
    if line.has_exact_stamp and 0 <= line.stamped_s(times) - ended_s < 1:  # its own time is only to the second
        ended_s = line.stamped_s(times)
    duration_s = go_duration_s(found["duration"])
    return AccessEntry(
        ended_s=ended_s,
        status=int(found["status"]),
        method=found["method"],
        path=found["path"],
        duration_s=duration_s,
        client_address=found["client"],
        exact_times=f"{duration_s:.9f}",
    )


def _requests_parser(line: Line, file: LogFile) -> LineParser | None:
    if not _REQUEST.match(line.text):
        return None
    for message in filter(None, (_MESSAGE.match(one.text) for one in file.opening)):
        _learn_zone(message[1], file)
    return AccessLogParser(_PROGRAM, functools.partial(_read_entry, file.options.times), file)


def _learn_zone(written: str, file: LogFile) -> None:
    """Its messages' times have an offset, and its requests' have none."""
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(written)
        if not file.options.zone_given and (offset := moment.utcoffset()) is not None:
            file.options.times.learn_zone(moment.timestamp(), offset)


class _MessagesParser:
    def __init__(self, file: LogFile) -> None:
        self._file = file
        # Each by the server's name
        self._last: dict[str, Event] = {}
        self._runners: dict[str, int] = {}
        self._are_down: set[str] = set()

    def __call__(self, line: Line) -> Event | None:
        if not (found := _MESSAGE.match(line.text)):
            raise ValueError("the line is not one of Ollama's messages")
        _learn_zone(found[1], self._file)
        name, message, rest = self._file.origin_of(line), found[2] or found[3] or "", found[4]
        event = Event(self._file.options.times.read(found[1]), _PROGRAM, "", message[:200], name)
        if message == "loaded runners" and (count := _RUNNERS.match(rest)):
            return self._inferred_unload(event, name, int(count[1]))
        event.code = next((code for code, openings in _SIGNS.items() if message.startswith(openings)), "")
        return self._worded(event, name, rest) if event.code else None

    def _inferred_unload(self, event: Event, name: str, runners: int) -> Event | None:
        """Only its debug log tells of an unload. Otherwise the next load finds fewer models in memory."""
        expected = self._runners.get(name, 0) + 1  # with the one that was just loaded
        gone = expected - runners
        self._runners[name] = runners
        event.code, event.text = EventCode.MODEL_UNLOADED, f"{gone} of its models had been unloaded before this load"
        return event if gone > 0 else None

    def _worded(self, event: Event, name: str, rest: str) -> Event | None:
        """Only known words are kept. Its settings may hold a proxy's password."""
        last = self._last.get(name)
        self._last[name] = event
        if event.code == EventCode.PROMPT_CUT:
            cut = _CUT.search(rest)
            event.text = f"it cut a prompt of {cut[1]} tokens to {cut[2]}" if cut else "it cut a prompt"
            return event
        if last and last.code == event.code and event.ts - last.ts < _REPEAT_WITHIN_S:
            return None
        if event.code in (EventCode.START_ERROR, EventCode.SERVER_DIED) and (error := _ERROR.search(rest)):
            event.text = quoted_error(f"{event.text}: {error[1]}")
        if event.code == EventCode.SERVER_DIED:
            self._are_down.add(name)
        elif event.code == EventCode.MODEL_LOADED and name in self._are_down:
            self._are_down.remove(name)
            event.code = EventCode.SERVER_READY
        elif event.code == EventCode.MODEL_UNLOADED:
            self._runners[name] = max(0, self._runners.get(name, 0) - 1)
        elif event.code == EventCode.SERVER_STARTING:
            self._runners[name] = 0
        return event


def _messages_parser(line: Line, file: LogFile) -> LineParser | None:
    return _MessagesParser(file) if _MESSAGE.match(line.text) else None


REQUESTS_FORMAT = LogFormat(
    name="Ollama requests",
    role=LogRole.PROXY_ACCESS,
    parser_for=_requests_parser,
    protocol=ServerProtocol.OPENAI,
    is_chatty=True,
)
MESSAGES_FORMAT = LogFormat(
    name="Ollama log", role=LogRole.SERVER, parser_for=_messages_parser, protocol=ServerProtocol.OPENAI, is_chatty=True
)
