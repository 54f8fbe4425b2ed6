"""How a command ends: JSON or a document on standard output, any files asked for, and the exit status."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import typer

if TYPE_CHECKING:
    from reports.document import Document

EXIT_CODES = {"fail": 1, "unknown": 3}


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False), flush=True)


def has_data(figures: dict[str, Any]) -> bool:
    return bool(figures["requests"] or figures["replicas"] or figures["server_totals"] or figures["peak_connections"])


def finish(
    figures: Any,
    document: "Document",
    as_json: bool,
    verdict: str | None = None,
    html: Path | None = None,
    markdown: Path | None = None,
) -> NoReturn:
    if as_json:
        print_json(figures)
    else:
        from reports.render.terminal import show

        show(document)
    if html or markdown:
        from dashboards.terminal import say
        from reports.render.files import write_document

        for path in write_document(document, html, markdown):
            say(f"Wrote {path}")
    raise typer.Exit(EXIT_CODES.get(verdict or "", 0))
