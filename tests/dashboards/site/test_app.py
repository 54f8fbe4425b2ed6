import pytest

from dashboards.site import run_page
from dashboards.site.findings import KeptFindings
from dashboards.site.nights import nights_page
from dashboards.site.selection import Selection
from reports.render.markdown import to_markdown
from support.rows import T0, plant, request
from support.web import fetch, serve
from telemetry.records import Result, ResultKind
from telemetry.store.access import writing
from telemetry.store.unversioned_results import give_results_a_version


@pytest.mark.e2e
def test_the_dashboards_empty_and_error_states_search_and_guard(cli):
    _, url = serve(cli, "dashboard")
    assert [
        word in fetch(url + path)[1]
        for path, word in (("/", "no runs yet"), ("/nights", "No night yet"), ("/ceilings", "No ceiling yet"))
    ] == [True] * 3
    with writing(cli.store) as db:
        plant(
            db, "one", {"tags": {"build": "7"}, "settings": {"slo": ["errors<5%"]}}, requests=[*map(request, range(20))]
        )
        plant(db, "two")
    found = fetch(f"{url}/?q=build=7")[1]
    assert ("/runs/one" in found, "/runs/two" in found, ">pass<" in found) == (True, False, True)
    assert "Nothing has been recorded" in fetch(f"{url}/runs/two")[1]
    assert [fetch(url + path)[0] for path in ("/runs/three", "/runs/one?from=x", "/compare?run=one")] == [404] * 3
    assert fetch(url, Host="rebound.example")[0] == fetch(url, Origin="null")[0] == 403


@pytest.mark.e2e
def test_another_address_needs_a_password(cli):
    for command in ("dashboard", "ui"):
        assert "TIDEGAUGE_TOKEN" in cli.error(f"{command} --host 0.0.0.0")
    _, url = serve(cli, "dashboard", env={"TIDEGAUGE_TOKEN": "long enough"})
    assert [fetch(url, Authorization=given)[0] for given in ("", "Bearer wrong", "Bearer long enough")] == [
        401,
        401,
        200,
    ]


@pytest.mark.e2e
def test_a_large_runs_peaks_come_with_its_findings(db, monkeypatch):
    monkeypatch.setattr(run_page, "SMALL_ROWS", 9)
    run = plant(db, requests=[request(n) for n in range(10)])
    first, then = (run_page.run_page(db, run, Selection(), KeptFindings(), wants, None) for wants in (False, True))
    assert (first.is_pending, then.is_pending) == (True, False)
    first, then = (to_markdown(page.document, "")[0] for page in (first, then))
    assert ("Whole reply" in first, "Worst 30 s p95" in first, "Worst 30 s p95" in then) == (True, False, True)


def test_a_night_from_an_earlier_release_still_gives_its_reason_and_its_run(db):
    for n, p95_ms in enumerate((100, 101, 300)):
        kept = {"name": "chat", "key": "k", "values": {"latency_ms.p95": p95_ms}, "unit": None, "simulated": None}
        kept |= {"verdict": "fail" if n == 2 else "pass", "ts": T0 + n, "baseline": n < 2, "reset": False}
        plant(db, f"run{n}", results=[Result(T0 + n, ResultKind.NIGHT, kept)])
    give_results_a_version(db)
    text = to_markdown(nights_page(db, None).document, "")[0]
    assert "(/runs/run2) | fail | Latency p95 is worse: 300 ms against 100 ms" in text
