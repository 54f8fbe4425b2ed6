"""SLOs on the traffic as a whole, JUnit, and the example workflow."""

import os
import subprocess
from xml.etree import ElementTree

import pytest
import yaml

from reports.analysis.report import run_report
from support.paths import BIN, ROOT
from support.rows import T0, plant, request
from support.servers import free_port
from telemetry.errors import BadInput
from telemetry.figures.scope import Scope
from telemetry.records import Cancellation, Sample, ToolCall
from telemetry.slo import parse_slo
from telemetry.store.access import writing


def judged(db, *rules, **tables):
    results = run_report(db, plant(db, **tables), Scope(("run",)), list(map(parse_slo, rules))).slos
    return [(result.verdict, result.value) for result in results]


def ten_seconds(**fields):
    fields = {"output_tokens": 50, "prompt_tokens": 100, "cached_tokens": 40} | fields
    return [request(n, 1000, ttft_ms=100 * (n + 1), **fields) for n in range(10)]


@pytest.mark.parametrize(
    ("rule", "verdict", "value"),
    [
        ("throughput>49", "pass", 50),
        ("throughput > 50 tokens/s", "fail", 50),
        ("throughput>=50", "pass", 50),
        ("throughput<40", "fail", 50),
        ("other:throughput>1", "fail", 0),
        ("goodput>0.5/s", "pass", 0.7),
        ("goodput>90%", "fail", 0.7),
        ("cached>30%", "pass", 0.4),
        ("valid_tool_calls>80%", "fail", 0.75),
    ],
)
def test_a_figure_of_the_whole(db, rule, verdict, value):
    rows = ten_seconds()
    calls = [ToolCall(row.request_id, T0, "t", valid=n > 0) for row in rows for n in range(4)]
    assert judged(db, rule, "ttft.p50<750ms", requests=rows, tool_calls=calls)[0] == (verdict, pytest.approx(value))


def test_what_was_not_measured_cannot_pass(db):
    rows = [*ten_seconds(cached_tokens=None, output_tokens=None), *ten_seconds()[:2]]
    hung = [request(0, 9000, "cancelled", error=Cancellation.STALLED_AT_STOP) for _ in range(5)]
    rules = ("cached>30%", "throughput>1", "valid_tool_calls>1%", "goodput>90%")
    assert [verdict for verdict, _ in judged(db, *rules, requests=rows + hung)] == ["unknown"] * 4


def test_readings_alone_give_throughput_and_the_cached_share(db):
    counts = ({"output_tokens_total": 80 * n, "prefix_hits_total": n, "prefix_queries_total": 4 * n} for n in range(9))
    samples = [Sample(T0 + n, "a", **fields) for n, fields in enumerate(counts)]
    assert judged(db, "throughput>50", "cached>50%", samples=samples) == [("pass", 80), ("fail", 0.25)]


@pytest.mark.parametrize(
    "rule", ["errors>1%", "ttft.p95>1s", "cached>0.5", "cached>101%", "goodput>5", "throughput>5ms"]
)
def test_a_rule_that_is_unclear_is_refused(rule):
    with pytest.raises(BadInput, match=r"(?i)write it like"):
        parse_slo(rule)


def test_a_ceiling_takes_no_such_rule(cli):
    assert "Use it with run" in cli.here("ceiling chat --target http://127.0.0.1:9 --slo throughput>5", status=2).err


@pytest.mark.e2e
def test_strict_exits_3_where_the_data_cannot_tell(cli):
    with writing(cli.store) as db:
        for name in "ab":
            plant(db, name, requests=ten_seconds()[:3])
    assert cli.json("compare a b")["verdict"] == cli.json("compare a b --strict", status=3)["verdict"] == "unknown"


def cases(path):
    return {case.get("name"): [part.tag for part in case] for case in ElementTree.parse(path).getroot()}


@pytest.mark.e2e
def test_a_run_that_never_began_leaves_a_junit_file_that_says_so(cli):
    cli(f"run chat --target http://127.0.0.1:{free_port()} --users 1 --requests 1 --junit j.xml", status=3)
    assert cases(cli.folder / "j.xml") == {"is sound": ["error"]}


@pytest.mark.alone
@pytest.mark.e2e
def test_the_example_workflow_passes_then_compares_and_fails_when_it_should(cli, gb10):
    (job,) = yaml.safe_load((ROOT / "examples/github-workflow.yml").read_text())["jobs"].values()
    steps = [step["run"] for step in job["steps"] if "run" in step and "pip install" not in step["run"]]
    env = os.environ | job["env"] | {"PATH": f"{BIN}:{os.environ['PATH']}", "TARGET": gb10.target, "DURATION": "14s"}
    env |= {"GITHUB_STEP_SUMMARY": "summary.md", "GITHUB_SHA": "abc", "TIDEGAUGE_API_KEY": ""}

    def status(**changes):
        return subprocess.run(["bash", "-ec", "\n".join(steps)], cwd=cli.folder, env=env | changes).returncode

    assert status() == 0
    assert not any(cases(cli.folder / "results/junit.xml").values())
    assert "<svg xmlns" in (cli.folder / "results/report.html").read_text()
    baseline = (cli.folder / "baseline.tgrun").read_bytes()
    assert status() in (0, 1, 3)
    assert (cli.folder / "baseline.tgrun").read_bytes() == baseline
    assert "# Comparison" in (cli.folder / "summary.md").read_text()
    assert status(ACCEPT="true") == 0
    assert (cli.folder / "baseline.tgrun").read_bytes() != baseline
    assert status(LEAST_THROUGHPUT="1000000") == 1
    assert cases(cli.folder / "results/junit.xml")["throughput>1000000"] == ["failure"]
