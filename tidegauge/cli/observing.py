"""Commands that follow real traffic, and send none."""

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
    options = observing.ObserverOptions(RunSource.WATCH, load, store, slo_window, webhook_env)
    _report_on(observing.watch(options), options, as_json)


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
    name: Name = None,
    tag: Tags = None,
    ca_cert: CaCert = None,
    replica_key_env: ReplicaKeyEnv = None,
    keep_text: KeepText = False,
    keep_addresses: KeepAddresses = False,
    store: Store = STORE,
    as_json: Json = False,
) -> None:
    """Pass real traffic through to the server, store a row for each request, and announce incidents."""
    from telemetry.records import RunSource
    from tidegauge.workflows import observing

    load = Load(
        "", target, replica=replica or [], node=node or [], gpu=gpu or [], slo=slo or [], duration=duration,
        name=name, tag=tag or [], ca_cert=ca_cert, replica_key_env=replica_key_env, keep_text=keep_text,
    )  # fmt: skip
    options = observing.ObserverOptions(RunSource.RECORD, load, store, slo_window, webhook_env)
    _report_on(observing.record(options, host, port, keep_addresses), options, as_json)


def _report_on(run_id: str, options: "ObserverOptions", as_json: bool) -> None:
    from reports.documents.report import report_document
    from telemetry.results import Verdict
    from tidegauge.workflows.reporting import read_report

    report, _ = read_report(run_id, options.store)
    finish(report, report_document(report), as_json, report.slo_verdict if report.figures.has_data else Verdict.UNKNOWN)
