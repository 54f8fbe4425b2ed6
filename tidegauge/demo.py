"""`tidegauge demo`: the whole story on the simulators, in about a minute."""

import tempfile
from pathlib import Path

from dashboards.terminal import say
from loadgen.sim.host import simulator
from reports.ceiling import ceiling_document
from reports.document import Heading
from reports.postmortem.document import postmortem_document
from reports.render.files import write_document
from reports.render.terminal import show
from reports.summary import summary_document
from tidegauge.ceilings import ceiling
from tidegauge.importing import import_files
from tidegauge.load import Load
from tidegauge.reporting import inquiry_into
from tidegauge.running import run

# One copy dies; then the other, which is soon back, though the proxy goes on barring it.
_FAULTS = ["death:1@6s+13s", "death:0@9s+2s"]


def demo(store: Path, folder: Path) -> None:
    with (
        tempfile.TemporaryDirectory() as logs,
        simulator("gb10", speed=25, faults=_FAULTS, fail_timeout_s=7, log_dir=logs) as gb10,
    ):
        say("1/3  Agents on two simulated GB10 copies behind a proxy, through a staged outage.", "bold")
        on_gb10 = {
            "target": gb10["target"],
            "replica": gb10["replicas"],
            "node": gb10["nodes"],
            "seed": 1,
            "grace": 0.5,
        }
        outage = run(Load("agent", rate=8, duration=19, name="demo-outage", **on_gb10), store, progress=True)
        import_files(
            [Path(logs, name) for name in ("access.log", "error.log", "journal.jsonl")],
            store,
            into=outage["run"]["run_id"],
        )
        _stop_if_interrupted(outage)

        say("2/3  Typing visitors on the simulated FPGA chat server.", "bold")
        with simulator("fpga") as fpga:
            typing = run(
                Load("chat", fpga["target"], users=24, duration=8, seed=1, name="demo-typing"), store, progress=True
            )
        _stop_if_interrupted(typing)

        say("3/3  A short ceiling on the GB10 copies.", "bold")
        load = Load("synthetic", slo=["ttft.p95<150ms"], output_tokens=150, name="demo-ceiling", **on_gb10)
        limit = ceiling(load, store, steps=[8, 16, 24, 48], step_duration=2, max_step_duration=3, progress=True)

    for document in (summary_document(typing), ceiling_document(limit)):
        show(document)
        print()
    with inquiry_into(outage["run"]["run_id"], store, None, None, ()) as inquiry:
        document = postmortem_document(inquiry)
    page, _ = write_document(document, folder / "postmortem.html", folder / "postmortem.md")
    document.blocks = document.blocks[
        : next(n for n, block in enumerate(document.blocks) if isinstance(block, Heading))
    ]
    show(document)
    print(f"\nOpen the post-mortem: {page.absolute()}\nExplore the runs:     tidegauge dashboard --store {store}")


def _stop_if_interrupted(report: dict[str, dict[str, str]]) -> None:
    if report["run"]["status"] == "stopped":
        raise KeyboardInterrupt
