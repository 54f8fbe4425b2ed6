import pytest

from support.processes import all_gone, children, wait_for


@pytest.mark.e2e
def test_the_demo_tells_the_story_and_leaves_nothing_behind(cli):
    process = cli.start("demo")
    wait_for(lambda: len(children(process)) >= 3)
    family = children(process).values()
    assert "nothing was served" in cli.finish(process).out
    assert "fail_timeout" in (cli.folder / "tidegauge-demo/postmortem.html").read_text()
    assert [run["simulated"] for run in cli.runs()] == [True] * 3
    assert all_gone(family)
