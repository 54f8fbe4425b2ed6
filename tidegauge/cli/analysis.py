"""Commands that judge what is in the store."""

import dataclasses
from typing import Annotated

import typer

from tidegauge.cli.options import (
    STORE,
    Html,
    Json,
    Junit,
    Markdown,
    RunName,
    Since,
    Slos,
    Store,
    Until,
    all_but,
    flag,
    run_argument,
    takes_load,
)
from tidegauge.cli.output import check_outputs, finish, write_junit
from tidegauge.load import Load

app = typer.Typer()
_FOR_A_PREDICTION = (
    "scenario", "users", "rate", "duration", "requests", "arrivals", "prompt_tokens", "output_tokens", "warmup",
    "timeout", "seed", "slo", "name", "tag", "trace", "from_run", "speed", "copies", "trace_from", "trace_to", "loop",
    "date_order", "no_stream", "max_pause",
)  # fmt: skip
Model = Annotated[str | None, flag("Only the requests for this model.", "NAME")]


@app.command()
def report(
    run: RunName = None,
    slo: Slos = None,
    since: Since = None,
    until: Until = None,
    model: Model = None,
    html: Html = None,
    markdown: Markdown = None,
    junit: Junit = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """A run's exact figures, and its SLO verdicts."""
    from reports.documents.report import report_document
    from telemetry.results import Verdict
    from tidegauge.workflows.reporting import read_report

    found, charts = read_report(run, store, slo or (), since, until, with_charts=bool(html or markdown), model=model)
    verdict = found.verdict if slo else None
    if not found.has_data:
        verdict = Verdict.UNKNOWN
    write_junit(found, junit)
    finish(found, report_document(found, charts), as_json, verdict, html, markdown)


@app.command()
def compare(
    a: Annotated[str, run_argument("A: the baseline.")],
    b: Annotated[str, run_argument("B: the one that is judged.")],
    min_change: Annotated[str, flag("Ignore changes smaller than this.", "PERCENT")] = "5%",
    strict: Annotated[bool, flag("Exit 3 when the data cannot tell.", None, "--strict")] = False,
    model: Model = None,
    html: Html = None,
    markdown: Markdown = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Set two runs, ceilings or grids side by side, with confidence intervals."""
    from reports.analysis.compare.verdict import ChangeVerdict
    from reports.documents.comparison import comparison_document
    from telemetry.results import Verdict
    from telemetry.units import parse_share
    from tidegauge.workflows.judging import read_comparison

    comparison = read_comparison(a, b, store, parse_share(min_change, "--min-change"), model)
    verdict = Verdict.FAIL if comparison.verdict is ChangeVerdict.WORSE else None
    if not comparison.measured or (strict and comparison.verdict is ChangeVerdict.UNKNOWN):
        verdict = Verdict.UNKNOWN
    finish(comparison, comparison_document(comparison), as_json, verdict, html, markdown)


@app.command()
@takes_load(*all_but(_FOR_A_PREDICTION), target="")
def predict(
    load: Load,
    fit: Annotated[
        list[str] | None, flag("Fit the model on this grid, run, ceiling or recording. Repeatable.", "RUN")
    ] = None,
    was: Annotated[
        list[str] | None, flag("A setting of those runs that the store does not know. Repeatable.", "KEY=VALUE")
    ] = None,
    changes: Annotated[
        list[str] | None,
        flag(
            "Try these values of max_seqs, token_budget, long_prefill_tokens, kv_tokens, replicas, routing or "
            "prefix_cache. Repeatable.",
            "KEY=VALUE[,VALUE]...",
            "--set",
        ),
    ] = None,
    model: Annotated[str | None, flag("The model to fit, if those runs have several.", "NAME")] = None,
    html: Html = None,
    markdown: Markdown = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Predict what some traffic would get under settings that you have not tried. Nothing is sent."""
    from reports.documents.prediction import predictions_document
    from reports.prediction_json import predictions_json
    from reports.render.console import progress_line
    from tidegauge.workflows.predicting.predict import predict

    check_outputs(html, markdown)
    with progress_line() as progress:
        found = predict(dataclasses.replace(load, model=model), store, fit or (), was or (), changes or (), progress)
    finish(predictions_json(found), predictions_document(found), as_json, found.verdict, html, markdown)


@app.command()
def postmortem(
    run: RunName = None,
    since: Since = None,
    until: Until = None,
    threshold: Annotated[list[str] | None, flag("Change a check's threshold. Repeatable.", "NAME=VALUE")] = None,
    model: Model = None,
    html: Html = None,
    markdown: Markdown = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Explain what happened in a run, or (with --since and no RUN) in a span of time across runs."""
    from reports.documents.postmortem.document import postmortem_document
    from tidegauge.workflows.judging import open_diagnosis

    with open_diagnosis(run, store, since, until, threshold or (), model) as diagnosis:
        document = postmortem_document(diagnosis, charts=bool(html or markdown))
    finish(diagnosis, document, as_json, None, html, markdown)


@app.command()
def explain(
    wanted: Annotated[
        str, typer.Argument(help="A request's id, its client's own id for it, or a session's id.", metavar="ID")
    ],
    html: Html = None,
    markdown: Markdown = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Say where the time of one request or session went, and who held it up."""
    from reports.documents.explanation import explanation_document
    from tidegauge.workflows.judging import read_explanation

    found = read_explanation(wanted, store)
    finish(found, explanation_document(found), as_json, None, html, markdown)
