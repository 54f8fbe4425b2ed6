"""The folder that a simulator writes its logs to, if any."""

import json
from pathlib import Path
from typing import Any

from telemetry.errors import BadInput


class Logs:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        try:
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInput(f"--log-dir: cannot make {folder}: {error.strerror}.") from None

    def write(self, name: str, line: str | dict[str, Any]) -> None:
        if self.folder:
            with (self.folder / name).open("a", encoding="utf-8") as file:
                print(line if isinstance(line, str) else json.dumps(line), file=file)
