"""A host's journal: units starting and stopping, boots, and the kernel's OOM kills and GPU errors.

A service's own output is left to its own format, or passed over. It may hold prompts.
"""

import re

from telemetry.importers.envelopes import BOOT_MARK, BOOTED
from telemetry.importers.lines import Line
from telemetry.importers.log_format import LineParser, LogFile, LogFormat
from telemetry.importers.staging import MAX_EVENT_CHARS
from telemetry.records import Event, EventCode, LogRole

_UNIT_MESSAGES = {
    "Starting ": EventCode.UNIT_STARTING,
    "Started ": EventCode.UNIT_STARTED,
    "Finished ": EventCode.UNIT_STARTED,
    "Stopped ": EventCode.UNIT_STOPPED,
    "Main process exited": EventCode.UNIT_EXITED,
    "Failed to start": EventCode.UNIT_FAILED,
}
_JOBS = {
    ("start", "done"): EventCode.UNIT_STARTED,
    ("stop", "done"): EventCode.UNIT_STOPPED,
    ("start", "failed"): EventCode.UNIT_FAILED,
}
_UNIT = re.compile(r"(?:Start\w+ |Finished |Stopped |Failed to start )?([\w@:.\\-]+\.service)(?:: | - |\.+$)")
_JOB = re.compile(r"(?:Start\w+|Stopped|Failed to start) (.+?)\.+$")
_CLEAN_EXIT = re.compile(r"\S+: (Deactivated successfully|Succeeded)")
# For each program, what it says of the host.
_HOST_SIGNS = {
    "systemd": {
        EventCode.HOST_SHUTDOWN: re.compile(
            r"Reached target (reboot|poweroff|halt|System (Reboot|Power)|Reboot|Power)"
        ),
        EventCode.OOM_KILL: re.compile(
            r"\S+: (A process of this unit has been killed by the OOM killer|The kernel OOM killer killed .{0,40})"
        ),
    },
    "systemd-logind": {EventCode.HOST_SHUTDOWN: re.compile(r"System is (rebooting|powering down|halting)")},
    "systemd-shutdown": {EventCode.HOST_SHUTDOWN: re.compile(r"Syncing filesystems")},
    "systemd-journald": {EventCode.MEMORY_SHORT: re.compile(r"Under memory pressure")},
    "systemd-oomd": {EventCode.OOM_KILL: re.compile(r"Killed \S+ due to")},
    "earlyoom": {EventCode.OOM_KILL: re.compile(r'sending SIG\w+ to process \d+ uid \d+ "[^"]*"')},
    "kernel": {
        EventCode.OOM_KILL: re.compile(r"(Memory cgroup o|O)ut of memory: Kill(ed)? process \d+ \([^)]*\)"),
        EventCode.MEMORY_SHORT: re.compile(r"Out of memory \[NV_ERR_NO_MEMORY\]"),
        EventCode.GPU_XID: re.compile(r"NVRM: Xid \([^)]*\): \d+.{0,150}"),
    },
}


class _JournalParser:
    def __init__(self, file: LogFile) -> None:
        self._file = file
        # Each by host and unit. An exit with status 0 matters only if systemd goes on to restart the unit.
        self._clean_exits: dict[tuple[str, str], Line] = {}
        self._exited: set[tuple[str, str]] = set()
        self._restarting: dict[str, str] = {}  # by host
        self._described: dict[tuple[str, str], str] = {}  # a unit's name, by its host and description

    def __call__(self, line: Line) -> Event | None:
        if not _is_from_the_host(line):
            raise ValueError("the line is not from systemd or the kernel")
        if line.program == BOOT_MARK:
            code = EventCode.HOST_BOOTED if line.text == BOOTED else EventCode.HOST_LAST_SEEN
            return self._event(line, code, f"{self._host(line)}: {line.text}", self._host(line))
        for code, sign in _HOST_SIGNS[line.program].items():
            if said := sign.search(line.text[:MAX_EVENT_CHARS]):
                return self._event(line, code, said[0], self._host(line))
        return self._of_unit(line) if line.program == "systemd" else None

    def _of_unit(self, line: Line) -> Event | None:
        if not (unit := self._unit(line)):
            return None
        key, entry = (line.host, unit), line.journal
        code = _JOBS.get((str(entry.get("JOB_TYPE")), str(entry.get("JOB_RESULT"))))
        code = code or next((code for words, code in _UNIT_MESSAGES.items() if words in line.text), None)
        if _CLEAN_EXIT.match(line.text):
            self._clean_exits[key] = line
        elif "Scheduled restart job" in line.text:
            self._restarting[line.host] = unit
            if key not in self._exited:
                line, code = self._clean_exits.get(key, line), EventCode.UNIT_EXITED
        if code is EventCode.UNIT_EXITED:
            self._exited.add(key)
        elif code in (EventCode.UNIT_STARTING, EventCode.UNIT_STARTED):
            self._exited.discard(key)
            self._clean_exits.pop(key, None)
        return self._event(line, code, line.text, unit) if code else None

    def _unit(self, line: Line) -> str | None:
        if line.journal:
            unit = line.journal.get("UNIT") or line.journal.get("USER_UNIT")
            return unit if isinstance(unit, str) else None
        if named := _UNIT.match(line.text):
            self._restarting.pop(line.host, None)
            return named[1]
        # Before systemd 250 a job's line has only the unit's description. The line before a restart has its name.
        if (job := _JOB.match(line.text[:MAX_EVENT_CHARS])) and (unit := self._restarting.pop(line.host, None)):
            self._described.setdefault((line.host, job[1]), unit)
        return self._described.get((line.host, job[1])) if job else None

    def _host(self, line: Line) -> str:
        return line.host or self._file.host

    def _event(self, line: Line, code: EventCode, text: str, subject: str) -> Event:
        source = f"{'kernel' if line.program == 'kernel' else 'systemd'} {line.host}".strip()
        return Event(line.stamped_s(self._file.options.times), source, code, text[:MAX_EVENT_CHARS], subject)


def _is_from_the_host(line: Line) -> bool:
    return line.program == BOOT_MARK or line.program in _HOST_SIGNS


def _parser_for(line: Line, file: LogFile) -> LineParser | None:
    return _JournalParser(file) if _is_from_the_host(line) else None


FORMAT = LogFormat(name="systemd journal", role=LogRole.EVENTS, parser_for=_parser_for, is_chatty=True)
