"""A store as an operator would have it: the released one, with a day of traffic, ceilings and nights added."""

import time

import msgspec

from released.kept import FIRST, unpack
from reports.analysis.trends import NightChange, NightRecord
from support.rows import T0, plant, request
from support.served import A, B, served
from telemetry.records import Result, ResultKind, Sample
from telemetry.store.access import find_run, writing
from telemetry.units import DAY_S

TARGET, NIGHTS = "http://lab:8000", 12
REGRESSED = "Latency p95 is worse: 2 s against 1 s (+100.0%)"
SLOWER = NightChange(metric="latency_ms.p95", value=2000, baseline=1000, change=1, limit=0.1, nights=5, verdict="worse")


def make_lab(folder):
    unpack(FIRST, folder)
    with writing(folder / "tidegauge.duckdb") as db:
        _day(db)
        _ceilings(db)
        _nights(db)
        # The later traffic is the slower, and was imported first.
        for name, sent_s, latency_ms, imported_s in (("monday", 0, 100, 9), ("tuesday", DAY_S, 300, 1)):
            rows = [request(sent_s + n, latency_ms + n % 7) for n in range(400)]
            run = {"name": name, "started_at": T0 + sent_s, "created_at": T0 + 2 * DAY_S + imported_s}
            plant(db, name, run, requests=rows)


def _day(db):
    """Replica B is slow for two minutes, and A is not read for the first five."""
    rows = served(lambda job, _: {"slower": 4} if job["replica"] == B else None)
    for row in rows:
        row.client = "batch" if int(row.visitor[1:]) < 18 else "<b>alice</b>"
    samples = [
        Sample(
            T0 + s, replica, True, running=2, output_tokens_total=50 * s, kv_used_share=0.4 if replica == B else None
        )
        for s in range(900)
        for replica in (A, B)
        if s >= 300 or replica == B
    ]
    run = {"name": "day", "source": "record", "target": TARGET, "model": "qwen-lab", "ended_at": T0 + 900}
    plant(db, "day", run, requests=rows, samples=samples)


def _ceilings(db):
    model = find_run(db, "ceiling-long")
    for n in range(7):
        run = msgspec.structs.replace(model, run_id=f"limit{n}", name=f"limit{n}", target=TARGET, simulated=False)
        db.insert("runs", run.run_id, [run])
        db.execute(
            "INSERT INTO results SELECT * REPLACE (? AS run_id) FROM results WHERE run_id = ?", run.run_id, model.run_id
        )


def _nights(db):
    """Its settings changed on the sixth night, the ninth made no run, and the last met its SLO and regressed."""
    for n in range(NIGHTS):
        ts, is_last, is_down = time.time() - 3600 - (NIGHTS - 1 - n) * DAY_S, n == NIGHTS - 1, n == 8
        verdict = "fail" if is_last else "unknown" if is_down else "pass"
        night = NightRecord(
            name="chat", key="new" if n >= 5 else "old", verdict=verdict, unit=None, simulated=False, ts=ts,
            values={} if is_down else {"latency_ms.p95": 2000 if is_last else 1000 + n}, baseline=verdict == "pass",
            reset=False, changes=[SLOWER] if is_last else [], problem="Cannot connect." if is_down else None,
        )  # fmt: skip
        if not is_down:
            run = {"name": f"night{n}", "source": "run", "target": TARGET, "settings": {"slo": ["errors<1%"]}}
            plant(db, f"night{n}", run | {"started_at": T0 - (20 - n) * DAY_S}, requests=[request(-(20 - n) * DAY_S)])
        db.insert("results", f"night{n}", [Result.of(ts, ResultKind.NIGHT, night)])
