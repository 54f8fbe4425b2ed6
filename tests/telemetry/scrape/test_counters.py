"""Each rule about counters is the same in Python and in SQL."""

import itertools
from random import Random

from support.rows import T0, plant
from telemetry.records import Sample
from telemetry.scrape.counters import (
    GAP_S,
    SAME_START_S,
    ProxyDetector,
    growth,
    growth_sql,
    has_restarted,
    is_reading,
    proxies_sql,
)
from telemetry.signals import COUNTERS, OUTPUT_TOKENS


def random_samples(seed):
    """One URL's scrapes: mostly steady, with wobbling and new start times, falls, failures and gaps."""
    random, at_s, started_s, samples = Random(seed), T0, 1000.0, []
    totals, has_start = dict.fromkeys(COUNTERS, 50), seed % 3
    for _ in range(random.choice([3, 12, 40])):
        at_s += random.choice([1, 1, 1, 2, GAP_S, GAP_S + 1])
        started_s += random.choices([0, 1, -1, SAME_START_S, SAME_START_S + 1, 90, -90], [30, 3, 3, 1, 1, 1, 0.3])[0]
        sample = Sample(at_s, "a:1", process_started_s=started_s if has_start else None)
        sample.interval_s = [None, 1, 2.2, 15][seed % 4]
        if random.random() < 0.85:
            sample.running = random.choice([1, None])
            for counter in COUNTERS:
                falls = random.random() < (0.12 if counter is OUTPUT_TOKENS else 0.01)
                totals[counter] = random.choice([0, totals[counter] // 2]) if falls else totals[counter] + 10
                if random.random() < 0.95:
                    counter.write(sample, totals[counter])
        samples.append(sample)
    return samples


def test_restarts_growth_and_proxies(db):
    runs = {f"r{seed:03}": random_samples(seed) for seed in range(120)}
    expected_growth, expected_proxies = [], set()
    for name, samples in runs.items():
        detector = ProxyDetector()
        for sample in samples:
            sample.replica = name
            detector.observe(sample)
        expected_proxies |= {name} if detector.is_proxy else set()
        for pair in itertools.pairwise(filter(is_reading, samples)):
            expected_growth.append((has_restarted(*pair), *(growth(counter, *pair) for counter in COUNTERS)))
    plant(db, samples=[sample for samples in runs.values() for sample in samples])

    columns = ", ".join(counter.growth_column for counter in COUNTERS)
    after_the_first = "QUALIFY row_number() OVER (PARTITION BY replica ORDER BY ts) > 1 ORDER BY replica, ts"
    assert db.tuples(f"SELECT restarted, {columns} FROM ({growth_sql('samples')}) {after_the_first}") == expected_growth
    assert {name for (name,) in db.tuples(proxies_sql("samples"))} == expected_proxies
    assert 10 < len(expected_proxies) < 100
    assert {restarted for restarted, *_ in expected_growth} == {True, False}
