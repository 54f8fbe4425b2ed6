"""Commands that send load."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from telemetry.errors import BadInput
from tidegauge.cli.options import STORE, Html, Json, Junit, Markdown, Store, all_but, flag, numbers, takes_load
from tidegauge.cli.output import check_outputs, finish, junit_of_errors, print_json, write_junit
from tidegauge.load import Load

app = typer.Typer()
_NOT_FOR_A_GRID = (
    "scenario", "users", "rate", "duration", "requests", "arrivals", "warmup", "grace", "seed", "slo", "trace",
    "from_run", "speed", "copies", "trace_from", "trace_to", "loop", "date_order", "workers", "remote_workers",
    "listen", "no_stream", "max_pause", "locust_option", "model_map",
)  # fmt: skip
_FOR_A_CHECK = (
    "target", "name", "tag", "model", "header", "extra_body", "ca_cert", "api_key_env", "api", "replica_key_env",
    "keep_text",
)  # fmt: skip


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
def run(
    load: Load,
    html: Html = None,
    markdown: Markdown = None,
    junit: Junit = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Send load, store every request and report."""
    from tidegauge.workflows.load_tests.run import run_load

    check_outputs(html, markdown, junit)
    with junit_of_errors(junit):
        report = run_load(load, store, progress=True)

    from reports.documents.report import report_document
    from tidegauge.workflows.reporting import read_charts

    document = report_document(report, read_charts(report.run, store) if html or markdown else ())
    write_junit(report, junit)
    # Without an SLO no verdict was asked for, so the status says only whether anything was measured.
    judged = report.run_verdict
    finish(report, document, as_json, judged.verdict if report.slos or judged.is_broken else None, html, markdown)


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
    check_outputs(html, markdown)
    plan = plan_ceiling(load, levels, step_duration, max_step_duration, max_load)
    found = run_ceiling(plan, store, against=against, progress=True)
    finish(found, ceiling_document(found), as_json, found.verdict, html, markdown)


@app.command()
@takes_load(*_NOT_FOR_A_GRID, scenario="synthetic")
def grid(
    load: Load,
    depth: Annotated[str | None, flag("Tokens of context already in the cache (0,4096,16384).", "TOKENS")] = None,
    users: Annotated[str | None, flag("How many send at once, such as 1,2,4 (1).", "COUNTS")] = None,
    repeats: Annotated[int | None, flag("How often each cell is measured (3).", "N")] = None,
    profile: Annotated[
        str | None, flag("fit: what predict needs. arena: Spark Arena's grid. Other flags change it.", "NAME")
    ] = None,
    html: Html = None,
    markdown: Markdown = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Measure prefill and decode speed by context depth and users: 2,048 new tokens in and 128 out, by default."""
    from reports.documents.grid import grid_document
    from tidegauge.workflows.load_tests.grid import GridFlags, plan_grid, run_grid

    check_outputs(html, markdown)
    planned = plan_grid(load, GridFlags(numbers(depth, "--depth"), numbers(users, "--users"), repeats, profile))
    found = run_grid(planned, store, progress=True)
    finish(found, grid_document(found), as_json, found.verdict, html, markdown)


@app.command()
@takes_load(*all_but(_FOR_A_CHECK), scenario="check")
def check(
    load: Load,
    against: Annotated[str | None, flag("Hold the answers to those of this earlier check.", "RUN")] = None,
    cases: Annotated[Path | None, flag("Your own prompts and their right answers, as JSON Lines.", "FILE")] = None,
    users: Annotated[int | None, flag("How many ask at once under load (8).", "N")] = None,
    depth: Annotated[
        str | None, flag("The lengths of context to find facts in (0,8192, or what fits the time).", "TOKENS")
    ] = None,
    duration: Annotated[str | None, flag("The most time that it may take (2m).", "TIME")] = None,
    replica: Annotated[list[str] | None, flag("Ask this replica by itself too. Repeatable.", "URL")] = None,
    html: Html = None,
    markdown: Markdown = None,
    junit: Junit = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Ask questions with exact answers, to tell whether this build is still right."""
    from reports.documents.check import check_document
    from reports.documents.junit import check_junit
    from reports.render.files import write_text
    from tidegauge.workflows.checking import plan_check, run_check

    check_outputs(html, markdown, junit)
    load = dataclasses.replace(load, users=users, duration=duration, replica=replica or [])
    with junit_of_errors(junit):
        found = run_check(plan_check(load, numbers(depth, "--depth"), cases, against), store, progress=True)
    if junit:
        write_text(junit, check_junit(found))
    finish(found, check_document(found), as_json, found.verdict, html, markdown)


class _Nightly(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """--accept is a flag that names may follow, so Typer would refuse --accept=NAME."""
        split = (word.split("=", 1) if word.startswith("--accept=") else [word] for word in args)
        return super().parse_args(ctx, [word for words in split for word in words])


@app.command(cls=_Nightly)
def nightly(
    config: Annotated[Path, typer.Argument(metavar="CONFIG.toml", help="Targets, scenarios, ceilings, SLOs and logs.")],
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="After --accept: only these tests.")
    ] = None,
    check: Annotated[bool, flag("Only check the file; send nothing.", None, "--check")] = False,
    accept: Annotated[
        bool,
        flag("Make tonight the baseline, after an intended change: of all tests, or those named.", None, "--accept"),
    ] = False,
    store: Annotated[Path | None, flag("The DuckDB file, instead of the one that the file names.", "FILE")] = None,
    as_json: Json = False,
) -> None:
    """Run the night's tests, sum up the day's traffic, and judge both against earlier nights."""
    from reports.blocks import Text
    from reports.documents.night import night_document
    from tidegauge.workflows.nightly.config import read_config
    from tidegauge.workflows.nightly.night import run_night

    if names and not config.is_file() and Path(names[-1]).is_file():  # as in --accept NAME CONFIG.toml
        config, names = Path(names[-1]), [str(config), *names[:-1]]
    if names and not accept:
        raise BadInput(f"'{names[0]}' is one argument too many. To accept that test, write --accept {names[0]}.")
    if check:
        for logs in read_config(config).logs:
            logs.paths()  # raises if a pattern matches no file
        if as_json:
            print_json({"valid": True})
        else:
            print(f"{config} is valid.")
        return
    night = run_night(config, store, accept=names or accept, progress=sys.stderr.isatty())
    document = night_document(night)
    document.blocks.append(Text(f"\nWritten to {night.folder}"))
    finish(night, document, as_json, night.verdict)
