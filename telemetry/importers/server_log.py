"""What every model server's log shares. A format says what its lines look like, and this makes the records.

Only the words that a format knows are kept, since a log may also hold prompts and keys.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from telemetry.files.times import TimeReader
from telemetry.importers.lines import Line
from telemetry.importers.log_format import LineParser, LogFile, LogFormat
from telemetry.records import Event, EventCode, LogRole, Sample, ServerProtocol

READING_EVERY_S = 10  # vLLM's pace. A server that is idle logs none
_UVICORN = re.compile(r"(?:\([^)]*+\) )?(?:INFO|WARNING|ERROR): +")
_SERVER_ERROR = re.compile(r'\S++ - "(POST /[\w/.-]*+)[^"]*+" (5\d\d)')
_FAILED_HEALTH = re.compile(r'\S++ - "(GET /health\w*+) [^"]*+" (5\d\d)')
_UVICORN_SIGNS = {
    EventCode.SERVER_READY: re.compile(r"Application startup complete"),
    EventCode.SERVER_STOPPING: re.compile(r"Shutting down$"),
}
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception): .+")
_PROCESS = re.compile(r"(?:\([^)]*+\) |\[ *\d+\] )*")
# An error may quote the server's arguments, and its keys among them.
_MAY_BE_SECRET = re.compile(
    r"\s*\[type=.*|(?i:(key|token|secret|password)\b['\"]?\s*[=:].*)|\b(hf_|sk-)[\w-]+|//[^/\s]*@"
)
_MOST_ERROR_CHARS = 300
_STATES = (EventCode.SERVER_STARTING, EventCode.SERVER_READY, EventCode.SERVER_STOPPING, EventCode.SERVER_DIED)
_ENDS = (EventCode.SERVER_STOPPING, EventCode.SERVER_DIED)
_SAME_START_WITHIN_S = 10  # one start logs several lines that each say that it is starting
_TIE_BREAK_S = 1e-5  # two readings of a replica at one time would be stored as one


def quoted_error(said: str) -> str:
    return _MAY_BE_SECRET.sub("…", said)[:_MOST_ERROR_CHARS]


class Message(NamedTuple):
    text: str
    at_s: float
    engine: int = 0  # of several behind one server


@dataclass
class Replica:
    """What a log has said of one replica so far."""

    name: str
    last_s: float = 0
    state: Event | None = None
    last_kept: dict[int, Sample] = field(default_factory=dict)  # by engine
    is_starting: bool = False  # it has served nothing since, so its errors hold no prompt
    has_start_error: bool = False  # an error of this start has been kept already
    # Running totals of speculative decoding
    draft_tokens: int = 0
    accepted_tokens: int = 0
    busy_slots: set[str] = field(default_factory=set)


@dataclass(frozen=True, kw_only=True)
class Server:
    program: str
    prefix: re.Pattern[str]  # of each line from its own logger
    own_line: re.Pattern[str] | None = None  # what a file is known by, if the prefix is not enough
    message: Callable[[re.Match[str], Line, TimeReader], Message]
    signs: Mapping[EventCode, re.Pattern[str]]  # each matches from the start of a message
    read: Callable[[Message, Replica], Sample | None]
    start_error: re.Pattern[str] = _EXCEPTION
    as_text: Callable[[Line], Line] = lambda line: line  # for one that can log in JSON too

    def log_format(self) -> LogFormat:
        def parser_for(line: Line, file: LogFile) -> LineParser | None:
            is_own = (self.own_line or self.prefix).match(self.as_text(line).text)
            return _ServerLogParser(self, file) if is_own else None

        return LogFormat(
            name=f"{self.program} log",
            role=LogRole.SERVER,
            parser_for=parser_for,
            protocol=ServerProtocol.OPENAI,
            is_chatty=True,
        )


class _ServerLogParser:
    def __init__(self, server: Server, file: LogFile) -> None:
        self._server, self._file = server, file
        self._replicas: dict[str, Replica] = {}

    def __call__(self, line: Line) -> Sample | Event | None:
        line = self._server.as_text(line)
        name, times, signs = self._file.origin_of(line), self._file.options.times, self._server.signs
        if found := self._server.prefix.match(line.text):
            replica = self._replicas.setdefault(name, Replica(name))
            message = self._server.message(found, line, times)
        elif name in self._replicas and line.program not in ("systemd", "kernel"):
            replica, uvicorn = self._replicas[name], _UVICORN.match(line.text)
            at_s = line.stamped_s(times) if line.stamp else replica.last_s
            message = Message(line.text[uvicorn.end() :] if uvicorn else _PROCESS.sub("", line.text, 1), at_s)
            # Outside its logger only uvicorn speaks, or a crash.
            signs = (
                _UVICORN_SIGNS if uvicorn else {code: signs[code] for code in signs if code is EventCode.SERVER_DIED}
            )
            has_sign = any(sign.match(message.text) for sign in signs.values())
            if not (uvicorn or has_sign or self._start_error(replica, message, line)):
                raise ValueError(f"the line is not from {self._server.program}")
        elif _UVICORN.match(line.text):
            return None  # the line is from another program that uses uvicorn
        else:
            raise ValueError(f"the line is not from {self._server.program}")
        replica.last_s = message.at_s
        if sample := self._server.read(message, replica):
            replica.is_starting = False
            return sample if sample.draft_tokens_total else self._once_a_second(sample, message, replica)
        if error := self._start_error(replica, message, line):
            replica.has_start_error = True
            return Event(message.at_s + _TIE_BREAK_S, self._server.program, EventCode.START_ERROR, error, name)
        if failed := _SERVER_ERROR.match(message.text):
            return Event(message.at_s, self._server.program, EventCode.SERVER_ERROR, " ".join(failed.groups()), name)
        if failed := _FAILED_HEALTH.match(message.text):
            return Event(message.at_s, self._server.program, EventCode.ENGINE_SILENT, " ".join(failed.groups()), name)
        for code, sign in signs.items():
            if said := sign.match(message.text):
                event = Event(message.at_s, self._server.program, code, said[0], name)
                return self._change_state(replica, event) if code in _STATES else event
        return None

    def _start_error(self, replica: Replica, message: Message, line: Line) -> str | None:
        """The message, if it is the first error of a start. The later ones only repeat that error."""
        said = replica.is_starting and not replica.has_start_error and self._server.start_error.match(message.text)
        return quoted_error(said[0]) if said and "WARNING" not in line.text else None

    def _once_a_second(self, sample: Sample, message: Message, replica: Replica) -> Sample | None:
        """A second reading in one second is kept only if it is busier, so that the peak is not lost."""
        last = replica.last_kept.get(message.engine)
        if last and int(last.ts) == int(sample.ts):
            if (sample.running or 0) <= (last.running or 0):
                return None
            sample.ts = max(sample.ts, last.ts + _TIE_BREAK_S)
        replica.last_kept[message.engine] = sample
        if message.engine:
            sample.replica += f" engine {message.engine}"
        sample.interval_s = READING_EVERY_S
        return sample

    def _change_state(self, replica: Replica, event: Event) -> Event | None:
        """Returns the event unless it repeats the replica's state.

        Only the first sign of an end counts. A crash takes many lines and is followed by a shutdown, and a clean
        shutdown is followed by lines about dead workers.
        """
        if last := replica.state:
            is_new_start = event.code == EventCode.SERVER_STARTING and (
                replica.has_start_error or event.ts - last.ts > _SAME_START_WITHIN_S
            )
            if (event.code == last.code and not is_new_start) or (event.code in _ENDS and last.code in _ENDS):
                return None
        replica.state = event
        if event.code != EventCode.SERVER_DIED:
            replica.is_starting = event.code == EventCode.SERVER_STARTING
            replica.has_start_error = False
        replica.busy_slots.clear()
        return event
