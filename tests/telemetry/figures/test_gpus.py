import pytest

from support.rows import T0, plant, request
from telemetry.figures.scope import Scope
from telemetry.figures.summary import summarize
from telemetry.records import GpuSample, Sample
from telemetry.scrape.gpu_meter import GpuMeter


def readings(host="a", seconds=range(101), power_w=200):
    meter = GpuMeter()
    return [meter.measure(GpuSample(T0 + at_s, host, 0, power_w=power_w)) for at_s in seconds]


def replies(tokens=50):
    return [request(at_s, 1000, output_tokens=tokens) for at_s in range(100)]


def counted(replica):
    return [Sample(T0 + at_s, replica, output_tokens_total=80 * at_s) for at_s in range(101)]


CASES = {
    "from the replies": ({"gpu_samples": readings(), "requests": replies()}, 4),
    "two GPUs": ({"gpu_samples": readings() + readings("b", power_w=100), "requests": replies()}, 6),
    "a GPU log of all day": ({"gpu_samples": readings(seconds=range(-900, 900)), "requests": replies()}, 4),
    "a GPU log of half the run": ({"gpu_samples": readings(seconds=range(50, 101)), "requests": replies()}, 4),
    "others' tokens count": ({"gpu_samples": readings(), "requests": replies(), "samples": counted("a:1")}, 2.5),
    "one of two boxes is metered": ({"gpu_samples": readings(), "samples": counted("a:1") + counted("b:1")}, None),
    "a long gap": ({"gpu_samples": readings(seconds=[*range(20), *range(80, 101)]), "requests": replies()}, None),
    "no power figure": ({"gpu_samples": readings(power_w=None), "requests": replies()}, None),
    "no token counts": ({"gpu_samples": readings(), "requests": replies(None)}, None),
    "another time": ({"gpu_samples": readings(seconds=range(500, 600)), "requests": replies()}, None),
}


@pytest.mark.parametrize(("tables", "joules"), CASES.values(), ids=CASES)
def test_joules_per_output_token(db, tables, joules):
    plant(db, **tables)
    assert summarize(db, Scope(("run",))).joules_per_output_token == (joules and pytest.approx(joules, rel=0.01))
