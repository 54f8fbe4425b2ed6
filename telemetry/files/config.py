"""TOML files read into typed structs, with errors that name the line and say how to correct it."""

import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from telemetry.errors import BadInput, suggestion
from telemetry.files.text import read_small

T = TypeVar("T")
_MOST_KEY_PARTS = 32  # tomllib's time and memory grow with the square of their number
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{_MOST_KEY_PARTS}}}""")


class Strict(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


def read_toml(path: Path, shape: type[T]) -> T:
    text = read_small(path)
    if key := _LONG_KEY.search(text):
        line = text.count("\n", 0, key.start()) + 1
        raise BadInput(f"{path}, line {line}: a key has over {_MOST_KEY_PARTS} dotted parts, which is the limit.")
    try:
        data = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {error}.") from None
    try:
        return msgspec.convert(data, shape, strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(_explained(error, path, text, data, shape)) from None


def _explained(error: msgspec.ValidationError, path: Path, text: str, data: dict[str, Any], shape: type) -> str:
    """msgspec's message in our own words, with the line and the nearest valid spelling."""
    problem, _, location = str(error).partition(" - at `$")
    location = _with_table_name(location, data, shape).strip(".`")
    steps: list[str | int] = [int(step) if step.isdigit() else step for step in re.findall(r"[\w-]+", location)]
    if unknown := re.match(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        known = [field.encode_name for struct in _structs_at(shape, data, steps) for field in struct.fields]
        problem = f"there is no key '{unknown[1]}'. {suggestion(unknown[1], known)}"
        steps.append(unknown[1])
    elif invalid := re.match(r"Invalid value '(.*)'", problem):
        tags = [str(struct.tag) for struct in _structs_at(shape, data, steps[:-1]) if struct.tag]
        problem = f"there is no {steps[-1]} '{invalid[1]}'. {suggestion(invalid[1], tags)}"
    elif choice := re.match(r"Invalid enum value '(.*)'", problem):
        fields = (field for struct in _structs_at(shape, data, steps[:-1]) for field in struct.fields)
        types = [field.type for field in fields if field.encode_name == steps[-1]]
        values = [member.value for kind in types if isinstance(kind, inspect.EnumType) for member in kind.cls]
        problem = f"there is no {steps[-1]} '{choice[1]}'. {suggestion(choice[1], values)}"
    elif "matching regex" in problem:
        problem = "a name is short, and has only letters, digits, - and _"
    place = "".join(f", {part}" for part in (_line_of(text, steps), location) if part)
    sentence = problem.replace("`", "'").rstrip(".")
    full_stop = "" if "?" in problem else "."
    return f"{path}{place}: {sentence}{full_stop}"


def _with_table_name(location: str, data: dict[str, Any], shape: type) -> str:
    """msgspec writes `[...]` for any key of a table of tables, so each is tried alone."""
    if table := re.match(r"\.(\w+)\[\.\.\.\]", location):
        for name, value in data[table[1]].items():
            try:
                msgspec.convert({table[1]: {name: value}}, shape, strict=False)
            except msgspec.ValidationError:
                return location.replace("[...]", f".{name}", 1)
    return location


def _structs_at(shape: type, data: Any, steps: list[str | int]) -> list[inspect.StructType]:
    """The struct types that the value at `steps` could have been meant as."""

    def narrowed(types: list[inspect.Type], value: Any) -> list[inspect.Type]:
        flat = [t for kind in types for t in (kind.types if isinstance(kind, inspect.UnionType) else [kind])]
        tagged = [t for t in flat if isinstance(t, inspect.StructType) and t.tag_field and isinstance(value, dict)]
        return [t for t in tagged if value.get(t.tag_field) == t.tag] or flat

    types = narrowed([inspect.type_info(shape)], data)
    for step in steps:
        data = data[int(step)] if isinstance(data, list) else data.get(str(step), {})
        inner = [t.item_type for t in types if isinstance(t, inspect.ListType)]
        inner += [t.value_type for t in types if isinstance(t, inspect.DictType)]
        inner += [f.type for t in types if isinstance(t, inspect.StructType) for f in t.fields if f.encode_name == step]
        types = narrowed(inner, data)
    return [t for t in types if isinstance(t, inspect.StructType)]


def _line_of(text: str, steps: list[str | int]) -> str | None:
    """Follow the path down the text. tomllib keeps no positions."""
    position, found = 0, None
    for step, after in zip(steps, [*steps[1:], None], strict=False):
        if isinstance(step, str):
            key = re.escape(step)
            hits = list(re.compile(rf"(?m)^[^#\n]*?(\b{key}\]|\b{key}\"?\s*=)").finditer(text, position))
            if hits:
                index = after if isinstance(after, int) else 0  # each table of an array repeats the key
                position = found = hits[min(index, len(hits) - 1)].start()
    return None if found is None else f"line {text.count(chr(10), 0, found) + 1}"
