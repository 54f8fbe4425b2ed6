from dashboards.site import run_page
from dashboards.site.findings import KeptFindings
from reports.render.markdown import to_markdown
from support.rows import plant, request
from support.web import fetch, serve
from telemetry.store.access import writing


def test_the_dashboards_empty_and_error_states_search_and_guard(cli):
    _, url = serve(cli, "dashboard")
    assert [
        word in fetch(url + path)[1]
        for path, word in (("/", "no runs yet"), ("/nights", "No night yet"), ("/ceilings", "No ceiling yet"))
    ] == [True] * 3
    with writing(cli.store) as db:
        plant(db, "one", {"tags": {"build": "7"}, "settings": {"slo": ["errors<1%"]}}, requests=[request(0)])
        plant(db, "two")
    found = fetch(f"{url}/?q=build=7")[1]
    assert ("/runs/one" in found, "/runs/two" in found, ">pass<" in found) == (True, False, True)
    assert "Nothing has been recorded" in fetch(f"{url}/runs/two")[1]
    assert [fetch(url + path)[0] for path in ("/runs/three", "/runs/one?from=x", "/compare?run=one")] == [404] * 3
    assert fetch(url, Host="rebound.example")[0] == fetch(url, Origin="null")[0] == 403


def test_another_address_needs_a_password(cli):
    for command in ("dashboard", "ui"):
        assert "TIDEGAUGE_TOKEN" in cli.error(f"{command} --host 0.0.0.0")
    _, url = serve(cli, "dashboard", env={"TIDEGAUGE_TOKEN": "long enough"})
    assert [fetch(url, Authorization=given)[0] for given in ("", "Bearer wrong", "Bearer long enough")] == [
        401,
        401,
        200,
    ]


def test_a_large_runs_peaks_come_with_its_findings(db, monkeypatch):
    monkeypatch.setattr(run_page, "SMALL_ROWS", 9)
    run = plant(db, requests=[request(n) for n in range(10)])
    first, then = (
        run_page.run_page(db, run, run_page.Selection(), KeptFindings(), wants, None) for wants in (False, True)
    )
    assert (first.is_pending, then.is_pending) == (True, False)
    first, then = (to_markdown(page.document, "")[0] for page in (first, then))
    assert ("Whole reply" in first, "Worst 30 s p95" in first, "Worst 30 s p95" in then) == (True, False, True)
