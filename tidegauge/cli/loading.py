"""Commands that send load."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from telemetry.errors import BadInput
from tidegauge.cli.options import STORE, Html, Json, Markdown, Store, flag, takes_load
from tidegauge.cli.output import finish, print_json
from tidegauge.load import Load

app = typer.Typer()


@app.command()
def demo(
    output: Annotated[Path, flag("Where to write the post-mortem.", "FOLDER")] = Path("tidegauge-demo"),
    store: Store = STORE,
) -> None:
    """See it all on the simulators, in about a minute."""
    from tidegauge.workflows.demo import demo

    demo(store, output)


@app.command()
@takes_load()
def run(load: Load, store: Store = STORE, as_json: Json = False) -> None:
    """Send load, store every request and report."""
    from tidegauge.workflows.load_tests.run import run_load

    report = run_load(load, store, progress=True)

    from reports.documents.report import report_document

    # Without an SLO no verdict was asked for, so the status says only whether anything was measured.
    judged = report.run_verdict
    finish(report, report_document(report), as_json, judged.verdict if report.slos or judged.measured_nothing else None)


@app.command()
def worker(master: Annotated[str, typer.Argument(metavar="HOST:PORT", help="The master's --listen.")]) -> None:
    """Join a run on another machine. It needs no copy of the scenario or trace."""
    from tidegauge.workflows.load_tests.workers import join_master

    raise typer.Exit(join_master(master))


@app.command()
@takes_load("duration", "requests", "loop", "speed")
def ceiling(
    load: Load,
    steps: Annotated[
        str | None,
        flag("Run these levels, such as 1,4,8,16, instead of searching. Users, or rates with --rate.", "LEVELS"),
    ] = None,
    step_duration: Annotated[str, flag("The least that a step lasts.", "TIME")] = "20s",
    max_step_duration: Annotated[str | None, flag("The most that a step lasts (4 times the least).", "TIME")] = None,
    max_load: Annotated[float | None, flag("Never go past this level (4,096 users, or 1,000 a second).", "N")] = None,
    against: Annotated[str | None, flag("Give the headroom over this run of real traffic.", "RUN")] = None,
    html: Html = None,
    markdown: Markdown = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Find how much a server can take. The search starts from --users (1) or --rate."""
    from reports.documents.ceiling import ceiling_document
    from tidegauge.workflows.load_tests.ceiling import plan_ceiling, run_ceiling

    try:
        levels = [float(level) for level in steps.split(",")] if steps is not None else []
    except ValueError:
        raise BadInput(f"--steps: '{steps}' is not a list of numbers, such as 1,4,8,16.") from None
    plan = plan_ceiling(load, levels, step_duration, max_step_duration, max_load)
    found = run_ceiling(plan, store, against=against, progress=True)
    finish(found, ceiling_document(found), as_json, found.verdict, html, markdown)


@app.command()
def nightly(
    config: Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="Targets, scenarios, ceilings, SLOs and logs.")],
    check: Annotated[bool, flag("Only check the file; send nothing.", None, "--check")] = False,
    accept: Annotated[bool, flag("Make tonight the baseline, after an intended change.", None, "--accept")] = False,
    store: Annotated[Path | None, flag("The DuckDB file, instead of the one that the file names.", "FILE")] = None,
    as_json: Json = False,
) -> None:
    """Run the night's tests, sum up the day's traffic, and judge both against earlier nights."""
    from reports.blocks import Text
    from reports.documents.night import night_document
    from tidegauge.workflows.nightly.config import read_config
    from tidegauge.workflows.nightly.night import run_night

    if check:
        for logs in read_config(config).logs:
            logs.paths()
        print_json({"valid": True}) if as_json else print(f"{config} is valid.")
        return
    night = run_night(config, store, accept=accept, progress=sys.stderr.isatty())
    document = night_document(night)
    document.blocks.append(Text(f"\nWritten to {night.folder}"))
    finish(night, document, as_json, night.verdict)
