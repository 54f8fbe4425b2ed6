import csv

import pytest

from reports.analysis.diagnosis.postmortem import diagnose
from support.paths import CAPTURES
from support.rows import T0, plant
from telemetry.figures.replicas import replica_figures
from telemetry.figures.scope import Scope
from telemetry.records import Sample


def test_a_restart_makes_no_spike_and_a_failed_scrape_is_no_zero(db):
    def reading(second, replica, tokens, started):
        return Sample(T0 + second, replica, process_started_s=started, output_tokens_total=tokens)

    gappy = [Sample(T0 + n, "a", error="timeout") if 20 < n < 60 else reading(n, "a", 10 * n, 1) for n in range(101)]
    restarted = [
        reading(n, "b", 5000 + 30 * n, 1) if n <= 50 else reading(n, "b", 30 * (n - 51), 99) for n in range(101)
    ]
    plant(db, samples=gappy + restarted)
    found = replica_figures(db, Scope(("run",)), None)
    assert [(row.output_tokens_per_s, row.readings.restarts) for row in found.each] == [(10, 0), (29.7, 1)]
    assert (found.sum.output_tokens_per_s, found.proxied) == (39.7, [])


def test_the_captured_scrapes_through_a_proxy_are_never_one_replica(db):
    rows = csv.DictReader((CAPTURES / "openai/vllm-scrapes-through-proxy.csv").read_text().splitlines())
    names = ("unix_time", "process_start_time_seconds", "vllm:generation_tokens_total")
    readings = ([float(row[name]) for name in names] for row in rows)
    run = plant(
        db, samples=[Sample(ts, "p", process_started_s=start, output_tokens_total=n) for ts, start, n in readings]
    )
    found = replica_figures(db, Scope(("run",)), None)
    assert (found.each, found.proxied) == ([], ["p"])
    assert [incident.cause.code for incident in diagnose(db, [run], Scope(("run",))).incidents] == ["mixed_counters"]


@pytest.mark.parametrize("misplaced_s", [0, 2100], ids=["sound", "a request with no time of scheduling"])
def test_the_mean_time_in_each_phase_is_of_the_requests_that_finished_while_watched(db, misplaced_s):
    def reading(n):
        moved_s = misplaced_s * (n > 5)
        spent = {"queue_s_total": 900 + n - moved_s, "prefill_s_total": 0.2 * n + moved_s, "decode_s_total": 8 * n}
        return Sample(T0 + n, "a", output_tokens_total=n, finished_total=500 + 2 * n, **spent)

    plant(db, samples=list(map(reading, range(11))))
    found = replica_figures(db, Scope(("run",)), None).each[0].readings
    assert [found.queue_ms_mean, found.prefill_ms_mean, found.decode_ms_mean] == pytest.approx([500, 100, 4000])
    assert found.restarts == 0
