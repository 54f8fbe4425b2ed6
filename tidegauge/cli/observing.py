"""Commands that follow real traffic, and send no load."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from tidegauge.cli.options import (
    STORE,
    CaCert,
    Gpus,
    Host,
    Json,
    KeepAddresses,
    KeepText,
    Lasting,
    Name,
    Nodes,
    NoReplyChecks,
    Port,
    ReplicaKeyEnv,
    Replicas,
    Slos,
    Store,
    Tags,
    flag,
)
from tidegauge.cli.output import finish
from tidegauge.load import Load

if TYPE_CHECKING:
    from tidegauge.workflows.observing import ObserverOptions

app = typer.Typer()
SloWindow = Annotated[str, flag("Alerts judge each SLO over this much of the latest traffic.", "TIME")]
WebhookEnv = Annotated[str | None, flag("The variable that holds a URL to send alerts to.", "NAME")]
Canary = Annotated[str | None, flag("Ask each replica a few questions this often, to catch bad replies.", "TIME")]
KeepRaw = Annotated[str | None, flag("Drop its rows once they are this old, such as 30d.", "TIME")]


@app.command()
def watch(
    replica: Replicas = None,
    node: Nodes = None,
    gpu: Gpus = None,
    target: Annotated[
        str | None, flag("The FPGA server, a name in tidegauge.toml, or the proxy as a label.", "URL", "--target")
    ] = None,
    duration: Lasting = None,
    slo: Slos = None,
    slo_window: SloWindow = "1m",
    webhook_env: WebhookEnv = None,
    keep_raw: KeepRaw = None,
    canary: Canary = None,
    name: Name = None,
    tag: Tags = None,
    ca_cert: CaCert = None,
    replica_key_env: ReplicaKeyEnv = None,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Scrape replicas, hosts and GPUs once a second, and announce incidents."""
    from telemetry.records import RunSource
    from tidegauge.workflows import observing

    load = Load(
        "", target or "", replica=replica or [], node=node or [], gpu=gpu or [], slo=slo or [], duration=duration,
        name=name, tag=tag or [], ca_cert=ca_cert, replica_key_env=replica_key_env,
    )  # fmt: skip
    options = observing.ObserverOptions(RunSource.WATCH, load, store, slo_window, webhook_env, keep_raw, canary)
    _observe(lambda: observing.watch(options), options, as_json)


@app.command()
def record(
    target: Annotated[str, flag("The real server, or its name in tidegauge.toml.", "URL", "--target")],
    port: Port = 8070,
    host: Host = "127.0.0.1",
    replica: Replicas = None,
    node: Nodes = None,
    gpu: Gpus = None,
    duration: Lasting = None,
    slo: Slos = None,
    slo_window: SloWindow = "1m",
    webhook_env: WebhookEnv = None,
    keep_raw: KeepRaw = None,
    canary: Canary = None,
    name: Name = None,
    tag: Tags = None,
    ca_cert: CaCert = None,
    replica_key_env: ReplicaKeyEnv = None,
    grace: Annotated[str, flag("How long a reply that is open at the stop may go on.", "TIME")] = "60s",
    keep_text: KeepText = False,
    no_reply_checks: NoReplyChecks = False,
    keep_addresses: KeepAddresses = False,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Pass real traffic through to the server, store a row for each request, and announce incidents."""
    from telemetry.records import RunSource
    from tidegauge.workflows import observing, recording

    load = Load(
        "", target, replica=replica or [], node=node or [], gpu=gpu or [], slo=slo or [], duration=duration,
        name=name, tag=tag or [], ca_cert=ca_cert, replica_key_env=replica_key_env, keep_text=keep_text,
        no_reply_checks=no_reply_checks,
    )  # fmt: skip
    options = observing.ObserverOptions(RunSource.RECORD, load, store, slo_window, webhook_env, keep_raw, canary)
    _observe(lambda: recording.record(options, host, port, keep_addresses, grace), options, as_json)


def _observe(until_stopped: Callable[[], str], options: "ObserverOptions", as_json: bool) -> None:
    """`until_stopped` gives the run's id."""
    from reports.render.console import outliving_the_terminal

    with outliving_the_terminal():
        run_id = until_stopped()

        from reports.analysis.slo_verdict import worst_of
        from reports.documents.report import report_document
        from telemetry.results import Verdict
        from tidegauge.workflows.reporting import read_report

        report, _ = read_report(run_id, options.store)
        # With no SLO the status says only whether we did our own work, and not how the server did.
        own = report.figures.generator
        is_sound = report.figures.has_data and not (own.gaps or own.interrupted or own.cut_replies)
        verdict = worst_of([report.verdict or Verdict.PASS, Verdict.PASS if is_sound else Verdict.UNKNOWN])
        finish(report, report_document(report), as_json, verdict)
