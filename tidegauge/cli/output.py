"""How a command ends: JSON or a document on standard output, any files asked for, and the exit status."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from telemetry.errors import BadInput, CannotMeasure, TidegaugeError

if TYPE_CHECKING:
    from reports.analysis.report import Report
    from reports.blocks import Document
    from telemetry.results import Verdict

CLOSED_PIPE_STATUS = 128 + signal.SIGPIPE  # as a shell gives it


def drop_output() -> None:
    """Discards standard output once its reader has gone. Python would otherwise flush it at the exit, and fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False), flush=True)


def check_outputs(*paths: Path | None) -> None:
    """Refuses a path that cannot be written, before a run that may be long."""
    for path in filter(None, paths):
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir() or path.suffix == ".duckdb" or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise BadInput(f"Cannot write {path}. Name a file in a folder of yours, that is not a store.")


def write_junit(report: "Report", path: Path | None) -> None:
    if path:
        from reports.documents.junit import report_junit
        from reports.render.files import write_text

        write_text(path, report_junit(report))


@contextlib.contextmanager
def junit_of_errors(path: Path | None) -> Iterator[None]:
    """Writes an error as JUnit too, since CI would otherwise show an earlier run's file as this one's."""
    try:
        yield
    except TidegaugeError as error:
        if path:
            from reports.render.files import write_text
            from reports.render.junit import TestCase, to_junit
            from telemetry.results import Verdict

            write_text(path, to_junit("tidegauge", [TestCase("run", "is sound", Verdict.UNKNOWN, str(error))]))
        raise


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

    try:
        if as_json:
            from reports.to_json import to_json

            print_json(to_json(result))
        else:
            from reports.render.terminal import show

            show(document)
    except BrokenPipeError:  # `| head` closes standard output early, which must not cost the verdict or the files
        drop_output()
    finally:
        if html or markdown:
            from reports.render.console import say
            from reports.render.files import write_document

            for path in write_document(document, html, markdown):
                say(f"Wrote {path}")
    raise typer.Exit(
        {Verdict.PASS: 0, Verdict.FAIL: 1, Verdict.UNKNOWN: CannotMeasure.exit_code}[verdict or Verdict.PASS]
    )
