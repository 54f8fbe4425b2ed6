"""Backfilling from Prometheus: a real one for what it serves, and a scripted one for how it may refuse."""

import contextlib
import http.server
import json
import threading
import time
from urllib.parse import parse_qsl, urlsplit

import pytest

import tidegauge
from loadgen.sim.host import simulator
from support.findings import near, spans
from support.processes import wait_for
from support.servers import Handler, free_port, page, running, stop
from telemetry.units import iso

NOW_S = int(time.time()) // 15 * 15
LABELS = {"job": "vllm", "instance": "a:8000"}
TOKENS = "vllm:generation_tokens_total"


class ScriptedPrometheus(Handler):
    """It has scraped one replica every 15 s for six hours, except in the third hour before now."""

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.server.authorizations.add(self.headers["Authorization"])
        if self.server.refusal:
            return self.answer(*self.server.refusal)
        if self.path.endswith("/series"):
            return self.answer(200, json.dumps({"data": [LABELS] * ("vllm" in form["match[]"])}).encode())
        until_s, length_s = float(form["time"]), int(form["query"].rpartition("[")[2][:-3]) / 1000
        if length_s > 1000:
            return self.answer(422, b'{"error": "query processing would load too many samples into memory"}')
        scraped = (NOW_S - age_s for age_s in range(6 * 3600, 0, -15) if age_s // 3600 != 2)
        values = [[at_s, str(at_s % 10**7 * 10)] for at_s in scraped if until_s - length_s <= at_s <= until_s]
        series = {"metric": LABELS | {"__name__": TOKENS}, "values": values}
        return self.answer(200, json.dumps({"data": {"result": [series]}}).encode())


@pytest.fixture
def scripted():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ScriptedPrometheus) as server:
        server.url, server.refusal, server.authorizations = f"http://127.0.0.1:{server.server_port}", None, set()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.e2e
def test_pages_shrink_to_fit_each_scrape_is_kept_once_and_a_gap_stays_one(cli, scripted):
    first = cli.json(f"import --prometheus {scripted.url} --since 1h")
    second = cli.json(f"import --prometheus {scripted.url}/graph?g0.expr=up --since 24h")
    assert (second["run_id"], first["added"] + second["added"]) == (first["run_id"], 5 * 240)
    (replica,) = cli.report()["replicas"]["each"]
    assert (replica["replica"], replica["output_tokens_per_s"]) == ("a:8000", 10)
    assert replica["watched_s"] == pytest.approx(5 * 3600, abs=60)


def test_the_token_is_sent_and_is_never_shown_or_stored(cli, scripted, monkeypatch):
    monkeypatch.setenv("TIDEGAUGE_PROMETHEUS_TOKEN", "t0p-secret")
    cli(f"import --prometheus {scripted.url} --since 1h")
    assert scripted.authorizations == {"Bearer t0p-secret"}
    assert b"t0p-secret" not in cli.store.read_bytes()
    scripted.refusal = (400, b'{"error": "bad tenant t0p-secret"}')
    assert "(bad tenant ...)" in cli.error(f"import --prometheus {scripted.url} --since 1h", status=3)


@pytest.mark.parametrize(
    ("refusal", "status", "words"),
    [
        ((401, b""), 2, "Put its token in TIDEGAUGE_PROMETHEUS_TOKEN"),
        ((200, b"<html>Sign in</html>"), 2, "is not a Prometheus server"),
        ((302, b"", [("Location", "/login")]), 2, "is not a Prometheus server (HTTP 302)"),
        ((503, b"starting"), 3, "Nothing was imported"),
        ((200, b'{"data": []}'), 2, "has no readings of vLLM"),
    ],
)
def test_a_refusal_is_explained_and_leaves_no_run(cli, scripted, refusal, status, words):
    scripted.refusal = refusal
    assert words in cli.error(f"import --prometheus {scripted.url} --since 1h", status=status)
    assert cli.sql("FROM runs") == []


def test_flags_that_cannot_work(cli, scripted):
    assert "--since 24h" in cli.error(f"import --prometheus {scripted.url}")
    assert "400 days" in cli.error(f"import --prometheus {scripted.url} --since 500d")
    assert "cannot reach" in cli.error(f"import --prometheus http://127.0.0.1:{free_port()} --since 1h", status=3)
    assert "hunter2" not in cli.error(f"import --prometheus http://me:hunter2@{scripted.url[7:]} --since 1h")


@contextlib.contextmanager
def prometheus(binary, folder, **jobs):
    """It takes some seconds to begin scraping."""
    scrapes = [
        {
            "job_name": job,
            "metrics_path": urlsplit(urls[0]).path or "/metrics",
            "static_configs": [{"targets": [urlsplit(url).netloc for url in urls]}],
        }
        for job, urls in jobs.items()
    ]
    (folder / "prometheus.yml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": scrapes}))
    url = f"http://127.0.0.1:{(port := free_port())}"
    flags = ["--config.file=prometheus.yml", f"--web.listen-address={url[7:]}", "--storage.tsdb.path=data"]
    with running([binary, *flags, "--query.max-samples=600"], port, cwd=folder):
        wait_for(lambda: '"value"' in (page(f"{url}/api/v1/query?query=up") or ""))
        yield url


@pytest.mark.e2e
def test_a_real_prometheus_shows_the_outage_that_watch_saw(cli, program):
    with simulator("gb10", speed=20, faults=["death:0@24s+8s"]) as sim:
        began_s = time.time()
        with prometheus(program("prometheus"), cli.folder, vllm=sim.replicas, node=sim.nodes, gpu=sim.gpus) as url:
            places = zip(sim.replicas, sim.nodes, sim.gpus, strict=True)
            watch = cli.start(
                "watch --json --name watched " + " ".join(f"--replica {r} --node {n} --gpu {g}" for r, n, g in places)
            )
            load = f"--rate 8 --arrivals constant --duration {began_s + 38 - time.time():.0f}s --output-tokens 50"
            cli(f"run synthetic --target {sim.target} {load} --store load.duckdb")
            watched = stop(cli, watch)
            span = f"--since {iso(round(began_s))}"
            cli(f"import --prometheus {url} {span} --name backfilled")
            (cli.folder / "n.toml").write_text(
                f'store = "night.duckdb"\n[[logs]]\nname = "lab"\nprometheus = "{url}"\n'
            )
            (night,) = cli.json("nightly n.toml", status=(0, 1))["results"]
    found = {name: spans(cli.json("postmortem", name), began_s) for name in ("watched", "backfilled")}
    assert found["watched"] == near(("restart", 24, 32))
    assert found["backfilled"] == near(*found["watched"])
    assert "restart" in json.dumps(night)
    backfilled = tidegauge.report("backfilled", store=cli.store, since=watched["run"]["started_at"])
    assert backfilled["run"]["simulated"]
    assert [gpu["host"] + "/gpu" for gpu in backfilled["gpus"]] == [gpu["host"] for gpu in watched["gpus"]]
    rates = [
        [replica["output_tokens_per_s"] for replica in report["replicas"]["each"]] for report in (watched, backfilled)
    ]
    assert rates[1] == pytest.approx(rates[0], rel=0.15)
