import math
from random import Random

import pytest

from reports.analysis.trends import NightRecord, night_changes


def lived(values):
    """Each night's verdict, with history kept as the nightly keeps it."""
    history, verdicts = [], []
    for value in values:
        values = {"latency_ms.p95": value}
        verdicts.append(next((change.verdict for change in night_changes(values, history)), "first"))
        passed = verdicts[-1] not in ("worse", "creeping")
        about = {"name": "job", "key": "key", "verdict": "pass", "unit": None, "simulated": None, "ts": 0}
        history.append(NightRecord(**about, values=values, baseline=passed, reset=False))
    return verdicts


def noisy(seed, nights, noise):
    random = Random(seed)
    return [100 * math.exp(random.gauss(0, noise)) for _ in range(nights)]


@pytest.mark.parametrize("noise", [0.01, 0.08])
def test_noise_comes_from_history(noise):
    verdicts = [verdict for seed in range(20) for verdict in lived(noisy(seed, 40, noise))]
    assert verdicts.count("worse") + verdicts.count("creeping") <= 0.02 * len(verdicts)
    assert (lived([*noisy(1, 20, noise), 116])[-1] == "worse") == (noise == 0.01)


def test_a_regression_never_becomes_the_baseline():
    assert lived(noisy(1, 10, 0.01) + [130] * 30)[10:] == ["worse"] * 30


def test_a_slow_creep_is_caught():
    verdicts = lived([value * 1.007**night for night, value in enumerate(noisy(1, 40, 0.01))])
    assert 10 < verdicts.index("creeping") < 25
    assert "same" not in verdicts[25:]
