import pytest

from support.processes import all_gone, children, wait_for


@pytest.mark.e2e
def test_the_demo_tells_the_story_and_leaves_nothing_behind(cli):
    process = cli.start("demo")
    wait_for(lambda: len(children(process)) >= 3)
    family = children(process).values()
    out = cli.finish(process).out
    assert ("nothing was served" in out, "slower than usual at the same load" in out) == (True, True)
    report = cli.json("postmortem demo-outage")
    incidents = report["incidents"]
    assert f" {report['impact']['failed_requests']} requests failed" in incidents[0]["summary"]
    assert [(incident["harm"], incident["cause"]) for incident in incidents] == [
        ("outage", "restart"),
        ("slow", "slowdown"),
    ]
    assert incidents[1]["subject"].startswith("127.0.0.1:")
    assert "fail_timeout" in (cli.folder / "tidegauge-demo/postmortem.html").read_text()
    assert [run["simulated"] for run in cli.runs()] == [True] * 7
    assert "Recommended: --max-num-seqs" in out.rpartition("Prediction:")[2]
    assert all_gone(family)
