"""The manual's commands run, and its reference matches --help."""

import dataclasses
import re
import shlex
import shutil
import subprocess
import sys
import time

import pytest
import typer

import tidegauge
from reports.analysis.diagnosis.codes import Doubt, FindingCode
from reports.analysis.diagnosis.thresholds import Thresholds
from support.paths import CAPTURES, ROOT
from support.rows import T0, plant, request
from support.servers import free_port
from telemetry.store.access import writing
from tidegauge.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These wait for a person or another machine, or take a minute. Their flags are checked here; other tests run them.
PARSED_ONLY = re.compile(r"tidegauge (ui|dashboard|worker|sim|demo)\b|.*--(remote-workers|prometheus)")
FILES = {
    "access.log": "nginx/quick-restart-access-timing.log",
    "error.log": "nginx/quick-restart-error.log",
    "events.csv": "nginx/quick-restart-events.csv",
    "telemetry.jsonl": "fpga/telemetry.jsonl",
    "telemetry.rollup.jsonl": "fpga/telemetry.rollup.jsonl",
    "gpu.csv": "incidents/gpu-neighbour/nvidia-smi.csv",
    "gpu-apps.csv": "incidents/gpu-neighbour/nvidia-smi-apps.csv",
    "rotation.jsonl": "fpga/rotation-events.synthetic.jsonl",
}
# What each outside program would have written to the pipe.
PIPED = {"docker": "files/vllm-server.log", "journalctl": "files/journal-clean-exits.jsonl"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def localised(text, gb10, fpga):
    hosts = {"ws://fpga:8090": fpga, "http://proxy:8000": gb10.target, "http://gb10-a:9100": gb10.nodes[0]}
    hosts["http://gb10-a:9400"] = gb10.gpus[0]
    hosts |= dict(zip(("http://gb10-a:8000", "http://gb10-b:8000"), gb10.replicas, strict=True))
    for name, url in (hosts | {"--port 8070": f"--port {free_port()}"}).items():
        text = text.replace(name, url)
    return text


def shortened(line):
    line = re.sub(r"(--duration|-t) \w+", r"\1 2s", re.sub(r"--steps \S+", "--steps 4 --step-duration 1s", line))
    if "ws://" in line and "--slo" in line:  # a visitor reads for a while before typing
        return f"{line} --duration 5s --seed 1"
    return f"{line} --duration 2s" if "mixed.toml" in line or "--target lab" in line else line


def with_marks(page):
    """Only a generator that keeps up can meet an SLO, or measure a grid."""
    examples = "".join(block for language in ("sh", "python", "toml") for block in blocks(page, language))
    has_slo = bool(re.search(r"--slo|slo ?=|tidegauge grid", examples))
    return pytest.param(page, id=page.name, marks=[pytest.mark.alone] * has_slo)


@pytest.mark.e2e
@pytest.mark.parametrize(
    "page", [with_marks(page) for page in PAGES if re.search("```(sh|sql|python)", page.read_text())]
)
def test_a_pages_examples(cli, gb10, fpga, page):
    shutil.copytree(ROOT / "examples", cli.folder / "examples")
    for name, capture in FILES.items():
        shutil.copy(CAPTURES / capture, cli.folder / name)
    (cli.folder / "trace.csv").write_text("Timestamp,Request tokens,Response tokens\n1,50,5\n2,60,6\n")
    (cli.folder / "tidegauge.toml").write_text(localised("".join(blocks(page, "toml")), gb10, fpga))
    with writing(cli.store) as db:
        plant(db, "day", requests=[request(time.time() - T0 - n / 2) for n in range(1, 40)])
        db.insert(
            "requests", "day", [request(time.time() - T0 - 9, 5, "timeout", visitor="v", client="python-requests/2.32")]
        )
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(shortened(localised(line, gb10, fpga)), comments=True)
        if PARSED_ONLY.match(line):
            command = typer.main.get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[arguments.pop(0)]
            command.make_context("tidegauge", arguments)
        elif program in PIPED:
            with (CAPTURES / PIPED[program]).open() as piped:
                cli("", *arguments[arguments.index("tidegauge") + 1 :], stdin=piped)
        elif program in ("tidegauge", "locust"):
            nothing_to_see = arguments[0] == "record" and "--replica" not in line  # nobody visits it here
            cli("", *arguments, program=program, status=3 if nothing_to_see else 0)
    for query in blocks(page, "sql"):
        assert tidegauge.sql(query, cli.store)
    for code in blocks(page, "python"):
        assert cli("-c", localised(code, gb10, fpga), program="python").out.startswith("pass ")


def test_the_command_reference_is_current():
    made = subprocess.run([sys.executable, ROOT / "docs/make_commands.py"], capture_output=True, text=True, check=True)
    assert made.stdout == (ROOT / "docs/commands.md").read_text()


def test_links_findings_thresholds_the_api_and_the_log_format_are_documented():
    for page in PAGES:
        assert all((page.parent / link).exists() for link in re.findall(r"\]\(([^)#]+)", page.read_text()))
    findings, api = ((ROOT / f"docs/{name}.md").read_text() for name in ("postmortems", "api"))
    assert all(f"| `{code}` |" in findings for code in (*FindingCode, *Doubt))
    assert all(f"`{field.name}` {field.default:g}" in findings for field in dataclasses.fields(Thresholds))
    assert all(f"`{name}" in api for name in tidegauge.__all__)
    assert (ROOT / "examples/nginx-log-format.conf").read_text() in (ROOT / "docs/replicas.md").read_text()
