"""Commands that send load."""

from typing import Annotated

import typer

from tidegauge.cli.options import STORE, Json, Store, takes_load
from tidegauge.cli.output import finish
from tidegauge.load import Load

app = typer.Typer()


@app.command()
@takes_load()
def run(load: Load, store: Store = STORE, as_json: Json = False) -> None:
    """Send load, store every request and report."""
    from tidegauge import running

    figures = running.run(load, store, progress=True)

    from reports.summary import summary_document

    finish(figures, summary_document(figures), as_json, running.verdict_of(figures))


@app.command()
def worker(master: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The master's --listen.")]) -> None:
    """Join a run on another machine. It needs no copy of the scenario or trace."""
    from tidegauge.session import join_master

    raise typer.Exit(join_master(master))
