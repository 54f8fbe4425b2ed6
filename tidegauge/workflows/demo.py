"""`tidegauge demo`: the whole story on the simulators, in little over a minute."""

import tempfile
from dataclasses import replace
from pathlib import Path

from loadgen.sim.host import simulator
from reports.analysis.report import Report
from reports.blocks import Heading
from reports.documents.ceiling import ceiling_document
from reports.documents.postmortem.document import postmortem_document
from reports.documents.prediction import predictions_document
from reports.documents.report import report_document
from reports.render.console import say
from reports.render.files import write_document
from reports.render.terminal import show
from telemetry.records import RunStatus
from tidegauge.load import Load
from tidegauge.workflows.importing import ImportFlags, import_into_store
from tidegauge.workflows.judging import open_diagnosis
from tidegauge.workflows.load_tests.ceiling import plan_ceiling, run_ceiling
from tidegauge.workflows.load_tests.run import run_load
from tidegauge.workflows.predicting.predict import predict

# One copy is slow for a while. Later it dies, and then so does the other, which is soon back, though the proxy goes on
# refusing to use it.
_FAULTS = ["slow:1@10s+13s", "death:1@33s+13s", "death:0@36s+2s"]


def demo(store: Path, folder: Path) -> None:
    with (
        tempfile.TemporaryDirectory() as logs,
        simulator("gb10", speed=15, faults=_FAULTS, fail_timeout_s=7, log_dir=logs) as gb10,
    ):
        say("1/4  Agents on two simulated GB10 copies behind a proxy, through a slow spell and an outage.", "bold")
        on_gb10 = Load("agent", gb10.target, replica=gb10.replicas, node=gb10.nodes, gpu=gb10.gpus, seed=1, grace=0.5)
        outage = run_load(replace(on_gb10, rate=8, duration=46, name="demo-outage"), store, progress=True)
        files = [Path(logs, name) for name in ("access.log", "error.log", "journal.jsonl")]
        import_into_store(files, store, ImportFlags(into=outage.run.run_id))
        _stop_if_interrupted(outage)

        say("2/4  Typing visitors on the simulated FPGA chat server.", "bold")
        with simulator("fpga") as fpga:
            typing = run_load(
                Load("chat", fpga.target, users=24, duration=8, seed=1, name="demo-typing"), store, progress=True
            )
        _stop_if_interrupted(typing)

        say("3/4  A short ceiling on the GB10 copies.", "bold")
        load = replace(on_gb10, scenario="synthetic", slo=["ttft.p95<150ms"], output_tokens=90, name="demo-ceiling")
        plan = plan_ceiling(load, [8, 16, 24, 48], step_duration=2, max_step_duration=3, max_load=None)
        limit = run_ceiling(plan, store, progress=True)

    say("4/4  What other settings would do, predicted from that ceiling.", "bold")
    busier = Load(
        "synthetic", "", rate=32, duration=15, output_tokens=90, slo=["ttft.p95<400ms"], name="demo-prediction"
    )
    predicted = predict(busier, store, [limit.run.run_id], changes=["max_seqs=4,12", "replicas=2,3"])

    for document in (report_document(typing), ceiling_document(limit)):
        show(document)
        print()
    with open_diagnosis(outage.run.run_id, store, None, None, ()) as diagnosis:
        document = postmortem_document(diagnosis)
    page, _ = write_document(document, folder / "postmortem.html", folder / "postmortem.md")
    first_heading = next(n for n, block in enumerate(document.blocks) if isinstance(block, Heading))
    document.blocks = document.blocks[:first_heading]
    show(document)
    print()
    show(prediction := predictions_document(predicted))
    chart, *_ = write_document(prediction, folder / "prediction.html", None)
    print(f"\nOpen the post-mortem: {page.absolute()}\nOpen the prediction:  {chart.absolute()}")
    print(f"Explore the runs:     tidegauge dashboard --store {store}")


def _stop_if_interrupted(report: Report) -> None:
    if report.run.status is RunStatus.STOPPED:
        raise KeyboardInterrupt
