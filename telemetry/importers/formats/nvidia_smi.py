"""CSV from `nvidia-smi --query-gpu` and `--query-compute-apps`. What a GPU does not report is unknown, never zero."""

import functools
import re
from collections.abc import Iterable

from telemetry.errors import UnreadableFile
from telemetry.files.tables import plain_name
from telemetry.importers.lines import Line
from telemetry.importers.log_format import LineParser, LogFile, LogFormat
from telemetry.records import THROTTLE_NAMES, GpuProcess, GpuSample, LogRole
from telemetry.scrape.gpu_meter import GpuMeter

# Each field of ours, the columns that can fill it in the order that they are preferred, and the scale to our unit.
_AMOUNTS = {
    "clock_mhz": (("clockscurrentsm", "clockssm", "clockscurrentgraphics", "clocksgr"), 1.0),
    "power_w": (("powerdraw", "powerdrawaverage", "powerdrawinstant"), 1.0),
    "temperature_c": (("temperaturegpu",), 1.0),
    "busy_share": (("utilizationgpu",), 0.01),
    "memory_used_bytes": (("memoryused",), 2.0**20),
    "memory_total_bytes": (("memorytotal",), 2.0**20),
}
_PROCESS_MEMORY = ("usedgpumemory", "usedmemory")
_NAMES = ("name", "gpuname")
_IDS = ("uuid", "gpuuuid", "pcibusid", "gpubusid")
_REASONS = "clockseventreasons"
_FLAGS = {f"{_REASONS}{plain_name(name)}": flag for name, flag in THROTTLE_NAMES.items()}
_USED = {"timestamp", "index", "pid", "processname", f"{_REASONS}active", *_NAMES, *_IDS, *_FLAGS, *_PROCESS_MEMORY}
_USED |= {name for names, _ in _AMOUNTS.values() for name in names}
_NUMBER = re.compile(r"(\d{1,9}(?:[.,]\d+)?) ?(?:%|W|MHz|MiB|C)?")
_ONE_ROUND_S = 0.05  # rows closer together than this are different GPUs in one poll
_Row = dict[str, str]


@functools.lru_cache(maxsize=256)
def _column(written: str) -> str:
    """A column's plain name without its unit, in the spelling of newer drivers."""
    name = re.sub(r"(mhz|mib|(?<=draw)w|(?<=average)w|(?<=instant)w)$", "", plain_name(written))
    return name.replace("throttlereasons", "eventreasons")


def _first(row: _Row, names: Iterable[str]) -> str:
    """The first of these cells that has a value, which [N/A], [Not Supported] and the like are not."""
    for name in names:
        cell = row.get(name, "")
        if cell and not cell.startswith("[") and cell.upper() not in ("N/A", "ERR!"):
            return cell
    return ""


def _amount(row: _Row, names: tuple[str, ...], scale: float) -> float | None:
    if not (cell := _first(row, names)):
        return None
    if not (found := _NUMBER.fullmatch(cell)):
        raise ValueError(f"'{cell[:40]}' is not a number")
    return round(float(found[1].replace(",", ".")) * scale, 6)


def _throttle_reasons(row: _Row) -> int | None:
    if mask := _first(row, [f"{_REASONS}active"]):
        return int(mask, 16) & 0xFFFFFFFF
    flags = {flag: cell.lower() == "active" for name, flag in _FLAGS.items() if (cell := _first(row, [name]))}
    return sum(flag for flag, is_set in flags.items() if is_set) if flags else None


class _Parser:
    def __init__(self, file: LogFile) -> None:
        self._file, self._meter = file, GpuMeter()
        self._indexes: dict[str, int] = {}
        self._last_s, self._last_index = 0.0, 0

    def __call__(self, line: Line) -> GpuSample | GpuProcess:
        row = {_column(key): str(value) for key, value in line.fields.items()}
        if "timestamp" not in row:
            raise UnreadableFile("it has no times. Put timestamp among the fields that nvidia-smi is asked for")
        stamp, host = row["timestamp"], self._file.host
        at_s = self._file.options.times.read(stamp.replace("/", "-") if stamp[4:5] == "/" else stamp)  # ISO is quicker
        if "pid" in row:
            name = _first(row, ("processname", "name"))[:200] or None
            return GpuProcess(at_s, host, int(row["pid"][:10]), name, None, _amount(row, _PROCESS_MEMORY, 2.0**20))
        sample = GpuSample(at_s, host, self._index(row, at_s), _first(row, _NAMES)[:200] or None)
        sample.throttle_reasons = _throttle_reasons(row)
        for ours, (names, scale) in _AMOUNTS.items():
            setattr(sample, ours, _amount(row, names, scale))
        return self._meter.measure(sample)

    def _index(self, row: _Row, at_s: float) -> int:
        """Where no column tells GPUs apart, the rows of one round come together and in order."""
        if index := row.get("index"):
            return int(index[:4])
        if identity := _first(row, _IDS):
            return self._indexes.setdefault(identity, len(self._indexes))
        self._last_index = self._last_index + 1 if abs(at_s - self._last_s) < _ONE_ROUND_S else 0
        self._last_s = at_s
        return self._last_index


def _is_header(names: list[str]) -> bool:
    columns = set(map(_column, names))
    is_of_gpus = any(name in columns for names, _ in _AMOUNTS.values() for name in names)
    return is_of_gpus or ("pid" in columns and bool(columns & {"processname", *_PROCESS_MEMORY}))


def _parser_for(line: Line, file: LogFile) -> LineParser | None:
    if line.text or not _is_header(list(line.fields)):
        return None
    file.tally.used_columns = {key: key for key in line.fields if _column(key) in _USED}
    file.tally.ignored_columns = [key for key in line.fields if _column(key) not in _USED]
    return _Parser(file)


FORMAT = LogFormat(name="nvidia-smi log", role=LogRole.GPU, parser_for=_parser_for, is_header=_is_header)
