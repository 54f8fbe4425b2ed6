"""How a command ends: JSON or a document on standard output, any files asked for, and the exit status."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from telemetry.errors import CannotMeasure

if TYPE_CHECKING:
    from reports.blocks import Document
    from telemetry.results import Verdict


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False), flush=True)


def finish(
    result: object,
    document: "Document",
    as_json: bool,
    verdict: "Verdict | None" = None,
    html: Path | None = None,
    markdown: Path | None = None,
) -> NoReturn:
    """`verdict` decides the exit status. Without one, the command has done what it was asked."""
    from telemetry.results import Verdict

    if as_json:
        from reports.to_json import to_json

        print_json(to_json(result))
    else:
        from reports.render.terminal import show

        show(document)
    if html or markdown:
        from dashboards.terminal import say
        from reports.render.files import write_document

        for path in write_document(document, html, markdown):
            say(f"Wrote {path}")
    raise typer.Exit(
        {Verdict.PASS: 0, Verdict.FAIL: 1, Verdict.UNKNOWN: CannotMeasure.exit_code}[verdict or Verdict.PASS]
    )
