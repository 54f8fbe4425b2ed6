"""A JSON array, read one item at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from telemetry.errors import BadInput
from telemetry.files.text import MAX_LINE_BYTES, open_text


def json_items(path: Path) -> Iterator[Any]:
    """The items of one JSON array, or of JSON Lines, without holding them all."""
    decoder = json.JSONDecoder()
    with open_text(path) as file:
        text, count = file.read(1 << 16).lstrip(), 0
        closer = "]" if text.startswith("[") else ""
        text = text.removeprefix("[")
        while True:
            text = text.lstrip(", \t\n")
            try:
                item, end = decoder.raw_decode(text)
            except (ValueError, RecursionError) as error:
                # The item may only be cut short, so double the text, up to the limit for one item.
                room = min(max(1 << 16, len(text)), MAX_LINE_BYTES - len(text))
                if room > 0 and (more := file.read(room)):
                    text += more
                    continue
                if text.strip() == closer:
                    return
                why = getattr(error, "msg", "nested too deeply")
                raise BadInput(f"{path}, item {count + 1}: not JSON ({why}), or over 4 MiB. Mend it.") from None
            text, count = text[end:], count + 1
            yield item
