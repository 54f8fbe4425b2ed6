import bisect
import math
import subprocess
from random import Random

import pytest

import tidegauge
from reports.analysis.compare.changes import changes, overall
from reports.analysis.compare.runs import compare_runs
from support.paths import BIN, ROOT
from support.rows import plant, request
from telemetry.figures.time_blocks import BLOCKS, Histograms, TimeBlocks
from telemetry.metrics import ERROR_SHARE
from telemetry.records import Cancellation
from telemetry.store.access import writing
from telemetry.units import Quotient


def latencies(random, factor=1.0, count=2400):
    """Each is much like the last: they stay correlated for some 20 requests."""
    level, found = random.gauss(0, 0.25), []
    for _ in range(count):
        level = 0.95 * level + random.gauss(0, 0.25 * math.sqrt(1 - 0.95**2))
        found.append(factor * 100 * math.exp(level + random.gauss(0, 0.2)))
    return found


def blocks_of(random, factor):
    timings = {}
    for name in ("latency_ms", "ttft_ms"):
        values = latencies(random, factor, 6000)
        edges, size = sorted(values)[14::15], len(values) // BLOCKS
        parts = [sorted(values[n * size : (n + 1) * size]) for n in range(BLOCKS)]
        timings[name] = Histograms(edges, [[bisect.bisect_right(part, edge) for edge in edges] for part in parts])
    return TimeBlocks(timings, {ERROR_SHARE.key: [Quotient(0, size)] * BLOCKS})


@pytest.mark.parametrize(("factor", "least", "most"), [(1.0, 0, 0.05), (1.2, 0.9, 1)])
@pytest.mark.e2e
def test_false_alarms_and_detection_on_correlated_data(factor, least, most):
    random, trials = Random(7), 60
    pairs = ((blocks_of(random, 1), blocks_of(random, factor)) for _ in range(trials))
    verdicts = [overall(list(changes(a, b, 0.05, False))) for a, b in pairs]
    alarms = verdicts.count("worse") + (verdicts.count("better") if factor == 1 else 0)
    assert least <= alarms / trials <= most


@pytest.mark.e2e
def test_verdicts_and_exit_codes(cli):
    random = Random(1)

    def run(name, factor, count=3000, outage=()):
        rows = [
            request(n / 10, factor * random.uniform(90, 110), "connect_error" if n // 10 in outage else "ok")
            for n in range(count)
        ]
        plant(db, name, requests=rows)

    with writing(cli.store) as db:
        run("a", 1), run("again", 1.02), run("slow", 1.2), run("few", 1, count=4), run("none", 1, count=0)
        run("down", 1, outage=range(100, 130))
    statuses = {"again": ("same", 0), "slow": ("worse", 1), "few": ("unknown", 0), "none": ("unknown", 3)}
    for name, (verdict, status) in statuses.items():
        assert cli.json(f"compare a {name}", status=status)["verdict"] == verdict
    assert cli.json("compare slow a --min-change 30%")["verdict"] == "same"
    mended = cli.json("compare down a --html c.html --markdown c.md")
    assert (mended["verdict"], mended["metrics"][-1]["a"]) == ("better", pytest.approx(30, abs=0.2))


@pytest.mark.e2e
def test_the_example_of_two_layouts(cli):
    environment = {"PATH": f"{BIN}:/usr/bin:/bin"}
    shown = subprocess.run([ROOT / "examples/layouts.sh"], cwd=cli.folder, env=environment, capture_output=True)
    assert b"Downtime" in shown.stdout, shown.stderr
    downtime = tidegauge.compare("split", "two-copies", cli.store)["metrics"][-1]
    assert (downtime["a"], downtime["b"]) == (pytest.approx(4, abs=1.5), 0)


def test_requests_that_hang_are_never_the_same_as_answers(db):
    hung = {"latency_ms": 15_000, "outcome": "cancelled", "error": Cancellation.STALLED_AT_STOP}
    a = plant(db, "a", requests=[request(n / 10) for n in range(600)])
    b = plant(db, "b", requests=[request(n / 10, **{} if n % 3 else hung) for n in range(600)])
    assert compare_runs(db, a, b).verdict == "worse"
