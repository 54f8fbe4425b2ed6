"""The `tidegauge` command. Each subcommand imports what it needs when it runs, so that --help is quick."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from telemetry.errors import TidegaugeError
from tidegauge import __version__
from tidegauge.cli import analysis, labelling, loading, observing, serving, storing
from tidegauge.cli.overview import CommandsByJob

app = typer.Typer(
    help="Load testing, telemetry and post-mortems for self-hosted LLM servers.",
    cls=CommandsByJob,
    epilog="'tidegauge COMMAND --help' lists a command's flags.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for part in (loading, analysis, observing, storing, labelling, serving):
    app.add_typer(part.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tidegauge {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(50_000)  # imports make many objects and no garbage
    atexit.register(gc.freeze)  # or the collector would walk them all once more at the exit
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's threads would only spin on our small matrices
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.argv[1:] = [os.fsencode(argument).decode(errors="replace") for argument in sys.argv[1:]]
    try:
        app(prog_name="tidegauge")
    except (TidegaugeError, OSError) as error:
        from reports.words import printable

        print(f"Error: {printable(error)}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, TidegaugeError) else 3)
