"""One line of nginx's access log as a dict of nginx's own variable names.

It may be in the combined format, with what the stock `main` format, ingress-nginx or `name=value` pairs add to it; or
JSON; or in any `log_format`. A text format is compiled into one regular expression that names only what we use.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from telemetry.errors import BadInput
from telemetry.files.tables import plain_name
from telemetry.importers.lines import Line
from telemetry.sql import json_fields, named_groups, quote

Fields = dict[str, str]
UNNAMED = "rest"  # what is left of a line that no name could be found for
TIMES = {"msec", "time_local", "time_iso8601"}

_COMBINED = (
    '$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "$http_referer" "$http_user_agent"'
)
_OPENINGS = (_COMBINED, "$msec $request_method $status")
# Each variable that we use, and what else people call it. Where a line has several, the first here is taken.
_NAMES = {
    "msec": "",
    "time_local": "local_time",
    "time_iso8601": "time timestamp ts datetime time_iso iso_time date",
    "request": "request_line",
    "request_method": "method http_method verb req_method",
    "request_uri": "uri path request_path url request_url req_uri",
    "status": "status_code response_status http_status response_code resp_status",
    "request_time": "rt duration request_duration req_time response_time resp_time latency elapsed",
    "remote_addr": "client client_ip remote_ip remote_address client_addr ip",
    "http_x_forwarded_for": "x_forwarded_for x_forward_for forwarded_for xff",
    "http_x_request_id": "rid request_id req_id x_request_id",
    "http_user_agent": "user_agent",
    "upstream_addr": "ua upstream upstream_address upstream_server backend",
    "body_bytes_sent": "body_bytes response_size bytes size bytes_sent",
    "upstream_header_time": "uht",
    "request_length": "rl request_size",
}
_RANKED = {
    plain_name(name): (variable, rank)
    for variable, others in _NAMES.items()
    for rank, name in enumerate((variable, *others.split()))
}
_USED = {*_NAMES, "uri"}
_LIST = r"[^\s,]*+(?:(?:, | : )[^\s,=]++(?!=))*+"  # one value, or several if nginx retried
_PAIR = re.compile(rf'"[^"]*+"|\b(\w++)=(?:"([^"]*+)"|({_LIST}))')
_ADDRESS = r"\d{1,3}(?:\.\d{1,3}){3}|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*"
_MAIN_TAIL = re.compile(rf' "(?:-|(?P<http_x_forwarded_for>{_ADDRESS})(?:,[^"]*)?)"')
_INGRESS_TAIL = re.compile(
    rf" (?P<request_length>\d+) (?P<request_time>\d+\.\d+) \[[^\]]*+\] (?:\[[^\]]*+\] )?(?P<upstream_addr>{_LIST})"
    rf" {_LIST} {_LIST} {_LIST}(?: (?P<http_x_request_id>[^\s=]++)(?!=))?"
)
_LOCAL_TIME = re.compile(r"\d\d/\w{3}/\d{4}:")


@functools.lru_cache(maxsize=16)
def compile_format(log_format: str, open_ended: bool = False) -> re.Pattern[str]:
    if log_format.lstrip().startswith(("log_format", "'")):  # pasted from nginx.conf
        log_format = "".join(a or b for a, b in re.findall(r"""'([^']*)'|"((?:[^"\\]|\\.)*)\"""", log_format))
    pattern = _pattern(log_format.strip(), open_ended)
    if "<status>" not in pattern or not any(f"<{name}>" in pattern for name in TIMES):
        raise BadInput("--log-format needs $status, and one of $msec, $time_local or $time_iso8601.")
    return re.compile(pattern + (f"(?P<{UNNAMED}>.*)" if open_ended else ""))


def _pattern(log_format: str, open_ended: bool) -> str:
    parts, seen = re.split(r"\$\{?(\w+)\}?", log_format), set()
    pattern = re.escape(parts[0])
    for name, after in zip(parts[1::2], parts[2::2], strict=True):
        value = _value_pattern(name, after[:1], open_ended)
        is_captured = name in _USED and name not in seen
        pattern += f"(?P<{name}>{value})" if is_captured else f"(?:{value})"
        pattern += re.escape(after)
        seen.add(name)
    return pattern


def _value_pattern(name: str, next_char: str, open_ended: bool) -> str:
    """For a variable that `next_char` follows. Each is possessive, so that a hostile line cannot slow matching."""
    if name.startswith("upstream_") and (next_char in (" ", ",", ":") or (open_ended and not next_char)):
        return _LIST
    if name == "time_local" and next_char == " ":
        return r"\S++ \S++"
    if name == "request" and next_char == " ":
        return r"\S++ \S++ \S++"
    if next_char:
        return f"[^{re.escape(next_char)}]*+"
    return r"\S*+" if open_ended else ".*+"


@functools.lru_cache(maxsize=64)
def variables_of(keys: tuple[str, ...]) -> dict[str, str]:
    """Each key that is used, and the variable that it is taken for."""
    known = sorted((_RANKED[name], key) for key in keys if (name := plain_name(key)) in _RANKED)
    best_key = {variable: key for (variable, _), key in reversed(known)}  # the best rank is written last
    return {key: variable for variable, key in best_key.items()}


def reader_for(line: Line, log_format: str | None) -> Callable[[Line], Fields] | None:
    """A reader for lines like this one, if it is from an access log."""
    if fit := _fitting_format(line, log_format):
        layout = _layout(fit.rest)
        usual = compile_format(fit.log_format + layout, True) if layout else fit.pattern
        return functools.partial(_read_text, usual, fit.pattern)
    fields = _read_json(line) if line.fields else {}
    is_of_a_request = fields.keys() & {"request", "request_uri", "request_time"}
    return _read_json if fields.keys() & TIMES and is_of_a_request and fields.get("status", "").isdecimal() else None


def fields_sql(line: Line, log_format: str | None) -> tuple[str, Fields] | None:
    """For lines laid out just as this one is: a struct of their `text`, and SQL for each variable in it, as `f`."""
    if line.fields and not log_format:
        return _json_fields_sql(line)
    if not (fit := _fitting_format(line, log_format)):
        return None
    tail = _INGRESS_TAIL.match(fit.rest) or _MAIN_TAIL.match(fit.rest)
    pairs = _pattern(_layout(fit.rest[tail.end() :] if tail else fit.rest), True)
    whole = fit.pattern.pattern.removesuffix(f"(?P<{UNNAMED}>.*)") + (tail.re.pattern if tail else "") + pairs
    # A list of the replicas that were tried is rare, and is left to Python.
    whole = whole.replace(_LIST, r"[^\s,]*").replace("(?!=)", "")
    names = re.findall(r"\(\?P<(\w+)>", whole)
    if len(set(names)) < len(names):
        return None
    return named_groups("text", f"^{whole}$"), {name: f"f.{name}" for name in names}


def _json_fields_sql(line: Line) -> tuple[str, Fields] | None:
    keys = variables_of(tuple(line.fields))
    differ_only_in_case = len({key.lower() for key in keys}) < len(keys)  # which a DuckDB struct cannot tell apart
    if differ_only_in_case or any(isinstance(line.fields[key], dict | list) for key in keys):
        return None
    fields = {name: f"struct_extract(f, {quote(key)})" for key, name in keys.items()}
    if "time_local" in _read_json(line) and "time_local" not in fields:
        fields["time_local"] = fields.pop("time_iso8601")
    return json_fields("text", dict.fromkeys(keys, "VARCHAR")), fields


class _Fit(NamedTuple):
    log_format: str
    pattern: re.Pattern[str]
    rest: str  # what the line has after the format's end


def _fitting_format(line: Line, log_format: str | None) -> _Fit | None:
    """The user's format if the whole line fits it, or else the first of the usual openings that the line has."""
    for candidate in (log_format, *_OPENINGS) if log_format else _OPENINGS:
        pattern = compile_format(candidate, open_ended=candidate is not log_format)
        if (found := pattern.fullmatch(line.text)) and _is_likely(found.groupdict()):
            return _Fit(candidate, pattern, found.groupdict().get(UNNAMED) or "")
    return None


def _is_likely(fields: Fields) -> bool:
    """The shortest opening fits any line whose third word is a number, so its time must be one too."""
    return bool(re.fullmatch(r"\d{3}", fields["status"]) and re.fullmatch(r"[\d.]+", fields.get("msec", "0")))


def _layout(rest: str) -> str:
    """A `log_format` for these `name=value` pairs. Matching it is much quicker than finding the pairs in each line."""
    pairs = [pair for pair in _PAIR.finditer(rest) if pair[1]]
    if "".join(f" {pair[0]}" for pair in pairs) != rest:
        return ""
    variables = variables_of(tuple(pair[1] for pair in pairs))
    layout = ""
    for pair in pairs:
        name, is_quoted = pair[1], pair[2] is not None
        # An unused value is named like an upstream's variable, so that it too may be a list.
        value = "${" + variables.get(name, "upstream_unused") + "}"
        layout += f' {name}="{value}"' if is_quoted else f" {name}={value}"
    return layout


def _read_text(usual: re.Pattern[str], general: re.Pattern[str], line: Line) -> Fields:
    found = usual.fullmatch(line.text) or general.fullmatch(line.text)
    if found is None:
        raise ValueError("the line does not fit the log's format")
    fields = found.groupdict()
    if rest := fields.get(UNNAMED):
        if rest.count('"') % 2:
            raise ValueError("the line ends inside quotes")
        if tail := _INGRESS_TAIL.match(rest) or _MAIN_TAIL.match(rest):
            fields, rest = fields | tail.groupdict(""), rest[tail.end() :]
        pairs = {name: quoted or unquoted for name, quoted, unquoted in _PAIR.findall(rest) if name}
        fields = {variable: pairs[key] for key, variable in variables_of(tuple(pairs)).items()} | fields
        fields[UNNAMED] = "" if pairs else rest
    return fields


def _read_json(line: Line) -> Fields:
    entry = line.fields
    if not entry:
        raise ValueError("the line is not a JSON object")
    fields = {
        variable: str(value)
        for key, variable in variables_of(tuple(entry)).items()
        if (value := entry[key]) is not None and not isinstance(value, dict)
    }
    if _LOCAL_TIME.match(fields.get("time_iso8601", "")):
        fields["time_local"] = fields.pop("time_iso8601")
    return fields
