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
from loadgen.sim.host import simulator
from reports.analysis.diagnosis.codes import Doubt, FindingCode
from reports.analysis.diagnosis.thresholds import Thresholds
from support.paths import CAPTURES, ROOT
from support.rows import T0, plant, request
from support.servers import free_port
from telemetry.store.access import writing
from tidegauge.cli import app
from tidegauge.cli.overview import EXAMPLES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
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


def parse(arguments):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    command.make_context("tidegauge", arguments)


def localised(text, gb10, fpga):
    hosts = {"ws://fpga:8090": fpga, "http://proxy:8000": gb10.target, "http://gb10-a:9100": gb10.nodes[0]}
    hosts["http://gb10-a:9400"] = gb10.gpus[0]
    hosts |= {f"http://127.0.0.1:{8000 + n}": url for n, url in enumerate([gb10.target, *gb10.replicas])}
    hosts |= dict(zip(("http://gb10-a:8000", "http://gb10-b:8000"), gb10.replicas, strict=True))
    for name, url in (hosts | {"--port 8070": f"--port {free_port()}"}).items():
        text = text.replace(name, url)
    return text


def shortened(line):
    line = re.sub(r"--steps \S+( --step-duration \S+)?", "--steps 4 --step-duration 1s", line)
    line = line if "predict" in line else re.sub(r"(--duration|-t) \w+", r"\1 2s", line)
    if line.startswith("tidegauge record") and "--duration" not in line:
        return f"{line} --duration 2s"
    if "--profile fit" in line:
        return f"{line} --depth 0,1024 --users 1,4"
    if "--from-run" in line and "ws://" not in line:
        return f"{line} --trace-to 5s"
    if "ws://" in line and "--slo" in line:  # a visitor reads for a while before typing
        return f"{line} --duration 5s --seed 1"
    return f"{line} --duration 2s" if "mixed.toml" in line or "--target lab" in line or "--keep-raw" in line else line


def allowed_statuses(line, output):
    """Those that its comment states. With none it must succeed, unless a run this short has too little evidence."""
    if stated := line.partition("# exits")[2]:
        return set(map(int, re.findall(r"\d", stated)))
    if line.startswith("tidegauge record") and "--replica" not in line:
        return {3}  # nobody visits it here
    may_be_unknown = re.search(
        "generator was the limit|generator-limited|a pass needs|is sure to meet", output, re.IGNORECASE
    )
    return {0, 3} if may_be_unknown else {0}


@pytest.fixture
def simulated(page, gb10):
    """A simulator, and how to shorten a command. The tour's verdicts hold only at its own speed and lengths."""
    if page.name != "tour.md":
        yield gb10, shortened
        return
    with simulator("gb10", speed=5) as addresses:
        yield addresses, lambda line: line


def with_marks(page):
    """Only a generator that keeps up can meet an SLO, measure a grid, or give a run to compare."""
    examples = "".join(block for language in ("sh", "python", "toml") for block in blocks(page, language))
    is_judged = bool(re.search(r"--slo|slo ?=|tidegauge (grid|compare)", examples))
    return pytest.param(page, id=str(page.relative_to(ROOT)), marks=[pytest.mark.alone] * is_judged)


@pytest.mark.e2e
@pytest.mark.parametrize(
    "page", [with_marks(page) for page in PAGES if re.search("```(sh|sql|python)", page.read_text())]
)
def test_a_pages_examples(cli, simulated, fpga, page):
    gb10, shorten = simulated
    shutil.copytree(ROOT / "examples", cli.folder / "examples")
    for name, capture in FILES.items():
        shutil.copy(CAPTURES / capture, cli.folder / name)
    (cli.folder / "trace.csv").write_text("Timestamp,Request tokens,Response tokens\n1,50,5\n2,60,6\n")
    (cli.folder / "bench.csv").write_text("Time,Seconds\n2026-12-25T04:00:00Z,1.5\n")
    for toml in blocks(page, "toml"):
        name, text = toml.removeprefix("# ").split("\n", 1)
        (cli.folder / name).write_text(re.sub(r'duration = "\w+"', 'duration = "2s"', localised(text, gb10, fpga)))
    with writing(cli.store) as db:
        plant(db, "day", requests=[request(time.time() - T0 - n / 2) for n in range(1, 40)])
        db.insert(
            "requests", "day", [request(time.time() - T0 - 9, 5, "timeout", visitor="v", client="python-requests/2.32")]
        )
        db.insert("requests", "day", [request(time.time() - T0 - 8, request_id="869f732e19370a0d", ttft_ms=30)])
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(shorten(localised(line, gb10, fpga)), comments=True)
        if PARSED_ONLY.match(line):
            parse(arguments)
        elif program in PIPED:
            with (CAPTURES / PIPED[program]).open() as piped:
                cli("", *arguments[arguments.index("tidegauge") + 1 :], stdin=piped)
        elif program in ("tidegauge", "locust"):
            done = cli("", *arguments, program=program, status=(0, 1, 3))
            assert done.returncode in allowed_statuses(line, done.out), done.out + done.err
    for query in blocks(page, "sql"):
        assert tidegauge.sql(query, cli.store)
    for code in blocks(page, "python"):
        assert cli("-c", localised(code, gb10, fpga), program="python").out.startswith("pass ")


def test_the_command_reference_is_current():
    made = subprocess.run([sys.executable, ROOT / "docs/make_commands.py"], capture_output=True, text=True, check=True)
    assert made.stdout == (ROOT / "docs/commands.md").read_text()


@pytest.mark.e2e
def test_help_lists_every_command_under_a_job_with_an_example_that_parses(cli):
    listed = cli("--help").out
    assert set(EXAMPLES) == set(typer.main.get_command(app).commands)
    for example in EXAMPLES.values():
        assert example in listed
        parse(shlex.split(example)[1:])


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_links_findings_thresholds_the_api_and_the_log_format_are_documented():
    for page in (*PAGES, ROOT / "CONTRIBUTING.md"):
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            assert (linked := page.parent / path if path else page).exists(), page
            assert not anchor or anchor in anchors(linked), page
    assert all(f"({page.relative_to(ROOT)})" in PAGES[0].read_text() for page in PAGES[1:])
    findings, api = ((ROOT / f"docs/{name}.md").read_text() for name in ("postmortems", "api"))
    assert all(f"| `{code}` |" in findings for code in (*FindingCode, *Doubt))
    assert all(f"`{field.name}` {field.default:g}" in findings for field in dataclasses.fields(Thresholds))
    assert all(f"`{name}" in api for name in tidegauge.__all__)
    assert (ROOT / "examples/nginx-log-format.conf").read_text() in (ROOT / "docs/replicas.md").read_text()
