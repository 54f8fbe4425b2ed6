"""CSV as spreadsheets save it: any delimiter, any letter case, title lines and blank rows."""

import csv
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from telemetry.errors import BadInput
from telemetry.files.text import MAX_LINE_BYTES, raw_lines

HEADER_WITHIN_LINES = 30
GROUPED = r"[1-9]\d{0,2}\.\d{3}"  # a thousand and more, where the decimal mark is a comma
NULLS = ("", "null", "none", "na", "n/a", "#n/a", "nan", "-", "\\n")
_LARGEST_NUMBER = 1e15


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    names: list[str]  # plain
    written: list[str]  # as the file has them


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """`Sent At`, `sent-at` and `sentAt` are one name."""
    return re.sub(r"[\W_]", "", name.lower())


def find_header(path: Path, wanted: Callable[[list[str]], bool]) -> Header | None:
    """The first line whose plain names are `wanted`."""
    for number, line in enumerate(itertools.islice(raw_lines(path), HEADER_WITHIN_LINES), 1):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            try:
                written = [cell.strip(' "') for cell in next(csv.reader([line], delimiter=delimiter), [])]
            except csv.Error:
                continue
            if wanted(names := list(map(plain_name, written))):
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise BadInput(f"{path}, line {number}: two columns are called '{twice[0]}'. Rename one.")
                return Header(number, delimiter, names, written)
    return None


def cells(path: Path, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Each data row with its line number. Blank rows and repeats of the header are passed over."""
    csv.field_size_limit(MAX_LINE_BYTES)
    lines = itertools.islice(raw_lines(path), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    first_line = header.line + 1  # of the next row, which may span several
    try:
        for row in reader:
            row = [cell.strip().strip("\x1a") for cell in row]  # DOS ends a file with Ctrl-Z
            last_line = header.line + reader.line_num
            if last_line > first_line and _swallows_rows(row, header):
                raise csv.Error("a quoted cell takes in the rows that follow it")
            if any(row) and not (plain_name(row[0]) == header.names[0] and list(map(plain_name, row)) == header.names):
                yield last_line, row
            first_line = last_line + 1
    except csv.Error as error:
        raise BadInput(f"{path}, line {first_line}: {error}. Look for an unclosed quote.") from None


def _swallows_rows(row: list[str], header: Header) -> bool:
    """A cell may hold several lines. But if those have the table's shape, they are rows after an unclosed quote."""

    def is_row(line: str) -> bool:
        cells = line.split(header.delimiter)
        has_numbers = any(cell.strip(' "')[:1].isdigit() for cell in cells)
        is_cut_by_a_quote = len(cells) > 1 and not cells[-1] and has_numbers
        return (len(cells) == len(header.names) and has_numbers) or is_cut_by_a_quote

    later_lines = [line for cell in row for line in cell.splitlines()[1:] if line]
    return 2 * sum(map(is_row, later_lines)) > len(later_lines)


def named(header: Header, row: list[str]) -> dict[str, str]:
    """Raises ValueError for a row whose cells cannot be matched to the columns."""
    if any(row[len(header.names) :]):
        raise ValueError(
            f"{len(row)} cells under {len(header.names)} columns; quote cells that hold '{header.delimiter}'"
        )
    return dict(zip(header.names, row, strict=False))


def read_number(text: str, column: str, whole: bool = False, decimal_comma: bool = False) -> float:
    """A number of zero or more. `decimal_comma` holds in files with semicolons. Raises ValueError."""
    digits = re.sub("[ '\u2019\u00a0\u202f]", "", text)
    if whole and re.fullmatch(r"[1-9]\d{0,2}([,.]\d{3})+", digits) and (decimal_comma or "." not in digits):
        digits = re.sub("[,.]", "", digits)
    elif "," in digits and "." in digits:
        thousands_mark = "," if digits.rfind(",") < digits.rfind(".") else "."
        digits = digits.replace(thousands_mark, "")
    elif re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", digits) and not decimal_comma:
        raise ValueError(f"{column} '{text}' could hold a decimal comma or a thousands mark; save plain numbers")
    try:
        value = float(digits.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < _LARGEST_NUMBER or (whole and not value.is_integer()):
        raise ValueError(f"{column} '{text[:40]}' is not a {'whole ' if whole else ''}number of zero or more")
    return value
